"""Offers a job's record on a socket, and keeps its stored copies and metrics current, without ever delaying the job."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import Awaitable, Callable, Sequence

from autolaunch import console, home
from autolaunch.formats.status import JobRecord, metrics_text
from autolaunch.formats.text import write_atomically
from autolaunch.launch.background_writes import BackgroundWrites
from autolaunch.launch.status import stored
from autolaunch.launch.status.sockets import StatusServer, own_network, tag
from autolaunch.launch.status.stored import Published

_METRICS_SECONDS = 2
_RANKS_PER_SECOND = 1000  # a larger job writes less often, at the same cost
_METRICS_PER_RECORD = 5  # a home directory is often on a busy file server
_LAST_WRITE_SECONDS = 2


class Publisher:
    def __init__(
        self,
        current: Callable[[bool], Awaitable[JobRecord]],
        names: Sequence[str],
        directory: str,
        has_log_dir: bool,
        ssh_args: Sequence[str],
    ) -> None:
        """Prepare to publish the job's record.

        `current` returns the record, with stacks if it is given True. `names` are what users may call the job.
        """
        self._current, self._directory, self._ssh_args = current, directory, tuple(ssh_args)
        self._key, self._network = os.urandom(8).hex(), own_network()
        self._names = tuple(dict.fromkeys(names))
        self._home = BackgroundWrites()
        self._home.submit(stored.prune, "prune")
        self._logs = BackgroundWrites() if has_log_dir else None
        self._changed = asyncio.Event()
        tags = [tag("key", self._key), tag("records", stored.records_directory())]
        tags += [tag("name", name) for name in self._names]
        with contextlib.suppress(home.NoAnswer):
            tags.append(tag("logs", home.ask(directory, lambda: os.path.realpath(directory))))
        self._server: StatusServer | None = None
        try:
            self._server = StatusServer(tags, self._answer)
        except OSError as error:
            console.detail(f"`autolaunch status` cannot ask this job: {error}")
        self._refreshing = asyncio.ensure_future(self._keep_current())

    def refresh(self) -> None:
        """Write the files now, because the record has changed."""
        self._changed.set()

    async def close(self, last: JobRecord) -> None:
        """Store the last record, and only then close the socket, because a job that has neither was killed."""
        self._refreshing.cancel()
        self._write(self._published(last), with_record=True)
        writers = [(stored.records_directory(), self._home), (self._directory, self._logs)]
        writes = [writer.drained() for path, writer in writers if writer and not home.is_still_stuck(path)]
        if writes:
            await asyncio.wait(writes, timeout=_LAST_WRITE_SECONDS)
            if not writes[0].done() and not home.is_still_stuck(writers[0][0]):
                home.report(writers[0][0])
        if self._server:
            await self._server.close()

    async def _answer(self, with_stacks: bool) -> bytes:
        return self._published(await self._current(with_stacks)).dumps().encode()

    async def _keep_current(self) -> None:
        loop, record_due, written = asyncio.get_running_loop(), 0.0, None
        while True:
            self._changed.clear()
            current = self._published(job := await self._current(False))
            gist = job.state, job.attempt, job.status, job.slow, job.hung, job.trial
            if with_record := gist != written or loop.time() >= record_due:
                record_due, written = loop.time() + current.refresh_seconds, gist
            self._write(current, with_record)
            timer = loop.call_later(current.refresh_seconds / _METRICS_PER_RECORD, self._changed.set)
            await self._changed.wait()
            timer.cancel()

    def _write(self, current: Published, with_record: bool) -> None:
        def write(name: str, text: Callable[[], str]) -> None:
            is_private = name == stored.IN_LOG_DIRECTORY  # it holds the script's arguments, and the metrics do not
            write_atomically(os.path.join(self._directory, name), text(), durable=False, private=is_private)

        if with_record:
            self._home.submit(functools.partial(stored.save, current), "record")
        if self._logs:
            self._logs.submit(functools.partial(write, "metrics.prom", lambda: metrics_text(current.job)), "metrics")
            if with_record:
                self._logs.submit(functools.partial(write, stored.IN_LOG_DIRECTORY, current.dumps), "record")

    def _published(self, job: JobRecord) -> Published:
        seconds = _METRICS_PER_RECORD * max(_METRICS_SECONDS, len(job.ranks) / _RANKS_PER_SECOND)
        node = os.environ.get("SLURMD_NODENAME")
        return Published(job, self._key, self._names, self._network, node, self._ssh_args, seconds, sys.executable)
