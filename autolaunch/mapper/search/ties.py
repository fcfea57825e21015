"""Finds orders of the nodes that cross switches less than a given placement does.

The model cannot tell many placements apart: a link that is not the bottleneck costs it nothing, and a ring does not
care where it starts. But real uplinks are shared with other jobs, NCCL runs trees as well as rings, and a job may use
groups that it did not declare. So the order that crosses less is the safer one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autolaunch.mapper.arrays import Ints, inverse, run_lengths, run_starts, stable_order, total
from autolaunch.mapper.model.cohorts import Cohorts
from autolaunch.mapper.model.collectives import Collective
from autolaunch.mapper.model.node_model import NodeModel
from autolaunch.mapper.search.grid import Extents, coordinates
from autolaunch.mapper.search.node_orders import by_switch
from autolaunch.mapper.search.state import SearchState


class Crossing(NamedTuple):
    """How much a placement crosses between switches and between NVLink domains, added over the tiers."""

    bytes: float
    changes: int  # how often the next rank is under another switch


class Crossings:
    """Counts the crossings of a job's placements."""

    def __init__(self, state: SearchState) -> None:
        self._state = state
        levels = np.vstack((state.arrays.branches, state.arrays.island))
        # [level, node]. A level that joins all nodes, or none, is the same for every order.
        self.levels: Ints = levels[[1 < len(set(level.tolist())) < len(level) for level in levels]]
        self._known: dict[bytes, Crossing] = {}

    def of(self, place: Ints) -> Crossing:
        node = self._state.arrays.node[place]
        if (key := node.tobytes()) not in self._known:
            above = self.levels[:, node]
            sent = math.fsum(
                _bytes_between(collective, following, level)
                for collective, following in zip(self._state.outline, self._following, strict=True)
                for level in above
            )
            self._known[key] = Crossing(float(np.float32(sent)), int(np.count_nonzero(np.diff(above))))
        return self._known[key]

    def tree_load(self, place: Ints) -> float:
        """Return what the busiest uplinks would carry if the job's rings were trees."""
        node = self._state.arrays.node[place]
        rings = (collective for collective in self._state.outline if collective.ring)
        return math.fsum(ring.bytes.max() * _tree_crossings(ring, self.levels, node) for ring in rings)

    @cached_property
    def _following(self) -> list[Ints]:
        """Return, for each collective, the rank that follows each member round its group."""
        ranks = []
        for collective in self._state.outline:
            first, following = np.flatnonzero(collective.leads), np.roll(collective.rank, -1)
            following[first - 1] = collective.rank[np.roll(first, 1)]
            ranks.append(following)
        return ranks


def _bytes_between(collective: Collective, following: Ints, above: Ints) -> float:
    """Return the bytes that a collective sends from one switch to another. `above` has the switch of each rank."""
    own = above[collective.rank]
    if collective.ring or collective.size.max() == 2:
        return float(total(collective.bytes * (own != above[following])))
    below = Cohorts.of(collective, own[None])
    return float(total(collective.bytes[below.start] * (below.size * (collective.size[below.start] - below.size))))


def _tree_crossings(collective: Collective, levels: Ints, node: Ints) -> int:
    """Return the most edges that leave one switch, added over the tiers, if each group forms NCCL's two trees."""
    node = node[collective.rank]
    edges = node[np.array(Cohorts.of(collective, node[None]).tree_edges(collective))]
    return sum(int(np.bincount(ends[:, ends[0] != ends[1]].ravel(), minlength=1).max()) for ends in levels[:, edges])


