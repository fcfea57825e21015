"""Looks after the allocation while its workers run: keeps its record current, and acts before Slurm ends the job."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Collection

from autolaunch import console
from autolaunch.errors import AutolaunchError, ClusterError
from autolaunch.formats.records import read_record
from autolaunch.launch.coordinator import events
from autolaunch.launch.coordinator.coordinator import Coordinator
from autolaunch.launch.runs.allocation import OwnAllocation
from autolaunch.launch.runs.record import BEAT_SECONDS, Allocation
from autolaunch.launch.slurm.batch_jobs import BatchJob
from autolaunch.launch.states import JobState

_LAST_SECONDS = 3  # before the limit, the job is requeued whatever the workers do, as Slurm may kill us first
_WARNING_SECONDS = 21 * 60  # sbatch's own --signal is usually set to at most 20 minutes, and may come one early
_ASK_SECONDS = 2
_DISK_SECONDS = 30


class Keeper:
    """Keeps an allocation's record current, and watches its time limit and Slurm's signals.

    Whatever waits for Slurm or the disk is done in child processes, so that the coordinator is never held up.
    """

    def __init__(self, allocation: OwnAllocation, bad_nodes: Callable[[], Collection[str]]) -> None:
        self._allocation, self._bad_nodes = allocation, bad_nodes
        self._end_time = allocation.job.end_time
        self._is_at_limit = False
        self.was_warned = False

    @contextlib.asynccontextmanager
    async def beside(self, coordinator: Coordinator) -> AsyncIterator[None]:
        self._coordinator, self._writing = coordinator, asyncio.Lock()
        self._allocation.record = self._current()
        coordinator.amend_record(run_directory=self._allocation.run.directory)
        tasks = [asyncio.ensure_future(work()) for work in (self._keep_record, self._keep_time, self._follow_signals)]
        try:
            yield
        finally:
            async with self._writing:
                for task in tasks:
                    task.cancel()
            await asyncio.wait(tasks)
            self._allocation.record, self.was_warned = self._current(), self._was_warned()

    def _current(self) -> Allocation:
        job = self._coordinator.record()
        return self._allocation.record._replace(
            log_directory=job.log_directory,
            attempts=len(job.attempts),
            training_seconds=job.seconds_spent.training if job.seconds_spent else 0,
            lost_seconds=job.restart_seconds,
        )

    def _was_warned(self) -> bool:
        """Tell whether the workers know of the time limit. A signal from sbatch's --signal shortly before it counts."""
        job, allocation = self._coordinator.job, self._allocation
        if job.got_save_signal or self._is_at_limit:
            return True
        if job.forwarded_at is None or not allocation.options.max_allocations:
            return False
        left_then = self._end_time - time.time() + asyncio.get_running_loop().time() - job.forwarded_at
        return left_then <= min(_WARNING_SECONDS, max((self._end_time - allocation.record.started) / 2, 120))

    async def _change_record(self, change: Callable[[], object], seconds: float | None = None) -> None:
        """Run a method of the allocation in a child, and take over the record that it leaves."""
        allocation = self._allocation

        def work() -> Allocation | None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm's commands must outlast the requeue that they cause
            if allocation.is_superseded():
                return None
            console.copy_to(None)  # `autolaunch logs` takes the allocation's end from its record
            with console.diverted(None):  # the thread that writes the coordinator's messages is not in this child
                change()
            return allocation.record

        async with self._writing:
            allocation.record = self._current()
            with contextlib.suppress(AutolaunchError, asyncio.TimeoutError):
                if not (record := await asyncio.wait_for(self._coordinator.children.call("Slurm", work), seconds)):
                    with console.diverted(None):
                        console.error("another allocation has taken over the run, so this one ends at once")
                    os._exit(ClusterError.status)  # the agents kill their workers within a second
                allocation.record = read_record(Allocation, record)

    async def _keep_record(self) -> None:
        handed_on = set(self._bad_nodes())
        while True:
            await self._change_record(self._allocation.save, _DISK_SECONDS)
            if (bad_nodes := set(self._bad_nodes())) != handed_on:
                handed_on = bad_nodes
                await self._change_record(lambda: self._allocation.hand_on(self._bad_nodes()), BEAT_SECONDS)
            await asyncio.sleep(BEAT_SECONDS)

    async def _ask_slurm(self, seconds: float) -> BatchJob | None:
        def ask() -> str:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return self._allocation.show(seconds).text

        with contextlib.suppress(AutolaunchError):
            return BatchJob(await self._coordinator.children.call("scontrol", ask))
        return None

    async def _keep_time(self) -> None:
        options = self._allocation.options
        if save := options.save_signal:
            await self._until_left(save.lead_seconds)
            self._coordinator.handle(events.TimeIsShort(signal.Signals[save.name]))
        if options.max_allocations:
            await self._until_left(_LAST_SECONDS)
            await self._conclude_early(at_limit=True)

    async def _until_left(self, seconds: float) -> None:
        """Wait until so little time is left. Slurm is asked now and then, since a limit can be changed."""
        save = self._allocation.options.save_signal
        interval = min(max(save.lead_seconds / 3, 5), 60) if save else 30
        while (wait := self._end_time - seconds - time.time()) > 0:
            await asyncio.sleep(min(wait, interval))
            job = await self._ask_slurm(min(max(wait - interval, _ASK_SECONDS), 60))
            if job and job.state == "RUNNING":
                self._end_time = job.end_time
            elif job:  # a suspended job's end moves, and one that is ending has none
                self._end_time = math.inf

    async def _follow_signals(self) -> None:
        """Decide the run's next step as soon as Slurm ends the job, since workers may save until the SIGKILL."""
        while True:
            await self._coordinator.got_stop_signal.wait()
            self._coordinator.got_stop_signal.clear()
            if (job := await self._ask_slurm(_DISK_SECONDS)) and not job.is_running:
                return await self._conclude_early(at_limit=False)

    async def _conclude_early(self, at_limit: bool) -> None:
        allocation = self._allocation
        if self._coordinator.job.state is JobState.ENDED:
            return
        # In the last allocation nothing has to be arranged, and the script may yet finish before Slurm stops it.
        if at_limit and not allocation.may_continue:
            return
        self._is_at_limit |= at_limit
        was_warned = self._was_warned()

        def conclude() -> None:
            if not allocation.record.verdict:
                allocation.conclude(None, was_warned, self._bad_nodes())

        await self._change_record(conclude)
