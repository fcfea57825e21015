"""Writes the launcher's own messages as plain lines on stderr, coloured only on a terminal."""

from __future__ import annotations

import contextlib
import os
import re
import select
from collections.abc import Callable, Iterator

QUIET, NORMAL, VERBOSE = -1, 0, 1
STALL_SECONDS = 2  # a reader that takes nothing for this long has stalled
_STDERR = 2
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Settings:
    verbosity = NORMAL
    has_stopped_blocking = False
    sink: Callable[[bytes], None] | None = None
    copy: Callable[[bytes], None] | None = None


def set_verbosity(level: int) -> None:
    _Settings.verbosity = level


def stop_blocking() -> None:
    """Stop waiting for a stalled reader of the output, so that it cannot keep alive a job that was told to stop."""
    _Settings.has_stopped_blocking = True


def has_stopped_blocking() -> bool:
    return _Settings.has_stopped_blocking


@contextlib.contextmanager
def diverted(sink: Callable[[bytes], None] | None) -> Iterator[None]:
    """Hand messages to `sink` instead of writing them. None ends an earlier diversion."""
    _Settings.sink = sink
    try:
        yield
    finally:
        _Settings.sink = None


def copy_to(copy: Callable[[bytes], None] | None) -> None:
    """Pass each later message to `copy` as well, without colours."""
    _Settings.copy = copy


def as_message(kind: str, text: str) -> bytes:
    """Return a message as it is written to a file. `kind` is "", " warning:" or " error:"."""
    return "autolaunch:{} {}\n".format(kind, printable(text).replace("\n", "\n  ")).encode(errors="backslashreplace")


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def has_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def detail(text: str) -> None:
    """Print a message that is shown only with -v."""
    if _Settings.verbosity >= VERBOSE:
        _say("", text, "2")


def note(text: str) -> None:
    """Print a message, unless -q was given."""
    if _Settings.verbosity >= NORMAL:
        _say("", text, "1")


def warn(text: str) -> None:
    _say(" warning:", text, "1;33")


def error(text: str) -> None:
    _say(" error:", text, "1;31")


def progress(label: str, fraction: float) -> None:
    """Draw a bar in place, on a terminal only. A fraction of 1 erases it."""
    if _Settings.verbosity < NORMAL or not os.isatty(_STDERR):
        return
    bar = f"autolaunch: {label} [{'#' * int(fraction * 24):<24}] {fraction:4.0%}"
    _write(f"\r{' ' * len(bar)}\r" if fraction >= 1 else f"\r{bar}")


def _say(kind: str, text: str, colour: str) -> None:
    message, head = as_message(kind, text), f"autolaunch:{kind}".encode()
    if _Settings.copy:
        _Settings.copy(message)
    write(message.replace(head, b"\x1b[%bm%b\x1b[0m" % (colour.encode(), head), 1) if has_colour(_STDERR) else message)


def _write(text: str) -> None:
    write(text.encode(errors="backslashreplace"))


def write(data: bytes) -> None:
    """Write to stderr without a buffer, so that a fork cannot repeat a message. A closed stderr is no error."""
    if _Settings.sink:
        return _Settings.sink(data)
    with contextlib.suppress(OSError):
        while data:
            if select.select([], [_STDERR], [], STALL_SECONDS)[1]:
                data = data[os.write(_STDERR, data[: select.PIPE_BUF]) :]
            elif _Settings.has_stopped_blocking:
                return
