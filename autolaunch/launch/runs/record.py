"""The stored record of a run.

    RUN/run.json                    what was submitted
    RUN/allocation-1/record.json    how each allocation went
    RUN/cancelled                   exists after `autolaunch cancel`

Each file has one writer at a time and is replaced in one step. So a crash cannot damage it, and no lock is needed,
which NFS may not give.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from autolaunch import home
from autolaunch.errors import ClusterError, InputError
from autolaunch.formats import records
from autolaunch.formats.status import CodeRecord, EndedBy
from autolaunch.formats.text import write_atomically

T = TypeVar("T")
VERSION = 1
RUN_FILE = "run.json"
DEFAULT_PARENT = "autolaunch-runs"  # holds the runs' directories where there is no --log-dir
BEAT_SECONDS = 4  # a running allocation rewrites its record this often
SILENT_SECONDS = 10  # after this long without a write, its coordinator and its workers are gone
JobId = Annotated[str, r"[0-9]+(_[0-9]+)?"]
Verdict = Literal["continue", "finished", "failed"]


class Submitted(NamedTuple):
    """The content of run.json."""

    run_id: Annotated[str, r"[0-9a-f]+"]
    time: float  # Unix time
    argv: tuple[str, ...]
    max_allocations: int | None = None  # None: the run goes on only if Slurm or the script requeues the job
    done_file: str | None = None
    first_job: JobId | None = None
    scripts: tuple[str, ...] = ()  # the batch scripts of its jobs, which tell them from others with a reused id
    slurm_cluster: str | None = None  # if sbatch was given --clusters
    variables: tuple[str, ...] = ()  # in the user's own script: digests of the environment; see launches.py
    # These are set only by `autolaunch submit`.
    sbatch_options: tuple[str, ...] | None = None
    sbatch_directory: str | None = None
    source: str | None = None  # the tree of which the snapshot is a copy
    code: CodeRecord = CodeRecord()


class Allocation(NamedTuple):
    """The content of an allocation's record.json. All times are Unix times."""

    number: int  # from 1
    slurm_job_id: JobId
    restarts: int  # how often Slurm had requeued the job before
    started: float
    seen: float  # when this was written
    nodes: str = ""
    slurm_output: str | None = None  # the file that has the batch script's stderr
    successor: JobId | None = None
    log_directory: str | None = None
    attempts: int = 0
    training_seconds: float = 0
    lost_seconds: float = 0
    # These are set when it is decided what follows. The workers may then still be saving.
    ended_by: EndedBy | None = None
    verdict: Verdict | None = None
    why: str = ""
    is_stalled: bool = False  # it failed, or never trained, and made no progress
    is_requeued: bool = False
    # These are set once no worker is left.
    status: int | None = None
    is_closed: bool = False

    def may_have_workers(self, now: float) -> bool:
        return not self.is_closed and now - self.seen < SILENT_SECONDS


