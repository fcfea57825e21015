"""Formats numbers and lists for use in a sentence."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from autolaunch.formats.hostlist import compress_hostlist
from autolaunch.formats.mapping import Worker
from autolaunch.formats.number_ranges import format_ranges

_LIST_WIDTH = 56  # leaves half of a terminal's line to the sentence around a host list


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def figure(value: float) -> str:
    """Format a number to three significant digits, or in full if it is large."""
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds == 0 or seconds >= 0.9995:
        return f"{figure(seconds)} s"
    if seconds >= 0.0009995:
        return f"{figure(seconds * 1e3)} ms"
    return f"{figure(seconds * 1e6)} us"


def change(before: float, after: float) -> str:
    """Describe how a time differs from an earlier one: "60% less", "12% more" or "same"."""
    if abs(after - before) <= 0.005 * before:
        return "same"
    if after < before:
        # Rounding must not claim that a time which remains has gone.
        return f"{min(1 - after / before, 0.99 if after else 1):.0%} less"
    if after < 2 * before:
        return f"{after / before - 1:.0%} more"
    return f"{figure(after / before)} times as long" if before else "more"


def ranges(numbers: Iterable[int]) -> str:
    """Format numbers in ascending order, each once: 0-3,8,10-11."""
    return format_ranges(sorted(set(numbers)))


def some(items: Sequence[str], limit: int, separator: str = ", ") -> str:
    """Join the first `limit` items, and say how many were left out."""
    shown = separator.join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def hosts(names: Sequence[str]) -> str:
    """Format as many of the names as fit in a line as a hostlist, and say how many were left out."""
    shown = len(names)
    while len(text := compress_hostlist(names[:shown])) > _LIST_WIDTH and shown > 1:
        shown = shown * 3 // 4
    return text + (f" and {len(names) - shown:,} more" if shown < len(names) else "")


def by_text(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Group (node, text) pairs by text, and return each distinct text with its nodes as a hostlist."""
    nodes: dict[str, list[str]] = {}
    for node, text in pairs:
        nodes.setdefault(text, []).append(node)
    return [(text, compress_hostlist(names)) for text, names in nodes.items()]


def rank_list(ranks: Iterable[int]) -> str:
    """Name ranks in a sentence.

    >>> rank_list([3]), rank_list([0, 1, 2, 5])
    ('rank 3', 'ranks 0-2,5')
    """
    numbers = list(ranks)
    if len(text := ranges(numbers)) > 120:
        text = f"{text[:100].rpartition(',')[0]},... ({len(numbers)} in all)"
    return f"rank{'s' * (len(numbers) > 1)} {text}"


def whereabouts(worker: Worker) -> str:
    gpu = "" if worker.gpu is None else f", GPU {worker.gpu}"
    return f"rank {worker.rank} (node {worker.node}{gpu}, local rank {worker.local_rank})"


def share_of_time(share: float, is_upper_bound: bool) -> str:
    """Return what a slow rank costs, as in `about 20% of the job's time`."""
    return f"{'up to' if is_upper_bound else 'about'} {share:.0%} of the job's time"
