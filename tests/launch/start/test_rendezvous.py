"""One launcher per node, as under torchrun; all on loopback."""

import contextlib
import json
import os
import signal
import socket
import sys
import time

import psutil
import pytest

from tests.driving import PATIENCE, REPORTER, free_ports, reports, wait_until_gone

WAITS = REPORTER + "import signal; print('PID', os.getpid()); signal.pause()"


@pytest.fixture
def port():
    return free_ports(1)[0]


@pytest.fixture
def node(launcher, port):
    def start(rank, *flags, nnodes=2, script=REPORTER, env=None, **options):
        where = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        if rank is not None:
            where = ["--node-rank", rank, "--master-addr", "127.0.0.1", "--master-port", port]
        name = f"train{len(list(launcher.directory.glob('train*')))}.py"
        env = {"AUTOLAUNCH_SECRET": "s3cret", **(env or {})}
        return launcher.start("--nnodes", nnodes, *where, *flags, launcher.script(script, name), env=env, **options)

    return start


def connect(port):
    """Returns once the coordinator listens."""
    for _ in range(PATIENCE * 50):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        time.sleep(0.02)  # nothing announces a listening socket
    raise TimeoutError(port)


def ranks_of(job):
    assert job.finish() == 0, job.output
    return [int(worker["RANK"]) for worker in reports(job.output)]


@pytest.mark.parametrize(("flags", "expected"), [([], [0, 2, 1, 3]), (["--no-map"], [0, 1, 2, 3])])
@pytest.mark.slow
def test_rank_zero_stays_and_the_other_nodes_are_mapped(node, port, flags, expected):
    jobs = [
        node(rank, "--parallel", "tp=2,dp=2", *flags, nnodes=4, env={"AUTOLAUNCH_SWITCH_PATH": f"spine/leaf{rank % 2}"})
        for rank in range(4)
    ]
    ranks = [ranks_of(job)[0] for job in jobs]
    assert (ranks[0], ranks[2]) == (expected[0], expected[2])
    assert sorted(ranks) == [0, 1, 2, 3]
    assert flags == [] or ranks == expected
    assert {reports(job.output)[0]["MASTER_PORT"] for job in jobs} == {str(port)}


@pytest.mark.slow
def test_pet_variables_and_a_secret_file(launcher, port):
    secret = launcher.directory / "home/.autolaunch/secret"
    secret.parent.mkdir()
    secret.write_text("from a file\n")
    env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": str(port)}
    script = launcher.script(REPORTER)
    secret.chmod(0o644)
    assert "chmod 600" in launcher.run(script, env=env, status=2).stderr
    secret.chmod(0o600)
    jobs = [launcher.start(script, env={**env, "PET_NODE_RANK": str(rank)}) for rank in range(2)]
    assert [ranks_of(job) for job in jobs] == [[0, 1], [2, 3]]
    assert "share no secret" not in jobs[0].output
    assert "Supply it with AUTOLAUNCH_SWITCH_PATH" in jobs[0].output


@pytest.mark.slow
def test_c10d_elects_a_coordinator_and_makes_its_own_secret(node, launcher):
    jobs = [node(None, nnodes=3, env={"AUTOLAUNCH_SECRET": None}) for _ in range(3)]
    assert sorted(ranks_of(job) for job in jobs) == [[0], [1], [2]]
    assert not any("share no secret" in job.output for job in jobs)
    (secret,) = (launcher.directory / "home/.autolaunch").iterdir()
    assert (secret.name, secret.stat().st_mode & 0o777) == ("generated-secret", 0o600)


@pytest.mark.parametrize("conf", ["", ",is_host=1"])
def test_c10d_elects_a_coordinator_though_the_port_was_taken_at_first(node, port, conf):
    with socket.create_server(("127.0.0.1", port)) as holder:
        holder.settimeout(PATIENCE)
        jobs = [node(None, "--rdzv-conf", f"join_timeout=60{conf}") for _ in range(2)]
        visits = [holder.accept()[0] for _ in jobs]  # each has failed to listen, and looks for the coordinator
    for visit in visits:
        visit.close()
    assert sorted(ranks_of(job) for job in jobs) == [[0], [1]]


@pytest.mark.parametrize(
    ("rank", "status", "kind", "words"),
    [(None, 125, "launcher", "another job id"), (0, 125, "launcher", "is in use"), (None, 143, "signal", "SIGTERM")],
)
def test_a_launcher_that_ends_without_the_port_leaves_its_records(node, launcher, port, rank, status, kind, words):
    def start():
        return node(rank, "--log-dir", "logs", env={"TORCHELASTIC_ERROR_FILE": "error.json"})

    if kind == "signal":
        with socket.create_server(("127.0.0.1", port)) as holder:
            holder.settimeout(PATIENCE)
            job = start()
            with holder.accept()[0]:
                os.kill(job.pid, signal.SIGTERM)
                job.finish()
    else:
        node(None, "--rdzv-id", "another")
        connect(port).close()
        job = start()
    assert job.finish() == status
    assert job.output.count(words) == 1
    (summary,) = (json.loads(path.read_text()) for path in launcher.directory.glob("logs/*/summary.json"))
    assert (summary["status"], summary["cause"]["kind"]) == (status, kind)
    assert words in json.loads((launcher.directory / "error.json").read_text())["message"]["message"]


def test_a_node_rank_that_c10d_ignores_gets_a_note(node):
    jobs = [node(None, "--node-rank", 1), node(None)]
    assert sorted(ranks_of(job) for job in jobs) == [[0], [1]]
    assert ["--node-rank has no effect" in job.output for job in jobs] == [True, False]


