"""Asks Slurm about a batch job, and submits, requeues and cancels one."""

from __future__ import annotations

import contextlib
import math
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from datetime import datetime

from autolaunch.errors import ClusterError
from autolaunch.formats.status import EndedBy

PATIENT_SECONDS = 120
# Slurm keeps a requeued job waiting for two minutes, unless its start time is still ahead when its last process ends.
_REQUEUE_DELAY_SECONDS = 10
_RUNNING = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")
_BY_STATE: dict[str, EndedBy] = {
    "CANCELLED": "cancelled",
    "TIMEOUT": "time limit",
    "DEADLINE": "time limit",
    "PREEMPTED": "preemption",
    "NODE_FAIL": "node failure",
    "BOOT_FAIL": "node failure",
}
ENDED_STATES = (*_BY_STATE, "COMPLETED", "FAILED", "OUT_OF_MEMORY")
_BY_MESSAGE: dict[bytes, EndedBy] = {
    b"": "cancelled",
    b"SIGNAL T": "cancelled",  # "DUE to SIGNAL Terminated", in the newest versions
    b"TIME LIMIT": "time limit",
    b"PREEMPTION": "preemption",
    b"NODE FAILURE": "node failure",
    b"JOB REQUEUE": "requeue",
}
_TAIL_BYTES = 2**20
# These describe one allocation, or this process's place in it.
_OF_THIS_JOB = re.compile(
    r"SLURM_(?!CONF$|CONF_SERVER$|JWT$).*|SLURMD_.*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|PMIX?_(?!MCA_).*|HOSTNAME"
)


class BatchJob:
    """The text of `scontrol show job`, with times in seconds."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __getitem__(self, key: str) -> str:
        """Return a value that has no spaces, or "" if it is not set."""
        match = re.search(rf"(?<!\S){re.escape(key)}=(\S*)", self.text.partition("\n")[2])
        return match[1] if match and match[1] not in ("(null)", "N/A", "None", "Unknown") else ""

    def line(self, key: str) -> str:
        """Return a value that reaches to the end of its line."""
        match = re.search(rf"(?<!\S){key}=(.*)", self.text)
        return match[1] if match else ""

    def time(self, key: str) -> float:
        return float(self[key]) if self[key].isdecimal() else math.inf

    @property
    def state(self) -> str:
        return self["JobState"]

    @property
    def restarts(self) -> int:
        return int(self["Restarts"] or 0)

    @property
    def is_running(self) -> bool:
        return self.state in _RUNNING

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def end_time(self) -> float:
        """The time at which the job reaches its limit. Slurm shows a job that has none as ending in a year."""
        return math.inf if self["TimeLimit"] == "UNLIMITED" else self.time("EndTime")

    def ending(self, restarts: int, has_coordinator: bool) -> EndedBy | None:
        """Say why Slurm ends or has ended the allocation that began after so many `restarts`, or None if it has not.

        While a job's processes end, Slurm shows COMPLETING in place of the cause. If the coordinator is still there to
        ask, the batch script has not simply exited, so the lack of any other cause means scancel.
        """
        if self.restarts > restarts:
            return "requeue"
        if self.state in _BY_STATE:
            return _BY_STATE[self.state]
        if self["PreemptTime"]:
            return "preemption"
        if self.state != "COMPLETING":
            return None
        reasons: dict[str, EndedBy] = {"TimeLimit": "time limit", "NodeDown": "node failure"}
        reason = "" if self["Reason"].startswith("JobHeld") else self["Reason"]  # a running job can be held
        return reasons.get(reason, "cancelled" if has_coordinator and not reason else None)

    def may_hide(self, ending: EndedBy | None) -> bool:
        """Tell whether this result of `ending` may stand for another cause, such as scancel during a preemption."""
        return ending == "requeue" or (self.state == "COMPLETING" and ending in (None, "preemption"))


def run_client(
    command: Sequence[str],
    seconds: float = PATIENT_SECONDS,
    text: str = "",
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Run a Slurm command with `text` as its input, and return its output."""
    try:
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=seconds, cwd=cwd, env=env)
    except OSError as error:
        raise ClusterError(f"cannot run {command[0]}: {error.strerror}", "Add Slurm's directory to PATH.") from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} got no answer in {seconds:g} s") from None
    if done.returncode:
        raise ClusterError(os.fsdecode(done.stderr or done.stdout).strip() or f"{command[0]} failed")
    return os.fsdecode(done.stdout)


def show_job(job_id: str, seconds: float = PATIENT_SECONDS, cluster: str | None = None) -> BatchJob | None:
    """Return what Slurm knows of a job. That is None from some minutes after its end."""
    command = ["scontrol", *_on(cluster), "show", "job", job_id]
    try:
        return BatchJob(run_client(command, seconds, env={**os.environ, "SLURM_TIME_FORMAT": "%s"}))
    except ClusterError as error:
        if "Invalid job id" in error.message:
            return None
        raise


def cancel_jobs(job_ids: Sequence[str], cluster: str | None = None) -> None:
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SCANCEL_")}
    run_client(["scancel", *_on(cluster), "--quiet", *job_ids], env=environ)


def requeue(job_id: str, exclude: str, is_requeued: bool) -> None:
    """Requeue a job, unless it `is_requeued` already, and let it start again soon on nodes outside `exclude`.

    One scontrol does it all, since Slurm starts to kill this job's processes at the first step.
    """
    steps = [] if is_requeued else [f"requeue {job_id}"]
    steps += [f"update JobId={job_id} ExcNodeList={exclude}"] if exclude else []
    steps += [f"update JobId={job_id} StartTime=now+{_REQUEUE_DELAY_SECONDS}"]
    with contextlib.suppress(ClusterError):  # the status would not tell which step has failed
        run_client(["scontrol"], text="".join(f"{step}\n" for step in steps))


def exclude_nodes(job_id: str, hostlist: str) -> None:
    """Keep a pending job off these nodes."""
    run_client(["scontrol", "update", f"JobId={job_id}", f"ExcNodeList={hostlist}"])


def logged_ending(path: str | None, job_id: str, since: float) -> EndedBy | None:
    """Return the cause that Slurm wrote into the job's output after `since`. It outlasts Slurm's own memory."""
    number = rb"\d+" if "_" in job_id else job_id.encode()  # an array's task has a number of its own
    pattern = rb"\*\*\* JOB %b ON \S+ CANCELLED AT ([-\dT:]+)\S* (?:DUE (?:TO|to) ([A-Z ]*[A-Z]))?" % number
    with contextlib.suppress(OSError, ValueError):
        if path and os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
                for moment, cause in re.findall(pattern, file.read())[-1:]:
                    if datetime.fromisoformat(moment.decode()).timestamp() >= since:
                        return _BY_MESSAGE.get(cause)
    return None


def without_job_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment from which a job can submit another, which must not inherit this one's shape."""
    return {name: value for name, value in environ.items() if not _OF_THIS_JOB.fullmatch(name)}


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