def fewer_crossings(
    state: SearchState, grid: Extents, crossings: Crossings, start: Ints, for_trees: bool
) -> Iterator[Ints]:
    """Yield placements that keep the rules that `start` keeps and cross less than it, the least first.

    Among those that cross equally, the load of trees decides. With `for_trees` it can also rule out `start`.
    """
    if not len(crossings.levels):
        return
    moved = list(_on_other_nodes(state, grid, start))
    orders = [*_sorted_by_switch(state, crossings.levels, grid, start), *moved]
    if len(state.arrays.models) > 1 or len(set(state.capacity.tolist())) > 1:
        # Ranks move only between nodes that are alike, so unlike nodes under one switch may still be apart.
        orders += [order for place in moved for order in _sorted_by_switch(state, crossings.levels, grid, place)]
    distinct = {state.arrays.node[place].tobytes(): place for place in orders}
    distinct.pop(state.arrays.node[start].tobytes(), None)
    kept = state.kept_by(start)
    allowed = [start, *(place for place in distinct.values() if state.check(place[None], kept)[0][0])]
    for _, run in itertools.groupby(sorted(allowed, key=crossings.of), key=crossings.of):
        alike = list(run)
        if len(alike) > 1 and (for_trees or alike[0] is not start):
            alike.sort(key=crossings.tree_load)
        for place in alike:
            if place is start:
                return
            yield state.arrays.ascending(place)


def _sorted_by_switch(state: SearchState, levels: Ints, grid: Extents, place: Ints) -> Iterator[Ints]:
    """Yield the same GPUs in order of their switches: over all ranks, or along one axis of the grid."""
    node = state.arrays.node[place]
    starts = run_starts(node)
    lengths, node = run_lengths(starts, len(node)), node[starts]  # each run of ranks on one node is sorted as a whole
    for largest_first in False, True:
        keys = []
        for above in (*levels[:, node], node):
            first = np.full(above.max() + 1, len(above))
            np.minimum.at(first, above, np.arange(len(above)))
            keys += [above != above[0], -np.bincount(above, lengths)[above] * largest_first, first[above]]
        turn = inverse(stable_order(np.repeat(inverse(np.lexsort(keys[::-1])), lengths)))
        yield place[inverse(turn)]
        gpus, turn = place.reshape(grid[::-1]), turn.reshape(grid[::-1])
        for axis in range(len(grid)) if len(grid) > 1 else ():
            lines, order = np.moveaxis(gpus, axis, -1), stable_order(np.moveaxis(turn, axis, -1))
            # Sort each group for itself, and then all like the first, which leaves the other axes' groups as they are.
            for ordered in np.take_along_axis(lines, order, -1), lines[..., order.reshape(-1, order.shape[-1])[0]]:
                yield np.moveaxis(ordered, -1, axis).ravel()


def _on_other_nodes(state: SearchState, grid: Extents, place: Ints) -> Iterator[Ints]:
    """Yield placements in which each node's ranks move to a node as good, which may be a spare.

    The nodes are taken switch by switch. They are dealt out along each axis of the grid in turn, so that the groups
    of that axis share switches.
    """
    arrays = state.arrays
    node = arrays.node[place]
    used, lowest = np.unique(node, return_index=True)
    sort = _first_alike(arrays.models)[arrays.kind] << 32 | state.capacity  # equal for interchangeable nodes
    nodes = by_switch(arrays, state.capacity > 0, state.capacity, int(node[0]))
    nodes = nodes[stable_order(sort[nodes])]
    points = coordinates(grid, lowest)
    for axis in (axis for axis in range(len(grid)) if points[axis].any()):
        walk = used[np.lexsort((points[axis], *np.delete(points, axis, axis=0)))]
        walk = walk[stable_order(sort[walk])]
        turn_in_sort = np.arange(len(walk)) - np.searchsorted(sort[walk], sort[walk])
        moved = np.zeros(len(sort), dtype=np.int64)
        moved[walk] = nodes[np.searchsorted(sort[nodes], sort[walk]) + turn_in_sort]
        yield arrays.first_gpu[moved[node]] + arrays.position[place]


def _first_alike(models: Sequence[NodeModel]) -> Ints:
    """Return, for each kind of node, the first kind with the same usable GPUs and links whose rates are within 1%."""
    firsts: dict[tuple[object, ...], list[int]] = {}
    found = []
    for kind, model in enumerate(models):
        rivals = firsts.setdefault((frozenset(model.preferred), model.kind.codes, len(model.links)), [])
        alike = (k for k in rivals if (abs(models[k].seconds_per_byte / model.seconds_per_byte - 1) < 0.01).all())
        found.append(next(alike, kind))
        rivals += [kind] * (found[-1] == kind)
    return np.array(found)
