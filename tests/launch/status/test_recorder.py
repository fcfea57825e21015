"""The record follows the job's logic, and the summary, the status and the metrics all say what it says."""

import asyncio
import json
import signal
import time
from types import SimpleNamespace

import pytest

from autolaunch.formats import records
from autolaunch.formats.mapping import Worker
from autolaunch.formats.status import (
    BadNodeRecord,
    JobRecord,
    metrics_text,
    read_summary_document,
    status_document,
    stored_document,
    summary_document,
)
from autolaunch.formats.trial import Candidate, Trial
from autolaunch.launch.coordinator import events
from autolaunch.launch.coordinator.events import Cue
from autolaunch.launch.coordinator.job import JobLogic, NodeRules
from autolaunch.launch.diagnosis.progress import ProgressView
from autolaunch.launch.diagnosis.stragglers import Slowness
from autolaunch.launch.outcome import Cause, Outcome
from autolaunch.launch.protocol.messages import Exited, Finished
from autolaunch.launch.settings import Settings
from autolaunch.launch.status import recorder

WORKERS = [Worker(rank, "n1", rank, rank, None) for rank in range(2)]
START = events.BeginAttempt(WORKERS), Cue.WORKERS_STARTED
FAIL = events.Reported("n1", Exited(1, 3, text="boom"))
PUT_AWAY = events.Reported("n1", Finished(None)), Cue.OUTPUT_WRITTEN


class Job:
    """A job's logic with its recorder, on a clock that moves only when the test says."""

    def __init__(self, directory, max_restarts):
        self.now, self.directory = 0, directory
        self.settings = Settings(max_restarts=max_restarts, run_id='a"b\\')
        self.logic = JobLogic(self.settings, NodeRules("n1", 1))

    async def begin(self):
        self.recorder = recorder.Recorder(self.logic, self.settings, str(self.directory), ())

    def after(self, *happenings, seconds=0):
        self.now += seconds
        for event in happenings:
            self.logic.handle(event, self.now)
            self.recorder.follow()
        return self.recorder.record()

    def summary(self):
        return json.loads((self.directory / "summary.json").read_text())


@pytest.fixture
def loop():
    made = asyncio.new_event_loop()
    yield made
    made.close()


@pytest.fixture
def new_job(tmp_path, monkeypatch, loop):
    monkeypatch.setattr(recorder.Recorder, "_publish", lambda self: None)  # test_one_machine.py has real publishers
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.delenv("TORCHELASTIC_ERROR_FILE", raising=False)

    def make(max_restarts=0):
        job = Job(tmp_path, max_restarts)
        monkeypatch.setattr(recorder, "time", SimpleNamespace(time=time.time, monotonic=lambda: job.now))
        loop.run_until_complete(job.begin())
        assert job.after(events.NodeJoined("n1", False, True, True)).state == "starting"
        assert job.after(Cue.GATHERED).state == "starting"
        return job

    return make


def watch_of(**seen):
    async def view(with_stacks):
        return ProgressView({0: 70, 1: 69}, 2.5, [], [], False, [], {})._replace(**seen)

    return SimpleNamespace(view=view, stragglers=SimpleNamespace(named={}), workers=WORKERS)


def test_a_rehearsal_is_no_attempt(new_job):
    job = new_job()
    seen = job.after(events.BeginAttempt(WORKERS, events.RehearsalLimits(10)), Cue.WORKERS_STARTED, FAIL)
    assert (seen.state, seen.attempts, seen.status, seen.cause) == ("starting", (), None, None)
    assert (job.summary()["ended"], job.summary()["cause"]["kind"]) == (False, "launcher")


