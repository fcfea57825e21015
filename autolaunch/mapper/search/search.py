"""Runs the stages of the search, and shares the budget of work among them.

A *seed* is a placement that is built outright, from which a search starts.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from autolaunch.mapper.model.cost import Scored
from autolaunch.mapper.search.exhaustive import is_small, try_all
from autolaunch.mapper.search.grid import recover_grid
from autolaunch.mapper.search.local_search import descend, perturb, score
from autolaunch.mapper.search.moves import Moves
from autolaunch.mapper.search.node_assignment import assign_by_walks, assign_nodes
from autolaunch.mapper.search.seeds import banded_seeds, in_order_seeds, tiled_seeds
from autolaunch.mapper.search.state import TIE, Rules, SearchState, ranked

CLOSE = 1.002  # near enough to stop looking for a placement that keeps stricter rules
MAX_SEEDS = 40
RIVALS = 5  # seeds whose rank sets are assigned to nodes
# Assigning a large job's split seed takes as long as all the rest, and seldom comes near the seed's floor.
LARGE_SPLIT_HOPE = 0.97
RESTARTS = 20  # in a row without a gain


class Search:
    def __init__(self, state: SearchState) -> None:
        self.state = state
        self.grid = recover_grid(state.outline, state.world_size)
        self._in_order: list[Scored] = []
        self._tiled: list[Scored] = []
        self._tiled_all = True
        self._assigned: set[tuple[bool, bytes]] = set()

    def keep_nodes_whole(self, pinned: bool) -> None:
        """Search the placements in which each node's ranks are consecutive, and leave the best in the search state."""
        state = self.state
        state.rules = loosest = Rules(contiguous=True, pinned=pinned)
        if not state.goes_on(math.inf):
            return
        if is_small(state):
            try_all(state)
            return
        until = state.budget * (1 if pinned else 0.85)
        self._improve(self._seeds(state.share(until, 0.33)), until)
        self._bring_rank_zero_home(loosest)

    def glance_at_splitting(self, pinned: bool) -> None:
        """Search briefly among the placements in which a node may hold any ranks. Call `keep_nodes_whole` first."""
        state = self.state
        state.rules, state.good_enough = Rules(contiguous=False, pinned=pinned), state.bound
        if not state.goes_on(math.inf) or np.count_nonzero(state.capacity) == 1:
            return
        if is_small(state):
            try_all(state)
            return
        until = state.spent + state.budget / 6
        seeding = state.share(until, 0.6)
        self._tiled = tiled_seeds(state, self.grid, self._in_order, seeding)
        self._tiled_all = state.spent < seeding
        if self._tiled:
            self._assign_nodes(min(self._tiled, key=lambda seed: seed.in_nodes), until)

    def split_nodes(self) -> None:
        """Search in full among the placements in which a node may hold any ranks. Call `glance_at_splitting` first."""
        state, loosest = self.state, self.state.rules
        if is_small(state) or np.count_nonzero(state.capacity) == 1:
            return
        until = state.spent + state.budget * 0.85
        seeds = self._tiled + self._in_order
        if not self._tiled_all:
            seeds += tiled_seeds(state, self.grid, self._in_order, state.share(until, 0.3))
        self._improve(seeds + self._banded(), until)
        if state.best().seconds < state.best(loosest._replace(contiguous=True)).seconds:
            self._bring_rank_zero_home(loosest)

    def _seeds(self, until: float) -> list[Scored]:
        state = self.state
        self._in_order = in_order_seeds(state, self.grid, state.share(until, 0.7), self._settle)
        until = max(until, state.spent + state.budget / 8)
        return self._in_order + tiled_seeds(state, self.grid, self._in_order, until) + self._banded()

    def _banded(self) -> list[Scored]:
        state, seeds = self.state, []
        for in_order in self._in_order[:2] if state.arrays.has_domains else ():
            seeds += banded_seeds(state, self.grid, in_order, state.spent + state.budget / 8)
        return seeds

    def _settle(self, seed: Scored) -> bool:
        """Try walks alone on a large job, with rank 0 at home, and return whether no uplink is then a bottleneck."""
        state, rules = self.state, self.state.rules
        if state.is_large and self._worth_assigning(seed):
            state.rules = rules._replace(pinned=True)
            assign_by_walks(state, self.grid, seed.place, state.spent + state.budget / 10)
            state.rules = rules
        return state.is_large and state.best().seconds <= seed.in_nodes * (1 + TIE)

    def _bring_rank_zero_home(self, loosest: Rules) -> None:
        state = self.state
        free = state.best(loosest)
        state.rules, state.good_enough = loosest._replace(pinned=True), free.seconds * CLOSE
        until = state.spent + state.budget / 4
        if state.goes_on(until):
            seeds = state.offer_all(Moves(state, self.grid, free).rank_zero_returns(), state.share(until, 0.3))
            assigned = self._assign_nodes(free, state.share(until, 0.7))
            seeds += [] if assigned is free else [assigned]
            if state.goes_on(until):
                self._improve(seeds + self._seeds(state.share(until, 0.3)), until)

    def _improve(self, seeds: list[Scored], until: float, deep: bool = True) -> None:
        """Assign the promising seeds' rank sets to nodes, then search locally."""
        state = self.state
        if not state.goes_on(until):
            return
        distinct: dict[bytes, Scored] = {}
        for seed in ranked([*seeds, state.best()])[:MAX_SEEDS]:
            distinct.setdefault(self._partition(seed), seed)
        moves = Moves(state, self.grid, state.best())
        # A local search needs several tries per node to get anywhere, unless it changes all nodes at once.
        affordable = until - state.spent > 4 * len(moves.nodes) * state.work_each
        searches_locally = bool(moves.kinds) and (affordable or bool(moves.uniform_kinds))

        limit = state.share(until, (0.45 if moves.ragged else 0.7) if searches_locally else 1)
        starts = list(distinct.values())
        rivals = sorted(filter(self._worth_assigning, starts), key=lambda seed: seed.seconds + seed.in_nodes)[:RIVALS]
        if len(rivals) > 1:  # a short try for each shows which deserves the rest
            trials = state.share(limit, 0.4)
            rivals = [
                self._assign_nodes(seed, state.share(trials, 1 / (len(rivals) - n)), final=False)
                for n, seed in enumerate(rivals)
            ]
        rivals = [self._assign_nodes(seed, state.share(limit, 0.8)) for seed in ranked(rivals)]
        if searches_locally:
            distinct.update((self._partition(seed), seed) for seed in rivals)
            self._search_locally(moves, ranked(distinct.values()), until, deep)

    def _search_locally(self, moves: Moves, seeds: list[Scored], until: float, deep: bool) -> None:
        """Improve the seeds and randomly changed copies of the best placement, and then search longer from the best."""
        state = self.state
        limit = state.share(until, 0.8)
        best, failures = state.best(), 0
        # A job with only even, symmetric nodes has few local minima.
        restarts = state.effort * (RESTARTS if deep and (moves.uniform_kinds or state.world_size <= 128) else 2)
        for turn in itertools.count():
            before = state.best().seconds
            now = seeds.pop(0) if seeds and turn % 3 < 2 else perturb(state, moves, best)
            if moves.uniform_kinds:
                now = descend(state, moves, moves.uniform_kinds, now, limit, patience=3)
            if not moves.uniform_kinds or score(now) < 1.1 * score(best):
                now = descend(state, moves, moves.kinds, now, limit, patience=2)
            best = min(now, best, key=score)
            failures = 0 if state.best().seconds < before else failures + 1
            if failures >= restarts or not state.goes_on(limit):
                break
        best = min(best, self._assign_nodes(best, state.share(until, 0.4)), key=score)
        descend(state, moves, moves.kinds, best, until, patience=(16 if deep else 6) * state.effort)

    def _worth_assigning(self, seed: Scored) -> bool:
        arrays = self.state.arrays
        alike = len(arrays.models) == 1
        if arrays.has_domains or (alike and (not len(arrays.uplinks) or seed.in_nodes > self.state.limit)):
            return False
        # Where nodes differ, moving rank sets also changes the time inside nodes.
        hope = seed.in_nodes if alike else min(seed.in_nodes, seed.seconds * 0.7)
        share = LARGE_SPLIT_HOPE if self.state.is_large and not self.state.rules.contiguous else 1 - TIE
        return hope < self.state.best().seconds * share and self._key(seed) not in self._assigned

    def _assign_nodes(self, seed: Scored, until: float, final: bool = True) -> Scored:
        """Return the seed with its rank sets on better nodes, or unchanged if that is not worth trying."""
        if not self.state.goes_on(until) or not self._worth_assigning(seed):
            return seed
        if final:
            self._assigned.add(self._key(seed))
        return next(iter(assign_nodes(self.state, self.grid, seed.place, until)), seed)

    def _key(self, seed: Scored) -> tuple[bool, bytes]:
        return self.state.rules.pinned, self._partition(seed)

    def _partition(self, seed: Scored) -> bytes:
        """Return a key that says which ranks share an island, and where they sit in their nodes."""
        arrays = self.state.arrays
        self.state.spend(30_000 + 30 * len(seed.place))
        _, lowest, which = np.unique(arrays.gpu_island[seed.place], return_index=True, return_inverse=True)
        return bytes((lowest[which] << 16 | arrays.position[seed.place]).tobytes())
