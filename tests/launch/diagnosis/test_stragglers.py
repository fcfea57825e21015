import asyncio
from types import SimpleNamespace

import pytest

from autolaunch.formats.layout import Layout
from autolaunch.formats.mapping import Worker
from autolaunch.launch.diagnosis.slow_ranks import SlowRanks
from autolaunch.launch.diagnosis.stragglers import (
    Slowness,
    Stragglers,
    cpu_slowness,
    gpu_slowness,
    low_clocks,
    slow_line,
)
from autolaunch.launch.protocol.messages import GpuLoad, Place, RankProfile

USUAL = RankProfile(0, (Place("loss.item()", 0.95, False),), 0.05)
SLEEPS = RankProfile(1, (Place("load_batch", 0.3, True), Place("loss.item()", 0.65, False)), 0.05)
LOGS = RankProfile(1, (Place("print(loss)", 0.3, False), Place("loss.item()", 0.65, False)), 0.05)


def slowness(profile, *utilisations):
    loads = {rank: GpuLoad(rank, share, 1, False) for rank, share in enumerate(utilisations)}
    return cpu_slowness(0.17, 1, 0, {0: USUAL, 1: profile}, loads)


def test_a_late_rank_costs_what_its_gpu_idles():
    found = slowness(SLEEPS, 0.98, 0.7)
    assert found.cost == pytest.approx(0.28)
    assert "load_batch" in found.detail and not found.is_upper_bound


@pytest.mark.parametrize("profile", [SLEEPS, LOGS])
def test_a_late_rank_whose_gpu_is_busy_costs_nothing(profile):
    assert slowness(profile, 0.98, 0.96) is None


def test_short_calls_mean_a_slow_gpu_only_if_the_cpu_keeps_pace():
    assert gpu_slowness(0.2, 1, 0, {0: USUAL, 1: LOGS}) is None
    assert "its GPU is slower" in gpu_slowness(0.2, 1, 0, {0: USUAL, 1: USUAL}).detail
    overlapping = gpu_slowness(1.3, 1, 0, {})
    assert (overlapping.cost, overlapping.is_upper_bound) == (1, True)


def test_without_utilisation_only_time_that_is_surely_the_cpus_counts():
    assert slowness(LOGS) is None
    assert slowness(SLEEPS).cost == pytest.approx(0.3)
    assert slowness(SLEEPS).is_upper_bound
    assert slowness(LOGS._replace(gil_share=0.35)).cost == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("clocks", "is_held_back", "low"),
    [([0.9, 0.9, 0.45, 0.9], True, {2: 0.5}), ([0.9, 0.9, 0.2, 0.9], False, {}), ([0.6, 0.62, 0.58, 0.6], True, {})],
    ids=["throttled", "idle", "all at their power cap"],
)
def test_only_a_gpu_that_is_held_far_below_its_peers_has_a_low_clock(clocks, is_held_back, low):
    assert low_clocks({rank: GpuLoad(rank, None, clock, is_held_back) for rank, clock in enumerate(clocks)}) == low


@pytest.mark.parametrize(
    ("layout", "is_pipeline"), [(None, False), (Layout({"dp": 2}), False), (Layout({"pp": 2}), True)]
)
def test_the_finding_points_to_the_stacks_and_to_stages_only_in_a_pipeline(layout, is_pipeline):
    workers = [Worker(rank, "n1", None, rank, None) for rank in range(2)]
    text = Stragglers(workers, SimpleNamespace(slow=SlowRanks(2, layout)), None, print).describe({1: Slowness(0.5)})
    assert "autolaunch status --stacks" in text
    assert ("pipeline" in text) == is_pipeline


def test_a_collective_is_never_a_slow_ranks_line():
    waits = RankProfile(1, (Place("all_reduce", 0.5, False, 0.5), Place("loss.item()", 0.5, False)), 0)
    assert slow_line(0.2, 1, 0, {0: USUAL, 1: waits}) is None
    assert slow_line(0.2, 1, 0, {0: USUAL, 1: SLEEPS}) == "load_batch"


@pytest.mark.parametrize(
    ("layout", "is_in_pipeline", "is_in_doubt"),
    [(None, True, True), (None, False, False), (Layout({"dp": 2, "pp": 2}), True, False)],
)
def test_a_pipeline_of_unknown_layout_gets_a_caveat_in_place_of_a_line(layout, is_in_pipeline, is_in_doubt):
    async def announcement():
        async def profiles(ranks, seconds):
            assert "Ask again" in stragglers.describe(stragglers.slow)
            return {ranks[0]: SLEEPS._replace(is_in_pipeline=is_in_pipeline), ranks[1]: USUAL}

        async def symptoms(ranks):
            return []

        said, slow = asyncio.Queue(), SlowRanks(4, layout)
        slow.costs = {1: 0.2}
        progress = SimpleNamespace(slow=slow, interval=0)
        workers = [Worker(rank, "n1", None, rank, None) for rank in range(4)]
        questions = SimpleNamespace(profiles=profiles, symptoms=symptoms)
        stragglers = Stragglers(workers, progress, questions, said.put_nowait)
        following, first = asyncio.ensure_future(stragglers.follow()), asyncio.ensure_future(said.get())
        (done, *_), _ = await asyncio.wait([following, first], return_when=asyncio.FIRST_COMPLETED)
        return done.result()

    text = asyncio.run(announcement())
    assert ("--parallel" in text, "load_batch" in text) == (is_in_doubt, not is_in_doubt)
    assert f"costs {'up to' if is_in_pipeline else 'about'} 20%" in text
