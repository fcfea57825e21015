"""A user's project on a login node of the Slurm lab, and the script that most scenarios train with."""

import concurrent.futures
import contextlib
import json
import re
import sys
import time
import traceback
from pathlib import Path

from tests.driving import PATIENCE, Launcher
from tests.lab.cluster import SYSTEM_PATH, Lab

# Slurm keeps a job that it has requeued waiting until the job's credential has expired, which takes 120 s by default.
SHORT_REQUEUES = "AuthInfo=socket={directory}/run/munge.sock,cred_expire=10\n"
LEAD = 30  # seconds, for --save-signal
# Its first argument says what it does in each allocation, such as "wait,finish". Each rank counts its starts in a file.
SCRIPT = """
import os, signal, subprocess, sys, time
env, got = os.environ, []
signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
rank, job = int(env["RANK"]), env["SLURM_JOB_ID"]
with open(f"starts-{rank}", "a+") as starts:
    starts.seek(0)
    turn = len(starts.readlines())
    starts.write(f"{os.getpid()}\\n")
# A rank that acted at once could get a slower one stopped before it has counted this turn.
for peer in range(int(env["WORLD_SIZE"])):
    while not os.path.exists(f"starts-{peer}") or len(open(f"starts-{peer}").readlines()) <= turn:
        time.sleep(0.1)
act = sys.argv[1].split(",")[turn]
print(f"UP turn {turn} rank {rank} job {job} run {env['AUTOLAUNCH_RUN_ID']} on {os.uname().nodename}", sys.argv[2:])
if act == "deaf":
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
while act in ("wait", "deaf", "requeue") and not got:
    time.sleep(0.1)
if act == "wait":
    # Rank 0 saves only when its peers have exited, with an error, which must not get it stopped.
    while not rank and any(os.path.exists(f"/proc/{open(f'starts-{peer}').read().split()[-1]}")
                           for peer in range(1, int(env["WORLD_SIZE"]))):
        time.sleep(0.1)
    time.sleep(0 if rank else 1)
    print("SAVED", rank)
    sys.exit(3 * rank)
if act == "requeue":
    subprocess.run(["scontrol", "requeue", job])
    time.sleep(600)
if act == "save-and-fail":
    open("model.ckpt", "w").write(str(turn))
if act == "lose-node":
    if rank:
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)
if act.endswith("fail"):
    raise RuntimeError("the loss is NaN")
if act == "done":
    open("done", "w").close()
"""


class Project:
    def __init__(self, lab, directory):
        directory.mkdir()
        self.lab, self.directory, self.launcher = lab, directory, Launcher(directory)
        self.launcher.env |= {**lab.env, "PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}"}
        del self.launcher.env["CUDA_VISIBLE_DEVICES"]
        self.write("train.py", SCRIPT)

    def write(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        return self.launcher.script(text, name)

    def run(self, *command, **how):
        """Run a command on the login node."""
        return self.launcher.run(*command, program=self.lab.on(), **how)

    def submit(self, sbatch, *arguments):
        """Submit a run, and return its id and its output, which ends when the run does."""
        run = self.run("autolaunch", "submit", *sbatch.split(), "--", *arguments).stdout
        assert re.fullmatch(r"[0-9a-f]{16}\n", run)
        return run.strip(), self.follow(run.strip())

    def sbatch(self, sbatch, script, *arguments):
        """Submit the user's own script, and return its job id and its run's output."""
        path = self.write("own.sbatch", f"#!/bin/bash\n{script}\n")
        job = self.run("sbatch", "--parsable", *sbatch.split(), path, *arguments).stdout.strip()
        until(lambda: list(self.directory.glob("autolaunch-runs/*/allocation-1/record.json")))
        return job, self.follow(job)

    def follow(self, name):
        return self.launcher.start("autolaunch", "logs", "--follow", name, program=self.lab.on())

    def status(self, name):
        return json.loads(self.run("autolaunch", "status", "--json", name).stdout)

    def show(self, job):
        return self.run("scontrol", "show", "job", job).stdout

    def ending(self, name, log):
        """Wait for the end, check that nothing stays queued, and return the state and how each allocation ended."""
        assert log.finish() == 0, log.output
        status = self.status(name)
        until(lambda: str(self.directory) not in self.run("squeue", "--noheader", "--format=%Z/").stdout)
        return status["state"], [allocation["ended_by"] for allocation in status["allocations"]]

    def end_soon(self, job):
        """Bring the time limit near, now that the job is known to train, and give the next allocation a long one."""
        self.run("scontrol", "update", f"JobId={job}", f"EndTime=now+{LEAD + 8}")
        until(lambda: "Restarts=1" in self.show(job))
        self.run("scontrol", "update", f"JobId={job}", "TimeLimit=30")

    def turns(self):
        return len((self.directory / "starts-0").read_text().splitlines())


def lab_with(conf="", **size):
    lab = Lab(**size)
    lab.env["SLURM_LAB_CONF"] = SHORT_REQUEUES.format(directory=lab.directory) + conf
    return lab


def until(condition):
    """Wait for something that Slurm does not announce."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(1)
    return result


def play_side_by_side(lab, directory, scenarios):
    """Run each function with a project of its own, all at once, since they mostly wait for Slurm's clock."""

    def play(scenario):
        project = Project(lab, directory / f"{scenario.__name__} 100%")
        try:
            with project.launcher:
                scenario(project)
        except Exception:
            outputs = ""
            with contextlib.suppress(OSError):
                outputs = "".join(path.read_text()[-3000:] for path in project.directory.glob("**/*.out"))
            return f"{scenario.__name__}: {traceback.format_exc()}\n{outputs}"

    with concurrent.futures.ThreadPoolExecutor(len(scenarios)) as pool:
        failures = list(filter(None, pool.map(play, scenarios)))
    assert not failures, "\n".join(failures)
