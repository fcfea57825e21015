"""`autolaunch status` for people."""

from __future__ import annotations

import itertools
import shlex
import signal
import time
from collections.abc import Sequence

from autolaunch.console import printable
from autolaunch.formats.status import CauseRecord, JobRecord, RankStatus
from autolaunch.phrases import count, duration, figure, hosts, ranges, share_of_time
from autolaunch.report.terminal import BOLD, GREEN, RED, YELLOW, paint, plain, table
from autolaunch.report.trial import trial_lines

_ALL_RANKS_UP_TO = 32
_MOST_SINGLED_OUT = 8
_MOST_FOLDS = 8
_MOST_ALLOCATIONS = 20
_COMMAND_WIDTH = 100
_SIGNALS = {128 + number: number.name for number in signal.Signals}  # by the exit status that each gives
_TERMINATED, _KILLED = 128 + signal.SIGTERM, 128 + signal.SIGKILL
_STYLES = {"running": GREEN, "finished": GREEN, "starting": YELLOW, "restarting": YELLOW, "hung": RED, "failed": RED}


def status_text(job: JobRecord, colour: bool, stacks_wanted: bool) -> str:
    """Describe one job, without a final newline. The length is bounded whatever the number of ranks."""
    sections = [
        [_headline(job, colour), *map(plain, job.notes)],
        _facts(job),
        _allocations(job, colour),
        trial_lines(job.trial, colour) if job.trial else [],
        _cause(job),
        _findings(job),
        _rank_table(job, colour),
        _stacks(job) if stacks_wanted else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def list_text(jobs: Sequence[JobRecord], colour: bool) -> str:
    if not jobs:
        return "No job of yours is running, and none is on record."
    rows = [
        [
            job.slurm_job_id or "-",
            job.run_id or "-",
            _state(job),
            _date(job.started),
            "-" if job.seconds is None else clock_time(job.seconds),
            f"{len(job.ranks):,}" if job.ranks else "-",
            _command(job)[: _COMMAND_WIDTH // 2],
        ]
        for job in jobs
    ]
    lines = table(["Slurm job", "run", "state", "started", "time", "ranks", "command"], rows, colour, right={4, 5})
    return "\n".join([*lines, "", "Name a job or a run to see more."])


def clock_time(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours.

    >>> clock_time(2.04), clock_time(59.9), clock_time(754), clock_time(200_000)
    ('2.0 s', '59.9 s', '12 min 34 s', '55 h 33 min')
    """
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def _state(job: JobRecord) -> str:
    """Return the state for people, to whom a job that was cancelled has not failed."""
    return "stopped" if job.state == "failed" and _stop_signal(job) else job.state


def _stop_signal(job: JobRecord) -> str | None:
    cause = job.cause
    return cause.text if cause and cause.kind == "signal" and cause.text in _SIGNALS.values() else None


def _headline(job: JobRecord, colour: bool) -> str:
    names = [f"{kind} {name}" for kind, name in (("Slurm job", job.slurm_job_id), ("run", job.run_id)) if name]
    title = plain(", ".join(names))
    state = paint(_state(job), _STYLES[job.state], colour)
    status = f" with status {job.status}" if job.has_ended and job.status else ""
    seconds = "" if job.seconds is None else f"{' after' if job.has_ended else ','} {clock_time(job.seconds)}"
    since = f" since its {'submission' if job.run_directory else 'launch'}" if seconds and not job.has_ended else ""
    return f"{paint(title[:1].upper() + title[1:], BOLD, colour)}: {state}{status}{seconds}{since}"


def _command(job: JobRecord) -> str:
    text = shlex.join(job.argv)
    return text if len(text) <= _COMMAND_WIDTH else f"{text[:_COMMAND_WIDTH]}..."


def _facts(job: JobRecord) -> list[str]:
    if not job.run_id:
        return []
    facts = {"command": _command(job)}
    if job.ranks:
        nodes = list(dict.fromkeys(rank.node for rank in job.ranks))
        facts["workers"] = f"{len(job.ranks):,} on {count(len(nodes), 'node')} ({hosts(nodes)})"
        counted = ", counting each new allocation" * (len(job.allocations) > 1)
        lost = f"; {clock_time(job.restart_seconds)} lost to restarts" if job.restart_seconds else ""
        facts["restarts"] = f"{job.attempt}{counted}{lost}"
    if job.state in ("running", "hung"):
        facts["progress"] = _progress(job)
    if predicted := job.predicted_seconds:
        mapped, default = (duration(predicted.get(which, 0)) for which in ("mapped", "default"))
        facts["predicted"] = f"{mapped} of communication per step, against {default} in the default order"
    if job.run_directory:
        facts |= _facts_of_run(job)
    elif job.log_directory:
        facts["files"] = job.log_directory + (f" on {job.coordinator}" if job.coordinator else "")
    return [f"{name:<11}{plain(text)}" for name, text in facts.items()]


def _facts_of_run(job: JobRecord) -> dict[str, str]:
    facts, code = {}, job.code
    if spent := job.seconds_spent:
        names = "queued", "starting", "training", "lost to failures"
        facts["time"] = ", ".join(f"{clock_time(seconds)} {name}" for seconds, name in zip(spent, names, strict=True))
    if code.snapshot:
        commit = f" of commit {code.commit[:12]}{' with changes' * bool(code.dirty)}" if code.commit else ""
        facts["code"] = f"a snapshot{commit}"
    if job.successor:
        facts["successor"] = f"Slurm job {job.successor}, which starts only if the job cannot be requeued"
    return facts | {"files": job.run_directory or ""}


def _allocations(job: JobRecord, colour: bool) -> list[str]:
    most = f" of {job.max_allocations}" if job.max_allocations else ""
    rows = [
        [
            f"{number}{most}",
            one.slurm_job_id,
            _date(one.started),
            clock_time(one.seconds or 0),
            _short(one.nodes or "-"),
            one.ended_by or "",
        ]
        for number, one in enumerate(job.allocations if job.run_directory else (), 1)
    ]
    if len(rows) > _MOST_ALLOCATIONS:
        rows = [["--json lists the earlier ones"], *rows[-_MOST_ALLOCATIONS:]]
    return table(["allocation", "Slurm job", "started", "time", "nodes", "ended by"], rows, colour, {3}) if rows else []


def _date(moment: float | None) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(moment)) if moment else "-"


def _progress(job: JobRecord) -> str:
    if all(rank.collectives is None for rank in job.ranks):
        return "unknown so far: no worker has reported a collective yet (none will without torch, or with --no-watch)"
    if job.collectives_per_second is None:
        return "too early for a rate"
    return f"{figure(job.collectives_per_second)} collectives per second (the median rank, lately)"


def _cause(job: JobRecord) -> list[str]:
    if not job.cause or (job.state == "failed" and job.status is None):  # a note says that it was killed
        return []
    if job.run_directory and job.cause.rank is None and f"{job.cause.text.lower()}." in map(str.lower, job.notes):
        return []
    title = "Cause" if job.has_ended else "Restarting after" if job.state == "restarting" else "Stopping after"
    if name := _stop_signal(job):
        senders = ", as after `autolaunch cancel`, scancel, preemption or a time limit" * bool(job.slurm_job_id)
        return [f"{title}: {'stopped by ' * job.has_ended}{name}{senders * (name == 'SIGTERM')}"]
    what, text = _culprit(job.cause) + _how_it_failed(job, job.cause), printable(job.cause.text)
    hints = map(plain, job.cause.hints or ())
    if "\n" not in text:
        return [f"{title}: {plain(what)}{text and ': '}{text}", *hints]
    return [f"{title}: {plain(what)}", *(f"  {line}" for line in text.split("\n")), *hints]


def _culprit(cause: CauseRecord) -> str:
    if cause.rank is not None:
        gpu = "" if cause.gpu is None else f", GPU {cause.gpu}"
        return f"{'a hang at ' * (cause.kind == 'hang')}rank {cause.rank} (node {cause.node}{gpu})"
    return {"node": f"node {cause.node}", "hang": "a hang", "signal": "a signal"}.get(cause.kind, "the launcher")


def _how_it_failed(job: JobRecord, cause: CauseRecord) -> str:
    status = next((rank.status for rank in job.ranks if rank.rank == cause.rank), None)
    if cause.kind != "worker" or status == 0:  # the cause's own text says that a rank left too early
        return ""
    # A rank that raises and does not exit is stopped, so its status is that of autolaunch's signal.
    if status in (None, _TERMINATED, _KILLED) and job.status != status:
        return " raised an exception" if job.status == 1 else " failed"
    return f" {_exit(status)}" if status else " failed"


def _exit(status: int) -> str:
    return f"exited with status {status}" + (f" ({_SIGNALS[status]})" if status in _SIGNALS else "")


def _findings(job: JobRecord) -> list[str]:
    if job.findings:
        return [printable(finding[:1].upper() + finding[1:]) for finding in job.findings]
    share = max(job.slow_cost.values(), default=None)
    cost = "" if share is None else f", which cost {share_of_time(share, job.slow_cost_is_upper_bound)}"
    named = ("Hung", job.hung, ""), ("Slow", job.slow, cost)
    return [f"{what}: rank{'s' * (len(ranks) > 1)} {_short(ranges(ranks))}{end}" for what, ranks, end in named if ranks]


def _short(text: str) -> str:
    return text if len(text) <= 30 else f"{text[:27].rpartition(',')[0]},..."


def _rank_table(job: JobRecord, colour: bool) -> list[str]:
    slow, hung = set(job.slow), set(job.hung)
    culprit = job.cause.rank if job.cause else None

    def remark(rank: RankStatus) -> str:
        ended = "" if rank.status is None else _exit(rank.status)
        if job.cause and rank.rank == culprit:
            ended = ", ".join(filter(None, ["the cause", ended]))
        elif job.cause and rank.status == _TERMINATED:
            ended = "stopped with the job"
        return ", ".join(filter(None, ["hung" * (rank.rank in hung), "slow" * (rank.rank in slow), ended]))

    def row(ranks: Sequence[RankStatus]) -> list[str]:
        counts = [rank.collectives for rank in ranks if rank.collectives is not None]
        span = " to ".join(f"{n:,}" for n in sorted({min(counts), max(counts)})) if counts else "unknown"
        return [
            _short(ranges(rank.rank for rank in ranks)),
            hosts(list(dict.fromkeys(rank.node for rank in ranks))),
            ranges(rank.gpu for rank in ranks if rank.gpu is not None) or "-",
            span,
            remark(ranks[0]),
        ]

    if len(job.ranks) <= _ALL_RANKS_UP_TO:
        rows = [row([rank]) for rank in job.ranks]
    else:
        # Those to blame get a row each. The others share one with all of whom the same is to be said.
        blamed = [r for r in job.ranks if r.rank in hung or r.rank in slow or r.rank == culprit]
        alone = sorted(blamed, key=lambda r: (r.rank != culprit, r.rank not in hung))[:_MOST_SINGLED_OUT]
        alike: dict[tuple[str, bool], list[RankStatus]] = {}
        for rank in itertools.filterfalse(set(alone).__contains__, job.ranks):
            alike.setdefault((remark(rank), rank.collectives is None), []).append(rank)
        folds = sorted(alike.values(), key=len, reverse=True)[:_MOST_FOLDS]
        rows = [*(row([rank]) for rank in alone), *map(row, folds), ["--json lists every rank"]]
    return table(["rank", "node", "GPU", "collectives", ""], rows, colour, right={0, 2, 3}) if rows else []


def _stacks(job: JobRecord) -> list[str]:
    if job.stacks:
        return ["Stacks (most recent call last):", printable(job.stacks.text)]
    return ["No stacks: they come only from running workers, through a launcher that answers."]
