"""Works out how much slower a switch's uplinks are when a hash spreads the flows over them.

A switch without adaptive routing keeps each flow on the uplink that a hash picks (ECMP). Some uplinks then get more
flows than others, and a collective waits for the fullest. For example, 4 flows over 2 links put 2.75 on the fuller
link on average, and not 2. The flows that come down are hashed apart from those that go up, and the fullest link in
either direction has 3.09. Everything here follows from the numbers of flows and links; nothing is fitted.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np

from autolaunch.mapper.arrays import Floats, Ints

# The numbers of flows that are tabulated: every one up to 32, and then steps of an eighth up to 60 million.
_FLOWS: Floats = np.array(
    [*range(1, 32), *itertools.accumulate(range(123), lambda n, _: n + n // 8, initial=32)], float
)
_MOST_PER_LINK = 64  # above this mean, the fullest link's excess over the mean grows as the square root of the flows
_COUNTS = np.arange(1, 145)  # flows on one link; the last is 10 standard deviations above that mean


class Collisions:
    """Holds the slowdown of every uplink, for any number of flows."""

    def __init__(self, links: Sequence[int]) -> None:
        """Tabulate the load of each uplink's fullest link.

        `links` has the number of parallel links of each uplink, or 1 where flows cannot collide.
        """
        distinct = sorted(set(links))
        self._row: Ints = np.searchsorted(distinct, links)
        self._table: Floats = np.array([fullest_link(count) * count for count in distinct])

    def slowdown(self, flows: Floats, uplinks: Ints) -> Floats:
        """Return the expected load of the fullest link over the mean load, for that many equal flows each way."""
        flows = np.clip(flows, 1, _FLOWS[-1])
        after = np.clip(np.searchsorted(_FLOWS, flows), 1, None)
        low, high = (self._table[self._row[uplinks], at] for at in (after - 1, after))
        share = (flows - _FLOWS[after - 1]) / (_FLOWS[after] - _FLOWS[after - 1])
        return np.asarray((low + share * (high - low)) / flows)


@cache
def fullest_link(links: int) -> Floats:
    """Return the expected number of flows on the fullest link in either direction, for each entry of _FLOWS.

    The flows on one link are binomial. If q is the chance that they exceed k, the chance that no link's do is taken
    to be (1 - 2q) ** links. That treats the links of both directions as independent pairs, in each of which at most
    one is too full. It is exact for two links, and within 4% of the exact expectation for more.

    >>> fullest_link(2)[:4].round(2).tolist()
    [1.0, 1.75, 2.44, 3.09]
    """
    if links == 1:
        return _FLOWS
    flows = np.minimum(_FLOWS, _MOST_PER_LINK * links)[:, None]
    # Column k has the chance of k + 1 flows on a link, as a multiple of the chance of none.
    weights = np.cumprod(np.maximum(flows - _COUNTS + 1, 0) / (_COUNTS * (links - 1.0)), axis=1)
    above = np.cumsum(weights[:, ::-1], axis=1)[:, ::-1]
    exceeds = above / (1 + above[:, :1])
    none_exceeds = _power(np.maximum(1 - 2 * exceeds, 0), links) * (flows / links <= _COUNTS - 1)
    excess = np.cumsum(1 - none_exceeds, axis=1)[:, -1] - flows[:, 0] / links
    return np.asarray(_FLOWS / links + excess * np.sqrt(_FLOWS / flows[:, 0]))


def _power(base: Floats, exponent: int) -> Floats:
    """Raise to a whole power by squaring, since the last bit of pow differs between machines."""
    result = np.ones_like(base)
    for bit in f"{exponent:b}":
        result = result * result * base if bit == "1" else result * result
    return result
