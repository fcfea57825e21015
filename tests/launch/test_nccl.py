"""Launching, restarting, rehearsing and watching on torch's real NCCL process group, in the CUDA lab."""

import json
import re
import signal

import pytest

from tests.lab.cuda import JOB, cuda_node
from tests.lab.cuda.bad_nodes import run_with_node_faults
from tests.launch.status.asking import ask, eventually
from tests.launch.watch.training import summary
from tests.pipeline.rehearsals.trial.test_trial import simulated

pytestmark = [pytest.mark.cuda, pytest.mark.compiler]
FOR_EVER = "--steps", 10**6


def hang(launcher, *arguments, flags=(), count=3):
    """Return the cause of a job in which rank 1 has a fault, and the ranks that it names."""
    env = cuda_node(launcher.directory, count)
    job = launcher.start("--hang-timeout", 20, "--log-dir", "logs", *flags, JOB, *arguments, *FOR_EVER, env=env)
    assert job.finish() == 125, job.output
    cause = summary(launcher)["cause"]
    return cause["text"], cause["ranks"]


def test_a_stuck_data_loader_is_shown_in_its_own_process(launcher):
    text, ranks = hang(launcher, "--style=pipeline", "--fault=stuck-loader")
    assert ranks == [1]
    assert re.search(r"has not entered .*the send from rank 0 to rank 1", text), text
    assert re.search(r"(?s)whose process is at:.*in __getitem__", text), text


def test_another_size_shows_both_calls_and_their_source_lines(launcher):
    text, ranks = hang(launcher, "--fault=other-size")
    assert ranks == [1]
    for side in r"ranks 0,2: the all_reduce .* 1 x Float", r"rank 1: the all_reduce .* 2 x Float":
        assert re.search(rf'{side}\), from File ".*job.py", line \d+ in train', text), text


def test_a_stuck_gpu_is_named_with_gpu_timing(launcher):
    text, ranks = hang(launcher, "--fault=stuck-gpu", flags=["--gpu-timing"], count=2)
    assert (ranks, "its GPU is stuck" in text) == ([1], True), text


def test_when_torch_gives_up_on_a_dead_link_no_rank_is_named_every_gpu_is_read_and_its_abort_is_not_awaited(launcher):
    env = cuda_node(launcher.directory, 2)
    job = launcher.start("--log-dir", "logs", JOB, "--fault=network", "--timeout=20", *FOR_EVER, env=env)
    job.expect("STEP 0")
    cuda_node(launcher.directory, 2, gpus={1: {"ecc_errors": 2}})
    assert job.finish() == 128 + signal.SIGABRT
    cause = summary(launcher)["cause"]
    assert (cause["kind"], cause["ranks"]) == ("hang", []), job.output
    assert "every rank of the all_reduce of ranks 0-1 has queued it" in cause["text"]
    assert "GPU 1 has had 2 new uncorrected ECC errors" in job.output
    assert "we are taking the entire process down" not in job.output  # torch's last words, a minute later


def test_an_error_that_nccl_reports_is_the_cause_and_its_abort_is_not_awaited(launcher):
    job = launcher.start("--log-dir=logs", JOB, "--fault=nccl-error", *FOR_EVER, env=cuda_node(launcher.directory, 2))
    assert job.finish() == 128 + signal.SIGABRT
    record = summary(launcher)
    assert "ncclRemoteError" in job.output.partition("autolaunch: error")[2], job.output
    assert (len(record["node_tests"]), record["bad_nodes"]) == (1, [])
    assert "we are taking the entire process down" not in job.output


def test_a_dead_network_and_a_stuck_spare_are_found_and_cost_one_restart(launcher):
    record, output = run_with_node_faults(launcher, {"gpu2": "network", "gpu3": "stuck"}, by_torchs_timeout=False)
    assert [[rank["node"] for rank in attempt["ranks"]] for attempt in record["attempts"]] == [
        ["gpu1", "gpu2"],
        ["gpu1", "gpu4"],
    ], output
    reasons = {bad["node"]: bad["reason"] for bad in record["bad_nodes"]}
    assert list(reasons) == ["gpu2", "gpu3"]
    assert "an NCCL all-reduce with gpu[1,4] did not finish" in reasons["gpu2"]
    assert "GPU 0 did not finish a matrix product" in reasons["gpu3"]


