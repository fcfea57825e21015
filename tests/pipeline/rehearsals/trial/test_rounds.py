"""The order of launches and the choice, with made-up times on a made-up clock."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from autolaunch.pipeline.rehearsals.trial import rounds, timing
from autolaunch.pipeline.rehearsals.trial.candidates import Proposal
from autolaunch.pipeline.rehearsals.trial.launches import Pace, Timed
from autolaunch.pipeline.rehearsals.trial.timing import Estimate

LAUNCH_SECONDS = 20
FAILED = Timed(None, "failed: rank 1", failed=True)


@pytest.fixture
def contest(monkeypatch):
    def run(step, names=("default", "mapped"), traced=None, budget=1000):
        """`step(name, launch)` is a step's time, or all of a launch's result."""
        clock, launched = [LAUNCH_SECONDS], []
        monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: clock[0]))

        async def time(name, plan, best, limit_seconds):
            launched.append(name)
            clock[0] += min(LAUNCH_SECONDS, limit_seconds)
            if limit_seconds < LAUNCH_SECONDS:
                return Timed(None, "out of time", out_of_time=True)
            result = step(name, len(launched))
            return result if isinstance(result, Timed) else Timed(Estimate(result, result / 100))

        timer = SimpleNamespace(time=time, pace=Pace("step", [0], 1, traced))
        made = rounds.Rounds([Proposal(name, ()) for name in names], timer, lambda _: None, lambda _: None)
        trial = asyncio.run(made.run(0, budget))
        assert trial.seconds <= budget
        return trial, launched, made

    return run


def by_name(**seconds):
    return lambda name, launch: seconds[name]


def test_a_clear_gain_takes_one_launch_each_and_says_when_it_pays(contest):
    trial, launched, _ = contest(by_name(default=3, mapped=2.5, stated=1), ("default", "mapped", "stated"), traced=3)
    assert launched == ["mapped", "stated", "default"]
    assert (trial.chosen, trial.seconds, trial.payback_steps) == ("stated", 80, 40)
    assert [(c.name, c.step_seconds) for c in trial.candidates] == [("default", 3), ("mapped", 2.5), ("stated", 1)]


def test_a_small_gain_is_confirmed_in_the_reverse_order(contest):
    trial, launched, _ = contest(by_name(default=1, mapped=0.93), traced=1)
    assert (trial.chosen, launched) == ("mapped", ["mapped", "default", "default", "mapped"])


@pytest.mark.parametrize(
    "step",
    [
        lambda launch: 9 if launch == 0 else 1,  # cold caches
        lambda launch: 1 + 8 / 2**launch,
        lambda launch: 1 + launch,  # a neighbour that gets busier
        lambda launch: 5 if launch == 2 else 1,  # or that hits the default's launch alone
    ],
)
def test_a_machine_that_changes_is_no_gain(contest, step):
    trial, _, _ = contest(lambda name, launch: step(launch), traced=step(0))
    assert (trial.chosen, trial.payback_steps) == ("default", None)
    assert trial.verdict.startswith(("No gain was measured", "The trial is inconclusive"))


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 0.05), (0.3, 0.9, 1)])
@pytest.mark.slow
def test_how_often_a_gain_is_claimed_under_noise(contest, gain, least, most):
    draw = random.Random(1).lognormvariate

    def step(name, launch):
        level = draw(0, 0.05) * (1 - gain * (name == "mapped"))
        return Timed(timing.estimate([level * draw(0, 0.05) for _ in range(10)]))

    claims = [contest(step, traced=1.2)[0].chosen == "mapped" for _ in range(200)]
    assert least <= sum(claims) / 200 <= most


def test_a_candidate_that_fails_on_its_second_launch_loses(contest):
    trial, _, made = contest(lambda name, launch: FAILED if launch == 4 else {"default": 1, "mapped": 0.9}[name])
    assert (trial.chosen, made.is_worth_keeping) == ("default", True)
    assert trial.candidates[1][2:] == (None, None, 2, True, "failed: rank 1")


def test_a_default_that_fails_loses_too_but_no_gain_is_claimed_or_kept(contest):
    trial, _, made = contest(by_name(default=FAILED, mapped=1))
    assert (trial.chosen, trial.payback_steps, made.is_worth_keeping) == ("mapped", None, False)


def test_the_loss_of_a_node_ends_the_trial(contest):
    trial, launched, made = contest(by_name(mapped=FAILED._replace(lost_node=True)))
    assert (trial.chosen, launched, made.is_worth_keeping) == ("default", ["mapped"], False)


def test_a_short_budget_goes_to_the_mappers_choice_and_the_default(contest):
    trial, launched, made = contest(by_name(default=3, mapped=1), ("default", "mapped", "stated"), 3, budget=70)
    assert (trial.chosen, launched, made.is_cut_short) == ("mapped", ["mapped", "default"], True)
    assert trial.candidates[2].remark == "out of time"


@pytest.mark.parametrize("budget", [20, 30, 70])
def test_without_time_to_be_sure_the_default_is_kept(contest, budget):
    trial, _, _ = contest(by_name(default=1, mapped=0.9), traced=1, budget=budget)
    assert trial.chosen == "default"
    assert "--trial-seconds" in trial.verdict


def test_a_noisy_trial_is_inconclusive_and_is_not_cached(contest):
    trial, launched, made = contest(by_name(mapped=Timed(Estimate(1.38, 0.516)), default=Timed(Estimate(1.19, 0.155))))
    assert (trial.chosen, made.is_worth_keeping, len(launched)) == ("default", False, 6)
    assert trial.verdict.startswith("The trial is inconclusive")
    assert "+/-298 ms in the mapped order and +/-89.5 ms in the default order add up to 33%" in trial.verdict
    assert "the same command repeats the trial" in trial.verdict


def test_a_gain_that_a_noisy_launch_hides_is_found_by_timing_again(contest):
    times = {"mapped": Timed(Estimate(0.5, 0.02)), "default": 1}
    trial, launched, _ = contest(
        lambda name, launch: Timed(Estimate(0.9, 0.3)) if launch == 1 else times[name], traced=1
    )
    assert (trial.chosen, len(launched)) == ("mapped", 6)


def test_noise_that_passes_leaves_a_result_that_is_cached(contest):
    trial, launched, made = contest(lambda name, launch: Timed(Estimate(1, 0.06 if launch <= 2 else 0.01)))
    assert (trial.chosen, len(launched), made.is_worth_keeping) == ("default", 4, True)


def test_noise_in_a_candidate_that_does_not_lead_counts_too(contest):
    step = by_name(default=1, mapped=1, stated=Timed(Estimate(1.1, 0.4)))
    trial, _, made = contest(step, ("default", "mapped", "stated"))
    assert "in the stated order" in trial.verdict and not made.is_worth_keeping


@pytest.mark.parametrize("mapped", [Estimate(1, 0.03), Estimate(1.2, 0.03), Estimate(4, 0.5)])
def test_a_quiet_tie_or_a_clear_loss_is_cached(contest, mapped):
    trial, _, made = contest(by_name(default=1, mapped=Timed(mapped)))
    assert trial.verdict.startswith("No gain was measured") and made.is_worth_keeping
