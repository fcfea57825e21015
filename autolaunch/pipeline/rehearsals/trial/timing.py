"""Turns the ticks of inject/rehearsal/step_timer.py into the time of one step, and compares two placements."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import Literal, NamedTuple

from autolaunch.launch.protocol.messages import Tick

WARM_UP_STEPS = 2  # as in a trace: parameter broadcasts and compiling, then DDP's bucket rebuild
STEPS = WARM_UP_STEPS + 10
FEWEST_TIMES = 3
LEAST_GAIN = 0.02
WORTHWHILE_GAIN = 0.1  # a trial that could have missed a gain of this size is inconclusive
CLEAR_FACTOR = 1.5  # one launch of each may settle a difference of this factor
_UNSETTLED = 1.25  # an early step that is this much slower than the late ones is still warming up
_STALL = 3  # a late step that takes this many times the usual says nothing about the noise
_WARM_UP_SIGMAS, _OUTLIER_SIGMAS = 3, 4  # how far beyond the other steps' spread a step must be to be left out
_BATCHES = 6  # of collectives
_FEWEST_COLLECTIVES = 2 * _BATCHES
_STUDENT_T = {2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36}  # for 95%, by degrees of freedom


class Estimate(NamedTuple):
    seconds: float
    uncertainty: float = 0
    launches: int = 1
    warm_up: int = 0  # how many of the first times were left out

    @property
    def low(self) -> float:
        return self.seconds - self.uncertainty

    @property
    def high(self) -> float:
        return self.seconds + self.uncertainty


def step_times(ranks: Sequence[Sequence[Tick]]) -> list[float]:
    """Return the step times of the slowest rank, which sets the job's pace.

    Clocks of different ranks are never mixed.
    """
    steps = min(STEPS, *map(len, ranks))
    if steps <= WARM_UP_STEPS:
        return []
    timed = [ticks[WARM_UP_STEPS - 1 : steps] for ticks in ranks]
    slowest = max(timed, key=lambda ticks: ticks[-1].seconds - ticks[0].seconds)
    return [after.seconds - before.seconds for before, after in itertools.pairwise(slowest)]


def collective_times(ranks: Sequence[Sequence[Tick]]) -> list[float]:
    """Return the average rank's seconds per collective, for each of several successive batches of equal size."""
    rates = [batches for ticks in ranks if (batches := _rates(past_start_up(ticks)))]
    return [len(ranks) / sum(batch) for batch in zip(*rates, strict=True)]


def past_start_up(ticks: Sequence[Tick]) -> Sequence[Tick]:
    """Drop the ticks of the first quarter of the collectives.

    If a shell script runs several programs, the count begins anew in each, and only the last is used.
    """
    restarts = [i for i in range(1, len(ticks)) if ticks[i].number <= ticks[i - 1].number]
    ticks = ticks[max(restarts, default=0) :]
    return [tick for tick in ticks if tick.number >= ticks[-1].number / 4]


def _rates(ticks: Sequence[Tick]) -> list[float]:
    if len(ticks) <= FEWEST_TIMES or ticks[-1].number - ticks[0].number < _FEWEST_COLLECTIVES:
        return []
    size = (ticks[-1].number - ticks[0].number) / _BATCHES

    def reached(number: float) -> float:
        position = bisect.bisect(ticks, number, hi=len(ticks) - 1, key=lambda tick: tick.number)
        before, after = ticks[position - 1], ticks[position]
        share = (number - before.number) / (after.number - before.number)
        return before.seconds + share * (after.seconds - before.seconds)

    ends = [reached(ticks[0].number + batch * size) for batch in range(_BATCHES + 1)]
    return [size / (after - before) for before, after in itertools.pairwise(ends)]


def estimate(times: Sequence[float]) -> Estimate | None:
    """Estimate the time of a step, or return None if there are too few times.

    It is a mean, since a median would hide a cost that comes every third step. Slow steps at the start are left out as
    warm-up, and so is the longest step, which may be a checkpoint. But a step is left out only if it stands clear of
    the noise, or a noisy placement would look faster than it is.
    """
    if len(times) < FEWEST_TIMES:
        return None
    usual = median(late := times[len(times) // 2 :])
    spread = stdev(seconds for seconds in late if seconds <= _STALL * usual)
    settled, warm_up = max(_UNSETTLED * usual, usual + _WARM_UP_SIGMAS * spread), 0
    while len(times) - warm_up > FEWEST_TIMES and times[warm_up] > settled:
        warm_up += 1
    *kept, longest = sorted(times[warm_up:])
    if len(kept) <= FEWEST_TIMES or longest <= fmean(kept) + _OUTLIER_SIGMAS * stdev(kept):
        kept.append(longest)
    error = stdev(kept) / math.sqrt(len(kept))
    return Estimate(fmean(kept), _STUDENT_T.get(len(kept) - 1, 2.3) * error, 1, warm_up)


def combine(launches: Sequence[Estimate]) -> Estimate:
    """Combine the estimates of several launches of one placement.

    Launches often differ by more than their steps do, and then the uncertainty is twice their standard error.
    """
    means = [launch.seconds for launch in launches]
    within = math.hypot(*(launch.uncertainty for launch in launches)) / len(launches)
    between = 2 * stdev(means) / math.sqrt(len(means)) if len(means) > 1 else 0
    return Estimate(fmean(means), max(within, between), len(launches), max(launch.warm_up for launch in launches))


def has_clearly_lost(times: Sequence[float], best: Estimate) -> bool:
    """Return whether a launch is already so much slower than `best` that it can be stopped.

    Steps that were warm-up for the best launch are ignored, and a launch that is still getting faster has not lost.
    """
    times = times[best.warm_up :]
    so_far = estimate(times)
    return so_far is not None and so_far.low > CLEAR_FACTOR * best.high and times[0] < _UNSETTLED * times[-1]


def may_hide_gain(challenger: Estimate, default: Estimate) -> bool:
    """Return whether the noise is too large to have shown a worthwhile gain.

    The steps of one launch understate the noise of a busy machine, so a challenger is ruled out only if it is slower by
    twice the noise.
    """
    noise = default.uncertainty + challenger.uncertainty
    return noise > WORTHWHILE_GAIN * default.seconds and challenger.seconds - default.seconds < 2 * noise


def standing(challenger: Estimate, default: Estimate, traced_seconds: float | None) -> Literal["won", "open", "lost"]:
    """Compare a challenger with the default order. "open" means that another launch of each may settle it.

    `traced_seconds` is the time of a step in the traced launch, which used the default order.
    """
    lead, noise = default.seconds - challenger.seconds, default.uncertainty + challenger.uncertainty
    if lead <= max(noise / 2, LEAST_GAIN * default.seconds):
        return "lost"
    # The default order ran before and after the challenger. If it was far slower both times, drift is not the cause.
    is_clear = min(default.low, traced_seconds or 0) > CLEAR_FACTOR * challenger.high
    # Two launches can agree by chance, and so understate the noise.
    launches = min(challenger.launches, default.launches)
    is_confirmed = launches > 2 or (launches == 2 and lead > 3 * noise)
    return "won" if lead > noise and (is_clear or is_confirmed) else "open"
