"""Answers the coordinator's questions about one attempt's workers on this node."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Collection, Coroutine
from typing import Any

from autolaunch.errors import AutolaunchError
from autolaunch.formats.records import MALFORMED, read_record
from autolaunch.inject.agent_pipe import CreatesGroup
from autolaunch.launch import processes
from autolaunch.launch.agent.watching import examination
from autolaunch.launch.agent.watching.examination import Target
from autolaunch.launch.agent.watching.rank_watch import RankWatch
from autolaunch.launch.agent.watching.torch_server import FRAMES_SECONDS
from autolaunch.launch.agent.worker_process import WorkerProcess
from autolaunch.launch.protocol.messages import Profile, Profiles, RankProgress, RankState, ReadStates, States

_EXAMINATION_SECONDS = 8  # less than the coordinator waits
_SIGNAL_SECONDS = 0.4  # faulthandler does not mark the end of a stack
_UNANSWERED = (AutolaunchError, asyncio.TimeoutError, OSError, *MALFORMED)  # watching must never end the job
_GATHER_SECONDS = 1  # for the node's other ranks to come to a standstill too


class NodeWatch:
    def __init__(self, live: Collection[WorkerProcess], children: processes.Children) -> None:
        """Watch the workers in `live`, a set that the caller keeps up to date."""
        self._live, self._children = live, children
        self._ranks: dict[int, RankWatch] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._still: set[int] = set()

    def follow(self, process: WorkerProcess, event: CreatesGroup, report_seconds: float, is_timed: bool) -> None:
        """Start to read the server that a worker, or a trainer below it, has started."""
        rank, server = process.worker.rank, os.path.join(os.path.dirname(process.notify_file), event.server)
        if rank not in self._ranks or not os.path.exists(f"/proc/{self._ranks[rank].pid}"):
            self._ranks[rank] = RankWatch(rank, event.pid, server, event.is_rocm, is_timed)
            self._in_background(self._follow(self._ranks[rank], report_seconds))

    async def _follow(self, watch: RankWatch, seconds: float) -> None:
        def on_standstill() -> None:
            if not self._still:
                self._in_background(self._examine_still_ranks())
            self._still.add(watch.rank)

        await watch.follow(seconds, on_standstill)

    async def _examine_still_ranks(self) -> None:
        """Keep the evidence now, because torch's timeout may abort the ranks before anyone asks for it."""
        await asyncio.sleep(_GATHER_SECONDS)
        ranks, self._still = self._still, set()
        await self._examine(ReadStates(False, calls=True, is_early=True), ranks)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def take_progress(self) -> tuple[RankProgress, ...]:
        ranks = (self._ranks.get(process.worker.rank) for process in self._live)
        return tuple(watch.take_progress() for watch in ranks if watch)

    def last_state(self, rank: int) -> RankState:
        return self._ranks[rank].last_state() if rank in self._ranks else RankState(rank)

    def _targets(self, ranks: Collection[int]) -> list[Target]:
        targets = []
        for process in self._live:
            rank, watch = process.worker.rank, self._ranks.get(process.worker.rank)
            if rank in ranks and watch and os.path.exists(f"/proc/{watch.pid}"):
                is_deaf = processes.is_stopped(watch.pid)
                targets.append(Target(rank, watch.pid, watch.server, {} if is_deaf else watch.handlers))
            elif rank in ranks:
                targets.append(Target(rank, process.live_python() or process.pid))
        return targets

    async def _examine(self, question: ReadStates, ranks: Collection[int]) -> dict[int, RankState]:
        targets = self._targets(ranks)
        states = {target.rank: RankState(target.rank) for target in targets}
        before = {rank: watch.collectives for rank, watch in self._ranks.items()}
        with contextlib.suppress(*_UNANSWERED):
            asking = self._children.call("py-spy", lambda: examination.examine(targets, question))
            seconds = _EXAMINATION_SECONDS + FRAMES_SECONDS * bool(question.lines)
            found = read_record(States, await asyncio.wait_for(asking, seconds))
            states |= {state.rank: state for state in found.ranks}
        for rank, pid, _, _ in targets:
            states[rank] = state = states[rank]._replace(stopped=processes.is_stopped(pid))
            if state.is_recorded and (watch := self._ranks[rank]).collectives == before[rank]:
                has_lines = watch.examined and any(call.line for call in watch.examined.calls)
                watch.examined = watch.examined if has_lines else state
        return states

    async def read_states(self, question: ReadStates) -> States:
        states = await self._examine(question, question.lines or [process.worker.rank for process in self._live])
        unread = [p for p in self._live if (state := states.get(p.worker.rank)) and not (state.stack or state.stopped)]
        # The signal is the last resort, because it cuts a sleep in C short.
        unread = [process for process in unread if question.may_signal and not process.has_ended_script]
        if signalled := [process for process in unread if process.signal_for_stack()]:
            await asyncio.sleep(_SIGNAL_SECONDS)
            for process in signalled:
                states[process.worker.rank] = states[process.worker.rank]._replace(stack=tuple(process.signalled_stack))
        exiting = {process.worker.rank for process in self._live if process.has_ended_script}
        return States(tuple(states[rank]._replace(is_exiting=rank in exiting) for rank in sorted(states)))

    async def read_profiles(self, question: Profile) -> Profiles:
        targets = self._targets(question.ranks)
        with contextlib.suppress(*_UNANSWERED):
            asking = self._children.call("py-spy", lambda: examination.profile(targets, question.seconds))
            return read_record(Profiles, await asyncio.wait_for(asking, 2 * question.seconds + _EXAMINATION_SECONDS))
        return Profiles(())
