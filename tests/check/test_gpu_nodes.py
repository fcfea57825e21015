"""GPU nodes with planted faults: what is said of them, and what goes into the cluster file."""

import json
from dataclasses import replace
from random import Random

import pytest

from autolaunch.check import wording
from autolaunch.check.annotate import annotate
from autolaunch.check.inference.readings import PairReading
from autolaunch.check.inference.survey import run_survey
from autolaunch.check.plan import MeasurementPlan, make_plan
from autolaunch.check.result import Failure, Survey
from autolaunch.formats.cluster_file import cluster_from_json, dump_cluster
from autolaunch.hardware.cluster import Cluster, Gpu, Nic, Node

# GPUs 4 to 7 are granted, so local ranks and indices differ. Two are bridged, and each two share a NIC.
LINKS = (("X", "NV4", "SYS", "SYS"), ("NV4", "X", "SYS", "SYS"), ("SYS", "SYS", "X", "NV4"), ("SYS", "SYS", "NV4", "X"))
NICS = (
    Nic("mlx5_0", 200.0, kind="infiniband", gpus=(4, 5)),
    Nic("mlx5_1", 200.0, kind="infiniband", gpus=(6, 7)),
    Nic("eth0", 10.0, kind="ethernet"),
)


def gpu_cluster(count=6):
    gpus = tuple(Gpu(index, "A100") for index in range(4, 8))
    return Cluster(tuple(Node(f"gpu{n}", gpus, LINKS, NICS) for n in range(count)))


class Boxes:
    """`factor(a, b, round)` scales the healthy rate of a pair of workers."""

    def __init__(self, factor):
        self._factor = factor
        self._random = Random(1)

    def measure(self, pairs):
        flows = []
        for a, b in pairs:
            healthy = 190 if a[0] != b[0] else 720 if LINKS[a[1]][b[1]] == "NV4" else 120
            rate = healthy * self._factor(a, b, pairs) * self._random.uniform(0.95, 1.0)
            flows.append(PairReading(a, b, self._random.uniform(10, 11), rate, rate))
        return flows

    def spent(self):
        return 0.0

    elapsed = spent


def check(factor, cluster=None, backend="nccl"):
    """Through JSON both ways, as between the launcher and the workers."""
    cluster = cluster or gpu_cluster()
    plan = make_plan(cluster)
    sent = MeasurementPlan.from_json(json.loads(json.dumps(plan.to_json())))
    survey = run_survey(Boxes(factor), sent, backend, on_gpus=backend == "nccl")._replace(reason="of a test")
    survey = Survey.from_json(json.loads(json.dumps(survey.to_json())))
    return survey, annotate(cluster, plan, survey), wording.outliers(cluster, survey)


def test_healthy_nodes_get_equal_measured_values_that_survive_the_file():
    survey, measured, outliers = check(lambda *_: 1)
    assert not outliers
    assert not list(wording.caveats(gpu_cluster(), survey))
    assert len({replace(node, name="") for node in measured.nodes}) == 1
    node = measured.nodes[0]
    assert [(nic.source, nic.gbit_s) for nic in node.nics] == [
        *[("measured", pytest.approx(190, rel=0.05))] * 2,
        ("reported", 10),
    ]
    rates = {link.gpus: link.gbyte_s for link in node.measured_links}
    assert len(rates) == 6
    assert (rates[4, 5], rates[5, 6]) == pytest.approx((90, 15), rel=0.06)
    assert cluster_from_json(json.loads(dump_cluster(measured)), "file").nodes[0].measured_links == node.measured_links


def test_latencies_and_ramps_reach_the_file_and_the_summary():
    survey = check(lambda *_: 1)[0]._replace(ramp=2.3456, gpu_ramp=0.0)
    measured = annotate(gpu_cluster(), make_plan(gpu_cluster()), survey)
    node = cluster_from_json(json.loads(dump_cluster(measured)), "file").nodes[0]
    assert (node.latency_us, node.ramp) == (pytest.approx(10.5, abs=0.5), 2.35)
    assert {link.ramp for link in node.measured_links} == {0}
    assert "The cost model's ramp is 2.3 between nodes." in "".join(wording.summary(gpu_cluster(), survey))


def test_one_slow_nic_is_named_and_only_it_is_lowered():
    _, measured, outliers = check(lambda a, b, _: 0.5 if a[0] != b[0] and (3, 2) in (a, b) else 1)
    [(node, text)] = outliers
    assert node == "gpu3"
    assert "GPU 6 through NIC mlx5_1 is slow" in text
    assert [nic.gbit_s for nic in measured.nodes[3].nics] == pytest.approx([190, 95, 10], rel=0.05)


