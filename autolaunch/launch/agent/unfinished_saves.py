"""Finds the files that a rehearsal's processes are in the middle of saving, whichever program writes them.

A log stays open for ever and a save does not, but they look alike from outside. So a file is waited for only while it
keeps changing, and only up to a limit for its kind. inject/rehearsal/first_step.py leaves the hints read here.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _Patience(NamedTuple):
    unchanged_seconds: float
    total_seconds: float


_SAVE = _Patience(30, 3600)
_EARLY_TEXT = _Patience(10, 600)  # before the first step it may be a data set, which the job would read
_LIKELY_LOG = _Patience(10, 30)
_GAP_SECONDS = 3  # between two files of one save
_LOG = re.compile(r"(^|\.)(log|out|err|wandb|stdout|stderr)$|tfevents|\.lock$")
_TEXT = re.compile(r"\.(txt|csv|tsv|jsonl)$")
_CHECKPOINT = re.compile(r"ckpt|checkpoint|\.(pt|pth|bin|safetensors|distcp)$")
_FILE_TOOLS = ("cp", "mv", "rm", "rsync")  # these work through many files, and often have none open


class _Seen(NamedTuple):
    first: float
    changed: float
    state: object


class UnfinishedSaves:
    def __init__(self, directory: str, clock: Callable[[], float] = time.monotonic) -> None:
        """Follow the saves whose hints the workers leave in `directory`, the attempt's private one on this node."""
        self._directory, self._clock = Path(os.path.realpath(directory)), clock
        self._seen: dict[str, _Seen] = {}
        self._last_saves: tuple[str, ...] = ()
        self._last_saved = 0.0
        self._give_up_at = math.inf

    def find(self) -> tuple[str, ...]:
        """Return the files that a kill would now leave half written. Repeated calls always return none in the end."""
        now = self._clock()
        saves = list(self._early_saves())
        for path, state, patience in self._being_written():
            seen = self._seen.setdefault(path, _Seen(now, now, state))
            if state != seen.state:
                seen = self._seen[path] = _Seen(seen.first, now, state)
            if now - seen.changed < patience.unchanged_seconds and now - seen.first < patience.total_seconds:
                saves.append(path)
        if saves:
            self._last_saves, self._last_saved = tuple(dict.fromkeys(saves)), now
            self._give_up_at = min(self._give_up_at, now + _SAVE.total_seconds)
        return self._last_saves if now < min(self._last_saved + _GAP_SECONDS, self._give_up_at) else ()

    def _early_saves(self) -> Iterator[str]:
        """Yield the files that workers wrote a moment ago before their first step, since more files may follow."""
        for hint in self._directory.glob("*.writer-*"):
            result, _, writer = hint.name.partition(".writer-")
            has_begun = any((self._directory / f"{result}.{state}").exists() for state in ("training", "looping"))
            with contextlib.suppress(OSError):
                is_recent = 0 <= time.time() - hint.stat().st_mtime < _GAP_SECONDS
                if is_recent and not has_begun and os.path.exists("/proc/" + writer.replace("-", "/task/")):
                    yield hint.read_text(errors="replace")

    def _being_written(self) -> Iterator[tuple[str, object, _Patience]]:
        """Yield each file that is being written, with a value that changes as it is, and how long to wait for it."""
        hints = [*self._directory.glob("*.training"), *self._directory.glob("*.looping")]
        kept_open = set()
        for hint in hints:
            with contextlib.suppress(OSError):
                kept_open.update(os.fsdecode(hint.read_bytes()).split("\0"))
        inherited = {path for path, *_ in _open_for_writing(os.getpid())}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name() in _FILE_TOOLS and (command := process.cmdline()):
                    yield command[-1], self._clock(), _SAVE
            for path, link, flags, status in _open_for_writing(process.pid):
                name = os.path.basename(path)
                if path in inherited or path.startswith(f"{self._directory}/") or _LOG.search(name):
                    continue
                if _CHECKPOINT.search(name):
                    patience = _SAVE
                elif flags & os.O_APPEND or os.path.dirname(path) == "/dev/shm":
                    continue
                elif path in kept_open or _TEXT.search(name) or _holds_lines(link):
                    patience = _LIKELY_LOG if hints else _EARLY_TEXT
                else:
                    patience = _SAVE
                # A write to a stalled file server changes nothing that can be seen, but it is still under way.
                stalled = self._clock() if _is_waiting_for_disk(process.pid) else None
                shown = os.fsencode(path).decode(errors="replace")
                yield shown, (status.st_size, status.st_mtime_ns, stalled), patience


def _open_for_writing(pid: int) -> Iterator[tuple[str, str, int, os.stat_result]]:
    """Yield the path, /proc link, flags and status of each named regular file that a process has open for writing."""
    try:
        fds = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return
    for fd in fds:
        with contextlib.suppress(OSError):
            if not (path := os.readlink(link := f"/proc/{pid}/fd/{fd}")).startswith("/"):
                continue
            flags = int(Path(f"/proc/{pid}/fdinfo/{fd}").read_text().partition("flags:")[2].split()[0], 8)
            if flags & (os.O_WRONLY | os.O_RDWR) and not path.startswith(("/proc/", "/sys/")):
                status = os.stat(link)
                if stat.S_ISREG(status.st_mode) and status.st_nlink:
                    yield path, link, flags, status


def _holds_lines(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    return b"\n" in start and not re.search(rb"[\x00-\x07]", start)


def _is_waiting_for_disk(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return any(
            task.read_bytes().rpartition(b") ")[2].startswith(b"D") for task in Path(f"/proc/{pid}/task").glob("*/stat")
        )
    return False