def test_each_launcher_has_its_own_number_of_workers(node):
    jobs = [node(0, "--nproc-per-node", 1), node(1, "--nproc-per-node", 3)]
    assert [ranks_of(job) for job in jobs] == [[0], [1, 2, 3]]


@pytest.mark.slow
def test_strangers_do_not_disturb_the_job(node, port):
    first = node(0)
    with connect(port) as idle:
        for garbage in b"GET / HTTP/1.1\r\n\r\n", b"x" * 5000, b"[" * 4000 + b"\n", b'{"type":"hello"}\n', b"7\n":
            with connect(port) as stranger:
                stranger.sendall(garbage)
                assert b"welcome" not in stranger.makefile("rb").read(200)
        for other in node(1, env={"AUTOLAUNCH_SECRET": "wrong"}), node(1, "--rdzv-id", "another"):
            assert other.finish() == 125
            assert "another job id or secret" in other.output
        mistaken = node(1, nnodes=3)
        assert mistaken.finish() == 125
        assert "its --nnodes differs" in mistaken.output
        second = node(1)
        assert [ranks_of(first), ranks_of(second)] == [[0], [1]]
        assert json.loads(idle.makefile().readline())["type"] == "challenge"
    assert "s3cret" not in first.output + second.output


@pytest.mark.slow
def test_missing_nodes_are_named_while_waiting_and_on_timeout(node):
    first, third = (node(rank, "--rdzv-conf", "timeout=7", nnodes=4) for rank in (0, 2))
    assert first.finish() == third.finish() == 125
    assert "waiting for node ranks 1" in first.output
    assert "node ranks 1,3 did not join in 7 s" in first.output
    assert "node ranks 1,3 did not join in 7 s" in third.output


def test_ctrl_c_ends_the_wait(node, port):
    first = node(0)
    with connect(port) as visitor:
        visitor.recv(1)
        os.kill(first.pid, signal.SIGINT)
        assert first.finish() == 130


def test_a_script_missing_on_one_node_stops_all_before_any_worker(node, launcher, port):
    first = node(0)
    flags = ["--nnodes", 2, "--node-rank", 1, "--master-port", port, "gone.py"]
    second = launcher.run(*flags, env={"AUTOLAUNCH_SECRET": "s3cret"}, status=2)
    assert first.finish() == 2
    assert "no script gone.py" in first.output
    assert "no script gone.py" in second.stderr
    assert not reports(first.output)


def test_another_version_is_caught(node):
    older = [
        sys.executable,
        "-c",
        "import autolaunch as a; a.__version__ = '0.0'; import autolaunch.cli as c; c.main()",
    ]
    first, second = node(0), node(1, program=older)
    assert first.finish() == second.finish() == 125
    assert "it has autolaunch 0.0" in first.output
    assert "Install the same version" in second.output


def test_two_ranks_on_one_gpu_are_caught(node):
    jobs = [node(rank, env={"CUDA_VISIBLE_DEVICES": "GPU-1234abcd"}) for rank in range(2)]
    for job in jobs:
        assert job.finish() == 125
        assert "would share GPU-1234abcd" in job.output
        assert not reports(job.output)


def test_every_node_names_the_same_cause_and_has_its_status(node):
    jobs = [node(0, script=WAITS), node(1, script="raise SystemExit(9)")]
    assert [job.finish() for job in jobs] == [9, 9]
    assert len({job.output.rpartition("error: ")[2] for job in jobs}) == 1


def test_a_node_that_finishes_early_waits_for_the_others(node):
    slow, quick = node(0, script="input(); raise SystemExit(4)"), node(1, script=WAITS.rpartition(";")[0])
    assert wait_until_gone([int(quick.expect(r"PID (\d+)\n")[0])]) == []
    slow.process.stdin.write(b"\n")
    slow.process.stdin.flush()
    assert quick.finish() == 4


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("role", ["launcher", "agent"])
@pytest.mark.slow
def test_all_nodes_end_when_any_process_is_killed(node, rank, role):
    jobs = [node(node_rank, script=WAITS) for node_rank in range(2)]
    workers = [int(job.expect(r"PID (\d+)\n")[0]) for job in jobs]
    os.kill(jobs[rank].pid if role == "launcher" else psutil.Process(workers[rank]).ppid(), signal.SIGKILL)
    assert jobs[1 - rank].finish() == 125
    assert "error:" in jobs[1 - rank].output
    assert wait_until_gone(workers) == []


def test_an_elastic_job_starts_with_those_that_came(node):
    jobs = [node(None, "--rdzv-conf", "last_call_timeout=0", nnodes="2:3", script=WAITS) for _ in range(2)]
    for job in jobs:
        job.expect("PID")
        assert reports(job.output)[0]["WORLD_SIZE"] == "2"


def test_an_elastic_job_outlives_a_preempted_node(node):
    script = REPORTER + "if os.environ['WORLD_SIZE'] == '2': print('READY'); input()"
    jobs = [node(rank, "--max-restarts", 1, nnodes="1:2", script=script) for rank in range(2)]
    for job in jobs:
        job.expect("READY")
    os.kill(jobs[1].pid, signal.SIGTERM)
    assert [job.finish() for job in jobs] == [0, 143]
    assert [worker["WORLD_SIZE"] for worker in reports(jobs[0].output)] == ["2", "1"]


def test_a_coordinator_goes_on_after_ctrl_z(node):
    jobs = [node(rank, script="import sys; print('READY'); sys.stdin.read()") for rank in range(2)]
    for job in jobs:
        job.expect("READY")
    os.killpg(jobs[0].pid, signal.SIGTSTP)
    jobs[0].expect("goes on in the background")
    for job in jobs:
        job.process.stdin.close()
    assert [job.finish() for job in jobs] == [0, 0]
