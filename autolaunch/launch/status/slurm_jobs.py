"""What Slurm knows of jobs: whose they are, where their coordinator may be, and how they ended."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from autolaunch.errors import AutolaunchError, ClusterError
from autolaunch.formats.hostlist import expand_hostlist
from autolaunch.formats.status import JobRecord, State
from autolaunch.launch.processes import shell_status
from autolaunch.launch.slurm.batch_jobs import ENDED_STATES

JOB_ID = re.compile(r"\d+([_+]\d+)?", re.ASCII)
_COLUMNS = "JobID JobArrayID UserID State BatchFlag BatchHost AllocNodes exit_code Reason StdOut".split()  # noqa: SIM905


class SqueueTimedOut(ClusterError):
    """Slurm is there, but has not answered in time."""


class SlurmJob(NamedTuple):
    number: str
    id: str  # as squeue shows it
    uid: str
    state: str
    batch_flag: str
    batch_host: str
    submit_host: str
    exit_code: str
    reason: str
    output: str

    @property
    def is_batch(self) -> bool:
        """Tell whether sbatch made the job, and not salloc or srun."""
        return self.batch_flag != "0"

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def has_processes(self) -> bool:
        return not self.has_ended and not self.state.startswith(("PENDING", "REQUEUE", "SPECIAL_EXIT"))

    def status(self) -> JobRecord:
        """Return what Slurm knows as a record, for a job whose own record cannot be seen from here."""
        state: State = "finished" if self.state == "COMPLETED" else "failed" if self.has_ended else "starting"
        reason = "" if self.reason == "None" else f" ({self.reason})"
        job = JobRecord(state, round(time.time(), 3), slurm_job_id=self.id)
        job = job.noting(f"Slurm says that the job is {self.state}{reason}.")
        if not self.has_ended:
            return job
        status = _exit_status(self.exit_code)
        output = f" Its output is in {self._output_path()}." if self.is_batch and self.output else ""
        return job._replace(status=status or (0 if state == "finished" else None)).noting(
            f"No record of an autolaunch run is to be seen from here; if it had a --log-dir, name that.{output}"
        )

    def _output_path(self) -> str:
        array, _, task = self.id.partition("_")
        return self.output.replace("%j", self.number).replace("%A", array).replace("%a", task or "%a")


def _exit_status(text: str) -> int:
    """Turn squeue's exit code into a shell's exit status.

    Slurm 22.05 prints the wait status, and 24.11 the code and the signal.

    >>> [_exit_status(text) for text in ("1792", "7:0", "15", "0:15", "")]
    [7, 7, 143, 143, 0]
    """
    numbers = [int(digits) for digits in re.findall(r"\d+", text)] or [0]
    code, signal = numbers[:2] if len(numbers) > 1 else (numbers[0] >> 8 & 0xFF, numbers[0] & 0x7F)
    return shell_status(-signal or code)


def slurm_jobs(job_id: str | None, seconds: float) -> list[SlurmJob]:
    """Return that job or array, or else all of the user's. Slurm forgets a job some minutes after its end."""
    which = f"--jobs={job_id}" if job_id else f"--user={os.getuid()}"
    columns = ",".join(f"{column}:|" for column in _COLUMNS)
    rows = _squeue([which, "--array", "--states=all", f"--Format={columns}"], seconds)
    fields = (row.removesuffix("|").split("|", len(_COLUMNS) - 1) for row in rows)
    return [SlurmJob(*row) for row in fields if len(row) == len(_COLUMNS)]


def first_nodes(jobs: Sequence[SlurmJob], seconds: float) -> dict[str, list[str]]:
    """Return by job number where a coordinator may be: the batch script's node, and the first node of each step."""
    nodes = {job.number: [job.batch_host] if job.is_batch else [] for job in jobs}
    with contextlib.suppress(AutolaunchError):
        for row in _squeue(["--steps", f"--jobs={','.join(nodes)}", "--Format=JobID:|,Nodes:"], seconds):
            number, _, hostlist = row.partition("|")
            if number in nodes and hostlist:
                nodes[number] += expand_hostlist(hostlist)[:1]
    return {number: list(dict.fromkeys(names)) for number, names in nodes.items()}


def _squeue(arguments: Sequence[str], seconds: float) -> list[str]:
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--all", *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environ, timeout=seconds)
    except OSError as error:
        raise ClusterError(f"cannot run squeue: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SqueueTimedOut("squeue is slow to answer") from None
    if done.returncode and b"Invalid job id" not in done.stderr:
        raise ClusterError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "squeue failed")
    return [row.strip() for row in done.stdout.decode(errors="replace").splitlines()]
