"""Follows the waiting in a hung job from group to group, by the counts, kinds and sizes of the ranks' calls.

Under NCCL a call only queues work, so a rank can have unfinished calls in many groups. What it waits in is the oldest.
A rank is named only where the evidence leaves no other explanation.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from autolaunch.launch.protocol.messages import Call, RankState

_DISTRIBUTED_FRAME = re.compile(r'torch/distributed/(?:distributed_c10d|rendezvous)\.py", line \d+,? in (\w+)')
# No rank can finish one of these before every rank of its group has run it.
_NEED_EVERY_RANK = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"}


class Side(NamedTuple):
    """Some ranks, and the call that they have made."""

    call: Call
    ranks: Sequence[int]
    members: frozenset[int]  # of the call's group; empty if they are unknown


class Wait(NamedTuple):
    """Why a job stands still. The kinds are:

    absent: the awaited ranks have not entered a call. left: they have exited with status 0.
    behind: they have not finished calls that their peers have long finished.
    stuck: their GPUs have not reached a call that they have queued.
    different: ranks have made calls that do not match.
    unfinished: all ranks of a call have entered it.
    circular: all ranks wait, each for a rank that is elsewhere.
    """

    kind: Literal["absent", "left", "behind", "stuck", "different", "unfinished", "circular"]
    awaited: Sequence[int]  # empty if no rank is to blame
    waiters: Sequence[int]
    sides: Sequence[Side]  # the calls that matter, with the most ranks first


def call_in(frames: str) -> str:
    """Return the function of torch.distributed in one frame of a stack, or in the last of a traceback."""
    return "".join(_DISTRIBUTED_FRAME.findall(frames)[-1:])


def find_wait(
    states: Mapping[int, RankState], stalled: Collection[int], gave_up: Mapping[int, str], left: Collection[int]
) -> Wait | None:
    """Explain why ranks wait, or return None if none is known to.

    `states` has every rank. Only `stalled` ones can be waiting, and those that `gave_up`, with these errors. The ranks
    in `left` have exited with status 0.
    """
    if any(state.uses_nccl and not (state.is_recorded or state.stopped) for state in states.values()):
        return None  # without its recorder, a rank that waits for its GPU looks like one that is stuck on the CPU
    job = _Job(states, stalled, gave_up, left)
    if not job.waiters:
        return None
    return (
        job.missing_ranks() or job.mismatch() or job.stuck_gpus() or job.unfinished() or job.unrecorded() or job.cycle()
    )


class _Job:
    def __init__(
        self,
        states: Mapping[int, RankState],
        stalled: Collection[int],
        gave_up: Mapping[int, str],
        left: Collection[int],
    ) -> None:
        self._states, self._left = states, set(left)
        self._groups = {rank: {group.name: group for group in state.groups} for rank, state in states.items()}
        self._members = _members_by_group(states)
        self._pending: dict[int, list[Call]] = {}
        self._blocked: dict[int, str] = {}  # in a call that no recorder shows, such as gloo's recv
        for rank in {*stalled, *gave_up}:
            state = states[rank]
            if pending := [call for call in state.calls if call.state != "done"]:
                self._pending[rank] = pending
            elif rank in gave_up:
                self._blocked[rank] = call_in(gave_up[rank])
            elif not (state.moved or state.stopped) and (call := _unrecorded_call(state)) is not None:
                self._blocked[rank] = call
        self.waiters = sorted({*self._pending, *self._blocked})
        is_known = {rank for rank, state in states.items() if state.is_recorded or state.stack or state.stopped}
        self._free = (is_known | self._left) - {*self.waiters}
        self._oldest = self._sides((rank, calls[0]) for rank, calls in self._pending.items())

    def _sides(self, calls: Iterable[tuple[int, Call]]) -> list[Side]:
        """Gather the ranks that have made the same call. A send and its receive are one call."""
        alike: dict[object, list[tuple[int, Call]]] = {}
        for rank, call in calls:
            if call.peer is None:
                key: object = call.group, call.number, call.kind, call.size
            else:
                key = (call.group, rank, call.peer) if call.kind == "send" else (call.group, call.peer, rank)
            alike.setdefault(key, []).append((rank, call))
        sides = []
        for made in alike.values():
            rank, call = min(made, key=lambda pair: (not pair[1].line, pair[0]))
            members = self._members[call.group] if call.peer is None else frozenset([rank, call.peer])
            sides.append(Side(call, sorted({rank for rank, _ in made}), members))
        return sorted(sides, key=lambda side: (-len(side.ranks), side.ranks))

    def _wait(
        self, kind: Literal["absent", "behind", "stuck", "different"], awaited: Collection[int], sides: Sequence[Side]
    ) -> Wait:
        waiters = [rank for rank in self.waiters if rank not in awaited]
        if kind == "absent" and self._left.issuperset(awaited):
            return Wait("left", sorted(awaited), waiters, sides)
        return Wait(kind, sorted(set(awaited) - self._left), waiters, sides)

    def missing_ranks(self) -> Wait | None:
        """Find the ranks that wait for nobody, and those whose record of finished calls has stopped."""
        absent: set[int] = set()
        lacking = []
        for side in self._sides((rank, call) for rank, calls in self._pending.items() for call in calls):
            if missing := [rank for rank in side.members & self._free if not self._has_entered(rank, side.call)]:
                absent.update(missing)
                lacking.append(side)
        if behind := self._behind():
            return self._wait("behind", {*behind, *absent}, self._sides(behind.items()))
        oldest = [side for side in self._oldest if any(side.call[:3] == other.call[:3] for other in lacking)]
        return self._wait("absent", absent, oldest or lacking) if absent else None

    def _has_entered(self, rank: int, call: Call) -> bool:
        """Tell whether the rank has entered the call. It may have left it again, as a broadcast's root does."""
        group = self._groups[rank].get(call.group)
        return call.peer is None and group is not None and group.entered == call.number

    def _has_finished(self, rank: int, call: Call) -> bool:
        group = self._groups[rank].get(call.group)
        return call.peer is None and group is not None and group.finished >= call.number

    def _behind(self) -> dict[int, Call]:
        """Return the oldest call of each rank whose peers have finished a later call that needed this rank."""
        finished: dict[str, set[int]] = collections.defaultdict(set)
        for state in self._states.values():
            for group in state.groups:
                finished[group.name].add(group.finished)
        behind: dict[int, Call] = {}
        for rank, calls in self._pending.items():
            oldest: dict[str, Call] = {}
            for call in (call for call in calls if call.peer is None and call.group.startswith("nccl")):
                first, entered = oldest.setdefault(call.group, call), self._groups[rank][call.group].entered
                is_later = call.number > first.number and call.kind in _NEED_EVERY_RANK
                # A count above this rank's own is one of sends, which torch keeps in the same counter.
                if is_later and any(call.number <= number <= entered for number in finished[call.group]):
                    behind.setdefault(rank, first)
        return behind

    def mismatch(self) -> Wait | None:
        """Find a collective that the ranks of one group have made in different ways."""
        for sides in self._disagreements():
            if any(side.call.state != "done" for side in sides):
                ranks = [rank for side in sides for rank in side.ranks]
                has_majority = len(sides[0].ranks) > len(sides[0].members or ranks) / 2
                odd = set(ranks) - set(sides[0].ranks) if has_majority else self._unusual()
                return self._wait("different", odd, self._first_disagreement(odd) or sides)
        return None

    def _disagreements(self) -> list[list[Side]]:
        """Return the collectives that have more than one side, oldest first."""
        made: dict[tuple[int, str], dict[int, Call]] = {}
        for rank, state in self._states.items():
            for call in state.calls:
                if call.peer is None:
                    made.setdefault((call.number, call.group), {}).setdefault(rank, call)
        return [sides for key in sorted(made) if len(sides := self._sides(made[key].items())) > 1]

    def _first_disagreement(self, odd: Collection[int]) -> list[Side]:
        """Return where these ranks first differed. An extra barrier can pass for another rank's all_reduce."""
        return next((sides for sides in self._disagreements() if set(sides[-1].ranks) == set(odd)), [])

    def _unusual(self) -> set[int]:
        """Return the few ranks that have left their usual order of calls, if the others keep theirs."""
        unusual = {rank for rank, calls in self._pending.items() if calls[0].is_unusual}
        return unusual if len(unusual) < len(self._pending) / 2 else set()

    def stuck_gpus(self) -> Wait | None:
        """Find the GPUs that are stuck in other work than a collective, which needs --gpu-timing.

        A GPU that waits for a peer has started its call, so a GPU whose calls are all still queued is the stuck one.
        """
        stuck = {
            rank: calls[0]
            for rank, calls in self._pending.items()
            if self._states[rank].is_timed and all(c.state == "queued" and c.group.startswith("nccl:") for c in calls)
        }
        is_some = 0 < len(stuck) < len(self._pending)
        return self._wait("stuck", stuck, self._sides(stuck.items())) if is_some else None

    def unfinished(self) -> Wait | None:
        """Find the calls that are the oldest of all ranks that are still in them, and so wait for no other call."""
        full = [
            side
            for side in self._oldest
            if len(side.members) > 1 and all(self._has_finished(r, side.call) for r in side.members - {*side.ranks})
        ]
        return Wait("unfinished", [], self.waiters, full) if full else None

    def unrecorded(self) -> Wait | None:
        """Explain a wait whose members are not on record, by naming the ranks that do not wait, if they are few."""
        by_kind: dict[str, list[int]] = {}
        for rank, kind in sorted(self._blocked.items()):
            by_kind.setdefault(kind, []).append(rank)
        sides = [Side(Call("", 0, kind), ranks, frozenset()) for kind, ranks in by_kind.items()]
        sides += [side for side in self._oldest if len(side.members) < 2]
        free = self._free - self._left or self._free
        is_any_unknown = len(self._free) + len(self.waiters) < len(self._states)
        if sides and free and not is_any_unknown and (len(free) <= len(self._states) / 2 or free <= self._left):
            return self._wait("absent", free, sorted(sides, key=lambda side: -len(side.ranks)))
        return None

    def cycle(self) -> Wait | None:
        if len(self.waiters) < len(self._states):
            return None
        if odd := self._unusual():
            own = [side for side in self._oldest if odd.intersection(side.ranks)]
            others = [side for side in self._oldest if side not in own and side.members & odd] or self._oldest[:1]
            return self._wait("different", odd, self._first_disagreement(odd) or [others[0], own[0]])
        return Wait("circular", [], self.waiters, self._oldest)


