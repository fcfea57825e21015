"""Failures whose cause is easily misplaced. Real workers run on three simulated nodes, beside one spare."""

import re
import sys

import pytest

from tests.launch.watch.training import summary

pytestmark = pytest.mark.slow
# The workers meet through files, so that all have started before one fails. The others then stand for a collective.
START = """
import atexit, glob, os, signal, sys, time
env = os.environ
rank, node, attempt = int(env["RANK"]), env["AUTOLAUNCH_NODE"], int(env["TORCHELASTIC_RESTART_COUNT"])
def meet(name):
    open(f"{name}-{attempt}-{rank}", "w").close()
    while len(glob.glob(f"{name}-{attempt}-*")) < int(env["WORLD_SIZE"]):
        time.sleep(0.02)
meet("up")
"""
GLOO = "import torch, torch.distributed as dist; dist.init_process_group('gloo')\n"


def run(launcher, script, *flags, status):
    """Return the last cause that was printed, and the nodes of each attempt."""
    flags = "--simulate", "--cluster=example:two-leaves", "--no-map", "--nnodes=3", "--nproc-per-node=1", *flags
    done = launcher.run(*flags, "--log-dir=logs", launcher.script(START + script), status=status)
    record = summary(launcher)
    assert (record["bad_nodes"], list(launcher.directory.glob("home/**/bad-nodes/*/*"))) == ([], [])
    attempts = ["".join(rank["node"][-1] for rank in attempt["ranks"]) for attempt in record["attempts"]]
    return re.split(r"autolaunch: (?:error|warning): (?=.*\n  )", done.stderr)[-1], attempts


def test_a_full_disk_that_all_ranks_meet_is_nobodys(launcher):
    script = "atexit.register(meet, 'raised')\nraise OSError(28, os.strerror(28), '/shared/tmp' + 'xyz'[rank])"
    cause, attempts = run(launcher, script, "--max-restarts=1", status=1)
    assert attempts == ["123", "123"]
    assert "All ranks met this error" in cause
    assert "gpu[1-4] passed" in cause


def test_a_usage_error_is_the_cause_and_needs_no_test(launcher):
    script = """
atexit.register(lambda: (meet("printed"), rank and signal.pause()))
__import__("argparse").ArgumentParser().parse_args(["--oops"])"""
    cause, attempts = run(launcher, script, "--max-restarts=2", status=2)
    assert (attempts, summary(launcher)["node_tests"]) == (["123"] * 3, [])
    assert "error: unrecognized arguments: --oops" in cause


def test_a_lack_of_memory_inside_nccl_is_called_that(launcher):
    error = "NCCL error: unhandled cuda error\nncclUnhandledCudaError\nCuda failure 2 'out of memory'"
    cause, _ = run(launcher, f"if rank == 1: raise RuntimeError({error!r})\nsignal.pause()", status=1)
    assert "The GPU ran out of memory" in cause


def test_rocms_message_before_an_abort_is_quoted_and_its_node_gives_way(launcher):
    script = """
if node == "gpu3":
    os.write(2, b"HW Exception by GPU node-4 (Agent handle: 0x1000) reason :GPU Hang\\n")
    os.abort()
meet("done")"""
    cause, attempts = run(launcher, script, "--max-restarts=1", status=0)
    assert (attempts, "reason :GPU Hang" in cause) == (["123", "124"], True)


@pytest.mark.parametrize(("script", "is_at_exit"), [("atexit.register(os.abort)", True), ("os.abort()", False)])
def test_a_crash_at_exit_is_called_that(launcher, script, is_at_exit):
    cause, _ = run(launcher, f"rank or {script}", "--log-dir=logs", status=134)
    for text in cause, launcher.run("status", "logs").stdout:
        assert ("crashed while Python was exiting" in text) == is_at_exit


def test_an_exception_is_named_before_the_crash_at_exit_that_follows_it(launcher):
    cause, _ = run(launcher, "if not rank:\n    atexit.register(os.abort)\n    raise KeyError('shard')", status=134)
    assert "raised an exception, and then was killed by SIGABRT" in cause and "KeyError: 'shard'" in cause


def test_a_hang_at_exit_is_called_that(launcher):
    cause, _ = run(launcher, "rank or atexit.register(signal.pause)", "--hang-timeout=5", status=125)
    assert re.search(r"rank 0 .* has finished its script and hangs while exiting", cause)


@pytest.mark.torch
def test_a_distributed_checkpoints_error_is_that_of_the_rank_that_met_it(launcher):
    script = """
import torch.distributed.checkpoint as dcp
class Broken(dcp.FileSystemWriter):
    def write_data(self, *args):
        if node == "gpu3":
            raise OSError(5, os.strerror(5))
        return super().write_data(*args)
atexit.register(lambda: (meet("raised"), rank and signal.pause()))
dcp.save({f"w{rank}": torch.ones(2)}, storage_writer=Broken("checkpoint"))"""
    cause, _ = run(launcher, GLOO + script, status=1)
    assert cause.startswith("rank 2 (node gpu3")
    assert "Input/output error" in cause
    assert "Only raised that rank's error, which torch passes on: ranks 0-1" in cause


@pytest.mark.torch
def test_when_torchs_monitor_ends_the_waiting_ranks_the_awaited_one_is_the_cause(launcher):
    script = """
import threading
def monitor():
    work_is_queued.wait()
    print("[F ProcessGroupNCCL.cpp:1500] Terminating the process after attempting to dump debug info, "
          "due to ProcessGroupNCCL watchdog hang.", file=sys.stderr, flush=True)
    os.abort()
work_is_queued = threading.Event()
threading.Thread(target=monitor, daemon=True).start()
dist.barrier()
if rank == 2:
    signal.pause()
work = dist.all_reduce(torch.ones(1), async_op=True)
work_is_queued.set()
work.wait()"""
    cause, _ = run(launcher, GLOO + script, status=134)
    assert cause.startswith("rank 2 (node gpu3"), cause


@pytest.mark.torch
def test_a_shell_may_go_on_to_another_python_after_torchs_watchdog_has_given_up(launcher):
    first = launcher.script(
        "import os, torch.distributed as dist; dist.init_process_group('gloo')\n"
        "os.write(2, b'Exception (either an error or timeout) detected by watchdog at work: 1\\n')\n"
        "while not os.path.exists('seen'): os.system('sleep 0.1')"
    )
    line = f"{sys.executable} {first}; {sys.executable} -c 'import signal; signal.pause()'"
    job = launcher.start("--log-dir=logs", "--no-python", "bash", "-c", line)
    job.expect("detected by watchdog")
    launcher.script("", "seen")
    job.finish()
    assert (summary(launcher)["cause"]["kind"], summary(launcher)["bad_nodes"]) == ("worker", []), job.output


@pytest.mark.torch
@pytest.mark.parametrize("ending", ["", "__import__('threading').Thread(target=signal.pause).start()"])
def test_a_rank_that_prepares_data_beyond_the_timeout_is_named_even_if_its_peers_cannot_exit(launcher, ending):
    script = """
group = dist.new_group()
group._get_backend(torch.device("cpu"))._set_default_timeout(__import__("datetime").timedelta(seconds=3))
def prepare_data():
    signal.pause()
rank or prepare_data()
dist.barrier(group)"""
    cause, _ = run(launcher, GLOO + ending + script, "--shutdown-timeout=9", status=1)
    assert re.match(r"rank 0 \(node gpu1.* has not entered the barrier.*\n(.*\n)+.* in prepare_data", cause), cause
