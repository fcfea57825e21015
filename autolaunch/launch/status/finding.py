"""Finds the record of the job that the user names.

A coordinator on this machine is always asked. One on another machine is asked only if its stored record is not enough:
the record is missing or late, or the user wants stacks or a live view. Slurm describes the jobs that have no record.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from autolaunch import console, home
from autolaunch.errors import ClusterError, InputError
from autolaunch.formats.status import CauseRecord, JobRecord
from autolaunch.launch.status import stored, transports
from autolaunch.launch.status.slurm_jobs import JOB_ID, SlurmJob, SqueueTimedOut, first_nodes, slurm_jobs
from autolaunch.launch.status.sockets import tag
from autolaunch.launch.status.stored import Published
from autolaunch.launch.status.transports import Question, Transport
from autolaunch.phrases import some

_PROMPT_SECONDS = 1.4  # after this, what is already known is shown
_STACKS_SECONDS = 10
_PATIENT_SECONDS = transports.CONNECT_SECONDS + 2  # where nothing else is known
_MOST_JOBS_ENTERED = 16  # each costs Slurm a step
_LATE_FACTOR = 1.5  # a record that is older than this many of its intervals has missed a write
_SILENCE_SECONDS = 90  # a record that is this much overdue is of a dead job; file servers cache for a minute
_KILLED = "It was killed without warning, or its machine went down. This is the last that it recorded."


class _Route(NamedTuple):
    transport: Transport
    tag: str
    name: str = "this machine"


class Finder:
    """Finds a job, and stays with that job when it is asked again."""

    def __init__(self, job: str | None, stacks: bool, watch: bool) -> None:
        home.warn_through(console.warn)
        self._job, self._stacks, self._must_ask = job, stacks, stacks or watch
        self._transports: dict[tuple[str, ...], Transport] = {}
        self._followed: _Route | None = None
        self.problems: list[str] = []  # why the latest answer may lack jobs

    def find(self) -> list[JobRecord]:
        """Return one job, or those to choose from, oldest first."""
        if self._followed:
            search = _Search(self._job, self._stacks, self._must_ask, self._transports)
            search.ask([self._followed], prompt=True)
            if search.live:
                self.problems = []
                return [live.job for _, live in search.live.values()]
        search = _Search(self._job, self._stacks, self._must_ask, self._transports)
        jobs = search.run()
        self.problems, self._followed = search.problems, None
        if len(jobs) == 1:
            (job,) = jobs
            self._followed = next((_Route(p, tag("key", r.key)) for p, r in search.live.values() if r.job is job), None)
            has_summary = job.log_directory and stored.run_directory(job.log_directory)
            self._job = job.log_directory if has_summary else job.slurm_job_id or job.run_id
        return jobs


class _Search:
    def __init__(self, job: str | None, stacks: bool, must_ask: bool, known: dict[tuple[str, ...], Transport]) -> None:
        """Begin one search for `job`.

        With `must_ask`, a stored record is not enough for a running job. `known` are the transports that are open.
        """
        self._job, self._stacks, self._must_ask, self._transports = job, stacks, must_ask, known
        self._began = time.monotonic()
        self._directory = stored.run_directory(job) if job else None
        self._is_slurm_id = bool(job and not self._directory and JOB_ID.fullmatch(job))
        self._tag = tag("name", job) if job else tag("records", stored.records_directory())
        if self._directory:
            self._tag = tag("logs", self._directory)
        self._slurm: dict[str, SlurmJob] = {}
        self._networks: set[str] = set()  # where every coordinator has been asked
        self._silent: set[str] = set()
        self.live: dict[str, tuple[Transport, Published]] = {}
        self.problems: list[str] = []

    def run(self) -> list[JobRecord]:
        saved = self._saved()
        self.ask([_Route(Transport(), self._tag)], prompt=bool(saved))
        if not self._has_found_it():
            self._ask_elsewhere(saved)
        if any(self._is_open(r) for r in saved):
            saved = self._saved()  # a job writes its last record just before its socket closes
        jobs = [live.job for _, live in self.live.values()]
        jobs += [self._settled(r) for r in saved if r.key not in self.live]
        if self._directory and not jobs:
            jobs = [self._from_summary(self._directory)]
        if self._is_slurm_id:
            jobs = self._with_slurms_own(jobs)
        if not jobs and (self._job or self._silent):
            raise self._not_found()
        return self._chosen(sorted(jobs, key=lambda job: job.started or job.updated))

    def ask(self, routes: Sequence[_Route], prompt: bool) -> None:
        """Ask by all routes at once, and stop waiting as soon as the job that was named has answered."""
        seconds, problems = self._seconds_left(prompt), []
        # A coordinator gets less, so that its silence can be told from a slow way to it.
        patience = _STACKS_SECONDS - 1 if self._stacks else min(0.7 * seconds, 5)
        pending = {route.transport.ask(Question(route.tag, self._stacks, patience)): route for route in routes}
        with contextlib.suppress(concurrent.futures.TimeoutError):
            for future in concurrent.futures.as_completed(list(pending), seconds):
                route, answer = pending.pop(future), future.result()
                self._networks.add(answer.network)
                self._silent.update(answer.silent)
                self.live |= {r.key: (route.transport, r) for r in answer.records if self._is_meant(r)}
                if self._has_found_it():
                    return
                if answer.problem:
                    problems.append(f"cannot ask {route.name}: {answer.problem}")
        self.problems += problems + [f"no answer in time from {route.name}" for route in pending.values()]

    def _has_found_it(self) -> bool:
        return bool(self._job and self.live) and not self._is_array()

    def _seconds_left(self, prompt: bool) -> float:
        if self._stacks or not prompt:
            return _STACKS_SECONDS if prompt else _PATIENT_SECONDS
        return max(self._began + _PROMPT_SECONDS - time.monotonic(), 0.2)

    def _is_meant(self, found: Published) -> bool:
        return not self._job or bool(self._directory) or self._job in found.names

    def _is_array(self) -> bool:
        ids = [live.job.slurm_job_id for _, live in self.live.values()] + list(self._slurm)
        return any(slurm_id and slurm_id.startswith(f"{self._job}_") for slurm_id in ids)

    def _is_open(self, saved: Published) -> bool:
        return not saved.job.has_ended and saved.key not in self.live

    def _is_enough(self, saved: Published) -> bool:
        """Tell whether the stored record of a running job can be shown without asking the job."""
        return not self._must_ask and abs(time.time() - saved.job.updated) <= _LATE_FACTOR * saved.refresh_seconds

    def _saved(self) -> list[Published]:
        if not self._directory:
            return [r for r in stored.saved_records() if self._is_meant(r)]
        if beside := stored.load(os.path.join(self._directory, stored.IN_LOG_DIRECTORY)):
            self._tag = tag("key", beside.key)  # the directory may have another path there
            return [beside._replace(job=beside.job._replace(log_directory=self._directory))]
        return [r for r in stored.saved_records() if _real_path(r.job.log_directory or "/") == self._directory]

    def _ask_elsewhere(self, saved: Sequence[Published]) -> None:
        prompt = bool(saved or self.live)
        far = [r for r in saved if self._is_open(r) and r.network not in self._networks]
        # Without a shared home, only the user's Slurm jobs can say whether they are the run that is meant.
        searches = not self._job or self._is_slurm_id or not (saved or self._directory or self._silent)
        if (searches or any(r.job.slurm_job_id for r in far)) and home.which("squeue"):
            self._ask_slurm(prompt)
        far = [r for r in far if not self._is_over_for_slurm(r)]
        # A record also stops when the home fills up, so a job that was named is asked all the same.
        named = [r for r in far if self._job and (not r.slurm_node or r.job.slurm_job_id in self._slurm)]
        far = [r for r in far if not _is_overdue(r)] or named[:1]
        routes = []
        if len(far) == 1 and not self.live and not self._is_enough(far[0]):  # a list is made from the records
            routes = [self._route_to(far[0])]
        if searches:
            routes += self._routes_into_slurm_jobs({r.job.slurm_job_id for r in far}, prompt)
        self.ask(routes, prompt)

    def _ask_slurm(self, prompt: bool) -> None:
        try:
            jobs = slurm_jobs(self._job if self._is_slurm_id else None, self._seconds_left(prompt))
        except ClusterError as error:
            if self._is_slurm_id or isinstance(error, SqueueTimedOut):  # else Slurm may merely be installed
                self.problems.append(error.message)
            return
        if any(job.uid != str(os.getuid()) for job in jobs):
            raise _not_yours(f"Slurm job {self._job}")
        self._slurm = {job.id: job for job in jobs}

    def _route_to(self, saved: Published) -> _Route:
        host, job = saved.job.coordinator or "", self._slurm.get(saved.job.slurm_job_id or "")
        if job and saved.slurm_node:
            transport = self._srun(job, saved.slurm_node, saved.python)
        else:
            transport = self._ssh(host, saved.ssh_args, saved.python)
        return _Route(transport, tag("key", saved.key), host)

    def _routes_into_slurm_jobs(self, recorded: set[str | None], prompt: bool) -> list[_Route]:
        known = recorded | {live.job.slurm_job_id for _, live in self.live.values()}
        jobs = [job for job in self._slurm.values() if job.state == "RUNNING" and job.id not in known]
        if left_out := [job.id for job in jobs[_MOST_JOBS_ENTERED:]]:
            self.problems.append(f"these Slurm jobs were not asked; name one to see it: {some(left_out, 8)}")
        if not (jobs := jobs[:_MOST_JOBS_ENTERED]):
            return []
        nodes = first_nodes(jobs, self._seconds_left(prompt))
        routes = []
        for job in jobs:
            wanted = tag("name", job.id)
            routes += [_Route(self._srun(job, n), wanted, f"{n} in job {job.id}") for n in nodes[job.number]]
            if not job.is_batch:  # salloc's shell stays on a login node, and there may be several
                if job.submit_host.partition(".")[0] == socket.gethostname().partition(".")[0]:
                    routes.append(_Route(Transport(), wanted))
                elif self._is_slurm_id:
                    routes.append(_Route(self._ssh(job.submit_host, ()), wanted, job.submit_host))
        return routes

    def _srun(self, job: SlurmJob, node: str, python: str = "") -> Transport:
        return self._transports.setdefault(
            ("srun", job.number, node), transports.through_srun(job.number, node, python)
        )

    def _ssh(self, host: str, ssh_args: Sequence[str], python: str = "") -> Transport:
        return self._transports.setdefault(("ssh", host), transports.through_ssh(host, ssh_args, python))

    def _is_over_for_slurm(self, saved: Published) -> bool:
        job = self._slurm.get(saved.job.slurm_job_id or "")
        return bool(job and saved.slurm_node and not job.has_processes)

    def _settled(self, saved: Published) -> JobRecord:
        """Return the stored record of a job that has not answered, with what is known of the job since."""
        job, slurm = saved.job, self._slurm.get(saved.job.slurm_job_id or "")
        if job.has_ended:
            return job
        with contextlib.suppress(InputError):  # the home may have filled up before the end
            summary = stored.read_summary(job.log_directory or "")
            if summary.has_ended and summary.started == job.started:
                return summary._replace(slurm_job_id=job.slurm_job_id, coordinator=job.coordinator)
        if slurm:
            job = job.noting(slurm.status().notes[0]) if slurm.state != "RUNNING" else job
        if tag("key", saved.key) in self._silent:
            return _dated(job, "Its launcher does not answer, and may be stopped (Ctrl-Z).")
        is_held = slurm and slurm.state in ("SUSPENDED", "STOPPED")
        if saved.network in self._networks or self._is_over_for_slurm(saved):
            return _killed(job, _KILLED)
        if _is_overdue(saved) and not is_held:
            return _killed(job, "It has stopped writing its record, so it was probably killed without warning.")
        return _dated(job, "" if self._is_enough(saved) else "Its launcher was not reached.")

    def _from_summary(self, directory: str) -> JobRecord:
        is_foreign = os.stat(directory).st_uid != os.geteuid()
        if is_foreign and not os.access(os.path.join(directory, "summary.json"), os.R_OK):
            raise _not_yours(f"the run in {directory}")
        job = stored.read_summary(directory)
        if job.has_ended:
            return job
        if is_foreign:
            raise _not_yours(f"the run in {directory}")
        if self._silent:
            return _dated(job, "Its launcher does not answer, and may be stopped (Ctrl-Z).")
        return _killed(job, "It is not running on this machine, and left no record: it was killed, or runs elsewhere.")

    def _with_slurms_own(self, jobs: list[JobRecord]) -> list[JobRecord]:
        """Add the jobs that wait, and those that have ended out of sight."""
        for slurm in self._slurm.values():
            own = [job for job in jobs if job.slurm_job_id == slurm.id]
            if not slurm.has_processes and (not own or not slurm.has_ended):  # a requeued job starts again
                jobs = [job for job in jobs if job.slurm_job_id != slurm.id] + [slurm.status()]
        return jobs

    def _chosen(self, jobs: list[JobRecord]) -> list[JobRecord]:
        if self._job and any((job.slurm_job_id or "").startswith(f"{self._job}_") for job in jobs):
            return list({job.slurm_job_id: job for job in jobs}.values())  # an array: each task's latest run
        return [job for job in jobs if not job.has_ended] or (jobs[-1:] if self._job else jobs)

    def _not_found(self) -> InputError | ClusterError:
        job, causes = self._job, "".join(f"\n{problem}" for problem in self.problems)
        if self._silent:
            return ClusterError("the job's launcher does not answer", "If it was stopped with Ctrl-Z, resume it.")
        if self._is_slurm_id and (slurm := next(iter(self._slurm.values()), None)):
            return ClusterError(
                f"Slurm job {job} is {slurm.state}, but no autolaunch answers in it{causes}",
                "Its script may not have come to that line yet.",
            )
        if job and not home.is_still_stuck(job) and os.path.isdir(job):
            if not os.access(job, os.R_OK | os.X_OK):
                return _not_yours(job)
            return InputError(f"{job} holds no summary.json", "Name a --log-dir, or the coordinator's directory in it.")
        older = f" For an old Slurm job, see `sacct -j {job}`." if self._is_slurm_id else ""
        return InputError(
            f"no job of yours is known as {job}{causes}",
            f"Give a Slurm job id, a run id or a log directory, or nothing for a list.{older}",
        )


def _real_path(path: str) -> str:
    with contextlib.suppress(home.NoAnswer):
        return home.ask(path, lambda: os.path.realpath(path))
    return path


def _is_overdue(saved: Published) -> bool:
    return time.time() - saved.job.updated > saved.refresh_seconds + _SILENCE_SECONDS


def _dated(job: JobRecord, why: str) -> JobRecord:
    return job.noting(f"{why} This is what it recorded {max(time.time() - job.updated, 0):,.0f} s ago.".lstrip())


def _killed(job: JobRecord, how: str) -> JobRecord:
    cause = job.cause if job.status else CauseRecord("launcher", "killed without warning")
    return job._replace(state="failed", cause=cause, collectives_per_second=None).noting(how)


def _not_yours(what: str) -> InputError:
    return InputError(f"{what} belongs to another user", "Only a job's owner can ask for its status.")
