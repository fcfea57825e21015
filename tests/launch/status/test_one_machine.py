"""`autolaunch status` for jobs whose launcher is on the same machine."""

import json
import os
import re
import signal

import psutil
import pytest

from tests.driving import AUTOLAUNCH, free_ports, wait_until_gone
from tests.launch.status.asking import PAUSES, WATCHED, WITHOUT_SLURM, eventually, once_running, records_of

SIMULATED = ["--simulate", "--cluster", "example:two-leaves"]
STALLS_ON_THE_HOME = """
import sys, threading, autolaunch.cli
def stall(event, arguments):
    if event in ("open", "os.scandir", "os.mkdir") and ".local/state" in str(arguments[0]):
        threading.Event().wait()
sys.addaudithook(stall)
autolaunch.cli.main()
"""


@pytest.mark.slow
def test_a_running_job_by_every_name_and_then_its_summary(launcher, asked, shown):
    flags = [*SIMULATED, "--parallel", "tp=4,dp=2"]
    plan = json.loads(launcher.run(*flags, "--dry-run", "--json").stdout)
    assert asked() == {"version": 1, "jobs": []}  # a dry run is no job
    job = launcher.start(*flags, "--log-dir", "my [logs]", launcher.script(PAUSES), env=WATCHED)
    run_id = job.expect(r"READY (\w+)\n", 8)[0]
    once_running(asked)
    (directory,) = (launcher.directory / "my [logs]").glob("*/summary.json")
    for name in [], [run_id], ["my [logs]/"], [directory.parent], [directory]:
        seen = asked(*name)
        assert (seen["state"], seen["run_id"], seen["attempt"], seen["notes"]) == ("running", run_id, 0, [])
    assert (seen["version"], seen["slow"], seen["hung"]) == (1, [], [])
    assert seen["predicted_seconds"] == plan["predicted_seconds"]
    assert [(r["rank"], r["node"], r["gpu"], r["collectives"]) for r in seen["ranks"]] == [
        (r["rank"], r["node"], r["gpu"], None) for r in plan["ranks"]
    ]
    eventually(lambda: asked("--stacks")["stacks"], lambda groups: all(group["frames"] for group in groups))
    text = shown("--stacks")
    assert re.search(r"running(.|\n)*progress +unknown(.|\n)*ranks 0-7\n(.|\n)*in wait_for_the_test", text), text
    (group,) = asked("--stacks")["stacks"]
    assert group["ranks"] == list(range(8)) and "wait_for_the_test" in group["frames"][0]

    job.process.terminate()
    assert job.finish() == 143
    assert json.loads(directory.read_text())["predicted_seconds"] == plan["predicted_seconds"]
    for name in [], [run_id], [directory.parent]:
        seen = asked(*name)
        assert (seen["state"], seen["status"], seen["cause"]["kind"]) == ("failed", 143, "signal")
    assert "Cause: stopped by SIGTERM" in shown()


def test_two_running_jobs_and_the_stack_of_a_rank_without_torch(launcher, asked, shown):
    launcher.start("--rdzv-id", "first", launcher.script(PAUSES)).expect("READY")
    once_running(asked)
    assert "in wait_for_the_test" in shown("--stacks")  # a signal would end its pause
    launcher.start("--rdzv-id", "second", launcher.script(PAUSES)).expect("READY")
    eventually(lambda: re.findall(r"(\w+) +running", shown()), ["first", "second"].__eq__)


def test_a_job_that_waits_for_its_nodes_is_starting(launcher, asked):
    launcher.start("--nnodes", 2, "--master-port", *free_ports(1), launcher.script(""))
    seen = eventually(asked, lambda seen: "state" in seen)
    assert (seen["state"], seen["ranks"]) == ("starting", [])


@pytest.mark.slow
def test_a_restart_and_the_time_that_it_costs(launcher, asked, shown):
    """Rank 1 holds up the restart until it is told to go."""
    script = launcher.script("""
        import os, signal, sys
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            print("AGAIN"), signal.pause()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open("both", "r" if os.environ["RANK"] == "0" else "w")
        sys.exit(3) if os.environ["RANK"] == "0" else input()
    """)
    os.mkfifo(launcher.directory / "both")
    job = launcher.start("--nproc-per-node", 2, "--max-restarts", 1, "--shutdown-timeout", 100, script)
    job.expect("stopping the other workers")
    during = eventually(asked, lambda seen: seen["restart_seconds"] > 0)
    assert (during["state"], during["attempt"], during["cause"]["rank"]) == ("restarting", 0, 0)
    job.process.stdin.close()
    job.expect("AGAIN", 2)
    after = once_running(asked)
    later = eventually(asked, lambda seen: seen["seconds"] > after["seconds"])
    assert (after["state"], after["attempt"], after["cause"]) == ("running", 1, None)
    assert during["restart_seconds"] < after["restart_seconds"] == later["restart_seconds"] < after["seconds"]
    assert re.search(r"restarts +1; .* lost to restarts", shown())


TRAINS = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
def stuck_here():
    while True:
        print("still here"), time.sleep(0.2)
