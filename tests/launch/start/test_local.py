import json
import os
import re
import shlex
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.driving import AUTOLAUNCH, REPORTER, reports

AWKWARD = [
    *["a b", "", "it's", '{"a": 1}', "$$", "a$$b", "$local_rank", "$HOME", "one\ntwo", "*", "é"],
    *["--dry-run", "--nproc-per-node", "9", "-m", "--", "--help", "--n", "--snake_case"],
    os.fsdecode(b"\xff\xfe"),
]


@pytest.mark.slow
def test_workers_get_the_environment_of_torchrun(launcher):
    done = launcher.run("--nproc_per_node=3", "--role", "trainer", "--max-restarts", 2, launcher.script(REPORTER))
    workers = reports(done.stdout)
    assert len(workers) == 3
    for rank, worker in enumerate(workers):
        expected = {
            **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK", "AUTOLAUNCH_LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "3"),
            **dict.fromkeys(["GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"], "0"),
            **dict.fromkeys(["GROUP_WORLD_SIZE", "OMP_NUM_THREADS", "TORCH_NCCL_ASYNC_ERROR_HANDLING"], "1"),
            **{name: workers[0][name] for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID")},
            "MASTER_ADDR": "127.0.0.1",
            "ROLE_NAME": "trainer",
            "TORCHELASTIC_MAX_RESTARTS": "2",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        assert {name: worker.get(name) for name in expected} == expected
        assert worker["TORCHELASTIC_ERROR_FILE"].endswith(f"attempt_0/{rank}/error.json")
        assert "AUTOLAUNCH_GPU" not in worker
        assert "AUTOLAUNCH_DP_SIZE" not in worker
    assert "3 CPU workers" in done.stderr
    assert "Nothing is known of the job's traffic, so the default order is kept" in done.stderr


def test_arguments_arrive_byte_for_byte(launcher):
    script = launcher.script(REPORTER)
    workers = reports(launcher.run("--nproc-per-node", 2, script, "--", *AWKWARD, "r=${local_rank}").stdout)
    assert [worker["argv"] for worker in workers] == [["--", *AWKWARD, f"r={rank}"] for rank in range(2)]
    assert shlex.split(workers[0]["AUTOLAUNCH_ORIGINAL_ARGS"]) == [script, "--", *AWKWARD, "r=${local_rank}"]


def test_arguments_too_long_for_one_variable_still_arrive(launcher):
    arguments = ["x" * 100_000, "y" * 100_000]
    assert reports(launcher.run(launcher.script(REPORTER), *arguments).stdout)[0]["argv"] == arguments


@pytest.mark.parametrize(
    ("flags", "devices", "local_ranks"),
    [
        ([], ["2,5,7"] * 3, "012"),
        (["--no-map", "--nproc-per-node", "2"], ["5,2,7"] * 2, "01"),
        (["--gpu-visibility", "own"], ["2", "5", "7"], "000"),
        (["--virtual-local-rank"], ["2", "5", "7"], "000"),
    ],
)
def test_visibility_of_granted_gpus(launcher, flags, devices, local_ranks):
    done = launcher.run(*flags, launcher.script(REPORTER), env={"CUDA_VISIBLE_DEVICES": "5,2,7"})
    workers = reports(done.stdout)
    assert [worker["CUDA_VISIBLE_DEVICES"] for worker in workers] == devices
    assert "".join(worker["LOCAL_RANK"] for worker in workers) == local_ranks
    first_two = [("0", "5"), ("1", "2")] if "--no-map" in flags else [("0", "2"), ("1", "5")]
    assert [(w["AUTOLAUNCH_LOCAL_RANK"], w["AUTOLAUNCH_GPU"]) for w in workers[:2]] == first_two
    assert workers[0]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert ("Unused: GPU 7" in done.stderr) == (len(workers) == 2)


def test_more_workers_than_gpus_run_with_a_warning(launcher):
    done = launcher.run("--nproc-per-node", 3, launcher.script(REPORTER), env={"CUDA_VISIBLE_DEVICES": "4, 1"})
    assert [worker["CUDA_VISIBLE_DEVICES"] for worker in reports(done.stdout)] == ["4, 1"] * 3
    assert "warning: --nproc-per-node is more than the GPUs" in done.stderr


@pytest.mark.slow
def test_modules_programs_and_another_interpreter(launcher):
    launcher.script(REPORTER, "reporter.py")
    assert reports(launcher.run("-m", "reporter", "x").stdout)[0]["argv"] == ["x"]
    assert launcher.run("--no-python", "sh", "-c", "echo $RANK/$WORLD_SIZE").stdout == "0/1\n"
    assert launcher.run("reporter.py", "x", env={"PYTHON_EXEC": "echo"}).stdout == "-u reporter.py x\n"


@pytest.mark.parametrize("own", [False, True])
def test_the_script_sees_the_python_that_it_would_see_alone(launcher, own):
    (launcher.directory / "site").mkdir()
    if own:
        launcher.script("MINE = True", "site/sitecustomize.py")
    script = launcher.script("""
        import os, sys
        print(__name__, sys.argv, sys.path, sys.modules.get("sitecustomize"))
    """)
    env = {"PYTHONPATH": str(launcher.directory / "site") if own else None}
    assert launcher.run(script, env=env).stdout == launcher.run(script, env=env, program=[sys.executable]).stdout


@pytest.mark.slow
def test_options_come_from_variables_too(launcher):
    script = launcher.script(REPORTER)
    assert len(reports(launcher.run(script, env={"PET_NPROC_PER_NODE": "2", "PET_STANDALONE": "1"}).stdout)) == 2
    workers = reports(launcher.run(script, env={"AUTOLAUNCH_OPT_PARALLEL": "tp=2,dp=2"}).stdout)
    assert [worker["AUTOLAUNCH_DP_RANK"] for worker in workers] == list("0011")


def test_a_stated_port_is_used_and_a_taken_one_is_explained(launcher):
    script = launcher.script(REPORTER)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        done = launcher.run("--master-port", port, script, status=125)
    assert f"port {port}" in done.stderr
    assert not done.stdout
    assert reports(launcher.run("--master-port", port, script).stdout)[0]["MASTER_PORT"] == str(port)


def test_one_node_opens_no_port_and_loads_no_heavy_library(launcher):
    job = launcher.start("--parallel", "tp=2", launcher.script("print('READY'); input()"))
    job.expect("READY", 2)
    first = psutil.Process(job.pid)
    for process in first, *first.children():
        assert not process.net_connections("inet")
        assert not [region.path for region in process.memory_maps() if "numpy" in region.path or "torch" in region.path]


@pytest.mark.slow
def test_simulate_starts_what_the_dry_run_showed(launcher):
    flags = ["--cluster", "example:two-leaves", "--parallel", "tp=4,dp=2"]
    plan = json.loads(launcher.run("--dry-run", "--json", *flags).stdout)
    workers = reports(launcher.run("--simulate", *flags, launcher.script(REPORTER)).stdout)
    assert plan["predicted_seconds"]["mapped"] < plan["predicted_seconds"]["default"]
    assert [(w["AUTOLAUNCH_NODE"], int(w["AUTOLAUNCH_GPU"]), w["CUDA_VISIBLE_DEVICES"]) for w in workers] == [
        (row["node"], row["gpu"], row["cuda_visible_devices"]) for row in plan["ranks"]
    ]
    assert "".join(worker["GROUP_RANK"] for worker in workers) == "00112233"


def test_more_workers_than_the_soft_limit_on_files_allows(launcher):
    limited = ["sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh", *AUTOLAUNCH, "--log-dir", os.devnull]
    assert launcher.run("--nproc-per-node", 40, "--no-python", "echo", "x", program=limited).stdout == "x\n" * 40


def test_a_successful_run_leaves_only_its_summary(launcher):
    launcher.run("--nproc-per-node", 2, launcher.script(""))
    (path,) = [path for path in (launcher.directory / "tmpdir").rglob("*") if not path.is_dir()]
    summary = json.loads(path.read_text())
    assert (summary["status"], summary["cause"]) == (0, None)
    assert [row["status"] for row in summary["attempts"][0]["ranks"]] == [0, 0]


DDP = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(dist.get_rank())
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
with open(f"{sys.argv[1]}{dist.get_rank()}", "w") as file:
    print([p.tolist() for p in model.parameters()], file=file)
dist.destroy_process_group()
"""


@pytest.mark.torch
def test_ddp_ends_with_the_same_weights_as_under_torchrun(launcher):
    script = launcher.script(DDP)
    launcher.run("--nproc-per-node", 2, script, "ours")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher.run("--nproc-per-node", 2, script, "theirs", program=torchrun)
    for rank in range(2):
        assert (launcher.directory / f"ours{rank}").read_text() == (launcher.directory / f"theirs{rank}").read_text()


@pytest.mark.torch
def test_the_advice_for_a_crash_at_exit_ends_gloos_threads(launcher):
    """The example follows that advice, and autolaunch's hooks must not keep the group open either."""
    script = launcher.script(f"""
        import psutil, runpy, torch.distributed as dist
        destroy = dist.destroy_process_group
        def count_and_destroy():
            before = psutil.Process().num_threads()
            destroy()
            print("ENDED", before - psutil.Process().num_threads())
        dist.destroy_process_group = count_and_destroy
        runpy.run_path({str(Path(__file__).parents[3] / "examples/train.py")!r})
    """)
    ended = re.findall(r"ENDED (\d+)", launcher.run("--nproc-per-node", 2, script).stdout)
    assert [int(count) >= 2 for count in ended] == [True, True]  # gloo has two threads for collectives


@pytest.mark.slow
def test_an_outer_launchers_ranks_are_corrected_but_not_invented(launcher):
    command = ["--nproc-per-node", 2, launcher.script(REPORTER)]
    outer = {"NODE_RANK": "5", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
    workers = reports(launcher.run(*command, env=outer).stdout)
    assert [[worker[name] for name in outer] for worker in workers] == [["0", "0"], ["0", "1"]]
    assert not outer.keys() & reports(launcher.run(*command, env=dict.fromkeys(outer)).stdout)[0].keys()
