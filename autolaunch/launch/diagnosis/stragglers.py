"""Names the slow ranks of a running attempt, after checking what slow_ranks.py can only suspect."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from autolaunch.console import printable
from autolaunch.formats.mapping import Worker
from autolaunch.launch.diagnosis.progress import Progress
from autolaunch.launch.diagnosis.questions import Questions
from autolaunch.launch.diagnosis.slow_ranks import LEAST_COST
from autolaunch.launch.protocol.messages import GpuLoad, Place, RankProfile
from autolaunch.phrases import rank_list, share_of_time, whereabouts

_MOST_NAMED = 4
_MEASURING_SECONDS = 4
_SAMPLING_NOISE = 0.1  # in the share of that time that a line takes
_CLEARED_SECONDS = 60  # before a rank that was found innocent is measured again; it doubles each time
_CLOCK_SECONDS = 5, 120  # the least and the most between two looks at the clocks
_LOW_CLOCK, _LOW_LOOKS = 0.85, 3  # a share of the usual clock, and how many looks in a row must show it


class Slowness(NamedTuple):
    cost: float  # as a share of the job's time
    detail: str = ""
    is_upper_bound: bool = False


def cpu_slowness(
    hint: float, rank: int, peer: int, profiles: Mapping[int, RankProfile], loads: Mapping[int, GpuLoad]
) -> Slowness | None:
    """Decide whether a rank that is often late with its NCCL calls costs the job time.

    Being late costs nothing while the rank's GPU has work queued. If it has none, it idles while its peers' GPUs spin
    in NCCL's kernels, and that shows in their utilisation.
    """
    own, usual = _profiles_of(rank, peer, profiles)
    excess = _excess(own, usual)
    busy, usually_busy = (loads[r].utilisation if r in loads else None for r in (rank, peer))
    if busy is not None and usually_busy is not None:
        cost, detail = usually_busy - busy, "Its GPU is idle for that long"
    else:
        # Only time that is surely not spent waiting for the GPU counts, and no more of it than the hint can bear out.
        excess = {place: share for place, share in excess.items() if place.is_cpus}
        cost = min(sum(excess.values()) + max(own.gil_share - usual.gil_share, 0), 2 * hint + 0.05)
        detail = "Its GPU's utilisation cannot be read, so that is an upper bound. The time goes to its CPU"
    place = max(excess, key=lambda place: (place.is_cpus and excess[place] > cost / 2, excess[place]), default=None)
    where = f", mostly at {printable(place.frame)}." if place and excess[place] > cost / 2 else "."
    return Slowness(cost, detail + where, None in (busy, usually_busy)) if cost >= LEAST_COST else None


def gpu_slowness(cost: float, rank: int, peer: int, profiles: Mapping[int, RankProfile]) -> Slowness | None:
    """Decide whether a rank whose GPU is busy, and whose NCCL calls are the shortest, has a slow GPU.

    If its CPU lags at some line, the peers' calls may only have been queued early, and wait while their GPUs compute.
    """
    own, usual = _profiles_of(rank, peer, profiles)
    bound = Slowness(min(cost, 1), "Calls that overlap count twice in that, so the true cost may be far lower.", True)
    if not (own.places and usual.places):
        return bound
    if max(_excess(own, usual).values()) > max(cost / 2, _SAMPLING_NOISE):
        return None
    why = f"Its CPU keeps pace with rank {peer}'s, so its GPU is slower or has more work."
    return bound._replace(detail=f"{bound.detail} {why}")


def slow_line(cost: float, rank: int, peer: int, profiles: Mapping[int, RankProfile]) -> str | None:
    """Return the line that takes most of a slow rank's extra time, if there is one.

    Time inside a collective does not count, because a rank that is there waits for others and holds nobody up.
    """

    def outside_calls(profile: RankProfile) -> RankProfile:
        return profile._replace(places=tuple(p._replace(share=p.share - p.share_in_calls) for p in profile.places))

    own, usual = map(outside_calls, _profiles_of(rank, peer, profiles))
    excess = _excess(own, usual) if usual.places else {}
    place = max(excess, key=excess.__getitem__, default=None)
    return place.frame if place and excess[place] > max(cost / 2, LEAST_COST) else None


def _profiles_of(rank: int, peer: int, profiles: Mapping[int, RankProfile]) -> list[RankProfile]:
    """Return the profiles of a rank and of its peer. One that could not be taken is empty."""
    return [profiles.get(r) or RankProfile(r, (), 0) for r in (rank, peer)]


def _excess(own: RankProfile, usual: RankProfile) -> dict[Place, float]:
    """Return, for each place in the code, how much larger a share of its time the first rank spends there."""
    shares = {(place.frame, place.is_cpus): place.share for place in usual.places}
    return {place: place.share - shares.get((place.frame, place.is_cpus), 0) for place in own.places}


def low_clocks(loads: Mapping[int, GpuLoad]) -> dict[int, float]:
    """Return the ranks whose GPUs are held far below the job's usual clock, each with its share of that clock."""
    clocks = {rank: load.clock for rank, load in loads.items() if load.clock}
    usual = sorted(clocks.values())[len(clocks) // 2] if clocks else 1
    return {r: clock / usual for r, clock in clocks.items() if loads[r].is_held_back and clock <= _LOW_CLOCK * usual}


class Stragglers:
    def __init__(
        self, workers: Sequence[Worker], progress: Progress, questions: Questions, announce: Callable[[str], None]
    ) -> None:
        self._workers, self._progress, self._questions, self._announce = workers, progress, questions, announce
        self._by_waiting: dict[int, Slowness] = {}
        self._by_clock: dict[int, Slowness] = {}
        self._cleared: dict[int, tuple[float, float]] = {}  # by rank: until when, and for how long
        self._symptoms: dict[int, Sequence[str]] = {}
        self._places: dict[int, str] = {}  # by rank, a sentence on where its extra time goes
        self._is_looking = False  # for the line of a rank that has just been found slow
        self._has_unknown_stages = False  # the job is a pipeline, but its layout does not say so
        self.named: dict[int, Slowness] = {}  # all ranks that were ever called slow

    @property
    def slow(self) -> dict[int, Slowness]:
        """The ranks that are slow now."""
        slow = self._by_clock | self._by_waiting
        if self._progress.slow.knows_stages or self._has_unknown_stages:  # its stage may have had idle time to use up
            return {rank: slowness._replace(is_upper_bound=True) for rank, slowness in slow.items()}
        return slow

    async def follow(self) -> None:
        await asyncio.gather(self._follow_waiting(), self._follow_clocks())

    async def _follow_waiting(self) -> None:
        ranks = self._progress.slow
        while True:
            await asyncio.sleep(self._progress.interval)
            if ranks.measure == "blocked":
                self._by_waiting = {rank: Slowness(cost) for rank, cost in ranks.costs.items()}
            else:
                self._by_waiting = {rank: slow for rank, slow in self._by_waiting.items() if rank in ranks.costs}
                now, hints = self._progress.now, ranks.costs
                new = [r for r in hints if r not in self._by_waiting and now >= self._cleared.get(r, (0, 0))[0]]
                if new:
                    await self._check(max(new, key=hints.__getitem__))
            await self._tell_news()

    async def _check(self, rank: int) -> None:
        """Measure a suspect beside a peer. It must be slow twice, so that one checkpoint does not count."""
        progress = self._progress
        found: list[Slowness] = []
        hint, peer = progress.slow.costs[rank], progress.slow.typical_peer(rank)
        while peer is not None and len(found) < 2:
            before = progress.collectives.get(rank)
            profiles, loads = await asyncio.gather(
                self._profiles(rank, peer),
                self._questions.loads((rank, peer), _MEASURING_SECONDS),
            )
            slowness = cpu_slowness(hint, rank, peer, profiles, loads)
            if not slowness and progress.slow.measure == "timed":
                slowness = gpu_slowness(progress.slow.costs.get(rank, hint), rank, peer, profiles)
            if not slowness or progress.collectives.get(rank) == before or progress.stalled(_MEASURING_SECONDS):
                break
            found.append(slowness)
        if len(found) == 2:
            self._by_waiting[rank] = found[1]._replace(cost=sum(slowness.cost for slowness in found) / len(found))
        else:
            seconds = 2 * self._cleared.get(rank, (0, _CLEARED_SECONDS / 2))[1]
            self._cleared[rank] = progress.now + seconds, seconds

    async def _follow_clocks(self) -> None:
        (least, most), looks = _CLOCK_SECONDS, dict[int, int]()
        pause = 2.0 * least
        while len(self._workers) > 1 and any(worker.gpu is not None for worker in self._workers):
            await asyncio.sleep(pause)
            if not self._progress.rate:  # only GPUs that work together hold each other up
                continue
            low = low_clocks(await self._questions.loads(None, 0))
            looks = {rank: looks.get(rank, 0) + 1 for rank in low}
            self._by_clock = {
                rank: Slowness(1 - share, f"Its GPU runs at {share:.0%} of the others' clock.", is_upper_bound=True)
                for rank, share in low.items()
                if looks[rank] >= _LOW_LOOKS
            }
            pause = least if low.keys() - self._by_clock.keys() else min(2 * pause, most)

    async def _tell_news(self) -> None:
        slow = self.slow
        new = {rank: slowness for rank, slowness in slow.items() if rank not in self.named}
        self._is_looking = bool(new)
        for rank in list(new)[:_MOST_NAMED]:
            self._symptoms[rank] = await self._questions.symptoms([rank])
        self.named |= slow
        if new:
            if not new[worst := max(new, key=lambda rank: new[rank].cost)].detail:
                await self._find_place(worst, new[worst].cost)
            self._is_looking = False
            new |= {rank: slowness for rank, slowness in self.slow.items() if rank in new}  # it may be a pipeline now
            self.named |= new
            self._announce(self.describe(new))

    async def _find_place(self, rank: int, cost: float) -> None:
        """Note the line at which a slow rank spends its extra time, if one line explains most of it."""
        if (peer := self._progress.slow.typical_peer(rank)) is None:
            return
        line = slow_line(cost, rank, peer, await self._profiles(rank, peer))
        if line and not self._has_unknown_stages:  # a peer in another stage runs other lines anyway
            self._places[rank] = f"Compared with rank {peer}, its extra time goes to {printable(line)}."

    async def _profiles(self, rank: int, peer: int) -> Mapping[int, RankProfile]:
        """Profile a rank and its peer, and note if that shows the job to be a pipeline."""
        profiles = await self._questions.profiles((rank, peer), _MEASURING_SECONDS)
        if not self._progress.slow.knows_stages and any(profile.is_in_pipeline for profile in profiles.values()):
            self._has_unknown_stages = True
        return profiles

    def describe(self, slow: Mapping[int, Slowness]) -> str:
        many, cost = len(slow) > 1, max(slowness.cost for slowness in slow.values())
        who = rank_list(slow) if len(slow) > _MOST_NAMED else " and ".join(whereabouts(self._workers[r]) for r in slow)
        headline = f"{who} {'are' if many else 'is'} slow"
        share = share_of_time(cost, any(slowness.is_upper_bound for slowness in slow.values()))
        lines = [f"{headline}: the others keep waiting, which costs {share}."]
        for rank in list(slow)[:_MOST_NAMED]:
            detail = slow[rank].detail or self._places.get(rank, "")
            lines += [f"Rank {rank}: " * many + detail] * bool(detail)
            lines += self._symptoms.get(rank, ())
        if self._progress.slow.compares_stages:
            lines.append("Each rank is a pipeline stage, so a slow one may simply have more work than the others.")
        if self._has_unknown_stages:
            lines.append(
                "The job looks like a pipeline, so this may only be a stage with more work than the others. "
                "State the layout with --parallel, and ranks are compared within their stage."
            )
        elif not any(slow[rank].detail or rank in self._places for rank in slow):
            lines.append(
                "autolaunch is looking for its line. Ask again in ten seconds."
                if self._is_looking
                else "To find its line, repeat `autolaunch status --stacks` until the others are in a collective."
            )
        return "\n".join(lines)
