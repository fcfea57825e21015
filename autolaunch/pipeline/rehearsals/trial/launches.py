"""Runs one timed launch: starts a plan, follows its ticks, and stops it once there is nothing more to learn.

A tick is a worker's report that it has finished another step, or more collectives.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autolaunch import console
from autolaunch.formats.mapping import Plan, dump_rank_mapping
from autolaunch.formats.trial import Unit
from autolaunch.launch.coordinator.coordinator import Coordinator
from autolaunch.launch.protocol.messages import Tick
from autolaunch.pipeline.options import Options
from autolaunch.pipeline.rehearsals.trial import timing
from autolaunch.pipeline.rehearsals.trial.timing import Estimate
from autolaunch.workload.trace.learn import ENOUGH_CALLS

_COUNTING_SECONDS = 10  # how long a script without an optimizer is timed
_COUNTING_RANKS = 16  # only this many ranks count collectives, since each sends hundreds of ticks
_POLL_SECONDS, _POLL_SECONDS_PER_RANK = 0.05, 5e-5
_SPARE_SECONDS = 30  # a launch is hung if it is silent for twice the traced launch's time plus this
_STALL_SECONDS = 5  # a launch that ran out of time was hung if it was silent for three steps plus this


class Pace(NamedTuple):
    """How to time the script, as learned from the traced launch."""

    unit: Unit
    ranks: Sequence[int]  # those that are timed
    stride: int = 1  # calls of the optimizer in one step
    step_seconds: float | None = None  # in the default order, but with cold caches and the tracer's overhead


def read_pace(records: Mapping[int, Any]) -> Pace | None:
    """Read the pace from the records of inject/rehearsal/recorder.py.

    Returns None if the script neither stepped an optimizer nor communicated.
    """
    records = {rank: record for rank, record in sorted(records.items()) if isinstance(record, dict)}
    if stepping := {rank: record for rank, record in records.items() if record.get("ending") == "steps"}:
        seconds = max((record["seconds"] for record in stepping.values() if record["steps"]), default=None)
        return Pace("step", list(stepping), max(record["stride"] for record in stepping.values()), seconds)
    talking = [rank for rank, record in records.items() if record.get("flows")]
    return Pace("collective", talking[:: 1 + (len(talking) - 1) // _COUNTING_RANKS]) if talking else None


def has_run_long_enough(records: Mapping[int, Any]) -> bool:
    """Return whether a script whose trace was cut short by a write runs long enough before it to be timed."""
    found = [record for record in records.values() if isinstance(record, dict)]
    if any(record.get("has_optimizer") for record in found):
        return any(record.get("ending") == "steps" for record in found)
    return any(record.get("calls", 0) >= ENOUGH_CALLS for record in found)


class Timed(NamedTuple):
    estimate: Estimate | None
    remark: str = ""
    failed: bool = False
    out_of_time: bool = False
    lost_node: bool = False
    writes_too_early: bool = False  # it was ended before a write, with too few times for an estimate


class Timer:
    def __init__(self, coordinator: Coordinator, pace: Pace, first_seconds: float, options: Options) -> None:
        """Prepare to time launches. `first_seconds` is how long the traced launch took."""
        self._coordinator, self.pace = coordinator, pace
        self._counting_seconds = options.trace_seconds or _COUNTING_SECONDS
        self._hang_timeout = options.settings.hang_timeout or math.inf
        self._patience = 2 * first_seconds + _SPARE_SECONDS
        self._launches = 0
        self._moved_at = 0.0
        self._ending = ""

    def log(self, name: str) -> str:
        return self._coordinator.rehearsal_log(f"trial-{name}")

    async def time(self, name: str, made: Plan, best: Estimate | None, limit_seconds: float) -> Timed:
        """Launch the plan `made`, and time its steps. It is stopped early if it is clearly slower than `best`."""
        self._coordinator.save_mapping("trial", dump_rank_mapping(made))
        self._launches += 1
        self._moved_at, self._ending = time.monotonic(), ""
        pace = self.pace
        params: dict[str, Any] = {"counting_ranks": pace.ranks}
        if pace.unit == "step":
            stepless = sorted(set(range(len(made.workers))) - set(pace.ranks))
            params = {"steps": timing.STEPS, "stride": pace.stride, "stepless_ranks": stepless}
        result = await self._coordinator.rehearse(
            "trial",
            params,
            limit_seconds=limit_seconds,
            log=self.log(name),
            until=lambda ticks: self._follow(ticks, best),
        )
        if cause := result.outcome.cause if result.outcome.status else None:
            console.warn(f"{name} failed, and loses the trial: {result.outcome.text}\nAll its output: {self.log(name)}")
            remark = "failed: " + result.outcome.text.partition("\n")[0]
            return Timed(None, remark, failed=True, lost_node=cause.kind == "node")
        times, silence = self._times(result.ticks), time.monotonic() - self._moved_at
        if (prevented := result.prevented) and not self._ending:
            why = f"rank {prevented.rank} was about to {prevented.what}"
            console.note(f"Trial: the launch in the {name} order was ended early, as {why}.")
            if estimate := timing.estimate(times):
                return Timed(estimate, "ended before a write")
            return Timed(None, f"too few {pace.unit}s before a write", writes_too_early=True)
        if self._ending == "hung" or (result.timed_out and times and silence > 3 * max(times) + _STALL_SECONDS):
            remark = f"hung: no {pace.unit} in {silence:.0f} s"
            console.warn(f"{name} {remark}, and loses the trial.\nAll its output: {self.log(name)}")
            return Timed(None, remark, failed=True)
        if estimate := timing.estimate(times):
            return Timed(estimate, f"clearly slower, so timed for fewer {pace.unit}s" * (self._ending == "lost"))
        if result.timed_out:
            return Timed(None, "out of time", out_of_time=True)
        return Timed(None, f"it ended after too few {pace.unit}s")

    def _times(self, ticks: Mapping[int, Sequence[Tick]]) -> list[float]:
        read = timing.step_times if self.pace.unit == "step" else timing.collective_times
        return read([ticks.get(rank, ()) for rank in self.pace.ranks])

    async def _follow(self, ticks: Mapping[int, Sequence[Tick]], best: Estimate | None) -> None:
        """Watch a launch's ticks, and return once it has been timed, has clearly lost or has hung."""
        seen = 0
        while not self._ending:
            await asyncio.sleep(_POLL_SECONDS + _POLL_SECONDS_PER_RANK * len(self.pace.ranks))
            ranks = [ticks.get(rank, ()) for rank in self.pace.ranks]
            # Steps have progressed only if every rank has, but a collective may involve only some ranks.
            if (moves := (min if self.pace.unit == "step" else max)(map(len, ranks))) > seen:
                seen, self._moved_at = moves, time.monotonic()
            times, silence = self._times(ticks), time.monotonic() - self._moved_at
            done = self._share_done(ranks, times, silence)
            console.progress("trial", min(done, 0.99))
            if done >= 1 and times:
                self._ending = "done"
            elif best and done > 1 / 3 and timing.has_clearly_lost(times, best):
                self._ending = "lost"
            elif silence > self._patience or (times and silence > self._hang_timeout + max(times)):
                self._ending = "hung"

    def _share_done(self, ranks: Sequence[Sequence[Tick]], times: Sequence[float], silence: float) -> float:
        if self.pace.unit == "collective":
            steady = filter(None, map(timing.past_start_up, ranks))
            return max((ticks[-1].seconds - ticks[0].seconds for ticks in steady), default=0) / self._counting_seconds
        # A rank that steps more often than its peers has finished and waits to be killed, and they now wait for it.
        if len(times) >= timing.FEWEST_TIMES and max(map(len, ranks)) >= timing.STEPS and silence > 2 * max(times) + 1:
            return 1
        return min(map(len, ranks)) / timing.STEPS