def test_a_node_with_all_rails_slow_is_named_once():
    _, _, outliers = check(lambda a, b, _: 0.3 if a[0] != b[0] and 1 in (a[0], b[0]) else 1)
    assert [(node, text.split(":")[0]) for node, text in outliers] == [("gpu1", "its network is slow")]


def test_a_slow_gpu_pair_is_compared_with_links_of_its_own_kind():
    _, measured, outliers = check(lambda a, b, _: 0.5 if (a, b) == ((2, 2), (2, 3)) else 1)
    assert [(node, text.split(":")[0]) for node, text in outliers] == [
        ("gpu2", "the link between GPUs 6 and 7 is slow")
    ]
    assert {link.gpus: link.gbyte_s for link in measured.nodes[2].measured_links}[6, 7] == pytest.approx(45, rel=0.05)


def test_a_slow_gpu_is_named_once_for_all_its_pairs():
    _, _, outliers = check(lambda a, b, _: 0.4 if a[0] == b[0] and (4, 1) in (a, b) else 1)
    assert [(node, text.split(":")[0]) for node, text in outliers] == [("gpu4", "GPU 5 is slow with 3 other GPUs")]


def test_gpu_pairs_that_only_slow_each_other_down_are_not_outliers():
    def crowded(a, b, pairs):
        return 0.5 if a[0] == b[0] == 0 and sum(one[0] == 0 for one, _ in pairs) > 1 else 1

    assert not check(crowded)[2]


def test_nodes_with_slower_nics_by_design_are_not_outliers():
    fast, slow = gpu_cluster(8).nodes[:5], gpu_cluster(8).nodes[5:]
    nics = tuple(replace(nic, gbit_s=100.0) for nic in NICS)
    cluster = Cluster(fast + tuple(replace(node, nics=nics) for node in slow))
    _, measured, outliers = check(lambda a, b, _: 0.5 if a[0] != b[0] and max(a[0], b[0]) >= 5 else 1, cluster)
    assert not outliers
    assert [node.nics[0].gbit_s for node in measured.nodes] == pytest.approx([190] * 5 + [95] * 3, rel=0.05)


def test_nccl_far_below_the_nics_rate_everywhere_is_pointed_out():
    survey, _, outliers = check(lambda a, b, _: 0.1 if a[0] != b[0] else 1)
    assert not outliers
    assert "NCCL_DEBUG" in "".join(wording.caveats(gpu_cluster(), survey))


@pytest.mark.parametrize("backend", ["tcp", "gloo"])
def test_tcp_rates_never_replace_those_of_rdma_nics(backend):
    survey, measured, _ = check(lambda a, b, _: 0.05 if a[0] % 2 == b[0] % 2 else 0.005, backend=backend)
    assert [node.nics for node in measured.nodes] == [NICS] * 6
    assert len({node.switch for node in measured.nodes}) == 2
    assert len({switch.name for switch in measured.switches}) == 3
    assert not any(switch.uplink_gbit_s for switch in measured.switches)
    assert "not the RDMA path" in "".join(wording.caveats(gpu_cluster(), survey))
    ethernet = replace(measured, nodes=tuple(replace(node, nics=NICS[2:]) for node in measured.nodes))
    assert "RDMA" not in "".join(wording.caveats(ethernet, survey))


def test_failures_name_gpus_by_index_and_both_nodes_of_a_pair():
    failures = [Failure(0, 1, "out of memory"), Failure(1, 0, "timed out", (2, 0))]
    assert wording.outliers(gpu_cluster(), check(lambda *_: 1)[0]._replace(failures=failures)) == [
        ("gpu0", "GPU 5 could not be measured: out of memory"),
        ("gpu1", "GPU 4 could not exchange data with gpu2: timed out"),
        ("gpu2", "GPU 4 could not exchange data with gpu1: timed out"),
    ]


def test_lost_gpus_and_further_mig_slices_get_no_worker():
    gpus = (Gpu(0, fault="lost"), Gpu(1, mig_parent="GPU-a"), Gpu(2, mig_parent="GPU-a"), Gpu(3))
    plan = make_plan(Cluster((Node("mixed", gpus), Node("cpu"))))
    assert [(kind.workers, kind.gpus) for kind in plan.kinds] == [(2, True), (1, False)]
