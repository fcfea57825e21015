"""Decide whose fault a failed pair is: one end's, the pair's, or nobody's because it did not happen again."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Tuple

from autolaunch.check.inference.readings import Endpoint
from autolaunch.check.result import Failure

_FAILURES_TO_BLAME = 2  # the fewest that tell a fault from a passing stall

Ends = Tuple[Endpoint, Endpoint]


class Faults:
    def __init__(self) -> None:
        self._errors: dict[Ends, list[str]] = {}  # since the pair last worked
        self._streaks: dict[Endpoint, dict[Endpoint, str]] = {}  # peers that a worker failed with since it last worked

    def record(self, errors: Mapping[Ends, str]) -> dict[Endpoint, str]:
        """Take one round, where an empty error is a success. Returns the workers that are to blame, and why."""
        for (a, b), error in errors.items():
            if error:
                self._errors.setdefault(_key(a, b), []).append(error)
                self._streaks.setdefault(a, {})[b] = self._streaks.setdefault(b, {})[a] = error
            else:
                self._errors.pop(_key(a, b), None)
                self._streaks.pop(a, None)
                self._streaks.pop(b, None)
        # Only peers that have since worked with another count against a worker.
        return {
            end: list(peers.values())[-1]
            for end, peers in self._streaks.items()
            if sum(peer not in self._streaks for peer in peers) >= _FAILURES_TO_BLAME
        }

    def may_try(self, a: Endpoint, b: Endpoint) -> bool:
        return len(self._errors.get(_key(a, b), ())) < _FAILURES_TO_BLAME

    def unconfirmed(self, retired: Container[Endpoint]) -> list[Ends]:
        """Return the pairs that have failed only once, as many as can be measured again in one round."""
        busy: set[Endpoint] = set()
        pairs = []
        for pair in self._errors:
            if self.may_try(*pair) and not any(end in retired or end in busy for end in pair):
                busy.update(pair)
                pairs.append(pair)
        return pairs

    def confirmed(self, retired: Container[Endpoint]) -> list[Failure]:
        return [
            Failure(*a, errors[-1], b)
            for (a, b), errors in sorted(self._errors.items())
            if not self.may_try(a, b) and a not in retired and b not in retired
        ]


def _key(a: Endpoint, b: Endpoint) -> Ends:
    return min(a, b), max(a, b)
