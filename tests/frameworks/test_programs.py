"""Ordinary training scripts give the numbers that they give under torchrun, to the last bit.

The Hugging Face Trainer is covered by TRL's, in test_tools.py.
"""

import functools
import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.driving import WAIT_FOR_GLOO, Launcher

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("programs")]  # they share their reference runs

PROGRAMS = Path(__file__).with_name("programs")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# Launchers limit threads only where workers share a node, and the thread count changes how sums round.
ENV = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", **WAIT_FOR_GLOO}
FOUR_NODES = "-N4 --gres=gpu:1"
SLURMS_ORDER = ["n1", "n2", "n3", "n4"]


def read_results(directory):
    """The hosts, and all else that the workers wrote, by the rank that the library gave them."""
    results = [json.loads(path.read_text()) for path in sorted(directory.glob("rank*.json"))]
    assert [result["world_size"] for result in results] == [4] * 4
    return [result.pop("host") for result in results], results


def command(*words):
    return shlex.join(["autolaunch", *map(str, words)])


def assert_reordered(hosts):
    assert sorted(hosts) == SLURMS_ORDER != hosts


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    @functools.cache
    def results(program):
        with Launcher(tmp_path_factory.mktemp("torchrun")) as launcher:
            launcher.run("--standalone", "--nproc-per-node=4", PROGRAMS / program, "out", program=TORCHRUN, env=ENV)
            return read_results(launcher.directory / "out")[1]

    return results


@pytest.mark.lab
def test_reordered_nodes(lab, launcher, under_torchrun):
    lab.sbatch(FOUR_NODES, command(PROGRAMS / "accelerate_loop.py", "out"), env=ENV)
    hosts, results = read_results(launcher.directory / "out")
    assert_reordered(hosts)
    assert results == under_torchrun("accelerate_loop.py")


@pytest.mark.lab
@pytest.mark.parametrize("flags", [[], ["--requeue"]], ids=["detected", "slurm-plugin"])
def test_lightning_neither_starts_workers_nor_takes_slurms_ranks(lab, launcher, under_torchrun, flags):
    launch = command(PROGRAMS / "lightning_fit.py", "out", "--nodes=4", "--devices=1", *flags)
    output = lab.sbatch(f"{FOUR_NODES} --ntasks-per-node=1", launch, env=ENV)
    assert output.count("process started") == 4
    hosts, results = read_results(launcher.directory / "out")
    assert_reordered(hosts)
    assert results == under_torchrun("lightning_fit.py")


@pytest.mark.lab
def test_a_sharded_checkpoint_resumes_under_another_mapping(lab, launcher, under_torchrun):
    program = PROGRAMS / "fsdp_tp.py"
    save = command("--parallel", "tp=2,dp=2", program, "saved", "--steps=3")
    resume = command("--no-map", program, "resumed", "--resume=saved/checkpoint")
    lab.sbatch(FOUR_NODES, f"{save} && {resume}", env=ENV)
    saved_on, saved = read_results(launcher.directory / "saved")
    resumed_on, resumed = read_results(launcher.directory / "resumed")
    assert_reordered(saved_on)
    assert resumed_on == SLURMS_ORDER
    for before, after, unbroken in zip(saved, resumed, under_torchrun(program.name), strict=True):
        assert before["losses"] + after["losses"] == unbroken["losses"]
        assert after["weights"] == unbroken["weights"]


@pytest.mark.lab
def test_lightning_saves_and_requeues_on_slurms_warning(lab, launcher):
    """Steps are long because Lightning's handler has a barrier, which deadlocks if a peer is in an all-reduce."""
    launch = command(PROGRAMS / "lightning_fit.py", "out", "--nodes=2", "--devices=1", "--step-seconds=5", "--requeue")
    job = lab.submit("-N2 --gres=gpu:1 --requeue", f"exec {launch}", env=ENV)
    job.expect("in step 0", 2)
    lab.control("exec", "scancel", "--batch", "--signal=USR1", job.id)
    job.expect("DUE TO JOB REQUEUE")
    assert (launcher.directory / "out" / "hpc_ckpt_1.ckpt").exists()
    assert "Restarts=1" in lab.control("exec", "scontrol", "show", "job", job.id)
