"""The record of a job, and the documents that are made from it: summary.json, `status --json` and the metrics.

To add a fact, add a field with a default to `JobRecord`, and give its value to `Recorder.amend`. It is then stored,
read back, and shown in both JSON documents, unless one of the two lists below names it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

from autolaunch.formats.records import read_record
from autolaunch.formats.trial import Trial

State = Literal["starting", "running", "hung", "restarting", "finished", "failed"]
CauseKind = Literal["worker", "node", "hang", "signal", "launcher", "join"]
EndedBy = Literal[
    "finished",
    "cancelled",
    "time limit",
    "preemption",
    "requeue",
    "node failure",
    "lost coordinator",
    "signal",
    "failure",
    "exit",
]

_ONLY_IN_SUMMARY = ("slow_cost", "slow_cost_is_upper_bound", "bad_nodes", "exclude", "attempts", "node_tests")
_ONLY_IN_STATUS = (
    *("state", "updated", "notes", "slurm_job_id", "coordinator", "log_directory"),
    *("attempt", "ranks", "collectives_per_second", "hung", "findings", "stacks"),
    *("allocations", "max_allocations", "successor", "code", "seconds_spent", "run_directory"),
)


class CauseRecord(NamedTuple):
    kind: CauseKind
    text: str
    node: str | None = None
    rank: int | None = None
    gpu: int | None = None
    ranks: tuple[int, ...] | None = None  # those that a hung job waited for
    hints: tuple[str, ...] | None = None  # sentences that explain a worker's error, or say what to do

    def to_document(self) -> dict[str, Any]:
        """Leave out the keys that do not apply. A rank always comes with its `gpu`, which is null on a CPU."""
        known = {name: _as_json(value) for name, value in self._asdict().items() if value is not None}
        return known if self.rank is None else known | {"gpu": self.gpu}


class WorkerRecord(NamedTuple):
    rank: int
    node: str
    gpu: int | None
    local_rank: int
    status: int | None  # None unless it was seen to exit


class AttemptRecord(NamedTuple):
    status: int | None  # None while it is unknown
    cause: CauseRecord | None
    ranks: tuple[WorkerRecord, ...]

    def to_document(self) -> dict[str, Any]:
        return {**_ending(self.status, self.cause), "ranks": [worker._asdict() for worker in self.ranks]}


class RankStatus(NamedTuple):
    rank: int
    node: str
    gpu: int | None
    collectives: int | None  # None: its progress is unknown
    status: int | None  # None unless it was seen to exit


class BadNodeRecord(NamedTuple):
    node: str
    reason: str
    expires: float  # Unix time


class NodeFinding(NamedTuple):
    node: str
    gpu: int | None  # None if it concerns the whole node
    reason: str


class NodeTestRecord(NamedTuple):
    """A test of the nodes between two attempts, or after the last."""

    attempt: int  # the one that it followed
    started: float  # Unix time
    seconds: float
    import_seconds: float  # the part of `seconds` in which the nodes imported torch
    passed: tuple[str, ...]
    failed: tuple[NodeFinding, ...]
    unclear: tuple[NodeFinding, ...]  # these have neither passed nor proved to be at fault
    text: str  # all of this in sentences


class StackGroup(NamedTuple):
    ranks: tuple[int, ...]
    frames: tuple[str, ...]  # innermost first; empty if those ranks gave no answer


class Stacks(NamedTuple):
    groups: tuple[StackGroup, ...]
    text: str


class AllocationRecord(NamedTuple):
    slurm_job_id: str
    ended_by: EndedBy | None  # None while it lasts
    started: float | None = None
    seconds: float | None = None
    nodes: str | None = None  # a host list


class CodeRecord(NamedTuple):
    snapshot: str | None = None  # the directory of the copy that `autolaunch submit` has made
    commit: str | None = None
    dirty: bool | None = None  # whether the tree differed from that commit; None without git


class SecondsSpent(NamedTuple):
    queued: float
    starting: float
    training: float
    lost: float  # to failures


class JobRecord(NamedTuple):
    """All that is known of one job at one moment."""

    state: State
    updated: float  # the Unix time at which this was true
    run_id: str | None = None  # None where only Slurm knows of the job
    slurm_job_id: str | None = None  # as squeue shows it: 81, or 81_3 in an array
    coordinator: str | None = None  # its host name
    log_directory: str | None = None
    argv: tuple[str, ...] = ()
    started: float | None = None
    seconds: float | None = None
    attempt: int = 0  # the number of the latest
    restart_seconds: float = 0
    status: int | None = None  # the exit status, as soon as it is certain
    cause: CauseRecord | None = None  # why it failed, is stopping, or is restarting
    predicted_seconds: dict[str, float] | None = None
    collectives_per_second: float | None = None
    slow: tuple[int, ...] = ()  # while the job runs, those that are slow now; afterwards, all that ever were
    hung: tuple[int, ...] = ()
    findings: tuple[str, ...] = ()  # about the ranks
    notes: tuple[str, ...] = ()  # about how far this record can be trusted
    ranks: tuple[RankStatus, ...] = ()  # of the latest attempt
    stacks: Stacks | None = None
    trial: Trial | None = None
    slow_cost: dict[str, float] = {}  # noqa: RUF012 - by rank, for every rank that was ever called slow
    slow_cost_is_upper_bound: bool = False  # for at least one of them
    bad_nodes: tuple[BadNodeRecord, ...] = ()
    exclude: str | None = None  # the flag that leaves the bad nodes out
    attempts: tuple[AttemptRecord, ...] = ()
    node_tests: tuple[NodeTestRecord, ...] = ()
    seconds_spent: SecondsSpent | None = None
    run_directory: str | None = None  # if the launch is an allocation of a run; see launch/runs
    # `status` sets these from the run's record.
    allocations: tuple[AllocationRecord, ...] = ()
    max_allocations: int | None = None
    successor: str | None = None  # the Slurm job that is queued to take over
    code: CodeRecord = CodeRecord()

    @property
    def has_ended(self) -> bool:
        return self.state in ("finished", "failed")

    def noting(self, note: str) -> JobRecord:
        return self._replace(notes=(*self.notes, note))

    def with_attempts(self, attempts: tuple[AttemptRecord, ...], collectives: Mapping[int, int]) -> JobRecord:
        """Set the attempts, and what follows from the latest one and from the job's cause."""
        workers = attempts[-1].ranks if attempts else ()
        return self._replace(
            attempts=attempts,
            attempt=max(len(attempts) - 1, 0),
            ranks=tuple(RankStatus(w.rank, w.node, w.gpu, collectives.get(w.rank), w.status) for w in workers),
            hung=self.cause.ranks or () if self.cause else (),
        )