print("READY")
while True:
    time.sleep(0.04 if dist.get_rank() == 1 else 0.01)
    if dist.get_rank() == 2 and os.path.exists("hang"):
        stuck_here()
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.torch
def test_progress_and_who_is_slow_or_hung(launcher, asked, shown):
    job = launcher.start("--nproc-per-node", 3, "--hang-timeout", 4, "--log-dir", "logs", launcher.script(TRAINS))
    job.expect("is slow")
    seen = asked()
    assert (seen["state"], seen["slow"], seen["hung"]) == ("running", [1], [])
    assert 0 < seen["collectives_per_second"] < 50 and all(rank["collectives"] > 0 for rank in seen["ranks"])
    assert re.search(r"collectives per second(.|\n)*Rank 1 .* is slow(.|\n)*\n +1 .* slow\n", shown())
    launcher.script("", "hang")
    job.expect("The job goes on")
    seen = asked("--stacks")
    assert (seen["state"], seen["hung"]) == ("hung", [2])
    assert [group["ranks"] for group in seen["stacks"] if "stuck_here" in group["frames"][0]] == [[2]]
    (metrics,) = launcher.directory.glob("logs/*/metrics.prom")
    counted = f'rank="2",node="{seen["ranks"][2]["node"]}"}} {seen["ranks"][2]["collectives"]}\n'
    eventually(metrics.read_text, lambda text: 'state="hung"} 1' in text and counted in text)
    job.process.terminate()
    job.finish()
    ended = asked()
    assert (ended["slow"], ended["ranks"][2]["collectives"]) == ([1], seen["ranks"][2]["collectives"])


@pytest.mark.slow
def test_a_launcher_that_is_stopped_and_then_killed(launcher, asked, shown):
    job = launcher.start("--log-dir", "logs", launcher.script(PAUSES))
    job.expect("READY")
    for pattern in "home/**/jobs/*.json", "logs/*/.status":
        eventually(lambda p=pattern: [f.read_text() for f in launcher.directory.glob(p)], lambda t: "running" in str(t))
    everything = [job.pid, *(child.pid for child in psutil.Process(job.pid).children(recursive=True))]
    os.kill(job.pid, signal.SIGSTOP)
    assert re.search(r"running.*\nIts launcher does not answer.* s ago", shown())
    os.kill(job.pid, signal.SIGKILL)
    assert wait_until_gone(everything) == []
    for name in [], ["logs"]:
        seen = asked(*name)
        assert (seen["state"], seen["status"], len(seen["ranks"])) == ("failed", None, 1)
    assert "killed without warning" in shown()


@pytest.mark.slow
def test_watch_follows_a_job_to_its_end(launcher, asked):
    job = launcher.start(launcher.script("print('READY'); input()"))
    job.expect("READY")
    once_running(asked)
    watch = launcher.start("status", "--watch", "--json", env=WITHOUT_SLURM)
    watch.expect("\n")
    launcher.start(launcher.script(PAUSES, "other.py")).expect("READY")
    job.process.stdin.write(b"\n")
    job.process.stdin.close()
    assert watch.finish() == 0
    seen = [json.loads(line) for line in watch.output.splitlines()]
    assert (seen[0]["state"], seen[-1]["state"], len({s["run_id"] for s in seen})) == ("running", "finished", 1)
    head = ["/bin/sh", "-c", '"$@" | read line', "sh", *AUTOLAUNCH]
    assert launcher.run("status", "--watch", program=head, env=WITHOUT_SLURM).stderr == ""


@pytest.mark.parametrize(
    "home", ["a file", pytest.param("full", marks=pytest.mark.root), pytest.param("stalled", marks=pytest.mark.slow)]
)
def test_a_bad_home_stops_neither_the_job_nor_its_status(launcher, asked, monkeypatch, home):
    program = AUTOLAUNCH
    if home == "a file":
        launcher.env["HOME"] = str(launcher.directory / launcher.script("", "file"))
        monkeypatch.setenv("HOME", launcher.env["HOME"])
    elif home == "full":
        fill = 'mount -t tmpfs -o size=4k none "$HOME" && head -c 4096 /dev/zero > "$HOME/all" && exec "$@"'
        program = ["unshare", "--mount", "sh", "-c", fill, "sh", *AUTOLAUNCH]
    else:  # as on a file server that has gone
        program = [AUTOLAUNCH[0], launcher.script(STALLS_ON_THE_HOME, "stalls.py")]
    job = launcher.start("-q", launcher.script("print('READY'); input()"), program=program)
    job.expect("READY")
    assert once_running(asked)["notes"] == []
    job.process.stdin.write(b"\n")
    job.process.stdin.close()
    assert (job.finish(), records_of(launcher)) == (0, [])
    ready, *warnings = sorted(job.output.splitlines())  # stdout and stderr come in either order
    assert (ready, ["does not answer" in line for line in warnings]) == ("READY", [True] * (home == "stalled"))


@pytest.mark.slow
def test_the_metrics_file_is_kept_current(launcher):
    job = launcher.start("--log-dir", "logs", "--rdzv-id", 'a"b\\', "--nproc-per-node", 2, launcher.script(PAUSES))
    job.expect("READY", 2)

    def samples():
        lines = "".join(path.read_text() for path in launcher.directory.glob("logs/*/metrics.prom")).splitlines()
        form = r'autolaunch_(\w+)\{run_id="a\\"b\\\\"(.*)\} ([\d.]+)'
        found = [re.fullmatch(form, line) for line in lines if not line.startswith("#")]
        return {match[1] + match[2]: float(match[3]) for match in found}

    first = eventually(samples, lambda seen: seen.get('state,state="running"'))
    assert (first["ranks"], first['state,state="failed"'], "exit_status" in first) == (2, 0, False)
    eventually(samples, lambda seen: seen["updated_timestamp_seconds"] > first["updated_timestamp_seconds"])
    job.process.terminate()
    job.finish()
    assert (samples()['state,state="failed"'], samples()["exit_status"]) == (1, 143)
