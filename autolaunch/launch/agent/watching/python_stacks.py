"""Reads the Python stacks of other processes with py-spy, which neither stops nor signals them.

All of this blocks and reads source files, which may be on a file system that hangs. So it runs in a child of the agent.
"""

from __future__ import annotations

import collections
import contextlib
import json
import linecache
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from typing import Any, NamedTuple

from autolaunch.formats.records import MALFORMED
from autolaunch.launch.protocol.messages import Place, RankProfile, RankState

_MOST_FRAMES, _MOST_PLACES, _MOST_CHILDREN = 24, 20, 32
_SAMPLES_PER_SECOND = 50  # py-spy spaces them unevenly, so they cannot keep time with a training loop
_CALLS = re.compile(r"torch/distributed/(distributed_c10d|rendezvous|_functional_collectives)\.py$")
_WAITS = re.compile(r"\bwait(_tensor)?\(")  # with no frame above it, such a line is in torch's Work.wait
_PIPELINE = re.compile(r"torch/distributed/pipelining/|/pipeline_parallel/|deepspeed/runtime/pipe/")
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "batch_isend_irecv")
_ON_THE_CPU = re.compile(r"torch/utils/data/|/lib/python[\d.t]+/(?!site-packages|dist-packages)")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def frame_text(file: str, line: int, function: str) -> str:
    """Write a frame as faulthandler does."""
    return f'File "{file}", line {line} in {function}'


def read_stack(rank: int, pid: int, movement: bool) -> RankState:
    """Return where a process's main thread is. With `movement`, first watch for a second whether it stays there."""
    moved = movement and len(_record(pid, 1)) > 1
    threads = _dump(pid)
    is_main = [thread for thread in threads if pid == thread["os_thread_id"] or thread["thread_name"] == "MainThread"]
    if not (main := (is_main or threads)[-1:]):
        return RankState(rank)
    frames = _frames(main[0])
    is_loading = any("torch/utils/data/" in frame.file for frame in frames)
    return RankState(
        rank,
        stack=_texts(frames),
        loader_stack=_texts(_busy_loader(pid)) if is_loading else (),
        blocked_in=_blocked_in(pid, frames),
        moved=moved,
        holds_gil=main[0]["owns_gil"],
    )


def _busy_loader(pid: int) -> Sequence[Frame]:
    """Return the stack of a data loader's process that is fetching a batch, without the frames that it inherited."""
    import psutil

    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)[:_MOST_CHILDREN]
    for frames in (_frames(thread) for child in children for thread in _dump(child.pid)):
        functions = [frame.function for frame in frames]
        if "_worker_loop" in functions and "fetch" in functions[: (end := functions.index("_worker_loop"))]:
            return frames[: end + 1]
    return ()


def _blocked_in(pid: int, frames: Sequence[Frame]) -> str:
    """Return the function of torch.distributed that the script has called, if the stack ends in one."""
    inner = [
        frame for frame in frames if not frame.file.endswith(("torch/_ops.py", "c10d_logger.py", "first_group.py"))
    ]
    outside = next((depth for depth, frame in enumerate(inner) if not _CALLS.search(frame.file)), len(inner))
    if outside:
        return inner[outside - 1].function
    return "wait" if inner and _WAITS.search(_source(pid, inner[0])) else ""


def _source(pid: int, frame: Frame) -> str:
    """Return a frame's line of code, from the file that the process sees. In a container, ours may be another."""
    return linecache.getline(f"/proc/{pid}/root{frame.file}" if os.path.isabs(frame.file) else frame.file, frame.line)


def profile(rank: int, pid: int, seconds: int) -> RankProfile:
    """Return the places where a process's main thread spends most of its time."""
    stacks = _record(pid, seconds, "--idle")
    counts: collections.Counter[tuple[str, bool]] = collections.Counter()
    in_calls: collections.Counter[tuple[str, bool]] = collections.Counter()
    is_in_pipeline = False
    for frames, samples in stacks.items():
        is_cpus = bool(_ON_THE_CPU.search(frames[0].file)) or "sleep(" in _source(pid, frames[0])
        # The script's own line says more than the library's that it has called.
        shown = frame_text(*next((frame for frame in frames if "/lib/python" not in frame.file), frames[0]))
        call = _blocked_in(pid, frames)
        counts[shown, is_cpus] += samples
        in_calls[shown, is_cpus] += samples if call else 0
        is_in_pipeline |= call in _POINT_TO_POINT or any(_PIPELINE.search(frame.file) for frame in frames)
    places = tuple(
        Place(frame, samples / stacks.total(), is_cpus, in_calls[frame, is_cpus] / stacks.total())
        for (frame, is_cpus), samples in counts.most_common(_MOST_PLACES)
    )
    gil_share = _record(pid, seconds, "--gil").total() / (seconds * _SAMPLES_PER_SECOND)
    return RankProfile(rank, places, gil_share, is_in_pipeline)


def _dump(pid: int) -> list[Any]:
    for _ in range(3):  # a reading can fail if the stack changes under it
        if isinstance(threads := _py_spy("dump", pid, "--json"), list):
            return [thread for thread in threads if thread["frames"]]
    return []


def _record(pid: int, seconds: int, which: str = "--idle") -> collections.Counter[tuple[Frame, ...]]:
    """Sample the main thread, and count each of its stacks."""
    sampling = "--duration", str(seconds), "--rate", str(_SAMPLES_PER_SECOND), which
    with contextlib.suppress(*MALFORMED):
        found = _py_spy("record", pid, *sampling, "--format", "speedscope", "--output", "/dev/stdout")
        frames = [_frame(frame["file"], frame) for frame in found["shared"]["frames"]]
        # A script that has not imported `threading` has only one thread, which has no name.
        main = [thread for thread in found["profiles"] if thread["name"].endswith(('"MainThread"', '""'))]
        samples = (sample for thread in main[:1] for sample in thread["samples"] if sample)
        return collections.Counter(tuple(frames[index] for index in reversed(sample)) for sample in samples)
    return collections.Counter()


def _py_spy(command: str, pid: int, *options: str) -> Any:
    """Return py-spy's JSON, or None if it is missing or may not read the process."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    with contextlib.suppress(OSError, ValueError):
        words = [program, command, "--pid", str(pid), "--nonblocking", "--full-filenames", *options]
        env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        output = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, env=env).stdout
        text = output.decode(errors="replace")
        return json.JSONDecoder().raw_decode(text, 0 if command == "dump" else text.index("{"))[0]  # amid its notes
    return None


def _frames(thread: Any) -> list[Frame]:
    return [_frame(frame["filename"], frame) for frame in thread["frames"]]


def _frame(file: str, frame: Any) -> Frame:
    return Frame(file, frame["line"], frame["name"].rpartition(".")[2])  # some versions of py-spy add the class


def _texts(frames: Sequence[Frame]) -> tuple[str, ...]:
    return tuple(frame_text(*frame) for frame in frames[:_MOST_FRAMES])
