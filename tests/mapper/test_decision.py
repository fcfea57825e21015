"""Never worse: than the default order, than without --split-nodes, or if an assumption is false."""

from dataclasses import replace
from itertools import groupby

import pytest

from autolaunch.formats.placement import Constraints
from autolaunch.hardware.cluster import Cluster, Nic, Switch
from autolaunch.importers.merge import assume_uplinks
from autolaunch.mapper import map_ranks, predict
from autolaunch.mapper.notes import TIE_NOTE
from autolaunch.workload import read_job
from tests.mapper.cases import Case
from tests.mapper.hardware import node, with_gpus
from tests.mapper.reference import cases as named
from tests.mapper.reference import random_cases

ROUNDING = 1 + 1e-6


def layout(parallel):
    request = read_job([], parallel=parallel)
    return request.resolve(request.stated_world_size).traffic


def under_leaves(leaves, gpus=8, slow=()):
    """A node for each letter, under the leaf of that name, with 4:1 assumed. `slow` ones have NICs of half the rate."""
    nodes = [
        node(f"n{n}", gpus, switch=leaf, nics=tuple(Nic(f"ib{g}", 200 if n in slow else 400) for g in range(gpus)))
        for n, leaf in enumerate(leaves)
    ]
    switches = [Switch("spine"), *(Switch(leaf, "spine") for leaf in sorted(set(leaves)))]
    return assume_uplinks(Cluster(tuple(nodes), tuple(switches)), 4)


def nodes_of(placement):
    return [int(name[1:]) for name, _ in groupby(slot.node for slot in placement.slots)]


@pytest.mark.parametrize("number", range(24))
@pytest.mark.slow
def test_random_jobs_are_never_worse(number):
    dice = named.Dice(f"never worse/{number}")
    case = Case(*random_cases.build(1000 + number, random_cases.pick(dice, [6, 16, 32, 64])))
    # Some uplinks keep their stated rate, the others get an assumed one.
    switches = [
        each if dice.between(0, 3) == 0 else replace(each, uplink_gbit_s=None) for each in case.cluster.switches
    ]
    slowed = [
        replace(each, nics=tuple(replace(nic, gbit_s=nic.gbit_s * 0.6) for nic in each.nics))
        if dice.between(0, 3) == 0
        else each
        for each in case.cluster.nodes
    ]
    cluster = assume_uplinks(Cluster(tuple(slowed), tuple(switches)), random_cases.pick(dice, [2, 4, 8]))
    rules = Constraints(pin_rank_zero=bool(number & 1), effort=0.1)
    whole, split = (map_ranks(cluster, case.traffic, rules._replace(split_nodes=flag)) for flag in (False, True))

    share = 1 / 0.99 if TIE_NOTE in whole.notes else 0.99
    assert whole.slots == whole.default_slots or whole.mapped.seconds <= share * whole.default.seconds * ROUNDING
    assert split.slots == whole.slots or split.mapped.seconds <= 0.99 * whole.mapped.seconds * ROUNDING
    one_to_one = assume_uplinks(cluster, 1)
    default, *mapped = (predict(one_to_one, case.traffic, s) for s in (whole.default_slots, whole.slots, split.slots))
    assert max(each.seconds for each in mapped) <= 1.02 * default.seconds * ROUNDING


@pytest.mark.parametrize("gpus", [1, 8])  # all placements are tried, or they are searched
def test_a_slow_spare_is_not_taken_on_an_assumption(gpus):
    cluster, traffic = under_leaves("aba", gpus, slow=[2]), layout(f"dp={2 * gpus}")
    cluster = assume_uplinks(cluster, 8)
    placement = map_ranks(cluster, traffic, Constraints())
    assert placement.slots == placement.default_slots
    (note,) = placement.notes
    assert "if the assumed oversubscription holds" in note and "--measure" in note

    known = replace(cluster, switches=tuple(replace(each, source="measured") for each in cluster.switches))
    assert nodes_of(map_ranks(known, traffic, Constraints())) == [0, 2]


def test_the_safe_part_of_a_gain_is_still_taken():
    """Leaf c could hold the whole job, but only with its slow nodes."""
    leaves = "abababab" + "c" * 8
    placement = map_ranks(under_leaves(leaves, slow=range(8, 16)), layout("tp=8,dp=4,pp=2"), Constraints(effort=0.3))
    assert sorted(nodes_of(placement)) == list(range(8))
    assert placement.mapped.seconds < 0.9 * placement.default.seconds


def test_splitting_is_no_worse_on_short_nodes():
    cluster = under_leaves("bccaabcabbcacabcab")
    nodes = [with_gpus(each, fault={n % 8: "lost"}) if n % 4 == 3 else each for n, each in enumerate(cluster.nodes)]
    cluster, traffic = replace(cluster, nodes=tuple(nodes)), layout("dp=64,pp=2")
    whole, split = (map_ranks(cluster, traffic, Constraints(split_nodes=flag, effort=0.3)) for flag in (False, True))
    assert split.mapped.seconds <= whole.mapped.seconds < whole.default.seconds


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    ("leaves", "gpus", "parallel"),
    [("abab", 2, "dp=8"), ("abab", 8, "dp=32"), ("abcabcabca", 8, "tp=8,dp=10"), ("abcd" * 8, 1, "dp=32")],
)
def test_of_equal_rings_the_one_with_each_switch_in_one_piece_is_taken(leaves, gpus, parallel, pinned):
    cluster = assume_uplinks(under_leaves(leaves, gpus), 16)
    order = nodes_of(map_ranks(cluster, layout(parallel), Constraints(pin_rank_zero=pinned, effort=0.3)))
    assert order[0] == 0
    assert sorted(leaf for leaf, _ in groupby(leaves[n] for n in order)) == sorted(set(leaves))
