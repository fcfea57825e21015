"""The standby: a second Python for each rank, which waits to become its worker under --warm-restart.

It is started with the worker's own command, and stays in sitecustomize until the agent gives it the next attempt's
variables. Meanwhile it preloads the modules of which the worker leaves a note. Python then runs the script as usual.

It sends its agent the events of a standby in agent_pipe.py, and receives the name of a file that holds the variables.
The agent's side is launch/agent/standby_pool.py.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.util
import marshal
import os
import select
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from .. import agent_pipe
from .hidden_modules import HiddenModules
from .import_conditions import VETTED, changes, set_variables, top_of
from .preload import Preload

_NOT_FINISHED = "its standby had not finished importing"
_POLL_SECONDS = 0.25
_SLICE_SECONDS = 0.05
_YIELD = 1  # seconds of pause for each second that the standby has had to wait for a CPU


class Standby:
    def __init__(self, line: int, notes_file: str, most_preloads: int, unsteady: list[str], named: list[str]) -> None:
        """Prepare a standby. `line` is the socket to the agent, and `named` are the modules of --preload."""
        self._line, self._notes_file, self._most_preloads = line, notes_file, most_preloads
        self._unsteady, self._named = unsteady, named
        os.set_inheritable(line, False)
        self._preloads: list[Preload] = []
        self._shortfall = ""  # why some modules are left to the script
        self._paused_at, self._waited = time.monotonic(), _seconds_without_cpu()

    def wait_for_attempt(self) -> HiddenModules:
        """Preload modules until the next attempt begins, set that attempt's variables, and return the modules.

        If this process cannot become the worker, it exits instead.
        """
        try:
            variables, path = dict(os.environ), list(sys.path)
            if not faulthandler.is_enabled():
                faulthandler.enable(2)  # as in a worker, before any library sets handlers of its own
            with _in_background():
                self._follow()
            if not (file := os.read(self._line, 65536)):
                os._exit(0)
            with open(file, "rb") as opened:
                new = marshal.load(opened)
            self._check()
            set_variables(changes(os.environ, variables))
            set_variables(new)
            sys.path[:] = path
            hidden = HiddenModules(self._preloads)
            self._tell(agent_pipe.BecameWorker(self._shortfall))
            os.close(self._line)
            return hidden
        except BaseException as error:  # `site` would print it and run the script
            self._decline(f"its standby failed: {error!r}")

    def _tell(self, event: agent_pipe.Event) -> None:
        os.write(self._line, event.line())

    def _decline(self, reason: str) -> NoReturn:
        self._leave(agent_pipe.CannotBecomeWorker(reason))

    def _leave(self, event: agent_pipe.Event) -> NoReturn:
        try:
            self._tell(event)
        finally:
            os._exit(1)

    def _is_called(self, within: float = 0) -> bool:
        poll = select.poll()
        poll.register(self._line, select.POLLIN)
        return bool(poll.poll(within * 1000))

    def _follow(self) -> None:
        """Preload what the worker has imported, in its order, until the agent calls."""
        for name in self._named:
            if not importlib.util.find_spec(top_of(name)):
                self._tell(agent_pipe.ModuleMissing(name))
        waiting: list[dict[str, Any]] = []
        told = 0
        try:
            notes = open(self._notes_file, "rb")  # noqa: SIM115
        except FileNotFoundError:  # the attempt has ended already, and its files are gone
            self._shortfall = _NOT_FINISHED
            return
        with notes:
            while True:
                waiting += _new_notes(notes)
                if self._is_called():
                    break
                if not waiting or self._shortfall or len(self._preloads) == self._most_preloads:
                    if told != (told := len(self._preloads)):
                        self._tell(agent_pipe.Preloaded(", ".join(preload.name for preload in self._preloads)))
                    self._is_called(_POLL_SECONDS)
                elif (note := waiting.pop(0))["obstacle"]:
                    self._shortfall = note["obstacle"]
                    self._tell(agent_pipe.StoppedPreloading(self._shortfall))
                else:
                    self._preloads.append(Preload(note, self._unsteady, self._refuse, self._pause))
        if waiting:  # the script imports the rest itself, which is no slower
            self._shortfall = self._shortfall or _NOT_FINISHED
        elif unused := [name for name in self._named if name not in sys.modules]:
            self._shortfall = self._shortfall or f"--preload names {unused[0]}, which the script has not imported"

    def _refuse(self, reason: str) -> NoReturn:
        self._leave(agent_pipe.ImportRefused(len(self._preloads), reason))

    def _pause(self) -> None:
        """Give way to the job. A nice value or SCHED_IDLE would do that too, but only root can take them back."""
        if time.monotonic() - self._paused_at > _SLICE_SECONDS:
            self._is_called(_YIELD * (_seconds_without_cpu() - self._waited))
            self._paused_at, self._waited = time.monotonic(), _seconds_without_cpu()

    def _check(self) -> None:
        """Exit unless something was preloaded, and the same imports would load the same files now."""
        if not self._preloads:
            self._decline(self._shortfall or f"the script has imported none of {', '.join(VETTED)}")
        importlib.invalidate_caches()
        for preload in self._preloads:
            if path := preload.changed_file():
                self._decline(f"{path} has changed")
            if objection := preload.objection(preload.note):
                self._decline(objection)


def _new_notes(log: Any) -> Iterator[dict[str, Any]]:
    while True:
        position = log.tell()
        try:
            yield marshal.load(log)
        except EOFError:
            log.seek(position)
            return


def _seconds_without_cpu() -> float:
    with contextlib.suppress(OSError), open("/proc/self/schedstat", "rb") as file:
        return int(file.read().split()[1]) / 1e9
    return 0


@contextlib.contextmanager
def _in_background() -> Iterator[None]:
    """Run without preempting other processes, and as the first to be killed if memory runs out.

    Both settings can be undone without root.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(_schedule_normally)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "rb") as file:
            score = file.read()
            _set_oom_score(b"1000")
            undo.callback(_set_oom_score, score)
        yield


def _schedule_normally() -> None:
    for thread in os.listdir("/proc/self/task"):  # libraries start thread pools when they are imported
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))


def _set_oom_score(score: bytes) -> None:
    with open("/proc/self/oom_score_adj", "wb") as file:
        file.write(score)
