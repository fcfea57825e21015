"""Groups the ranks' Python stacks, and names the odd rank out."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from autolaunch.console import printable
from autolaunch.formats.mapping import Worker
from autolaunch.phrases import rank_list, whereabouts

Stack = tuple[str, ...]  # innermost frame first
_MOST_GROUPS, _MOST_FRAMES, _MOST_NAMED = 6, 12, 4
_LINE_ENDS = {ord(end): ascii(end)[1:-1] for end in "\n\u2028\u2029"}
_WAITING = re.compile(r"torch/distributed/| in synchronize$")


def odd_ranks(groups: Mapping[Stack, Sequence[int]]) -> list[int]:
    """Return the ranks whose stacks stand out.

    These are the ranks outside a collective, if most wait in one. Otherwise they are the one group that is smaller than
    all others, if there is such a group.
    """
    known = {stack: ranks for stack, ranks in groups.items() if stack}
    elsewhere = [rank for stack, ranks in known.items() if not _WAITING.search(stack[0]) for rank in ranks]
    if 0 < len(elsewhere) <= sum(map(len, known.values())) / 2:
        return sorted(elsewhere)
    sizes = sorted(groups.values(), key=len)
    return list(sizes[0]) if len(sizes) > 1 and len(sizes[0]) < len(sizes[1]) else []


def describe_frames(stack: Stack) -> list[str]:
    """Return one line for each frame, outermost first, even if a file or function has a newline in its name."""
    return ["  " + printable(frame).translate(_LINE_ENDS) for frame in reversed(stack[:_MOST_FRAMES])]


def describe_stacks(
    stacks: Mapping[int, Stack], workers: Sequence[Worker], name_odd: bool = True, slow: Collection[int] = ()
) -> tuple[str, list[int]]:
    """Return each distinct stack under the ranks that have it, and the odd ranks out. `slow` ranks are marked."""
    groups: dict[Stack, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        groups.setdefault(stack, []).append(rank)
    odd = odd_ranks(groups) if name_odd else []
    # The odd and the slow ones come last, where the eye lands. Stacks are left out from the front.
    slow = set(slow)
    notable = slow.union(odd)
    ordered = sorted(groups.items(), key=lambda group: (not notable.isdisjoint(group[1]), -len(group[1])))
    lines = [f"({len(ordered) - _MOST_GROUPS} more stacks are left out)"] if len(ordered) > _MOST_GROUPS else []
    for stack, ranks in ordered[:1] + ordered[1:][1 - _MOST_GROUPS :]:
        heading = rank_list(ranks)
        if stragglers := [rank for rank in ranks if rank in slow]:
            heading += " (slow)" if stragglers == ranks else f" (slow: {rank_list(stragglers)})"
        lines.append(heading if stack else f"{heading}: no answer; stopped, stuck in the kernel, or not Python")
        lines += describe_frames(stack)
    if len(odd) > _MOST_NAMED:
        lines.append(f"The odd ones out are {rank_list(odd)}.")
    elif odd:
        lines.append(f"The odd one out is {' and '.join(whereabouts(workers[rank]) for rank in odd)}.")
    elif name_odd and len(groups) == 1 and len(stacks) > 1 and all(groups):
        lines.append("All ranks are at the same place.")
    return "\n".join(lines), odd
