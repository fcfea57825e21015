"""The agent: one per node. It probes, starts and stops workers when the coordinator says so."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import signal
import socket
import time
from collections.abc import Awaitable, Coroutine
from typing import TYPE_CHECKING, Any, Literal

from autolaunch import console
from autolaunch.errors import AutolaunchError, ClusterError
from autolaunch.formats.records import read_record
from autolaunch.launch import network, processes, signals
from autolaunch.launch.agent.broadcast_input import BroadcastInput, is_broadcast
from autolaunch.launch.agent.environ import holds_store_from_start
from autolaunch.launch.agent.identity import AgentIdentity
from autolaunch.launch.agent.node_probe import examine_node, gpu_vendors, read_loads, read_symptoms
from autolaunch.launch.agent.worker_group import WorkerGroup, start_error
from autolaunch.launch.directories import log_directory
from autolaunch.launch.outcome import Outcome, outcome_of
from autolaunch.launch.output.node_output import NodeOutput
from autolaunch.launch.processes import ErrorRecord
from autolaunch.launch.protocol import handshake, messages
from autolaunch.launch.protocol.connection import Closed, ControlConnection, Reply
from autolaunch.launch.settings import ABANDONED_SECONDS, STDERR, Settings
from autolaunch.launch.summary import record_own_ending, write_error_file

if TYPE_CHECKING:
    from autolaunch.launch.agent.standby_pool import StandbyPool
    from autolaunch.launch.agent.store import Store
    from autolaunch.launch.container.apptainer import ApptainerContainer

_PROBE_SECONDS = 120  # NVML takes seconds for each GPU where persistence mode is off
_SYMPTOMS_SECONDS = 4  # less than the coordinator waits


class Agent:
    def __init__(self, settings: Settings, identity: AgentIdentity) -> None:
        self._settings, self._identity = settings, identity
        self._name, self._began = identity.name, time.time()
        self._children = processes.Children()
        self._output = NodeOutput(identity.name)
        self._connection: ControlConnection | None = None
        self._answering = contextlib.ExitStack()
        self._node_plan: messages.StartWorkers | None = None
        self._baseline: Any = None
        self._store: Store | None = None
        self._container: ApptainerContainer | None = None
        self._input: BroadcastInput | None = None
        self._group: WorkerGroup | None = None
        self._standbys: StandbyPool | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._stop_signal: int | None = None
        self._abandoned: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._log_home: str | None = None

    async def run(self, control: socket.socket | None, lifeline: int | None) -> int:
        """Serve the coordinator until the job ends, and return the exit status.

        `control` is the socket to the coordinator, if that forked this agent. `lifeline` is the pipe from the guard, if
        that did.
        """
        signals.listen(self._settings, lambda number: self._on_signal(number, "agent"))
        if lifeline is not None:
            asyncio.get_running_loop().add_reader(lifeline, self._on_lifeline, lifeline)
        try:
            return await self._serve_until_abandoned(control)
        except AutolaunchError as error:
            if not (self._stop_signal and self._connection):
                console.error(f"{self._name}: {error}")
            return self._end_alone(outcome_of(error))
        finally:
            await self._leave()

    async def _serve_until_abandoned(self, control: socket.socket | None) -> int:
        serving = asyncio.ensure_future(self._serve(control))
        try:
            either: list[asyncio.Future[Any]] = [serving, self._abandoned]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                return serving.result()
            if self._stop_signal and not self._connection:
                return self._end_alone(Outcome(0))
            raise ClusterError(self._abandoned.result())
        finally:
            serving.cancel()
            if self._connection:
                self._connection.close()
            self._output.on_coordinator_gone()
            # The workers end before anything is written, since a file system can hang and a restart will not wait.
            if self._group:
                await self._group.abandon()

    def _end_alone(self, outcome: Outcome) -> int:
        """Return the exit status when no coordinator has said how the job ended, and write the summary in its place."""
        if self._stop_signal:
            outcome = Outcome.of_signal(self._stop_signal)
        if self._identity.own_status:
            record_own_ending(self._log_directory, self._settings, self._began, outcome)
        return outcome.status

    async def _serve(self, control: socket.socket | None) -> int:
        identity = self._identity
        applicant = identity.applicant(self._settings)
        try:
            if control:
                connection = await ControlConnection.over(control)
                welcome = await handshake.introduce(connection, identity.invitation, applicant)
            else:
                connection, welcome = await handshake.join(identity.invitation, applicant)
            self._connection, self._name = connection, welcome.name
            if welcome.heartbeat:
                connection.keep_alive(welcome.heartbeat)
            while True:
                message, number = await connection.receive()
                if isinstance(message, messages.End):
                    break
                self._obey(connection, message, functools.partial(connection.send, number=number))
        except Closed as closed:
            raise ClusterError(f"lost the coordinator: {closed}") from None
        if identity.own_status:
            write_error_file(Outcome(message.status, message.text))
        if identity.own_log and message.text:
            self._output.writer.end_line()
            await self._output.writer.drain(failed=True)
            console.error(message.text)
        return message.status if identity.own_status else 0

    def _obey(self, connection: ControlConnection, message: messages.Message, reply: Reply) -> None:
        """Carry out one message of the coordinator's. Slow work runs in the background, so that reading goes on."""
        group = self._group
        match message:
            case messages.Written():
                self._output.on_written(message)
            case messages.ProbeNode():
                self._in_background(self._probe(reply, message))
            case messages.FindPorts(how_many, wanted):
                taken = wanted is not None and not network.is_free(wanted)
                reply(messages.Ports(tuple(network.free_ports(how_many)), taken))
            case messages.Listen() | messages.Dial():
                from autolaunch.launch.agent.reachability import take_part

                self._in_background(take_part(connection, message, reply, self._answering))
            case messages.Ping():
                reply(messages.Pong())
            case messages.StopListening():
                self._answering.close()
            case messages.StartWorkers() if not group:
                self._start(connection, message, reply)
            case messages.Warn(text) if self._identity.own_log:
                console.warn(text)
            case messages.InputIsFor(this_node) if self._input:
                self._input.on_answer(this_node)
            case messages.ReadStates() if group:
                self._in_background(_answer(reply, group.watch.read_states(message)))
            case messages.ReadStates():
                reply(messages.States(()))
            case messages.Profile() if group:
                self._in_background(_answer(reply, group.watch.read_profiles(message)))
            case messages.ReadLoads():
                self._in_background(self._read_loads(reply, message))
            case messages.ReadSymptoms():
                self._in_background(self._read_symptoms(reply, message))
            case messages.SignalWorkers(name, is_last) if group:
                (group.ask_to_save if is_last else group.forward)(signal.Signals[name])
            case messages.StopWorkers(name, by_user):
                if by_user:
                    console.stop_blocking()
                if group:
                    group.stop(signal.Signals[name], by_user)
            case messages.ServeStore() if self._node_plan:
                self._serve_store(reply, self._node_plan)
            case messages.RemoveFiles() if group:
                group.remove_files()
            case messages.EndAttempt() if self._store:
                self._store.close()
            case messages.Freeze():
                reply(messages.Frozen(group.freeze_and_find_saves() if group else ()))
            case messages.Thaw() if group:
                group.thaw()
            case messages.KillWorkers() if group:
                group.kill()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._abandon(f"the agent failed: {task.exception()!r}")

        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(done)

    async def _probe(self, reply: Reply, request: messages.ProbeNode) -> None:
        probing = self._children.call("the probe", lambda: examine_node(self._name, self._settings, request))
        try:
            probed = read_record(messages.Probed, await asyncio.wait_for(probing, _PROBE_SECONDS))
            self._baseline = probed.baseline
            if self._settings.container and self._name not in request.excluded:
                probed = probed._replace(notes=(*probed.notes, *await self._start_container(probed, request)))
            reply(probed._replace(baseline=None))
        except asyncio.TimeoutError:
            stuck = ClusterError(
                f"the probe got no answer in {_PROBE_SECONDS} s", "See whether nvidia-smi or amd-smi hangs too."
            )
            reply(messages.Probed(error=ErrorRecord.of(stuck)))
        except AutolaunchError as error:
            reply(messages.Probed(error=ErrorRecord.of(error)))

    async def _start_container(self, probed: messages.Probed, request: messages.ProbeNode) -> list[str]:
        """Start the node's container unless it runs already, and return the notes for the user."""
        assert self._settings.container
        if self._settings.container.is_only_shown or (self._container and self._container.is_running):
            return []
        if self._settings.uses_pyxis:  # this agent is in it
            from autolaunch.launch.container.pyxis_node import describe

            return [describe(self._settings)]
        from autolaunch.launch.container.apptainer import ApptainerContainer

        self._container = self._container or ApptainerContainer(self._settings, self._children)
        self._children.spawn = self._container.spawn
        self._settings, notes = await self._container.start(gpu_vendors(probed), request.check_command)
        return notes

    async def _read_symptoms(self, reply: Reply, request: messages.ReadSymptoms) -> None:
        signs = messages.HardwareSymptoms(())
        with contextlib.suppress(AutolaunchError, asyncio.TimeoutError, OSError):
            if self._baseline:
                reading = self._children.call("NVML", lambda: read_symptoms(request, self._baseline))
                signs = read_record(messages.HardwareSymptoms, await asyncio.wait_for(reading, _SYMPTOMS_SECONDS))
        reply(signs)

    async def _read_loads(self, reply: Reply, request: messages.ReadLoads) -> None:
        loads = messages.GpuLoads(())
        with contextlib.suppress(AutolaunchError, asyncio.TimeoutError, OSError):
            if self._baseline:
                reading = self._children.call("NVML", lambda: read_loads(request, self._baseline))
                seconds = request.seconds + _SYMPTOMS_SECONDS
                loads = read_record(messages.GpuLoads, await asyncio.wait_for(reading, seconds))
        reply(loads)

    def _start(self, connection: ControlConnection, node_plan: messages.StartWorkers, reply: Reply) -> None:
        self._node_plan, settings = node_plan, node_plan.policy.apply(self._settings)
        relays = self._identity.relays_output or node_plan.policy.is_rehearsal
        self._output.connect(connection.send, relays)
        if not self._input and is_broadcast():
            self._input = BroadcastInput(lambda start, end: connection.send(messages.InputCame(start, end)))
            self._output.on_prompt = lambda rank: connection.send(messages.Prompted(rank))
        try:
            logs = self._log_directory() if settings.keeps_logs else None
            standbys = self._standbys_for(node_plan) if settings.warm_restart else None
            if holds_store_from_start(settings) and not node_plan.node_rank:
                self._serve_store(reply, node_plan)
            self._group = WorkerGroup(
                settings, node_plan, self._children, reply, self._output, logs, standbys, self._prepare_store
            )
            self._group.start()
        except (AutolaunchError, OSError) as error:
            cause = start_error(error, "workers", self._name) if isinstance(error, OSError) else error
            reply(messages.CannotStart(ErrorRecord.of(cause)))
        self._in_background(self._finish_attempt(reply))

    def _standbys_for(self, node_plan: messages.StartWorkers) -> StandbyPool:
        if not self._standbys:
            from autolaunch.launch.agent.standby_pool import StandbyPool

            self._standbys = StandbyPool(self._settings, self._children)
            if self._standbys.obstacle and not node_plan.attempt and not node_plan.node_rank:
                console.warn(f"restarts will be cold: {self._standbys.obstacle}")
        return self._standbys

    def _log_directory(self) -> str:
        settings = self._settings
        if settings.log_home and settings.log_home[0] == self._identity.name:
            return settings.log_home[1]
        self._log_home = self._log_home or log_directory(self._name, settings, strict=False)
        return self._log_home

    def _get_store(self) -> Store:
        from autolaunch.launch.agent.store import Store

        self._store = self._store or Store(self._settings, self._children)
        return self._store

    def _prepare_store(self, description: str) -> None:
        """Have the store's process import torch while the workers do. A lone worker will probably not need it."""
        from autolaunch.launch.agent.store import Python

        if python := Python.described_in(description):
            store = self._get_store()
            store.python = python
            if self._node_plan and self._node_plan.world_size > 1:
                store.prepare()

    def _serve_store(self, reply: Reply, node_plan: messages.StartWorkers) -> None:
        def fail(error: ClusterError) -> None:
            reply(messages.CannotStart(ErrorRecord.of(error)))

        try:
            processes.require_connections(node_plan.world_size, self._name)
            # If the port is taken, the script has put a server of its own there.
            if listener := network.listen(node_plan.store_host, [node_plan.master_port]):
                self._get_store().serve(listener, fail)
        except ClusterError as error:
            fail(error)

    async def _finish_attempt(self, reply: Reply) -> None:
        if group := self._group:
            # Our own messages queue up with the output. Waiting for a stalled reader would stop the timers that kill.
            with console.diverted(lambda data: self._output.writer.write(STDERR, None, data, lambda: None)):
                await group.finish()
        self._group = None
        await self._output.writer.drain(failed=not group or group.has_failed)
        reply(messages.Finished(self._log_home))

    def _on_lifeline(self, lifeline: int) -> None:
        numbers = os.read(lifeline, 64)
        for number in numbers:
            self._on_signal(number, "guard")
        if not numbers:
            asyncio.get_running_loop().remove_reader(lifeline)
            self._abandon("its launcher was killed")

    def _on_signal(self, number: int, receiver: Literal["agent", "guard"]) -> None:
        if self._connection:
            self._connection.send(messages.Signalled(signal.Signals(number).name, receiver))
        if signals.ends_job(number):
            # Act now: under Slurm the coordinator may not outlive the batch shell.
            self._stop_signal = self._stop_signal or number
            console.stop_blocking()
            if self._group:
                self._group.stop(number, by_user=True)
            elif not self._connection:
                self._abandon("it was stopped")

    def _abandon(self, reason: str) -> None:
        if not self._abandoned.done():
            self._abandoned.set_result(reason)

    async def _leave(self) -> None:
        if self._standbys:
            await self._standbys.close()
        while self._group and self._tasks:
            await asyncio.wait(self._tasks, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        if self._store:
            self._store.end()
        if self._container:
            await self._container.close()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._output.writer.drain(), ABANDONED_SECONDS)


async def _answer(reply: Reply, answer: Awaitable[messages.Message]) -> None:
    reply(await answer)


def fork_agent(settings: Settings, identity: AgentIdentity, control: socket.socket | None, lifeline: int | None) -> int:
    """Start an agent as a child, and return its pid. If either process is killed, the other ends the workers."""

    async def serve() -> int:
        return await Agent(settings, identity).run(control, lifeline)

    def body() -> int:
        os.setsid()  # a signal to the launcher's process group must not kill both
        processes.adopt_orphans()
        return asyncio.new_event_loop().run_until_complete(serve())

    return processes.fork(body, keep=[fd for fd in (control.fileno() if control else None, lifeline) if fd is not None])
