"""Gathers nodes into groups from noisy near-or-far answers, and chooses which pairs to ask about next.

Answers are tallied for each pair of groups, not of nodes, so a group of 32 nodes can rule out 32 others in one round.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from random import Random

from autolaunch.check.inference import schedule
from autolaunch.check.inference.readings import Pair

# These are set by hand, not derived. benchmarks/check_accuracy.py shows what a change does to the inference.
_DOUBT = 1e-4  # two groups are apart once the chance that stalls caused all their far answers is below this
_ANSWERS = range(3, 8)  # the range of the number of far answers that this may take
_PATIENCE = 24  # answers after which two groups that still get both kinds stay apart


class _Tally:
    """The count of near and far answers about one pair of groups."""

    __slots__ = ("asked", "far", "far_in_a_row", "near")

    def __init__(self) -> None:
        self.near = self.far = self.far_in_a_row = self.asked = 0

    def add(self, near: bool) -> None:
        self.near += near
        self.far += not near
        self.far_in_a_row = 0 if near else self.far_in_a_row + 1
        self.asked += 1

    def absorb(self, other: _Tally) -> None:
        self.near += other.near
        self.far += other.far
        # The sum would be wrong: nodes that each missed their group through a stall would together be kept out of it.
        self.far_in_a_row = max(self.far_in_a_row, other.far_in_a_row)
        self.asked = 0

    def is_promising(self, enough: int) -> bool:
        return self.near > 0 and self.far_in_a_row < enough and self.asked < _PATIENCE


class Grouping:
    """The groups of nodes that are near each other, as far as the answers so far show."""

    def __init__(self, nodes: Sequence[int], lead: int) -> None:
        """Put each node in a group of its own. Two groups join once "near" answers exceed "far" ones by `lead`."""
        self._lead = lead
        self._group_of = {node: node for node in nodes}
        self._members = {node: [node] for node in nodes}
        self._tallies: dict[int, dict[int, _Tally]] = {node: {} for node in nodes}  # one object for both directions
        self._answers: dict[int, list[tuple[int, bool]]] = {node: [] for node in nodes}
        self._within = _Tally()  # for pairs inside one group, whose far answers must be stalls
        self._hopeful: set[Pair] = set()  # pairs of nodes that were near while in different groups

    def add(self, answers: Iterable[tuple[int, int, bool]]) -> None:
        """Take (node, node, near) answers; those about other nodes are skipped."""
        for a, b, near in answers:
            if a not in self._group_of or b not in self._group_of:
                continue
            self._answers[a].append((b, near))
            self._answers[b].append((a, near))
            one, other = self._group_of[a], self._group_of[b]
            if one != other:
                tally = self._tallies[other][one] = self._tallies[one].setdefault(other, _Tally())
                tally.add(near)
                if near:
                    self._hopeful.add((a, b))
            else:
                self._within.add(near)
        while self._join_some():
            pass

    def questions(self, random: Random) -> list[Pair]:
        """Return the pairs to measure in the next round, or none once all groups are known to be apart."""
        by_size = sorted(self._members, key=lambda group: (-len(self._members[group]), random.random()))
        free = {group: random.sample(self._members[group], len(self._members[group])) for group in by_size}
        stalls = (self._within.far + 0.5) / (self._within.near + self._within.far + 4)
        enough = next((count for count in _ANSWERS if stalls**count < _DOUBT), _ANSWERS[-1])
        pairs: list[Pair] = []

        def ask(one: int, other: int) -> None:
            pairs.append((free[one].pop(), free[other].pop()))
            for group in (one, other):
                if not free[group]:
                    del free[group]

        for one, other in self._hopeful_groups():
            if one in free and other in free and self._tallies[one][other].is_promising(enough):
                ask(one, other)
        # Small groups choose first, since they have few members to pair. They choose large groups, since one answer
        # about those covers many nodes.
        for answered in range(enough):
            for one in reversed(by_size):
                if one in free:
                    for other in self._open(one, free, answered):
                        ask(one, other)
        # The rest keep the uplinks loaded: without them a far pair would run at full speed.
        return pairs + schedule.mix(free.values(), random) if pairs else []

    def groups(self) -> list[list[int]]:
        """Return the groups, after moving each node to the group that its own answers favour."""
        group_of = dict(self._group_of)
        for node, answers in self._answers.items():
            lead: Counter[int] = Counter()
            for peer, near in answers:
                lead[group_of[peer]] += 1 if near else -1
            favourite = max(lead, key=lead.__getitem__, default=group_of[node])
            if lead[favourite] > max(lead[group_of[node]], self._lead - 2):
                group_of[node] = favourite
        groups: dict[int, list[int]] = {}
        for node, group in group_of.items():
            groups.setdefault(group, []).append(node)
        return list(groups.values())

    def stray_share(self) -> float:
        """Return the share of near answers among those about nodes of different groups."""
        tallies = [tally for others in self._tallies.values() for tally in others.values()]
        return sum(tally.near for tally in tallies) / max(1, sum(tally.near + tally.far for tally in tallies))

    def _open(self, one: int, free: dict[int, list[int]], answered: int) -> list[int]:
        """Choose groups for `one` to be measured against, at most one for each of its free members.

        A group qualifies if it has free members, and if exactly the last `answered` answers about the two were far.
        """
        chosen: list[int] = []
        tallies = self._tallies[one]
        for other in free:
            tally = tallies.get(other)
            if tally and tally.asked >= _PATIENCE:
                continue
            count = tally.far_in_a_row if tally else 0
            # Two lone nodes are each better placed by asking a larger group.
            if other != one and count == answered and (answered < 2 or len(self._members[other]) > 1):
                chosen.append(other)
                if len(chosen) == len(free[one]):
                    break
        return chosen

    def _hopeful_groups(self) -> list[Pair]:
        self._hopeful = {(a, b) for a, b in self._hopeful if self._group_of[a] != self._group_of[b]}
        ends = ((self._group_of[a], self._group_of[b]) for a, b in self._hopeful)
        return sorted({(min(pair), max(pair)) for pair in ends})

    def _join_some(self) -> bool:
        def lead(pair: Pair) -> int:
            tally = self._tallies.get(pair[0], {}).get(pair[1])
            return tally.near - tally.far if tally and tally.near >= 1.5 * tally.far else 0

        joined = False
        for pair in sorted(self._hopeful_groups(), key=lead, reverse=True):
            if lead(pair) >= self._lead:
                self._join(*sorted(pair, key=lambda group: -len(self._members[group])))
                joined = True
        return joined

    def _join(self, keep: int, drop: int) -> None:
        for node in self._members[drop]:
            self._group_of[node] = keep
        self._members[keep] += self._members.pop(drop)
        for other, old in self._tallies.pop(drop).items():
            del self._tallies[other][drop]
            if other != keep:
                tally = self._tallies[other][keep] = self._tallies[keep].setdefault(other, _Tally())
                tally.absorb(old)
            else:
                self._within.absorb(old)
