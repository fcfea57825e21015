"""Runs the search, and chooses the least surprising placement among those that are about as good as the best."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np

from autolaunch.formats.placement import Constraints, Placement, Prediction, Slot
from autolaunch.formats.traffic import Traffic
from autolaunch.hardware.cluster import Cluster
from autolaunch.mapper.arrays import Ints, keep_freed_memory
from autolaunch.mapper.assumptions import MOST_LOSS, Scenarios
from autolaunch.mapper.model.cost import Scored
from autolaunch.mapper.notes import TIE_NOTE, left_out, risk_note, split_hint
from autolaunch.mapper.search.node_assignment import assign_nodes
from autolaunch.mapper.search.node_orders import shortlist
from autolaunch.mapper.search.search import Search
from autolaunch.mapper.search.state import TIE, Rules, SearchState
from autolaunch.mapper.search.ties import Crossings, fewer_crossings
from autolaunch.mapper.switch_order import switch_by_switch

WORTHWHILE = 0.99  # a change must bring the time down to this share
WORTH_A_HINT = 0.95  # a placement that was not taken gets a note if it would bring the time down to this share
# To cross less, some collectives may get slower by this share of a step. A larger trade is no longer a tie.
MOST_TRADED = 0.05
COLLISION_EFFORT = 0.2  # the share of the search's work that is added to avoid collisions
TRIES, TRIES_IF_LARGE = 12, 2  # how many placements with fewer crossings are scored


def decide(
    cluster: Cluster,
    traffic: Traffic,
    constraints: Constraints,
    default: tuple[Slot, ...],
    progress: Callable[[float], None] | None,
) -> Placement:
    """Choose the placement, and predict its time and that of the `default` order."""
    keep_freed_memory()
    has_spares = len(default) < sum(len(node.usable_gpus) for node in cluster.nodes)
    cluster = _without_suspect_spares(cluster, default) if has_spares else cluster
    scenarios = Scenarios(cluster, traffic)
    predictor = scenarios.expected
    start = place = predictor.place(default)
    hints: list[str] = []
    if constraints.effort > 0 and traffic.basis != "unknown":
        place, hints = _Decision(scenarios, constraints, start, progress).make()
    elif constraints.effort > 0:
        place = predictor.place(switch_by_switch(cluster, default))
        if has_spares:  # the assumed all-reduce chooses only which GPUs to use
            decision = _Decision(scenarios, constraints._replace(split_nodes=False), place, progress)
            found = predictor.place(switch_by_switch(cluster, predictor.slots(decision.make()[0])))
            place = found if decision.is_improved_by(found) else place
    (before, assumed), (after, also_assumed) = scenarios.predict(start), scenarios.predict(place)
    slots = default if place is start else predictor.slots(place)
    return Placement(
        slots,
        default,
        after,
        before,
        assumed_rates=assumed or also_assumed,
        notes=(*left_out(cluster, predictor.arrays, start, place), *hints),
        assumed_routing=scenarios.rests_on_routing(start) or scenarios.rests_on_routing(place),
        gain_range=None if slots == default or traffic.basis == "unknown" else scenarios.gain_range(start, place),
    )


class _Decision:
    """Searches as if no flows collided, and then improves the result for the collisions.

    The first search is the fast one, since it can stop once no uplink is a bottleneck. It also finds what is best
    under adaptive routing, which the network may have. Every choice is judged by the full model, with collisions, on
    the whole cluster and all the traffic.
    """

    def __init__(
        self, scenarios: Scenarios, constraints: Constraints, default: Ints, progress: Callable[[float], None] | None
    ) -> None:
        self.scenarios, self.constraints, self.default, self.progress = scenarios, constraints, default, progress
        arrays, one_to_one = scenarios.expected.arrays, scenarios.one_to_one.arrays if scenarios.one_to_one else None
        capacity = np.minimum(arrays.usable, constraints.limits or arrays.usable)
        nodes = shortlist(arrays, capacity, default)
        self.gpus = np.flatnonzero(np.isin(arrays.node, nodes))  # the search numbers only these
        if len(nodes) < len(capacity):
            arrays, one_to_one = arrays.subset(nodes), one_to_one.subset(nodes) if one_to_one else None
        self.arrays = arrays
        start, collectives = np.searchsorted(self.gpus, default), scenarios.expected.collectives
        self.state = SearchState(
            arrays.without_collisions(), collectives, capacity[nodes], start, constraints.effort, progress, one_to_one
        )
        self.search = Search(self.state)
        self.crossings = Crossings(self.state)

    def make(self) -> tuple[Ints, list[str]]:
        """Return the placement, and notes on better ones that were not taken.

        With --split-nodes, everything is first done as without it, so the result is never worse than that.
        """
        state, search, pinned = self.state, self.search, self.constraints.pin_rank_zero
        search.keep_nodes_whole(pinned)
        chosen = self._finished(self._finalist(state.default, Rules(True, pinned)), state.default)
        risky = state.best_risky
        search.glance_at_splitting(pinned)
        hints = []
        if self.constraints.split_nodes:
            search.split_nodes()
            split, risky = self._finalist(chosen, Rules(False, pinned)), state.best_risky
            chosen = chosen if split is chosen else self._finished(split, chosen)
        elif self._tempts(split := state.best(), chosen) and not state.kept_by(split.place).contiguous:
            hints.append(split_hint(self._prediction(chosen), self._prediction(split)))
        if risky and self._tempts(risky, chosen) and (loss := self._loss(risky)) > MOST_LOSS:
            hints.append(risk_note(self._prediction(chosen), self._prediction(risky), loss))
        if chosen is not state.default and self._seconds(chosen) > self._seconds(state.default) * WORTHWHILE:
            hints.insert(0, TIE_NOTE)
        if self.progress:
            self.progress(1.0)
        return self.default if chosen is state.default else self.gpus[chosen.place], hints

    def is_improved_by(self, place: Ints) -> bool:
        """Return whether `place` gains 1% over the default order, or loses less than that and crosses less."""
        seconds, default = self.scenarios.predict(place)[0].seconds, self._seconds(self.state.default)
        fewer = self.crossings.of(np.searchsorted(self.gpus, place)) < self.crossings.of(self.state.default.place)
        return seconds <= default * WORTHWHILE or (fewer and seconds * WORTHWHILE < default)

    def _finalist(self, standing: Scored, loosest: Rules) -> Scored:
        """Return the search's best placement, or `standing` if that does not gain 1%.

        Of placements within 1% of each other, the one that keeps the strictest rules is taken.
        """
        enough = self._seconds(standing) * WORTHWHILE
        strictest_first = Rules(True, True), loosest._replace(pinned=True), loosest._replace(contiguous=True), loosest
        finalists = [
            best for best in map(self.state.best, strictest_first) if self._seconds(best) <= enough and self._safe(best)
        ]
        if not finalists:
            return standing
        least = min(map(self._seconds, finalists))
        return next(best for best in finalists if self._seconds(best) * WORTHWHILE < least)

    def _finished(self, found: Scored, standing: Scored) -> Scored:
        """Reorder the nodes of `found` so that it crosses switches less and its flows collide less."""
        tidy = self._with_fewer_crossings(found, found, standing)
        apart = self._with_fewer_collisions(tidy, found)
        return tidy if apart is tidy else self._with_fewer_crossings(apart, found, standing)

    def _with_fewer_crossings(self, start: Scored, found: Scored, standing: Scored) -> Scored:
        """Return the order that crosses switches least, among those over which `start` gains less than 1%."""
        state, crossings = self.state, self.crossings
        # The default order needs no change of nodes for NCCL's trees alone.
        places = fewer_crossings(state, self.search.grid, crossings, start.place, for_trees=start is not state.default)
        for place in islice(places, TRIES_IF_LARGE if state.is_large else TRIES):
            other = state.score(place)
            traded = math.fsum(np.maximum(other.collective_seconds - start.collective_seconds, 0)) / start.seconds
            if traded > MOST_TRADED or not self._holds_without_collisions(other, found) or not self._safe(other):
                continue
            # Only fewer bytes between switches are worth a modelled loss.
            share = WORTHWHILE if crossings.of(place).bytes < crossings.of(start.place).bytes else 1 - TIE
            gains = self._seconds(other) <= self._seconds(standing) * WORTHWHILE
            # Without a gain over `standing`, no node may be split and rank 0 must stay.
            tidier = all(state.kept_by(place)) and crossings.of(place) < crossings.of(standing.place)
            if (gains or tidier) and self._seconds(other) * share < self._seconds(start):
                return other
        return start

    def _with_fewer_collisions(self, start: Scored, found: Scored) -> Scored:
        """Move whole nodes' ranks to other nodes, if that gains 1% once the collisions are counted."""
        first, arrays = self.state, self.arrays
        effort = (first.effort - 1 if first.is_large else first.effort) * COLLISION_EFFORT
        if effort <= 0 or not arrays.collisions or arrays.has_domains:
            return start
        enough = self._seconds(start) * WORTHWHILE
        if start.in_nodes > enough:
            return start
        even = first.arrays if self.scenarios.adaptive else None
        state = SearchState(arrays, first.collectives, first.capacity, start.place, effort, one_to_one=even)
        state.rules = state.kept_by(start.place)
        for assigned in assign_nodes(state, self.search.grid, start.place, state.budget):
            other = first.score(assigned.place)
            if self._holds_without_collisions(other, found) and self._seconds(other) <= enough and self._safe(other):
                return other
        return start

    def _holds_without_collisions(self, other: Scored, found: Scored) -> bool:
        """Return whether `other` would be within 1% of `found` if the collisions that are assumed did not happen."""
        may_be_even = self.scenarios.adaptive or not self.arrays.collisions
        return not may_be_even or other.seconds * WORTHWHILE < found.seconds

    def _tempts(self, other: Scored, chosen: Scored) -> bool:
        """Return whether `other` would gain enough to deserve a note."""
        return other.seconds < chosen.seconds and self._seconds(other) <= self._seconds(chosen) * WORTH_A_HINT

    def _safe(self, scored: Scored) -> bool:
        """Return whether a placement loses little to the default order if the assumed oversubscription is false."""
        return not self.scenarios.one_to_one or self._loss(scored) <= MOST_LOSS

    def _loss(self, scored: Scored) -> float:
        return self.scenarios.loss_at_one_to_one(self.gpus[scored.place], self.default)

    def _prediction(self, scored: Scored) -> Prediction:
        return self.scenarios.predict(self.gpus[scored.place])[0]

    def _seconds(self, scored: Scored) -> float:
        return self._prediction(scored).seconds


def _without_suspect_spares(cluster: Cluster, default: tuple[Slot, ...]) -> Cluster:
    """Mark as faulty the GPUs that torchrun would not have touched and that are better left alone."""
    used = set(default)
    nodes = list(cluster.nodes)
    for n, node in enumerate(nodes):
        if any(gpu.suspicion for gpu in node.gpus):
            gpus = (
                gpu if (node.name, gpu.index) in used or gpu.fault else replace(gpu, fault=gpu.suspicion)
                for gpu in node.gpus
            )
            nodes[n] = replace(node, gpus=tuple(gpus))
    return replace(cluster, nodes=tuple(nodes))
