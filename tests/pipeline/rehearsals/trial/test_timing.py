import itertools
import random

import pytest

from autolaunch.launch.protocol.messages import Tick
from autolaunch.pipeline.rehearsals.trial import timing
from autolaunch.pipeline.rehearsals.trial.launches import Pace, read_pace
from autolaunch.pipeline.rehearsals.trial.timing import Estimate


def ticks(durations, clock=0.0, each=1):
    ends = itertools.accumulate(durations, initial=clock)
    return [Tick(0, each * number, end) for number, end in enumerate(ends) if number]


def test_steps_are_the_slowest_ranks_after_warm_up_whatever_its_clock_says():
    fast, slow = ticks([90, 9, 1, 1, 1, 1], clock=1e6), ticks([1, 1, 2, 3, 4], clock=-50)
    assert timing.step_times([fast, slow]) == [2, 3, 4]
    assert timing.step_times([fast, slow[:2]]) == timing.step_times([fast, []]) == []


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ([30, 20, 5, 1, 1, 1, 1, 1, 1, 1], 1),  # it compiles again
        ([1, 1, 1, 1, 1, 1, 1, 60, 1, 1], 1),  # a checkpoint
        ([30, 20, 1, 1, 1, 1, 1, 60, 1, 1], 1),  # both
        ([1, 1, 10, 1, 1, 10, 1, 1, 10, 1], 3.7),  # every third step communicates more, which a median would miss
    ],
)
def test_an_estimate_leaves_out_what_does_not_recur(times, seconds):
    assert timing.estimate(times).seconds == seconds


def test_two_steps_are_no_estimate():
    assert timing.estimate([1, 1]) is None


def test_collectives_are_timed_without_the_start_up():
    loading = [0.01, 60, 0.01]
    ranks = [ticks([*loading, *[0.5] * 40], each=5), ticks([*loading, *[0.5] * 40], clock=7, each=15)]
    assert timing.collective_times(ranks) == pytest.approx([0.5 / 10] * 6)
    assert timing.collective_times([ticks(loading, each=100), []]) == []


def test_only_the_last_program_of_a_shell_script_is_counted():
    assert timing.collective_times([ticks([9] * 50) + ticks([1] * 40, clock=500)]) == pytest.approx([1] * 6)


@pytest.mark.parametrize(
    ("times", "best", "has_lost"),
    [
        ([5, 5.1, 5], Estimate(1, 0.1), True),
        ([5, 5], Estimate(1, 0.1), False),
        ([1.3, 1.3, 1.3], Estimate(1, 0.01), False),
        ([5, 5, 5], Estimate(1, 3), False),
        ([50, 45, 38], Estimate(1, 0.1), False),  # still getting faster
        ([5, 5, 5], Estimate(1, 0.1, warm_up=3), False),  # the best began as slowly
    ],
)
def test_clearly_lost(times, best, has_lost):
    assert timing.has_clearly_lost(times, best) == has_lost


@pytest.mark.parametrize(
    ("challenger", "default", "traced", "expected"),
    [
        (Estimate(1, 0.1), Estimate(4, 0.1), 4, "won"),
        (Estimate(1, 0.1), Estimate(4, 0.1), 1, "open"),  # the default was fast in the first launch
        (Estimate(1, 0.1), Estimate(4, 0.1), None, "open"),
        (Estimate(1, 0.01), Estimate(1.1, 0.01), 9, "open"),
        (Estimate(1, 0.01, 2), Estimate(1.1, 0.01, 2), 9, "won"),
        (Estimate(1, 0.03, 2), Estimate(1.1, 0.03, 2), 9, "open"),
        (Estimate(1, 0.03, 3), Estimate(1.1, 0.03, 3), 9, "won"),
        (Estimate(1, 0.2, 2), Estimate(1.1, 0.2, 2), 9, "lost"),
        (Estimate(1, 0, 2), Estimate(1.01, 0, 2), 9, "lost"),
        (Estimate(2, 0), Estimate(1, 0), 9, "lost"),
    ],
)
def test_standing(challenger, default, traced, expected):
    assert timing.standing(challenger, default, traced) == expected


def test_the_uncertainty_covers_the_true_time():
    draw = random.Random(0).gauss
    estimates = [timing.estimate([draw(1, 0.05) for _ in range(10)]) for _ in range(500)]
    assert sum(estimate.low < 1 < estimate.high for estimate in estimates) > 0.9 * 500


def test_noisy_steps_are_not_timed_too_short():
    draw = random.Random(0).lognormvariate
    launches = [[draw(0, 0.35) for _ in range(10)] for _ in range(500)]
    timed = sum(timing.estimate(times).seconds for times in launches)
    assert timed == pytest.approx(sum(map(sum, launches)) / 10, rel=0.04)


def test_launches_that_differ_widen_the_uncertainty():
    assert timing.combine([Estimate(1, 0.01), Estimate(1.4, 0.01)])[:3] == pytest.approx((1.2, 0.4, 2))


def test_the_pace_is_that_of_the_ranks_that_step():
    stepping = {"ending": "steps", "steps": 5, "seconds": 0.5, "stride": 3, "flows": [[]]}
    last_stage = {"ending": "time", "steps": 0, "seconds": 30, "stride": 1, "flows": [[]]}
    assert read_pace({0: stepping, 1: last_stage, 2: {}}) == Pace("step", [0], 3, 0.5)
    assert read_pace(dict.fromkeys(range(1024), last_stage)) == Pace("collective", list(range(0, 1024, 64)))
    assert read_pace({0: {}, 1: None}) is None
