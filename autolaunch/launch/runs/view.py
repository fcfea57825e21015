"""Finds what the user means by JOB, and describes a whole run in the same record as a single launch."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence

from autolaunch import home
from autolaunch.errors import AutolaunchError, ClusterError, InputError
from autolaunch.formats.status import AllocationRecord, CauseRecord, EndedBy, JobRecord, SecondsSpent, State
from autolaunch.launch.runs import index
from autolaunch.launch.runs.record import RUN_FILE, Allocation, Run, load_run
from autolaunch.launch.runs.standing import Standing, find_standing, standing_from
from autolaunch.launch.slurm.batch_jobs import show_job
from autolaunch.launch.status import stored
from autolaunch.launch.status.finding import Finder
from autolaunch.launch.status.slurm_jobs import JOB_ID
from autolaunch.phrases import some

_SLURM_SECONDS = 5


class JobsAndRuns:
    """Finds jobs as `Finder` does, but shows a launch that belongs to a run as that whole run."""

    def __init__(self, job: str | None, stacks: bool = False, watch: bool = False) -> None:
        self._job, self._stacks, self._watch = job, stacks, watch
        self._finders = {job: Finder(job, stacks, watch)}
        self.run = _run_meant_by(job) if job else None  # once it is known that JOB is one
        self.problems: list[str] = []

    def find(self) -> list[JobRecord]:
        """Return one job or run, or those to choose from, oldest first."""
        self.problems = []
        if self.run:
            return [self._describe(self.run)]
        finder = self._finders[self._job]
        jobs, runs = finder.find(), {} if self._job else {run.directory: run for run in index.recent_runs()}
        self.problems += finder.problems
        for directory in {self._run_directory_of(job) for job in jobs} - {None, *runs}:
            with contextlib.suppress(InputError):
                runs[str(directory)] = load_run(str(directory))
        ids = {job_id for run in runs.values() for job_id in run.job_ids}
        jobs = [job for job in jobs if job.run_directory not in runs and (job.run_id or job.slurm_job_id not in ids)]
        jobs = sorted([*map(_with_allocation, jobs), *map(self._describe, runs.values())], key=_began)
        jobs = jobs if self._job else [job for job in jobs if not job.has_ended] or jobs
        if len(jobs) == 1:
            self.run = runs.get(jobs[0].run_directory or "")
        return jobs

    def _run_directory_of(self, job: JobRecord) -> str | None:
        """Return the directory of the run that a job belongs to, if it belongs to one.

        Without a shared home, only the path of its batch script shows that for a job that is still queued.
        """
        if job.run_id or not job.slurm_job_id or job.slurm_job_id != self._job:
            return job.run_directory
        with contextlib.suppress(ClusterError):
            if shown := show_job(job.slurm_job_id, _SLURM_SECONDS):
                directory = os.path.dirname(shown.line("Command"))
                return directory if home.is_file(os.path.join(directory, RUN_FILE)) else None
        return None

    def _describe(self, run: Run) -> JobRecord:
        standing, notes = self._standing(load_run(run.directory))
        last = standing.run.allocations[-1] if standing.run.allocations else None
        launch = None
        if last and last.log_directory:
            with contextlib.suppress(AutolaunchError):
                launch = self._launch(last.log_directory, standing.phase == "running")
        record = run_record(standing, launch, time.time())
        return record._replace(notes=(*notes, *record.notes))

    def _standing(self, run: Run) -> tuple[Standing, list[str]]:
        try:
            return find_standing(run, _SLURM_SECONDS), []
        except ClusterError as error:
            note = f"Slurm cannot be asked, so this is only what the run has recorded: {error.message}"
        last = run.allocations[-1] if run.allocations else None
        if run.cancelled:
            return standing_from(run, {}, time.time()), [note]
        job_id = last.slurm_job_id if last else run.submitted.first_job
        return Standing(run, "running" if last and not last.verdict else "queued", "", job_id), [note]

    def _launch(self, directory: str, is_running: bool) -> JobRecord:
        if not is_running:
            return stored.read_summary(directory)
        finder = self._finders.setdefault(directory, Finder(directory, self._stacks, self._watch))
        (job,) = finder.find()
        self.problems += finder.problems
        return job


def only_job(jobs: Sequence[JobRecord]) -> JobRecord:
    """Return the one job that was found, or raise InputError."""
    if not jobs:
        raise InputError("no job of yours is running, and none is on record", "Name a log directory.")
    if len(jobs) > 1:
        names = some([job.slurm_job_id or job.run_id or "" for job in jobs], 8)
        raise InputError(f"you could mean any of {len(jobs)} jobs: {names}", "Name one of them.")
    return jobs[0]


def run_record(standing: Standing, launch: JobRecord | None, now: float) -> JobRecord:
    """Describe the whole run. `launch` is the record of its latest allocation's launch."""
    run, allocations = standing.run, standing.run.allocations
    last = allocations[-1] if allocations else None
    if standing.phase == "running" and launch and launch.has_ended and launch.status is None and not launch.ranks:
        launch = None  # its coordinator has only just begun, and a first summary looks like that of a killed one
    job = launch or JobRecord("starting", now)
    if standing.phase != "running":
        job = job._replace(updated=round(now, 3), collectives_per_second=None, findings=())
    state = _state(standing, launch, now)
    status, cause = (job.status, job.cause) if state in ("running", "hung") else (None, job.cause)
    if state == "finished":
        status, cause = 0, None
    elif standing.phase == "failed":
        status, cause = _failure(standing, launch)
    elif standing.phase == "queued" and last and not (cause and last.ended_by in ("failure", "node failure")):
        cause = None
    end = max(last.seen if last else run.submitted.time, run.cancelled or 0) if standing.has_ended else now
    attempts = [one.attempts for one in allocations]
    if launch and launch.ranks and attempts:
        attempts[-1] = max(attempts[-1], launch.attempt + 1)
    spent = _seconds_spent(run, launch if standing.phase == "running" else None, end)
    return job._replace(
        notes=tuple(_notes(standing, launch)),
        state=state,
        status=status,
        cause=cause,
        run_id=run.submitted.run_id,
        slurm_job_id=standing.job_id,
        argv=run.submitted.argv,
        started=round(run.submitted.time, 3),
        seconds=round(end - run.submitted.time, 3),
        attempt=max(sum(attempts) - 1, 0),
        restart_seconds=round(sum(one.lost_seconds for one in allocations), 3),
        allocations=tuple(
            AllocationRecord(one.slurm_job_id, one.ended_by, one.started, round(one.seen - one.started, 3), one.nodes)
            for one in allocations
        ),
        max_allocations=run.submitted.max_allocations,
        successor=last.successor if last and not standing.has_ended and last.successor != standing.job_id else None,
        code=run.submitted.code,
        seconds_spent=spent,
        run_directory=run.directory,
    )


