"""Finds ranks that the others keep waiting for.

Collectives make all ranks' steps equally long, so step times cannot tell. The slow rank is the one that waits least,
and what the others wait beyond that is what it costs. This needs no common clock.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from autolaunch.formats.layout import Layout
from autolaunch.launch.protocol.messages import WaitingMeasure

_WINDOW_SECONDS = 5
_WINDOW_STEPS = 2  # reports in which the job moved on; one long wait, as for a checkpoint, so stays in one window
_FEWEST_WINDOWS, _MOST_WINDOWS = 4, 12
LEAST_COST = 0.07  # of the job's time; a rank that is a fifth slower costs up to 0.17
_SAMPLES_PER_SECOND = 15  # the agent takes 20, but their uneven pauses make them worth fewer
# A hint is checked before anyone is named, so it may be weaker. Stale counters also hide up to half of a short delay.
_LEAST_HINT, _HINT_SAMPLES_PER_SECOND, _HINT_SIGMAS = 0.03, 4, 1.5


class SlowRanks:
    def __init__(self, world_size: int, layout: Layout | None) -> None:
        self._seconds, self._waiting = [0.0] * world_size, [0.0] * world_size
        self._steps, self._began = 0, 0.0
        # For each window, its length, the like ranks' usual share of waiting, and how much less each rank waited.
        self._windows: collections.deque[tuple[float, float, list[float]]] = collections.deque(maxlen=_MOST_WINDOWS)
        stages = layout.degrees.get("pp", 1) if layout else 1
        self.knows_stages = stages > 1
        self.compares_stages = 1 < stages == world_size
        self._alike: Sequence[Sequence[int]] = [range(world_size)]
        if layout and 1 < stages < world_size:
            self._alike = list(zip(*layout.groups("pp"), strict=True))
        # Of very many ranks, some look slow by chance.
        self._sigmas = 2.5 + math.sqrt(2 * math.log(max(world_size, 2)))
        self.costs: dict[int, float] = {}  # of those that are slow now, as a share of the job's time
        self.measure: WaitingMeasure = "blocked"

    def typical_peer(self, rank: int) -> int | None:
        """Return a rank that does the same work as `rank`, and is not slow."""
        peers = [peer for ranks in self._alike if rank in ranks for peer in ranks if peer not in self.costs]
        return peers[len(peers) // 2] if peers else None

    def add(self, rank: int, seconds: float, waiting: float, measure: WaitingMeasure = "blocked") -> None:
        if seconds and measure != self.measure:
            self.measure = measure
            self._windows.clear()
        self._seconds[rank] += seconds
        self._waiting[rank] += waiting

    def tick(self, now: float, job_moved: bool) -> None:
        self._steps += job_moved
        if self._steps >= _WINDOW_STEPS and now - self._began >= _WINDOW_SECONDS:
            self._close_window(now - self._began)
            self._steps, self._began = 0, now
            self._judge()

    def _close_window(self, seconds: float) -> None:
        gaps, usual = [0.0] * len(self._seconds), 0.0
        for ranks in self._alike:
            shares = {rank: self._waiting[rank] / self._seconds[rank] for rank in ranks if self._seconds[rank]}
            if len(shares) > 1:
                usual = sorted(shares.values())[len(shares) // 2]
                for rank, share in shares.items():
                    gaps[rank] = usual - share
        self._windows.append((seconds, usual, gaps))
        self._seconds, self._waiting = [0.0] * len(gaps), [0.0] * len(gaps)

    def _judge(self) -> None:
        """Work out which ranks are slow, and what each costs.

        The latest few windows reveal a large cost early, and it takes all windows to reveal a small one.
        """
        windows = list(self._windows)
        costs: dict[int, float] = {}
        spans = {_FEWEST_WINDOWS, 2 * _FEWEST_WINDOWS, len(windows)}
        for recent in (windows[-span:] for span in sorted(spans) if _FEWEST_WINDOWS <= span <= len(windows)):
            seconds = len(recent) * min(window[0] for window in recent)
            usual = sum(window[1] for window in recent) / len(recent)
            if self.measure == "queued":
                floor, sigmas, samples = _LEAST_HINT, _HINT_SIGMAS, seconds * _HINT_SAMPLES_PER_SECOND
                usual = min(max(usual, 0.03), 0.97)
            else:
                floor, sigmas, samples = LEAST_COST, self._sigmas, seconds * _SAMPLES_PER_SECOND
                usual = min(max(usual, 0.1), 0.9)
            least = max(floor, sigmas * math.sqrt(2 * usual * (1 - usual) / samples))
            for rank, gaps in enumerate(zip(*(window[2] for window in recent), strict=True)):
                needed = floor / 2 if rank in self.costs else least
                if (mean := sum(gaps) / len(gaps)) >= needed and sorted(gaps)[len(gaps) // 4] >= needed / 2:
                    costs.setdefault(rank, mean)
        self.costs = costs
