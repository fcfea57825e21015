"""Writes summary.json, which tells programs how a run went. It is kept current, since a run can be killed any time."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable

from autolaunch import console, home
from autolaunch.errors import AutolaunchError, InputError
from autolaunch.formats.status import CauseRecord, JobRecord, summary_document
from autolaunch.formats.text import write_atomically
from autolaunch.launch.background_writes import BackgroundWrites
from autolaunch.launch.outcome import Outcome
from autolaunch.launch.settings import Settings

_CLOCK_OFFSET = time.time() - time.monotonic()  # before anyone can set the clock during the job


class SummaryFile:
    def __init__(self, directory: str) -> None:
        self.path = os.path.join(directory, "summary.json")
        self._has_ended = False
        self._writes: BackgroundWrites | None = None
        self._writing = threading.Lock()

    def update(self, job: JobRecord) -> None:
        """Write the record of a job that goes on. Once it has workers, a stalled disk must not hold it up."""

        def write() -> None:
            with contextlib.suppress(AutolaunchError, home.NoAnswer):  # `end` will say so
                self._write(job)

        if not job.attempts:
            return write()
        self._writes = self._writes or BackgroundWrites()
        self._writes.submit(write, "summary")

    def end(self, job: JobRecord) -> None:
        """Write the last record, and tell the user where it is."""
        self._has_ended = True
        try:
            self._write(job)
        except home.NoAnswer:
            return None
        except AutolaunchError as error:
            return console.warn(error.message)
        is_news = job.status and (job.attempts or job.status != InputError.status)
        (console.note if is_news else console.detail)(f"Summary: {self.path}")

    def _write(self, job: JobRecord) -> None:
        text = json.dumps(summary_document(job)) + "\n"

        def write() -> None:
            with self._writing:
                if job.has_ended or not self._has_ended:  # a late update must not replace the last record
                    write_atomically(self.path, text, durable=False, private=True)

        home.ask_if_back(self.path, write)


def first_record(settings: Settings, began: float) -> JobRecord:
    """Return the record of a job whose launcher started at the Unix time `began`, and has done nothing yet."""
    return JobRecord("starting", began, run_id=settings.run_id, argv=tuple(settings.argv), started=round(began, 3))


def cause_record(outcome: Outcome | None) -> CauseRecord | None:
    if not outcome or not (cause := outcome.cause):
        return None
    rank, gpu = (cause.worker.rank, cause.worker.gpu) if cause.worker else (None, None)
    ranks = None if cause.ranks is None else tuple(cause.ranks)
    return CauseRecord(cause.kind, cause.text, cause.node or None, rank, gpu, ranks, cause.hints or None)


def record_own_ending(make_directory: Callable[[], str], settings: Settings, began: float, outcome: Outcome) -> None:
    """Write the error file and the summary of a launcher that never found its coordinator, or lost it."""
    if not settings.keeps_summary:
        return
    write_error_file(outcome)
    job = first_record(settings, began)._replace(
        state="failed" if outcome.status else "finished",
        seconds=round(time.monotonic() - _as_monotonic(began), 3),
        status=outcome.status,
        cause=cause_record(outcome),
    )
    with contextlib.suppress(AutolaunchError):
        SummaryFile(make_directory()).end(job)


def write_error_file(outcome: Outcome) -> None:
    """Describe a failure in torchrun's own error file, for a scheduler that reads it."""
    if outcome.status and (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        extra = {"py_callstack": (outcome.cause or outcome).text, "timestamp": str(int(time.time()))}
        message = {"message": outcome.text.partition("\n")[0], "extraInfo": extra, "errorCode": outcome.status}
        with contextlib.suppress(AutolaunchError, home.NoAnswer):
            # A script's error may quote its arguments.
            home.ask_if_back(path, lambda: write_atomically(path, json.dumps({"message": message}), private=True))


def _as_monotonic(moment: float) -> float:
    """Convert a Unix time that was taken either just now or as this process started to monotonic time."""
    if 0 <= (ago := time.time() - moment) < 1:
        return time.monotonic() - ago
    return min(moment - _CLOCK_OFFSET, time.monotonic())
