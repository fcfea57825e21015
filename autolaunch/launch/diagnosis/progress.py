"""How an attempt is getting on, from the agents' reports. Its clock stands still while the job is suspended."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from autolaunch.formats.layout import Layout
from autolaunch.launch.diagnosis.slow_ranks import SlowRanks
from autolaunch.launch.diagnosis.stacks import Stack
from autolaunch.launch.protocol.messages import Report

_REPORTS_PER_SECOND = 200  # from all nodes, which takes a few percent of a core
_REPORTS_PER_TIMEOUT = 8
_RATE_TICKS = 30


class ProgressView(NamedTuple):
    collectives: Mapping[int, int]  # by rank; absent where it is unknown
    collectives_per_second: float | None  # of the median rank, lately
    slow: Sequence[int]
    hung: Sequence[int]
    is_hung: bool  # also when no rank is to blame
    findings: Sequence[str]
    stacks: Mapping[int, Stack]


def report_seconds(nodes: int, hang_timeout: float | None) -> float:
    seconds = max(1, nodes / _REPORTS_PER_SECOND)
    return min(seconds, hang_timeout / _REPORTS_PER_TIMEOUT) if hang_timeout else seconds


class Progress:
    def __init__(self, world_size: int, layout: Layout | None, interval: float, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.interval, self.now = interval, 0.0
        self.collectives: dict[int, int] = {}
        self.slow = SlowRanks(world_size, layout)
        self._live = set(range(world_size))
        self._active_at: dict[int, float] = {}  # when each watched rank last began a collective or was seen to move
        self._moved: set[int] = set()  # since the last progress
        self._progress_at = 0.0
        self._heard = self._counted = False
        self._ticked_at = self._clock()
        self._medians: collections.deque[tuple[float, int]] = collections.deque(maxlen=_RATE_TICKS)

    def on_report(self, report: Report) -> None:
        self._heard |= not report.suspended
        if report.printed:
            self._on_progress()
        for rank, collectives, seconds, waiting, measure in report.ranks:
            if collectives != self.collectives.get(rank) or rank not in self._active_at:
                self._active_at[rank] = self.now
            if collectives is None:
                self.collectives.pop(rank, None)
            else:
                if collectives != self.collectives.get(rank, 0):
                    self._counted = True
                    self._on_progress()
                self.collectives[rank] = collectives
            self.slow.add(rank, seconds, waiting, measure)

    def on_move(self, rank: int) -> None:
        if rank in self._active_at:
            self._active_at[rank] = self.now
        self._moved.add(rank)
        if len(self._moved) > len(self._live) / 2:
            self._on_progress()

    def on_exit(self, rank: int) -> None:
        self._live.discard(rank)
        self._on_progress()

    def _on_progress(self) -> None:
        self._progress_at = self.now
        self._moved.clear()

    def tick(self) -> None:
        """Account for another `interval`. Time counts only if this process ran, and some node's workers did."""
        before, self._ticked_at = self._ticked_at, self._clock()
        if self._heard:
            self.now += min(self._ticked_at - before, 2 * self.interval)
        if self.collectives:
            self._medians.append((self.now, sorted(self.collectives.values())[len(self.collectives) // 2]))
        self.slow.tick(self.now, self._counted)
        self._heard = self._counted = False

    @property
    def idle_seconds(self) -> float:
        """The time since any output, exit or collective, or since most ranks' main threads were seen to move."""
        return self.now - self._progress_at

    @property
    def rate(self) -> float | None:
        if len(self._medians) < 2 or self._medians[-1][0] == self._medians[0][0]:
            return None
        (began, first), (ended, last) = self._medians[0], self._medians[-1]
        return max(last - first, 0) / (ended - began)

    def stalled(self, seconds: float) -> Collection[int]:
        """Return the watched ranks that have neither begun a collective nor been seen to move for so long."""
        return {rank for rank, at in self._active_at.items() if self.now - at >= seconds and rank in self._live}