def test_a_restart_and_the_time_that_it_costs(new_job):
    job = new_job(max_restarts=1)
    assert job.after(START[0]).state == "starting"
    assert job.after(START[1]).state == "running"
    job.after(FAIL, seconds=100)
    for lost, happenings in enumerate([(), PUT_AWAY, [events.Judged("")], START[:1]], 1):
        seen = job.after(*happenings, seconds=1)
        assert (seen.state, seen.attempt, seen.status, seen.restart_seconds) == ("restarting", 0, None, lost)
        assert (seen.cause.rank, [rank.status for rank in seen.ranks]) == (1, [None, 3])
        assert read_summary_document(summary_document(seen)).state == "restarting"
    job.after(START[1], seconds=1)
    seen = job.after(seconds=50)
    assert (seen.state, seen.attempt, seen.cause, seen.restart_seconds, seen.seconds) == ("running", 1, None, 5, 155)

    seen = job.after(FAIL)
    assert (seen.state, seen.status, seen.cause.rank) == ("running", 3, 1)
    seen = job.after(*PUT_AWAY, events.Judged(""), events.Finish(None, ""), seconds=7)
    assert (seen.state, seen.status, seen.restart_seconds) == ("failed", 3, 5)
    job.recorder.end()
    assert job.summary() == summary_document(seen)
    assert [attempt["status"] for attempt in job.summary()["attempts"]] == [3, 3]


def test_a_signal_during_a_restart_ends_the_job(new_job):
    job = new_job(max_restarts=1)
    assert job.after(*START, FAIL).state == "restarting"
    seen = job.after(events.SignalCame(signal.SIGTERM, None, "launcher"))
    assert (seen.state, seen.status, seen.cause.kind) == ("running", 143, "signal")


def test_a_job_that_succeeds(new_job):
    job = new_job()
    seen = job.after(*START, *(events.Reported("n1", Exited(rank, 0)) for rank in (0, 1)), *PUT_AWAY)
    assert (seen.state, seen.status, summary_document(seen)["ended"]) == ("running", 0, False)
    seen = job.after(events.Finish(None, ""))
    assert (seen.state, seen.status, seen.cause, summary_document(seen)["ended"]) == ("finished", 0, None, True)


def test_progress_belongs_to_one_attempt_and_slow_ranks_to_the_job(new_job, loop):
    job = new_job(max_restarts=1)
    job.after(*START)
    job.recorder.on_workers_started(watch := watch_of(is_hung=True, hung=[1]))
    watch.stragglers.named[0] = Slowness(0.25, is_upper_bound=True)
    seen = loop.run_until_complete(job.recorder.current(True))
    assert (seen.state, seen.hung, seen.slow, summary_document(seen)["slow"]) == ("hung", (1,), (), [0])
    assert {
        r'autolaunch_state{run_id="a\"b\\",state="hung"} 1',
        r'autolaunch_state{run_id="a\"b\\",state="running"} 0',
        r'autolaunch_collectives_total{run_id="a\"b\\",rank="1",node="n1"} 69',
    } <= set(metrics_text(seen).splitlines())
    seen = job.after(events.Hung(Outcome(125, "", Cause.of_hang("stuck", [1], WORKERS))))
    assert (seen.state, seen.hung, seen.ranks[1].collectives) == ("restarting", (1,), 69)
    seen = job.after(*PUT_AWAY, events.Judged(""), *START)
    assert (seen.state, seen.hung, seen.ranks[1].collectives, seen.slow_cost) == ("running", (), None, {"0": 0.25})
    assert read_summary_document(summary_document(seen)).slow_cost_is_upper_bound


def test_an_amended_record_is_written_and_read_back_whole(new_job):
    job = new_job()
    trial = Trial("mapped", (Candidate("default", 0.5), Candidate("mapped", 0.25)))
    job.recorder.amend(trial=trial, bad_nodes=(BadNodeRecord("n2", "lost", 5),), exclude="--exclude=n2")
    assert job.summary()["bad_nodes"] == [{"node": "n2", "reason": "lost", "expires": 5}]
    seen = job.after(*START, FAIL)
    assert status_document(seen)["trial"] == job.summary()["trial"] == trial.to_document()
    stored = json.loads(records.dumps(stored_document(seen)))
    assert records.read_record(JobRecord, stored) == seen._replace(attempts=())
    assert summary_document(read_summary_document(summary_document(seen))) == summary_document(seen)
    assert status_document(seen).keys() | summary_document(seen).keys() >= set(JobRecord._fields)