def _unrecorded_call(state: RankState) -> str | None:
    """Return the call that a stack shows the rank to wait in, "" if it has no name, or None if it shows none."""
    innermost = "".join(state.stack[:1])
    if call := state.blocked_in or call_in(innermost):
        return call
    return "" if not state.is_recorded and "torch/autograd/" in innermost else None  # DDP waits in backward()


def _members_by_group(states: Mapping[int, RankState]) -> dict[str, frozenset[int]]:
    """Return each group's ranks, or none where they are unknown.

    Gloo does not record them, so there they are the ranks that have used the group. That is known to be all of them
    only once a call has finished, since the rank that the first call waits for has left no trace in the group.
    """
    stated: dict[str, frozenset[int]] = {"gloo:0": frozenset(states)}
    seen: dict[str, set[int]] = {}
    complete: set[str] = set()
    for rank, state in states.items():
        for group in state.groups:
            seen.setdefault(group.name, set()).add(rank)
            if group.finished or len(seen[group.name]) == len(states):
                complete.add(group.name)
            if group.members and group.name not in stated:
                runs = (range(first, first + count * stride, stride) for first, count, stride in group.members)
                stated[group.name] = frozenset(member for run in runs for member in run)
    return {name: frozenset(ranks if name in complete else ()) for name, ranks in seen.items()} | stated