class Run(NamedTuple):
    """A run's directory, as it was when it was read."""

    directory: str
    submitted: Submitted
    allocations: tuple[Allocation, ...] = ()
    cancelled: float | None = None  # when `autolaunch cancel` was given
    claimed: int = 0  # the highest number that an allocation has taken

    @property
    def job_ids(self) -> list[str]:
        """The ids of all the run's Slurm jobs, oldest first."""
        ids = [
            self.submitted.first_job,
            *(job for one in self.allocations for job in (one.slurm_job_id, one.successor)),
        ]
        return list(dict.fromkeys(filter(None, ids)))

    @property
    def batch_script(self) -> str:
        return os.path.join(self.directory, "job.sbatch")

    @property
    def snapshot(self) -> str:
        """The path of the code's copy. It is hidden, so that a search such as glob("**/*.ckpt") stays out of it."""
        return os.path.join(self.directory, ".code")

    @property
    def slurm_output(self) -> str:
        """The file for Slurm's output under `submit`, unless the user names another."""
        return os.path.join(self.directory, "slurm.out")

    def allocation_directory(self, number: int) -> str:
        return os.path.join(self.directory, f"allocation-{number}")

    def create(self) -> None:
        """Make the directory, and hide it from git and hence from later snapshots."""
        try:
            os.makedirs(self.directory)
        except OSError as error:
            problem = f"cannot make a directory in {os.path.dirname(self.directory)}: {error.strerror}"
            raise InputError(problem, "Give --log-dir a directory that you and the job's nodes can write to.") from None
        write_atomically(os.path.join(self.directory, ".gitignore"), "*\n")

    def save_submitted(self) -> None:
        _write(
            os.path.join(self.directory, RUN_FILE), self.submitted._asdict() | {"code": self.submitted.code._asdict()}
        )

    def claim_allocation(self) -> int:
        """Take the next allocation's number. An older allocation that still runs sees that, and ends itself."""
        number = self.claimed + 1
        try:
            os.mkdir(self.allocation_directory(number))
        except FileExistsError:
            raise ClusterError(f"another job has just taken over run {self.submitted.run_id}") from None
        except OSError as error:
            raise InputError(f"cannot make {self.allocation_directory(number)}: {error.strerror}") from None
        return number

    def save_allocation(self, allocation: Allocation) -> None:
        _write(os.path.join(self.allocation_directory(allocation.number), "record.json"), allocation._asdict())

    def mark_cancelled(self) -> None:
        write_atomically(os.path.join(self.directory, "cancelled"), "")


def new_run(parent: str | None, submitted: Submitted) -> Run:
    """Return a run below `parent`, which is the --log-dir if there is one. Nothing is written yet."""
    return Run(os.path.join(os.path.abspath(parent or DEFAULT_PARENT), submitted.run_id), submitted)


def new_run_id() -> str:
    return os.urandom(8).hex()


def load_run(directory: str) -> Run:
    """Read a run's directory. Raises InputError if it is missing, damaged, or another user's."""
    try:
        return home.ask(directory, lambda: _load_run(directory))
    except OSError as error:
        fix = "Check that it still exists, that it is yours, and that this machine shares its file system."
        raise InputError(f"cannot read the run in {directory}: {error.strerror}", fix) from None


def _load_run(directory: str) -> Run:
    submitted, allocations, cancelled = _read(Submitted, os.path.join(directory, RUN_FILE)), [], None
    numbers = _numbers(directory)
    for number in numbers:
        with contextlib.suppress(FileNotFoundError):  # it was killed before its first write
            allocations.append(_read(Allocation, os.path.join(directory, f"allocation-{number}", "record.json")))
    with contextlib.suppress(FileNotFoundError):
        cancelled = os.path.getmtime(os.path.join(directory, "cancelled"))
    return Run(directory, submitted, tuple(allocations), cancelled, max(numbers, default=0))


def _numbers(directory: str) -> list[int]:
    matches = (re.fullmatch(r"allocation-([0-9]+)", name) for name in os.listdir(directory))
    return sorted(int(match[1]) for match in matches if match)


def _write(path: str, fields: dict[str, Any]) -> None:
    """Write the file privately, since the script's arguments and errors may hold tokens."""
    write_atomically(path, json.dumps({"version": VERSION, **fields}, indent=1) + "\n", private=True)


def _read(kind: type[T], path: str) -> T:
    if os.stat(path).st_uid != os.geteuid():  # it names jobs to cancel and a script to submit
        raise InputError(f"{path} belongs to another user", "Only a run's owner can use its record.")
    try:
        doc = json.loads(Path(path).read_bytes())
        if (version := doc["version"]) == VERSION:
            return records.read_record(kind, doc)
    except records.MALFORMED:
        raise InputError(f"{path} is damaged, or is not autolaunch's", "Restore it, or submit a new run.") from None
    problem = f"{path} has version {version!r:.20}, and this autolaunch reads version {VERSION}"
    raise InputError(problem, "Use the autolaunch that submitted the run.")