def _state(standing: Standing, launch: JobRecord | None, now: float) -> State:
    allocations = standing.run.allocations
    if standing.phase == "finished" or standing.phase == "failed":
        return standing.phase
    if standing.phase == "queued":
        return "restarting" if allocations else "starting"
    if not launch or launch.state == "starting":
        return "restarting" if len(allocations) > 1 else "starting"
    if launch.has_ended:  # the coordinator is deciding what follows, or was killed and its job has yet to end
        return "restarting" if launch.state == "failed" and allocations[-1].successor else "running"
    return launch.state


def _failure(standing: Standing, launch: JobRecord | None) -> tuple[int | None, CauseRecord]:
    last = standing.run.allocations[-1] if standing.run.allocations else None
    status = last.status or (1 if last.is_closed else None) if last else None
    if standing.was_cancelled:
        return status, CauseRecord("signal", standing.why)
    if last and launch and launch.cause and launch.has_ended and last.ended_by in ("failure", "node failure"):
        return status, launch.cause
    return status, CauseRecord("launcher", standing.why)


def _seconds_spent(run: Run, launch: JobRecord | None, end: float) -> SecondsSpent:
    """Split the time since the submission. `launch` is more recent than its allocation's record."""
    allocations = list(run.allocations)
    if launch and launch.seconds_spent and not allocations[-1].verdict:
        spent = launch.seconds_spent
        allocations[-1] = allocations[-1]._replace(
            seen=end, training_seconds=spent.training + max(end - launch.updated, 0) * bool(spent.training)
        )
    held = sum(one.seen - one.started for one in allocations)
    training = sum(one.training_seconds for one in allocations if not one.is_stalled)
    lost = sum(one.lost_seconds + one.training_seconds * one.is_stalled for one in allocations)
    parts = end - run.submitted.time - held, held - training - lost, training, lost
    return SecondsSpent(*(round(float(max(part, 0)), 3) for part in parts))


def _notes(standing: Standing, launch: JobRecord | None) -> list[str]:
    job, allocations = standing.job, standing.run.allocations
    notes = list(launch.notes) if launch and standing.phase == "running" else []
    if standing.phase == "failed":
        notes.append(f"{standing.why[0].upper()}{standing.why[1:]}.")
        folder = os.path.dirname(job.line("StdOut")) if job and not allocations and not standing.was_cancelled else ""
        if folder and "%" not in folder and not os.path.isdir(folder):
            notes.append(f"The directory for Slurm's output, {folder}, does not exist.")
    elif standing.phase == "queued" and job:
        reason = f" ({job['Reason']})" if job["Reason"] else ""
        notes.append(f"Slurm says that job {standing.job_id} is {job.state}{reason}.")
    if len(ids := _job_ids(allocations)) > 1:
        notes.append(
            f"The Slurm job id has changed, from {' to '.join(ids[-2:])}. AUTOLAUNCH_RUN_ID has stayed the same."
        )
    return notes


def _job_ids(allocations: Sequence[Allocation]) -> list[str]:
    return list(dict.fromkeys(one.slurm_job_id for one in allocations))


def _with_allocation(job: JobRecord) -> JobRecord:
    """Give a single launch under Slurm its one allocation."""
    if not (job.run_id and job.slurm_job_id):
        return job
    ended_by: EndedBy | None = None
    if job.has_ended:
        kind = job.cause.kind if job.cause else None
        ended_by = "finished" if job.state == "finished" else "signal" if kind == "signal" else "failure"
    return job._replace(allocations=(AllocationRecord(job.slurm_job_id, ended_by, job.started, job.seconds),))


def _began(job: JobRecord) -> float:
    return job.started or job.updated


def _run_meant_by(job: str) -> Run | None:
    """Return the run that JOB names, as far as the runs' own records tell."""
    if home.is_file(os.path.join(job, RUN_FILE)):
        return load_run(os.path.abspath(job))
    if run := index.run_named(job):
        # Slurm reuses ids, so a later launch with this one is what the user means.
        later = (saved.job for saved in stored.saved_records() if job in saved.names and not saved.job.run_directory)
        since = run.allocations[-1].seen if run.allocations else run.submitted.time
        return None if JOB_ID.fullmatch(job) and any(_began(other) > since for other in later) else run
    if run := max(index.runs_in(job), key=lambda run: run.submitted.time, default=None):
        with contextlib.suppress(InputError):
            if (launch := stored.run_directory(job)) and _began(stored.read_summary(launch)) > run.submitted.time:
                return None
    return run
