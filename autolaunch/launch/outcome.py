"""How an attempt or a run ended."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import NamedTuple

from autolaunch.errors import AutolaunchError
from autolaunch.formats.mapping import Worker
from autolaunch.formats.status import CauseKind


class Cause(NamedTuple):
    kind: CauseKind
    text: str
    node: str | None = None
    worker: Worker | None = None
    ranks: Sequence[int] | None = None  # those that a hung job waited for
    could_not_start: bool = False  # the node is still there
    all_alike: bool = False  # in a hang, every rank had the same stack
    hints: tuple[str, ...] = ()  # sentences that explain a worker's error, or say what to do

    @staticmethod
    def of_hang(text: str, ranks: Sequence[int], workers: Sequence[Worker]) -> Cause:
        first = workers[ranks[0]] if ranks else None
        return Cause("hang", text, first.node if first else None, first, ranks)


class Outcome(NamedTuple):
    status: int
    text: str = ""
    cause: Cause | None = None

    @staticmethod
    def of_signal(number: int, circumstance: str = "") -> Outcome:
        """Return the outcome of being stopped by a signal. `circumstance` ends its text, as in "on node3"."""
        name = signal.Signals(number).name
        return Outcome(128 + number, f"stopped by {name} {circumstance}".rstrip(), Cause("signal", name))

    @property
    def is_signal(self) -> bool:
        return bool(self.cause and self.cause.kind == "signal")

    @property
    def is_growth(self) -> bool:
        """Whether the workers were only stopped to take in more nodes, and nothing failed."""
        return bool(self.cause and self.cause.kind == "join")


class JobFailed(AutolaunchError):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.text)
        self.status, self.outcome = outcome.status, outcome


def outcome_of(error: AutolaunchError) -> Outcome:
    if isinstance(error, JobFailed):
        return error.outcome
    return Outcome(error.status, str(error), Cause("launcher", error.message))
