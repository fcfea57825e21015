import pytest

from autolaunch.formats.status import CauseRecord, JobRecord, RankStatus
from autolaunch.launch.runs.logs import no_output
from autolaunch.report.status import status_text


def job_of(size, **changes):
    ranks = tuple(RankStatus(r, f"n{r // 8}", r % 8, 1200 - (r == 777), None) for r in range(size))
    return JobRecord("running", 0, run_id="run", seconds=90, ranks=ranks, **changes)


def rows(job):
    lines = status_text(job, False, False).rpartition("collectives\n")[2].splitlines()
    return [line.split() for line in lines if not line.startswith("--json")]


def test_a_large_table_is_folded_around_those_to_blame():
    assert rows(job_of(16384, slow=(9,), hung=(777,))) == [
        ["777", "n97", "1", "1,199", "hung"],
        ["9", "n1", "1", "1,200", "slow"],
        ["0-8,10-776,778-16383", "n[0-2047]", "0-7", "1,200"],
    ]


def test_the_command_is_quoted_as_a_shell_needs_it():
    assert "train.py --name 'my run'" in status_text(job_of(1, argv=("train.py", "--name", "my run")), False, False)


@pytest.mark.parametrize(("is_upper_bound", "word"), [(False, "about"), (True, "up to")])
def test_a_stragglers_cost_outlasts_the_finding(is_upper_bound, word):
    job = job_of(4, slow=(2,), slow_cost={"2": 0.48}, slow_cost_is_upper_bound=is_upper_bound)
    assert f"Slow: rank 2, which cost {word} 48% of the job's time" in status_text(job, False, False)


def test_the_text_stays_short_however_many_are_to_blame():
    text = status_text(job_of(16384, slow=tuple(range(0, 16384, 2))), False, False)
    assert len(text.splitlines()) < 30 and max(map(len, text.splitlines())) <= 120


def test_a_small_table_has_every_rank():
    assert [row[0] for row in rows(job_of(16))] == list(map(str, range(16)))


def ended(status, cause, *statuses):
    ranks = tuple(RankStatus(rank, "n1", None, None, own) for rank, own in enumerate(statuses))
    job = JobRecord("failed", 0, "run", "7", seconds=9, status=status, cause=cause, ranks=ranks)
    return [" ".join(line.split()) for line in status_text(job, False, False).splitlines()]


@pytest.mark.parametrize(
    ("status", "own", "words"),
    [
        (1, 1, "exited with status 1"),
        (139, 139, "exited with status 139 (SIGSEGV)"),
        (143, 143, "exited with status 143 (SIGTERM)"),
        (1, 143, "raised an exception"),
    ],
)
def test_a_failed_job_says_how_its_culprit_ended_and_that_the_others_were_stopped(status, own, words):
    lines = ended(status, CauseRecord("worker", "", "n1", 1), 143, own)
    assert f"Cause: rank 1 (node n1) {words}" in lines
    assert "restarts 0" in lines
    assert lines[-2] == "0 n1 - unknown stopped with the job"
    assert lines[-1].startswith("1 n1 - unknown the cause, exited with")


def test_a_cancelled_job_has_stopped_and_not_failed():
    text = "\n".join(ended(143, CauseRecord("signal", "SIGTERM"), 143))
    assert "Cause: stopped by SIGTERM, as after `autolaunch cancel`" in text
    assert "stopped with status 143" in text and "failed" not in text


@pytest.mark.parametrize(("directory", "was_kept"), [("/tmp/autolaunch_0b67a358", False), ("/logs/run_0b67", True)])
def test_logs_names_a_directory_only_if_the_output_was_kept(directory, was_kept):
    error = no_output(JobRecord("failed", 0, "run", "7", "n1", directory))
    assert (f"{directory} on n1" in error.message, "slurm-7.out" in error.fix) == (was_kept, not was_kept)
