"""What a run leaves behind, and what it shows: private arguments, true durations and unforged lines."""

import json
import time

from autolaunch.formats.mapping import Worker
from autolaunch.launch.diagnosis.stacks import describe_stacks
from autolaunch.launch.outcome import Outcome
from autolaunch.launch.settings import Settings
from autolaunch.launch.summary import record_own_ending
from autolaunch.workload.trace.cache import TraceCache
from tests.driving import AUTOLAUNCH


def test_only_the_user_can_read_the_arguments(launcher):
    (launcher.directory / "error.json").write_text("an older one, which all can read")
    script = launcher.script("import sys; raise ValueError(sys.argv)")
    flags = ["--log-dir", "logs", "--report", "page.html", script, "--token=hunter2"]
    program = ["sh", "-c", 'umask 0; exec "$@"', "sh", *AUTOLAUNCH]
    launcher.run(*flags, program=program, env={"TORCHELASTIC_ERROR_FILE": "error.json"}, status=1)
    files = [path for path in launcher.directory.rglob("*") if path.is_file()]
    telling = {path.name: path.stat().st_mode & 0o777 for path in files if b"hunter2" in path.read_bytes()}
    (record,) = launcher.directory.glob("home/.local/state/autolaunch/jobs/*")
    assert telling == dict.fromkeys(["summary.json", ".status", "output.txt", "error.json", record.name], 0o600)
    (metrics,) = launcher.directory.glob("logs/*/metrics.prom")
    assert metrics.stat().st_mode & 0o044 == 0o044


def test_a_cached_trace_is_private(tmp_path):
    cache = TraceCache(["train.py"], 1, None, False, {"HOME": str(tmp_path)})
    assert cache.keep_document({}).stat().st_mode & 0o777 == 0o600


def test_a_duration_does_not_follow_the_wall_clock(tmp_path, monkeypatch):
    began, now = time.time(), time.monotonic()
    monkeypatch.setattr(time, "time", lambda: began - 3600)
    monkeypatch.setattr(time, "monotonic", lambda: now + 500)
    record_own_ending(lambda: str(tmp_path), Settings(keeps_summary=True), began, Outcome(0))
    assert round(json.loads((tmp_path / "summary.json").read_text())["seconds"], -2) == 500


def test_a_name_in_a_frame_cannot_forge_a_line():
    text, _ = describe_stacks({0: ("a\nrank 7\r\u2028.py:1 in f\n",)}, [Worker(0, "n1", None, 0, None)])
    assert text.splitlines() == ["rank 0", r"  a\nrank 7\r\u2028.py:1 in f\n"]
