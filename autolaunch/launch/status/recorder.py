"""Makes a job's record from the coordinator's logic, and hands it to summary.json and to the publisher."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from autolaunch.formats.status import AttemptRecord, JobRecord, SecondsSpent, StackGroup, Stacks, State, WorkerRecord
from autolaunch.launch.coordinator.attempt import AttemptResult
from autolaunch.launch.coordinator.job import JobLogic
from autolaunch.launch.diagnosis.progress import ProgressView
from autolaunch.launch.diagnosis.stacks import Stack, describe_stacks
from autolaunch.launch.diagnosis.stragglers import Slowness
from autolaunch.launch.diagnosis.watch import Watch
from autolaunch.launch.processes import shell_status
from autolaunch.launch.settings import Settings
from autolaunch.launch.slurm.context import own_job_ids
from autolaunch.launch.states import AttemptState, JobState
from autolaunch.launch.summary import SummaryFile, cause_record, first_record, write_error_file
from autolaunch.phrases import rank_list

if TYPE_CHECKING:
    from autolaunch.launch.status.publisher import Publisher

_PUBLISH_SECONDS = 0.3  # the status is offered once the workers start, or after this long if they are slow to
_SUMMARY_SECONDS = 0.5  # thousands of ranks exit at once, and the file is written once for all
_LOOK_SECONDS = 0.3


def shown_state(job: JobLogic) -> State:
    """Return the job's state as users see it. Only the watch can tell that a running job is hung."""
    match job.state:
        case JobState.GATHERING | JobState.PLANNING | JobState.REHEARSING:
            return "starting"
        case JobState.TRAINING if _awaits_workers(job):
            return "restarting" if job.results else "starting"
        case JobState.TRAINING | JobState.JUDGING | JobState.TESTING:
            return "restarting" if job.will_restart else "running"
        case JobState.RESTARTING:
            return "restarting"
        case JobState.ENDED:
            return "failed" if job.outcome().status else "finished"


