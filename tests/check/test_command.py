"""`autolaunch check` and --measure, through the real command."""

import json
import re

import pytest

from tests.check.lab_cases import NO_TOPOLOGY, hide_torch, run_case
from tests.driving import REPORTER, free_ports, reports
from tests.lab.cluster import Lab
from tests.nvml.stand_in import environment


@pytest.fixture
def no_torch(launcher):
    return {"PYTHONPATH": hide_torch(launcher.directory)}


@pytest.fixture
def two_nodes(launcher, no_torch):
    """One launcher per node, on loopback. `envs` are each node's own variables."""

    def start(command, *arguments, envs=({}, {}), terminal=False):
        flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", "--check-seconds=1"]
        shared = no_torch | {"AUTOLAUNCH_SECRET": "s3cret"}
        return [
            launcher.start(command, *flags, f"--node-rank={rank}", *arguments, env=shared | env, terminal=terminal)
            for rank, env in enumerate(envs)
        ]

    return start


def test_a_machine_with_nothing_to_measure_says_so_and_writes_its_probe(launcher):
    done = launcher.run("check")
    assert "no link to measure" in done.stderr
    assert len(json.loads(done.stdout)["nodes"]) == 1


@pytest.mark.compiler
def test_what_the_probe_finds_is_named_and_fails_the_check(launcher, no_torch):
    hardware = environment("nvswitch", launcher.directory / "nvml", gpus={0: {"width": 4}, 1: {"ecc_errors": 2}})
    done = launcher.run("check", "-q", env=no_torch | hardware | {"CUDA_VISIBLE_DEVICES": "0,1"}, status=1)
    assert "GPU 0 has a narrow PCIe link" in done.stderr
    assert "GPU 1 has had 2 uncorrected ECC errors" in done.stderr
    assert "links between GPUs were not measured" in done.stderr
    assert len(json.loads(done.stdout)["nodes"][0]["gpus"]) == 2


@pytest.mark.slow
def test_without_torch_it_measures_tcp_says_so_and_draws_progress(launcher, two_nodes):
    first, second = two_nodes("check", "-o", "cluster.json", terminal=True)
    assert (first.finish(), second.finish()) == (0, 0), first.output
    assert "measuring for at most 1 s" in first.output
    assert re.search(r"measuring \[#+ *\]", first.output)
    assert "plain TCP was used because torch is not installed." in first.output
    nodes = json.loads((launcher.directory / "cluster.json").read_text())["nodes"]
    assert [any(nic.get("source") == "measured" for nic in node["nics"]) for node in nodes] == [True, True]
    assert "measured" in launcher.run("show", "cluster.json").stdout


@pytest.mark.compiler
def test_a_node_whose_gpus_are_all_lost_is_measured_and_listed_for_exclusion(launcher, two_nodes):
    hardware = environment("nvswitch", launcher.directory / "nvml", lost=range(8)) | {"CUDA_VISIBLE_DEVICES": None}
    first, second = two_nodes("check", "-o", "cluster.json", envs=({}, hardware))
    assert (first.finish(), second.finish()) == (1, 1), first.output
    bad = json.loads((launcher.directory / "cluster.json").read_text())["nodes"][1]["name"]
    assert "measured 2 nodes" in first.output
    assert re.search(rf"--exclude='?{re.escape(bad)}'?\n", first.output)


@pytest.fixture
def crashing_torch(launcher):
    (launcher.directory / "crash").mkdir()
    launcher.script("import os; os.abort()", "crash/torch.py")
    return {"PYTHONPATH": str(launcher.directory / "crash")}


@pytest.mark.slow
def test_a_crash_is_a_failure_of_the_check_and_leaves_the_old_file(launcher, two_nodes, crashing_torch):
    (launcher.directory / "cluster.json").write_text("old")
    first, second = two_nodes("check", "-o", "cluster.json", envs=({}, crashing_torch))
    assert (first.finish(), second.finish()) == (125, 125), first.output
    assert "measuring failed" in first.output
    assert "SIGABRT" in first.output
    assert (launcher.directory / "cluster.json").read_text() == "old"


@pytest.mark.slow
def test_a_job_still_runs_when_measuring_crashes(launcher, two_nodes, crashing_torch):
    first, second = two_nodes("run", "--measure", launcher.script(REPORTER), envs=({}, crashing_torch))
    assert (first.finish(), second.finish()) == (0, 0), first.output
    assert "mapped without measurements" in first.output
    assert len(reports(first.output + second.output)) == 2


