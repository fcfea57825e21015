"""Asks Slurm's controller through scontrol. Each call may take seconds, so make it in a child process."""

from __future__ import annotations

import math
import os
import re
import signal
import subprocess
import time
from typing import NamedTuple

from autolaunch.errors import ClusterError
from autolaunch.formats.hostlist import expand_hostlist


def scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(getattr(error, "strerror", None) or "no answer in 120 s")
    else:
        if not done.returncode:
            return done.stdout.decode(errors="replace")
        problem = (done.stderr or done.stdout).decode(errors="replace").strip()
    raise ClusterError(
        f"`{' '.join(command)}` failed: {problem}",
        "If the job has ended, unset SLURM_JOB_ID. To use this node alone, add --standalone.",
    )


def allocated_gpus(job: str) -> dict[str, int]:
    """Return the number of GPUs granted on each node, from the text of `scontrol -d show job`.

    >>> allocated_gpus("  Nodes=n[1-2] CPU_IDs=0 Mem=1 GRES=gpu:a100:2(IDX:0-1),gpu:v100:1(IDX:2),nic:1")
    {'n1': 3, 'n2': 3}
    """
    return {
        node: sum(map(int, re.findall(r"(?:^|,)(?:gres[/:])?gpu(?::[^:(,]+)?:(\d+)", gres)))
        for nodes, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", job, re.MULTILINE)
        for node in expand_hostlist(nodes)
    }


def own_record(listing: str, job_id: str) -> str:
    """Pick a job's record from scontrol's listing, which has all tasks of an array if the id is the array's too."""
    records = re.split(r"^(?=JobId=)", listing, flags=re.MULTILINE)
    return next((record for record in records if record.startswith(f"JobId={job_id} ")), listing)


def asks_no_kill(text: str) -> bool:
    """Return whether a batch script's header, or the SubmitLine of a job's record, has --no-kill.

    >>> [asks_no_kill(t) for t in ("#SBATCH -N3 -k", " SubmitLine=salloc --no-kill", "#SBATCH --no-kill=off", "ls -k")]
    [True, True, False, False]
    """
    return bool(re.search(r"^(#SBATCH| *SubmitLine=)([^#\n]*\s)?(-k|--no-k(il?l?)?)(?!\S)", text, re.MULTILINE))


def pins_tasks(config: str) -> bool:
    """Return whether `scontrol show config` shows a plugin that binds tasks. Without one, --cpu-bind warns."""
    return bool(re.search(r"^TaskPlugin\s*=.*(affinity|cgroup)", config, re.MULTILINE))


class SlurmKill(NamedTuple):
    """When Slurm will send SIGKILL to the job."""

    seconds: float  # from now; infinite without a time limit
    is_under_way: bool  # the job was cancelled, preempted or timed out, so `seconds` is Slurm's KillWait


def next_kill(job_id: str) -> SlurmKill:
    """Ask Slurm when it will kill the job. Call this in a child process."""
    # Slurm signals the job's steps one after another, so its SIGTERM may reach this one while scontrol runs.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ["SLURM_TIME_FORMAT"] = "%s"
    record = own_record(scontrol("show", "job", job_id), job_id)
    return read_kill(record, scontrol("show", "config"), time.time())


def read_kill(record: str, config: str, now: float) -> SlurmKill:
    """Work out when Slurm will kill the job, from the job's record and Slurm's configuration.

    >>> config = "KillOnBadExit           = 0\\nKillWait                = 30 sec"
    >>> read_kill("JobState=COMPLETING EndTime=1000", config, 1001)
    SlurmKill(seconds=30.0, is_under_way=True)
    >>> read_kill("JobState=RUNNING EndTime=1060", config, 1000).seconds
    90.0
    """
    if not (match := re.search(r"^KillWait\s*=\s*(\d+)", config, re.MULTILINE)):
        raise ClusterError("Slurm's configuration has no KillWait")
    if "JobState=RUNNING" not in record:
        return SlurmKill(float(match[1]), True)
    end = re.search(r"\bEndTime=(\d+)(?!\S)", record)
    return SlurmKill(max(int(end[1]) - now, 0) + float(match[1]) if end else math.inf, False)


def describe_grace(shutdown_timeout: float, kill: SlurmKill | None) -> str:
    """Say how long workers have after SIGTERM. `kill` is None if Slurm could not be asked."""
    if not kill:
        return f"workers have up to {shutdown_timeout:g} s to exit, or Slurm's KillWait if it is ending the job."
    if kill.seconds > shutdown_timeout:
        more = f" Slurm would allow --shutdown-timeout up to {kill.seconds:g}." * kill.is_under_way
        return f"workers have {shutdown_timeout:g} s to exit.{more}"
    if kill.is_under_way:
        advice = "`#SBATCH --signal=B:USR1@300` warns earlier"
        return f"workers have {kill.seconds:g} s to exit. That is Slurm's KillWait; {advice}."
    return f"workers have about {kill.seconds:.0f} s to exit, until the job's time in Slurm is up."


def srun_ports(config: str) -> range:
    """Return the SrunPortRange of Slurm's configuration, which is empty if it is not set.

    >>> srun_ports("SrunPortRange           = 60001-60100"), srun_ports("SrunPortRange           = 0-0")
    (range(60001, 60101), range(0, 0))
    """
    match = re.search(r"^SrunPortRange\s*=\s*([1-9]\d*)-(\d+)", config, re.MULTILINE)
    return range(int(match[1]), int(match[2]) + 1) if match else range(0)
