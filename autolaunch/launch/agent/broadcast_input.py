"""srun copies its standard input to every node. This keeps what is typed at one node's debugger from the others."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import stat
import threading
from collections.abc import Callable

_STDIN = 0


def is_broadcast() -> bool:
    """Tell whether other nodes get a copy of this process's standard input."""
    kind = os.fstat(_STDIN).st_mode
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and (stat.S_ISFIFO(kind) or stat.S_ISSOCK(kind))


class BroadcastInput:
    """Stands between srun and the workers, which inherit a pipe of ours as their standard input."""

    def __init__(self, ask: Callable[[int, int], None]) -> None:
        """Put a pipe in place of stdin, and begin to filter what arrives.

        `ask` has the coordinator say whether the input between two bytes is for this node; see `on_answer`.
        """
        self._loop, self._ask = asyncio.get_running_loop(), ask
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        source, (theirs, ours) = os.dup(_STDIN), os.pipe()
        os.dup2(theirs, _STDIN)
        os.close(theirs)
        threading.Thread(target=self._copy, args=[source, ours], daemon=True).start()

    def on_answer(self, is_for_here: bool) -> None:
        self._answers.put(is_for_here)

    def _copy(self, source: int, target: int) -> None:
        position = 0
        with contextlib.suppress(OSError), open(target, "wb") as workers:
            while data := os.read(source, 65536):
                self._loop.call_soon_threadsafe(self._ask, position, position := position + len(data))
                if self._answers.get():
                    workers.write(data)
                    workers.flush()
