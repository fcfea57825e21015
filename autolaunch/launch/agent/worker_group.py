"""Runs one attempt's workers on one node: starts them, reports on them, stops them, and leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import json
import os
import shutil
import signal
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from autolaunch.errors import ClusterError
from autolaunch.inject import agent_pipe, agent_variables
from autolaunch.launch import processes
from autolaunch.launch.agent import last_error
from autolaunch.launch.agent.environ import worker_command, worker_environ
from autolaunch.launch.agent.worker_files import write_node_files
from autolaunch.launch.agent.worker_process import Child, Invocation, WorkerProcess, pipe_path, start_child
from autolaunch.launch.directories import in_private_directory
from autolaunch.launch.output.logs import Logs
from autolaunch.launch.output.node_output import NodeOutput
from autolaunch.launch.protocol.connection import Reply
from autolaunch.launch.protocol.messages import (
    AboutToWrite,
    CannotStart,
    Exited,
    Nested,
    RankState,
    Report,
    Result,
    StartWorkers,
    Tick,
    WorkerEvent,
)
from autolaunch.launch.settings import ABANDONED_SECONDS, STDERR, STDOUT, Settings
from autolaunch.launch.slurm.context import record_added

if TYPE_CHECKING:
    from autolaunch.launch.agent.standby_pool import StandbyPool, StandbyProcess
    from autolaunch.launch.agent.unfinished_saves import UnfinishedSaves
    from autolaunch.launch.agent.watching.node_watch import NodeWatch

_STRAY_GRACE_SECONDS = 2  # for what workers leave running, such as a logger's upload process
_FILES_PER_WORKER = 6  # two outputs, two logs, its pipe to us, and the pipe that kills it when we die
_DYING_SHARE = 1 / 3  # of --shutdown-timeout, for a worker to exit by itself after an exception that nothing caught
_SAVE_POLL_SECONDS = 0.5
_RESULT_BYTES = 4 * 2**20


def start_error(error: OSError, what: str, node: str) -> ClusterError:
    fixes = {errno.ENOEXEC: "A script needs a #! line to run with --no-python.", errno.EMFILE: processes.FILE_LIMIT_FIX}
    path = f" ({error.filename})" if error.filename not in (None, what) else ""
    return ClusterError(f"cannot start {what} on {node}: {error.strerror}{path}", fixes.get(error.errno or 0, ""))


class WorkerGroup:
    def __init__(
        self,
        settings: Settings,
        node_plan: StartWorkers,
        children: processes.Children,
        report: Reply,
        output: NodeOutput,
        log_home: str | None,
        standbys: StandbyPool | None,
        on_torch: Callable[[str], None],
    ) -> None:
        """Prepare the files and logs of this node's workers.

        `on_torch` is given the file in which a worker that imports torch has described its Python.
        """
        self._on_torch = on_torch
        self._loop = asyncio.get_running_loop()
        self._settings, self._node_plan, self._node = settings, node_plan, node_plan.workers[0].node
        self._directory, self._variables = in_private_directory(self._node, self._write_files)
        self._logs = Logs(settings, node_plan, log_home or self._directory, output)
        self._said: set[str] = set()
        self.has_failed = False
        self._children, self._send = children, report
        self._standbys = standbys
        self._invocations: dict[WorkerProcess, Invocation] = {}
        self._all: list[WorkerProcess] = []
        self._live: set[WorkerProcess] = set()
        self._all_ended = asyncio.Event()
        self._stopped_at: float | None = None
        self._is_stopped_by_user = False
        self._kill_timer: asyncio.TimerHandle | None = None
        self._stopped_groups: set[int] = set()
        self._killed = asyncio.Event()
        self._swept = asyncio.Event()  # no process of the attempt is left
        self._saves: UnfinishedSaves | None = None
        if node_plan.policy.is_rehearsal:
            from autolaunch.launch.agent import unfinished_saves

            self._saves = unfinished_saves.UnfinishedSaves(self._directory)
        self._oom_kills = last_error.oom_kills()
        self._watch: NodeWatch | None = None
        self._states_at_raise: dict[int, RankState] = {}

    @property
    def watch(self) -> NodeWatch:
        """The watch of these workers. It is loaded on first use, since a job without torch never needs it."""
        from autolaunch.launch.agent.watching.node_watch import NodeWatch

        self._watch = self._watch or NodeWatch(self._live, self._children)
        return self._watch

    def _write_files(self, directory: str) -> dict[str, str]:
        node_plan = self._node_plan
        for worker in node_plan.workers:
            os.mkfifo(pipe_path(directory, worker), 0o600)
        return write_node_files(
            directory, ranks=[w.rank for w in node_plan.workers], layout=node_plan.layout, links=node_plan.links
        )

    def remove_files(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def start(self) -> None:
        settings, node_plan, common = self._settings, self._node_plan, self._variables
        processes.allow_open_files(_FILES_PER_WORKER * (1 + settings.warm_restart) * (len(node_plan.workers) + 8))
        if node_plan.gloo_interface:
            common["GLOO_SOCKET_IFNAME"] = node_plan.gloo_interface
        for worker in node_plan.workers:
            process = WorkerProcess(worker, self._directory, self._on_event)
            self._all.append(process)
            env = worker_environ(os.environ, settings, node_plan, worker) | common
            env["TORCHELASTIC_ERROR_FILE"] = self._logs.error_file(worker)
            env |= record_added(os.environ, env)
            if not settings.no_inject:
                env |= {agent_variables.NOTIFY: process.notify_file, agent_variables.AGENT: str(os.getpid())}
            if node_plan.policy.is_rehearsal:
                env[agent_variables.RESULT] = process.result_file
            if self._standbys and not self._standbys.obstacle:
                env[agent_variables.IMPORTS] = f"{','.join(settings.preload)} {process.imports_file}"
            terminals = {s: settings.terminal_size for s in (STDOUT, STDERR) if self._logs.wants_terminal(worker, s)}
            command = worker_command(settings, node_plan, worker)
            invocation = Invocation(command, env, worker.cpus, terminals, settings.no_inject)
            self._invocations[process] = invocation
            if (
                self._standbys
                and node_plan.attempt
                and (standby := self._standbys.call(worker, invocation, self._directory))
            ):
                self._start_warm(process, standby)
            else:
                self._start_cold(process)
        if self._standbys:
            self._standbys.dismiss()  # those of ranks that have left this node
        if seconds := node_plan.watching.report_seconds:
            self._loop.call_later(min(seconds, 1), self._report, self._loop.time())

    def _attach(self, process: WorkerProcess, child: Child) -> None:
        prompt, watchdog = WorkerEvent(process.worker.rank, "prompt"), WorkerEvent(process.worker.rank, "watchdog")
        process.attach(child, self._logs, lambda: self._send(prompt), lambda: self._send(watchdog))
        self._live.add(process)

    def _start_cold(self, process: WorkerProcess) -> None:
        invocation = self._invocations[process]
        try:
            child = start_child(invocation, self._children)
        except OSError as error:
            raise start_error(error, invocation.command[0], self._node) from None
        self._attach(process, child)
        child.ended.add_done_callback(functools.partial(self._on_exit, process))

    def _start_warm(self, process: WorkerProcess, standby: StandbyProcess) -> None:
        self._attach(process, standby.child)
        standby.child.ended.add_done_callback(functools.partial(self._on_warm_exit, process, standby))

    def _on_warm_exit(self, process: WorkerProcess, standby: StandbyProcess, ended: asyncio.Future[int]) -> None:
        """Handle the exit of a worker that began as a standby. If it could not match a cold start, start it cold."""
        standby.listen()
        standby.end()
        process.listen()
        died = f"its standby {processes.describe_exit(ended.result())}"
        reason = process.cold_reason if standby.is_warm else standby.refusal or died
        if reason and self._standbys and self._stopped_at is None:
            self._standbys.say(process.worker, f"{'over, ' * standby.is_warm}cold: {reason}")
            with contextlib.suppress(OSError):
                os.unlink(process.imports_file)
            try:
                return self._start_cold(process)
            except ClusterError as error:
                self._send(CannotStart(processes.ErrorRecord.of(error)))
        self._on_exit(process, ended)

    async def finish(self) -> None:
        """Wait for the workers, then end their descendants and pass on their last output and results."""
        if self._live:
            await self._all_ended.wait()
        if self._watch:
            self._watch.close()
        if self._saves:
            while not self._killed.is_set() and self._saves.find():  # by a process that has outlived its worker
                await asyncio.sleep(_SAVE_POLL_SECONDS)
        elif not self._killed.is_set():
            # A worker may be a shell script, and then the process that saves the checkpoint is one of these strays.
            if self._stopped_at is None and not self._stopped_groups:
                self._kill_in(_STRAY_GRACE_SECONDS)
            await self._children.ask_strays_to_end(self._killed, self._stopped_groups)
        if self._kill_timer:
            self._kill_timer.cancel()
        await self._children.sweep()
        self._swept.set()
        for process in self._all:
            process.close()
            with contextlib.suppress(OSError, ValueError), open(process.result_file, "rb") as file:
                self._send(Result(process.worker.rank, json.loads(file.read(_RESULT_BYTES))))
        self._logs.close()
        self.remove_files()

    def forward(self, number: int, but: Collection[WorkerProcess] = ()) -> None:
        """Send a signal to every worker."""
        # A Python worker's children, such as data loaders, must stay alive while it saves. A shell passes no signal on,
        # so its whole group gets it.
        for process in self._live.difference(but):
            processes.send_signal(-process.pid if self._settings.mode == "program" else process.pid, number)

    def ask_to_save(self, number: int) -> None:
        """Send the workers a signal after which they may take until the time limit to exit."""
        self.forward(number)
        if self._settings.mode == "program":  # the shell may die of it, while the process behind it saves
            self._stopped_groups = {process.pid for process in self._live}

    def stop(self, number: int, by_user: bool = False) -> None:
        """Signal the workers once, and kill them after the shutdown timeout. `by_user` is true for a stop signal."""
        self.has_failed = True
        self._is_stopped_by_user |= by_user
        if self._killed.is_set():
            self.kill()
        elif self._stopped_at is None:
            self._stopped_at = self._loop.time()
            self._kill_in(self._settings.shutdown_timeout)
            if self._saves:  # a rehearsal gets no signal, to which a script may answer by saving
                return self._kill_between_saves()
            # torch would abort these in a minute, and a handler of SIGTERM could only wait for the dead GPU.
            aborted = {p for p in self._live if p.watchdog_error and processes.is_descendant(p.watchdog_pid)}
            for process in aborted:
                processes.send_signal(process.watchdog_pid, signal.SIGABRT)
            self.forward(number, aborted)
            if self._settings.mode == "program":
                self._stopped_groups = {process.pid for process in self._live}
        elif by_user:  # this undoes `abandon`: Slurm's signal may reach the coordinator first, and end it
            self._kill_in(self._stopped_at + self._settings.shutdown_timeout - self._loop.time())

    async def abandon(self) -> None:
        """Kill the workers within ABANDONED_SECONDS, after which a coordinator may start their ranks elsewhere.

        The shutdown timeout still holds after a stop signal, when the script may be saving a last checkpoint. It also
        holds for a rehearsal's unfinished save, which would leave one of the user's files half written.
        """
        self.stop(signal.SIGTERM)
        if self._kill_timer and not (self._is_stopped_by_user or self._saves):
            self._kill_in(min(ABANDONED_SECONDS, self._kill_timer.when() - self._loop.time()))
            await processes.first_of(self._swept.wait(), asyncio.sleep(2 * ABANDONED_SECONDS))

    def _kill_between_saves(self) -> None:
        if self._killed.is_set() or not self.freeze_and_find_saves():
            return self.kill()
        self.thaw()
        self._loop.call_later(_SAVE_POLL_SECONDS, self._kill_between_saves)

    def _kill_in(self, seconds: float) -> None:
        if self._kill_timer:
            self._kill_timer.cancel()
        self._kill_timer = self._loop.call_later(seconds, self.kill)

    def kill(self) -> None:
        self._killed.set()
        self._stopped_at = self._stopped_at or self._loop.time()
        self.freeze()
        for process in self._live:
            processes.send_signal(-process.pid, signal.SIGKILL)

    def freeze(self) -> None:
        """Stop the workers before a kill. One that saw a killed peer's socket close would run its `finally` blocks."""
        for process in self._live:
            processes.send_signal(-process.pid, signal.SIGSTOP)

    def freeze_and_find_saves(self) -> tuple[str, ...]:
        """Stop the workers where they are, and return the files that they are in the middle of saving."""
        self.freeze()
        return self._saves.find() if self._saves else ()

    def thaw(self) -> None:
        for process in self._live:
            processes.send_signal(-process.pid, signal.SIGCONT)

    def _report(self, since: float) -> None:
        if not self._live:
            return
        watching = self._node_plan.watching
        ranks = self._watch.take_progress() if self._watch else ()
        # Workers that wait for a slow reader of their output are not hung.
        blocked = any(window.full for window in self._logs.output.windows.values())
        printed = blocked or any(s.last_heard >= since for process in self._all for s in process.streams.values())
        suspended = all(process.is_stopped for process in self._live)
        self._send(Report(printed, suspended, ranks))
        self._loop.call_later(watching.report_seconds, self._report, self._loop.time())

    def _on_event(self, process: WorkerProcess, event: agent_pipe.Event) -> None:
        rank = process.worker.rank
        match event:
            case agent_pipe.ImportingTorch():
                self._send(WorkerEvent(rank, "loaded"))
            case agent_pipe.Done():
                self._send(WorkerEvent(rank, "done"))
            case agent_pipe.Progressed(fraction):
                self._send(WorkerEvent(rank, "progress", fraction))
            case agent_pipe.Ticked(number, seconds):
                self._send(Tick(rank, number, seconds))
            case agent_pipe.WouldWrite(what):
                self._send(AboutToWrite(rank, what))
            case agent_pipe.UsesTorch(pid):
                self._on_torch(f"{process.notify_file}.python-{pid}")
            case agent_pipe.CreatesGroup():
                self._send_once(WorkerEvent(rank, "group"))
                if event.server and (seconds := self._node_plan.watching.report_seconds):
                    self.watch.follow(process, event, seconds, self._settings.gpu_timing)
            case agent_pipe.Raised() if self._watch:  # its clean-up may yet abort the calls that it waited in
                self._states_at_raise[rank] = self._watch.last_state(rank)
            case agent_pipe.NeedsStore():
                self._send_once(WorkerEvent(rank, "store"))
            case agent_pipe.ImportedMpi():
                self._send_once(WorkerEvent(rank, "mpi"))
            case agent_pipe.ImportedAccelerate():
                self._send_once(WorkerEvent(rank, "accelerate"))
            case agent_pipe.StartedLauncher(launcher, advice):
                self._send(Nested(rank, launcher, advice))
            case agent_pipe.NotesImports() if self._standbys and self._node_plan.has_restart_left:
                if process.live_python() == process.pid and self._stopped_at is None:
                    self._standbys.keep(process.worker, self._invocations[process])
            case agent_pipe.WarmStartFailed(reason) if self._standbys:
                self._standbys.obstacle = f"the last warm start failed, as {reason}"
            case agent_pipe.Dying():
                process.raised_at = process.raised_at or self._loop.time()
                grace = self._settings.shutdown_timeout * _DYING_SHARE
                self._loop.call_later(grace, self._report_if_alive, process, process.live_python())

    def _send_once(self, event: WorkerEvent) -> None:
        """Send only this node's first event of a kind, since all its workers will say the same."""
        if event.kind not in self._said:
            self._said.add(event.kind)
            self._send(event)

    def _report_if_alive(self, process: WorkerProcess, python: int | None) -> None:
        if python and process in self._live and process.live_python() == python:
            self._send(WorkerEvent(process.worker.rank, "dying"))

    def _on_exit(self, process: WorkerProcess, ended: asyncio.Future[int]) -> None:
        status, now = ended.result(), self._loop.time()
        process.listen()
        text, recorded = "", None
        if status:
            self.has_failed = True
            process.streams[STDERR].catch_up()
            recorded = last_error.recorded_error(self._logs.error_file(process.worker))
            text = recorded or last_error.final_error(bytes(process.streams[STDERR].tail), process.exception)
            if process.watchdog_error:
                text = f"{process.watchdog_error}\n{text}" if process.raised_at else process.watchdog_error
        began = process.raised_at or now
        raised = bool(process.raised_at or recorded) and began <= (self._stopped_at or now)
        out_of_memory = bool(status) and last_error.oom_kills() > self._oom_kills
        stopped = self._stopped_at is not None and not process.watchdog_error
        rank, state = process.worker.rank, None
        if status and self._watch:
            state = self._states_at_raise.get(rank) or self._watch.last_state(rank)
        self._send(Exited(rank, status, began, text, raised, stopped, out_of_memory, now, state))
        self._live.discard(process)
        if not self._live:
            self._all_ended.set()
