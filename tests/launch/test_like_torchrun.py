"""Scripts with awkward lives give the same result under torchrun and here."""

import re
import sys
from pathlib import Path

import psutil
import pytest

from autolaunch.launch.network import own_addresses
from tests.driving import free_ports

pytestmark = pytest.mark.torch
SCRIPTS = Path(__file__).with_name("awkward")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def results(output):
    return sorted(re.findall(r"RESULT (.*)", output))


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.stem)
def test_same_results(launcher, script):
    ours = results(launcher.run("--nproc-per-node", 3, script).stdout)
    assert len(ours) >= 2
    static = ["--master-port", *free_ports(1)]  # under --standalone, torchrun 2.4 leaves the store to rank 0
    assert ours == results(launcher.run("--nproc-per-node", 3, *static, script, program=TORCHRUN).stdout)


def test_the_store_outlives_rank_zeros_whole_node(launcher):
    flags = ["--nnodes", 2, "--master-port", *free_ports(1), SCRIPTS / "rank0_ends_first.py"]
    jobs = [launcher.start("--node-rank", rank, "--nproc-per-node", rank + 1, *flags) for rank in range(2)]
    assert [job.finish() for job in jobs] == [0, 0], jobs[1].output
    assert results(jobs[1].output) == ["1 2.0", "2 2.0"]


def test_the_jobs_port_stays_free_for_a_script_that_makes_its_group_on_another(launcher):
    script = launcher.script("""
        import os, socket, sys, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=rank, world_size=2)
        if not rank:
            socket.create_server(("", int(os.environ["MASTER_PORT"]))).close()
        dist.all_reduce(total := torch.ones(1))
        print(f"RESULT {total.item()}")
        dist.destroy_process_group()
    """)
    assert results(launcher.run("--nproc-per-node", 2, script, *free_ports(1)).stdout) == ["2.0"] * 2


def test_one_process_serves_an_empty_store_to_each_attempt_on_the_same_port(launcher):
    script = launcher.script("""
        import os, psutil, sys, torch.distributed as dist
        dist.init_process_group("gloo")
        (server,) = [p.pid for p in psutil.Process().parent().children() if "store_host.py" in p.cmdline()[1]]
        print("RESULT", dist.distributed_c10d._get_default_store().add("attempts", 1), server)
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    first, second = results(launcher.run("--max-restarts", 1, "--master-port", *free_ports(1), script).stdout)
    assert (first, first[:2]) == (second, "1 ")


def test_a_job_that_has_its_groups_outlives_the_stores_process(launcher):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        print("READY")
        input()
        dist.barrier()
        dist.destroy_process_group()
    """
    job = launcher.start(launcher.script(script))
    job.expect("READY")
    (store,) = [p for p in psutil.Process(job.pid).children(recursive=True) if "store_host.py" in p.cmdline()[1]]
    store.kill()
    job.expect("serves torch's store was killed")
    job.process.stdin.write(b"\n")
    job.process.stdin.flush()
    assert job.finish() == 0


def test_with_no_inject_the_store_outlives_rank_zero_too(launcher):
    done = launcher.run("--no-inject", "--nproc-per-node", 3, SCRIPTS / "rank0_ends_first.py")
    assert results(done.stdout) == ["1 2.0", "2 2.0"]


LISTENERS = """
import os, psutil, sys, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
port = int(os.environ["MASTER_PORT"])
print("RESULT", *[c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == port])
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("case", ["standalone", "own address", "simulated"])
def test_on_one_machine_the_store_listens_on_loopback_only(launcher, case):
    flags = {
        "own address": ["--nproc-per-node", 2, "--master-addr", own_addresses()[0]],
        "simulated": ["--simulate", "--cluster", "example:two-leaves", "--nnodes", 2, "--nproc-per-node", 1],
    }.get(case, ["--standalone", "--nproc-per-node", 2])
    assert results(launcher.run(*flags, launcher.script(LISTENERS)).stdout) == ["127.0.0.1"] * 2
