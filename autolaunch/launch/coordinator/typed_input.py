"""Decides which node gets each piece of standard input, which srun copies to all of them."""

from __future__ import annotations


class TypedInput:
    """Decides which node gets what the user types.

    All nodes get all input until a debugger shows its prompt. Then it goes to the latest unanswered prompt.

    Each node asks about each piece, and the first to ask settles it. So a node that reads its copy late cannot give it
    to a debugger whose prompt came afterwards.
    """

    def __init__(self) -> None:
        self._prompts: dict[int, str] = {}  # the node of each rank that waits at one, the latest last
        self._targets: list[tuple[int, str | None]] = [(0, None)]  # from which byte on, and None for all nodes
        self._settled = 0  # bytes

    def on_prompt(self, rank: int, node: str) -> None:
        self._prompts.pop(rank, None)
        self._prompts[rank] = node

    def on_new_attempt(self) -> None:
        self._prompts.clear()
        self._targets.append((self._settled, None))

    def is_for(self, node: str, start: int, end: int) -> bool:
        """Tell whether the input from byte `start` to byte `end` is meant for that node."""
        if start >= self._settled and self._prompts:
            self._targets.append((start, self._prompts.popitem()[1]))
        self._settled = max(self._settled, end)
        return next(target for first, target in reversed(self._targets) if first <= start) in (None, node)