def status_document(job: JobRecord) -> dict[str, Any]:
    """Return what `autolaunch status --json` prints."""
    return {
        "version": 1,
        **_fields(job, without=(*_ONLY_IN_SUMMARY, "ranks", "stacks")),
        "ranks": [rank._asdict() for rank in job.ranks],
        "stacks": _as_json(job.stacks and job.stacks.groups),
    }


def stored_document(job: JobRecord) -> dict[str, Any]:
    """Return what a coordinator stores and answers with, which `read_record(JobRecord, ...)` reads.

    It is written every few seconds, so each rank is a list without keys, and the attempts are left to summary.json.
    """
    return {
        **_fields(job, without=("attempts", "node_tests", "ranks", "stacks")),
        "ranks": job.ranks,
        "stacks": job.stacks,
    }


def summary_document(job: JobRecord) -> dict[str, Any]:
    """Return the content of summary.json."""
    return {
        "version": 1,
        "ended": job.has_ended,
        **_fields(job, without=_ONLY_IN_STATUS),
        **_ending(job.status, job.cause),
        "slow": sorted(map(int, job.slow_cost)),
    }


def read_summary_document(doc: Mapping[str, Any]) -> JobRecord:
    """Read the content of a summary.json. A damaged one raises one of `records.MALFORMED`."""
    attempts, status = doc["attempts"], doc["status"]
    cause = doc["cause"] if status else None
    state: State = "running" if attempts else "starting"  # the file has no key for the state
    if doc.get("ended", True):
        state = "failed" if status else "finished"
    elif status is None and attempts and attempts[-1]["status"]:
        state, cause = "restarting", attempts[-1]["cause"]
    updated = round(doc["started"] + doc["seconds"], 3)
    job = read_record(JobRecord, {**doc, "state": state, "updated": updated, "cause": cause})
    return job.with_attempts(job.attempts, {})


def metrics_text(job: JobRecord) -> str:
    """Return the job's metrics in Prometheus's text format. What is unknown has no sample."""
    own = _label("run_id", job.run_id)
    if job.slurm_job_id:
        own += f",{_label('slurm_job_id', job.slurm_job_id)}"

    def family(name: str, meaning: str, samples: Iterable[tuple[str, float | None]]) -> Iterator[str]:
        yield f"# HELP autolaunch_{name} {meaning}\n"
        yield f"# TYPE autolaunch_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        yield from (f"autolaunch_{name}{{{own}{more}}} {value}\n" for more, value in samples if value is not None)

    states = ((f',state="{state}"', int(state == job.state)) for state in get_args(State))
    lines = list(family("state", "1 for the job's state.", states))
    for name, meaning, value in (
        ("updated_timestamp_seconds", "When this file was written.", job.updated),
        ("start_timestamp_seconds", "When the launcher started.", job.started),
        ("attempt", "The number of restarts so far.", job.attempt),
        ("restart_seconds_total", "Time from failures to the next start of the workers.", job.restart_seconds),
        ("exit_status", "The job's exit status, once it is known.", job.status),
        ("ranks", "The number of workers.", len(job.ranks)),
        ("slow_ranks", "Ranks that the others keep waiting for.", len(job.slow)),
        ("hung_ranks", "Ranks that a hung job waits for.", len(job.hung)),
        ("collectives_per_second", "The median rank's recent rate.", job.collectives_per_second),
    ):
        lines += family(name, meaning, [("", value)])
    known = (rank for rank in job.ranks if rank.collectives is not None)
    counts = ((f',rank="{rank.rank}",{_label("node", rank.node)}', rank.collectives) for rank in known)
    lines += family("collectives_total", "A rank's collectives in this attempt.", counts)
    return "".join(lines)


def _label(name: str, value: object) -> str:
    text = str(value).encode(errors="replace").decode()
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'{name}="{escaped}"'


def _ending(status: int | None, cause: CauseRecord | None) -> dict[str, Any]:
    """Return `status` and `cause` for summary.json, which must still be right if the job is killed the next moment."""
    if status is None:
        cause = CauseRecord("launcher", "the run has not ended, or was killed without warning")
    return {"status": status, "cause": _as_json(cause)}


def _fields(job: JobRecord, without: Collection[str]) -> dict[str, Any]:
    return {name: _as_json(value) for name, value in job._asdict().items() if name not in without}


def _as_json(value: Any) -> Any:
    """Turn records into objects with keys, and other tuples into lists."""
    if hasattr(value, "to_document"):
        return value.to_document()
    if hasattr(value, "_asdict"):
        return {name: _as_json(item) for name, item in value._asdict().items()}
    return list(map(_as_json, value)) if isinstance(value, tuple) else value