@pytest.mark.parametrize("error", ["RuntimeError('no store today')", "PermissionError(13, 'no store today')"])
@pytest.mark.slow
def test_an_error_of_the_program_is_shown_and_excludes_nobody(launcher, two_nodes, error):
    (launcher.directory / "broken/torch").mkdir(parents=True)
    launcher.script(f"def set_num_threads(count): raise {error}", "broken/torch/__init__.py")
    launcher.script("is_available = is_gloo_available = lambda: True", "broken/torch/distributed.py")
    broken = {"PYTHONPATH": str(launcher.directory / "broken")}
    first, second = two_nodes("check", "-o", "cluster.json", envs=(broken, broken))
    assert (first.finish(), second.finish()) == (125, 125), first.output
    assert "no store today" in first.output
    assert "--exclude" not in first.output


@pytest.mark.gpu
@pytest.mark.torch
def test_nccl_measures_every_pair_of_gpus(launcher):
    done = launcher.run("check", env={"CUDA_VISIBLE_DEVICES": None}, status=None)
    [node] = json.loads(done.stdout)["nodes"]
    if (count := len(node["gpus"])) < 2 or "without NCCL" in done.stderr:
        pytest.skip("needs two GPUs and a torch with NCCL")
    assert len(node["measured_links"]) == count * (count - 1) // 2, done.stderr


@pytest.fixture(scope="module")
def _unmapped_lab():
    with Lab(8, 4, NO_TOPOLOGY) as cluster:
        yield cluster


@pytest.fixture
def unmapped_lab(_unmapped_lab, launcher):
    """8 nodes, odd and even ones on different leaves, of which Slurm knows nothing."""
    with _unmapped_lab.lent_to(launcher):
        yield _unmapped_lab


@pytest.mark.alone
@pytest.mark.lab
@pytest.mark.torch
def test_gloo_recovers_the_leaves_and_the_rate_between_them(unmapped_lab):
    run, is_right = run_case(unmapped_lab, "shaped", 0, with_torch=True, mbit_s=200)
    assert is_right, run.output
    assert "through gloo" in run.output
    uplinks = [switch.uplink_gbit_s for switch in run.cluster.switches if switch.source == "measured"]
    assert uplinks == pytest.approx([0.2, 0.2], rel=0.35)


@pytest.mark.alone
@pytest.mark.lab
@pytest.mark.parametrize("case", ["flat", "throttled"])
def test_an_unshaped_network_is_flat_and_only_a_throttled_node_is_named(unmapped_lab, case):
    run, is_right = run_case(unmapped_lab, case, 4, with_torch=False, mbit_s=200)
    assert is_right, run.output


@pytest.mark.alone
@pytest.mark.lab
def test_measuring_first_puts_each_heavy_group_under_one_leaf(unmapped_lab, launcher, no_torch):
    groups = [{"name": "heavy", "op": "all_reduce", "bytes": 10**9, "ranks": [[0, 1, 2, 3], [4, 5, 6, 7]]}]
    launcher.script(json.dumps({"version": 1, "world_size": 8, "groups": groups}), "traffic.json")
    unmapped_lab.control("shape", "200mbit")
    command = f"autolaunch --measure --traffic traffic.json {launcher.script(REPORTER)}"
    output = unmapped_lab.sbatch("-N8 --gres=gpu:1", command, env=no_torch)
    assert [int(worker["host"][1:]) % 2 for worker in reports(output)] == [1] * 4 + [0] * 4, output


@pytest.mark.alone
@pytest.mark.lab
def test_over_ssh_a_reported_tree_gets_its_uplinks_measured(lab, launcher, no_torch):
    lab.control("shape", "200mbit")
    launcher.script(
        "SwitchName=a Nodes=n1,n3\nSwitchName=b Nodes=n2,n4\nSwitchName=top Switches=a,b\n", "topology.conf"
    )
    arguments = ["--hosts=n[1-4]", f"--ssh-args={lab.ssh_arguments()}", "--cluster=topology.conf"]
    done = launcher.run("autolaunch", "--measure", "--dry-run", *arguments, program=lab.on(), env=no_torch)
    assert "2 leaf switches, as the cluster lists them" in done.stderr
    assert re.search(r"a: n\[1,3\], uplink \d+ Mbit/s", done.stderr), done.stderr