@pytest.mark.alone
def test_a_slow_loader_is_named_with_its_line_and_no_cuda_event_is_queried(launcher):
    script = launcher.script(f"""
        import os, runpy, signal, sys, ctypes
        signal.signal(signal.SIGUSR1, lambda *_: print("DISTURBED", ctypes.CDLL("libcuda.so.1").labDisturbances()))
        runpy.run_path({str(JOB)!r})
    """)
    job = launcher.start(script, "--fault=slow-loader", *FOR_EVER, env=cuda_node(launcher.directory, 2))
    (rank, cost, place), *_ = job.expect(r"rank (\d) .* is slow: .* about (\d+)% .*\n.* idle .* in (\w+)")
    assert (rank, place) == ("1", "load_batch")
    assert 25 < int(cost) < 60  # 0.15 s of about 0.35 s
    job.process.send_signal(signal.SIGUSR1)
    assert job.expect(r"DISTURBED (\d+)\n", 2) == ["0", "0"]


def test_no_event_is_queried_during_a_long_graph_capture_even_for_status(launcher):
    script = launcher.script("""
        import ctypes, os, signal, torch, torch.distributed as dist
        lab = ctypes.CDLL("libcuda.so.1")
        signal.signal(signal.SIGUSR1, lambda *_: print("DISTURBED", lab.labDisturbances()))
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        data, rank = torch.ones(8, device="cuda"), dist.get_rank()
        for is_captured in False, True:
            lab.labCapture(is_captured)
            (dist.recv if rank else dist.send)(data, 1 - rank)
            if not is_captured:
                dist.group.WORLD._wait_for_pending_works()
        print("CAPTURING")
        while True:
            signal.pause()
    """)
    job = launcher.start("--log-dir=logs", script, env=cuda_node(launcher.directory, 2))
    job.expect("CAPTURING", 2)
    began = ask(launcher, "logs")["seconds"]
    eventually(lambda: ask(launcher, "logs", "--stacks"), lambda status: status["seconds"] > began + 12)
    job.process.send_signal(signal.SIGUSR1)
    assert job.expect(r"DISTURBED (\d+)\n", 2) == ["0", "0"]


def test_a_gpu_whose_clock_is_held_back_is_named(launcher):
    clocks = {"every_gpu": {"clock.1": 1980, "max_clock.1": 1980}, "gpus": {1: {"clock.1": 990, "clock_reasons": 32}}}
    job = launcher.start(JOB, *FOR_EVER, env=cuda_node(launcher.directory, 2, **clocks))
    finding = r"(rank \d) .* is slow: .* up to 50%.*\n.* at 50% of the others' clock.*\n.* slowed by heat"
    assert job.expect(finding) == ["rank 1"]


def test_a_traced_job_restarts_warm_after_a_cuda_error(launcher):
    script = launcher.script(f"""
        import os, runpy, sys, torch
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and "AUTOLAUNCH_TRACING" not in os.environ:
            while not os.path.exists("go"): os.system("sleep 0.2")
            sys.argv.append("--fault=cuda-error")
        runpy.run_path({str(JOB)!r})
    """)
    flags = "-v", "--trace", "--save-traffic=traffic.json", "--warm-restart", "--max-restarts=1"
    job = launcher.start(*flags, script, "--style=ddp", "--optimizer", env=cuda_node(launcher.directory, 2))
    job.expect(r"standby of rank \d has imported .*torch", 2)
    launcher.script("", "go")

    assert job.finish() == 0, job.output
    assert re.search(r"rank 1 \(node .* illegal memory access", job.output, re.DOTALL)
    assert not re.search(r"starts? cold", job.output)
    assert job.output.count("ENDED") == 2
    (group,) = json.loads((launcher.directory / "traffic.json").read_text())["groups"]
    assert (group["op"], group["bytes"]) == ("all_reduce", 4 * (4 * (512 * 512 + 512) + 1))


def test_a_trial_of_a_script_without_an_optimizer_makes_no_cuda_call_from_its_thread(launcher):
    script = launcher.script("""
        import ctypes, os, torch, torch.distributed as dist
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        data = torch.ones(10**5, device="cuda")
        while True:
            torch.cuda._sleep(10**7)
            dist.all_reduce(data)
            torch.cuda.current_stream().synchronize()
            assert not ctypes.CDLL("libcuda.so.1").labDisturbances()
    """)
    env = {"PYTHON_EXEC": cuda_node(launcher.directory)["PYTHON_EXEC"], "CUDA_VISIBLE_DEVICES": None}
    job = launcher.start(*simulated(launcher), "--trace-seconds=2", "--dry-run", script, env=env)
    job.expect(r"Trial: the mapped order took .* per collective")


def test_check_measures_every_pair_of_gpus_through_nccl(launcher):
    done = launcher.run("check", "--check-seconds=60", env=cuda_node(launcher.directory, 2), status=None)
    (node,) = json.loads(done.stdout)["nodes"]
    assert len(node["measured_links"]) == 1, done.stderr