class Recorder:
    """Keeps the record of one job. It reads the job's logic, and changes nothing in it."""

    def __init__(self, job: JobLogic, settings: Settings, directory: str, ssh_args: Sequence[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._job, self._settings, self._ssh_args = job, settings, ssh_args
        self._began, self._slurm_ids = time.monotonic(), own_job_ids()
        self._facts = first_record(settings, time.time())._replace(  # those that the job's logic does not hold
            slurm_job_id=next(iter(self._slurm_ids), None), coordinator=socket.gethostname(), log_directory=directory
        )
        self._past_attempts: list[AttemptRecord] = []
        self._failed_at: dict[int, float] = {}  # these two are monotonic times, by the attempt's number
        self._started_at: dict[int, float] = {}

        self._watch: Watch | None = None  # of the latest attempt, as is the view
        self._view: ProgressView | None = None
        self._slow: dict[int, Slowness] = {}  # all ranks that were ever called slow
        self._looking: asyncio.Future[Stacks | None] | None = None

        self._summary = SummaryFile(directory)
        self._summary_timer: asyncio.TimerHandle | None = None
        self._written_in: tuple[JobState, AttemptState | None] | None = None
        self._publisher: Publisher | None = None
        self._write()
        self._loop.call_later(_PUBLISH_SECONDS, self._publish)

    def amend(self, **fields: Any) -> None:
        """Set fields of the record that the job's logic does not know, such as `trial`."""
        if (facts := self._facts._replace(**fields)) != self._facts:
            self._facts = facts
            self._write()

    def follow(self) -> None:
        """Take note of an event that the job's logic has just handled."""
        job = self._job
        if job.state not in (JobState.TRAINING, JobState.JUDGING, JobState.RESTARTING) or _awaits_workers(job):
            return
        if (states := (job.state, job.attempt.state if job.attempt else None)) != self._written_in:
            if job.attempt and len(job.results) not in self._started_at:
                self._started_at[len(job.results)] = time.monotonic()
                self._gather_slow_ranks()
                self._watch = self._view = None
            self._written_in = states
            self._write()  # at once, since SIGKILL may follow a signal at any moment
        elif not self._summary_timer:
            self._summary_timer = self._loop.call_later(_SUMMARY_SECONDS, self._write)

    def on_workers_started(self, watch: Watch) -> None:
        self._watch = watch
        self._publish()

    def end(self) -> None:
        """Write the last summary, once the job's logic has ended."""
        self._publish()
        write_error_file(self._job.outcome())
        self._summary.end(self.record())

    async def close(self) -> None:
        if self._publisher:
            await self._publisher.close(self.record())

    def record(self) -> JobRecord:
        """Return the record as of now, with the ranks' progress as it was last seen."""
        job, view, now = self._job, self._view, time.monotonic()
        state, attempts = shown_state(job), self._attempts()
        if attempts and attempts[-1].status:
            self._failed_at.setdefault(len(attempts) - 1, now)
        is_decided = job.state is JobState.ENDED or (state == "running" and attempts[-1].status is not None)
        outcome = job.outcome() if is_decided else None
        cause = attempts[-1].cause if state == "restarting" else cause_record(outcome)
        # A failure costs the time until the next start. One that ends the job costs none.
        ends = self._started_at if is_decided else {len(attempts): now} | self._started_at
        lost = sum(ends[number + 1] - failed for number, failed in self._failed_at.items() if number + 1 in ends)
        starting = self._started_at.get(0, now) - self._began
        spent = 0, starting, now - self._began - starting - lost, lost
        self._gather_slow_ranks()
        record = self._facts._replace(
            state=state,
            updated=round(time.time(), 3),
            seconds=round(now - self._began, 3),
            restart_seconds=round(float(lost), 3),
            seconds_spent=SecondsSpent(*(round(float(seconds), 3) for seconds in spent)),
            status=outcome.status if outcome else None,
            cause=cause,
            slow=tuple(sorted(self._slow)),
            slow_cost={str(rank): round(slowness.cost, 3) for rank, slowness in sorted(self._slow.items())},
            slow_cost_is_upper_bound=any(slowness.is_upper_bound for slowness in self._slow.values()),
        ).with_attempts(attempts, view.collectives if view else {})
        if not view or state != "running":
            return record
        return record._replace(
            state="hung" if view.is_hung else "running",
            collectives_per_second=view.collectives_per_second,
            slow=tuple(view.slow),
            hung=tuple(view.hung) or record.hung,
            findings=tuple(view.findings),
        )

    async def current(self, with_stacks: bool) -> JobRecord:
        """Return the record after a new look at the ranks."""
        if with_stacks:
            stacks = await self._look(True)
            return self.record()._replace(stacks=stacks)
        if not self._looking or self._looking.done():
            self._looking = asyncio.ensure_future(self._look(False))
        await asyncio.wait([self._looking], timeout=_LOOK_SECONDS)  # if it takes longer, the last view has to do
        return self.record()

    async def _look(self, with_stacks: bool) -> Stacks | None:
        """Bring `_view` up to date. While ranks wait, that asks the nodes, and one may be slow to answer."""
        if not (watch := self._watch) or self._job.state is not JobState.TRAINING or _awaits_workers(self._job):
            return None
        view = await watch.view(with_stacks)
        if watch is self._watch:
            self._view = view
        return _grouped(view, watch) if view.stacks else None

    def _attempts(self) -> tuple[AttemptRecord, ...]:
        job, past = self._job, self._past_attempts
        past.extend([_attempt_record(result, is_over=True) for result in job.results[len(past) :]])
        if job.attempt and not job.attempt.is_rehearsal and not _awaits_workers(job) and (now := job.latest_result()):
            return (*past, _attempt_record(now, is_over=False))
        return tuple(past)

    def _gather_slow_ranks(self) -> None:
        if self._watch:
            self._slow |= self._watch.stragglers.named

    def _write(self) -> None:
        if self._summary_timer:
            self._summary_timer.cancel()
            self._summary_timer = None
        if self._job.state is not JobState.ENDED:
            self._summary.update(self.record())
            if self._publisher:
                self._publisher.refresh()

    def _publish(self) -> None:
        if not self._publisher:
            from autolaunch.launch.status.publisher import Publisher

            names = [self._settings.run_id, *self._slurm_ids]
            directory, has_log_dir = os.path.dirname(self._summary.path), bool(self._settings.log_dir)
            self._publisher = Publisher(self.current, names, directory, has_log_dir, self._ssh_args)


def _awaits_workers(job: JobLogic) -> bool:
    return bool(job.attempt and job.attempt.state is AttemptState.STARTING)


def _attempt_record(result: AttemptResult, is_over: bool) -> AttemptRecord:
    statuses = {rank: shell_status(exited.status) for rank, exited in result.exits.items()}
    workers = tuple(WorkerRecord(w.rank, w.node, w.gpu, w.local_rank, statuses.get(w.rank)) for w in result.workers)
    status = result.outcome.status
    return AttemptRecord(status if status or is_over else None, cause_record(result.outcome), workers)


def _grouped(view: ProgressView, watch: Watch) -> Stacks:
    groups: dict[Stack, list[int]] = {}
    for rank, stack in sorted(view.stacks.items()):
        groups.setdefault(stack, []).append(rank)
    unread = set(groups.get((), ()))
    read = {rank: stack for rank, stack in view.stacks.items() if rank not in unread}
    # One look at a healthy job finds its ranks in different places, and none of them is odd.
    lines = [describe_stacks(read, watch.workers, name_odd=False, slow=view.slow)[0]] if read else []
    if unread:
        lines.append(f"{rank_list(sorted(unread))}: py-spy cannot read the stack. Try SIGURG to the launcher.")
    return Stacks(tuple(StackGroup(tuple(ranks), frames) for frames, ranks in groups.items()), "\n".join(lines))
