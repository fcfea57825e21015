"""Models one kind of node as numbered links with rates, and works out the load that its GPUs put on each."""

from __future__ import annotations

import itertools
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autolaunch.hardware.cluster import UNKNOWN
from autolaunch.hardware.graph import GpuWiring, Part, Vertex, shared_graph
from autolaunch.hardware.link_codes import XGMI
from autolaunch.mapper.arrays import Floats, Ints, total
from autolaunch.mapper.model import constants
from autolaunch.mapper.model.node_kinds import GpuFacts, NodeKind, Rate
from autolaunch.mapper.model.rings import MAX_SEARCHED_GPUS, best_rings, with_relays

MAX_ROUTED_GPUS = 62  # a set of GPUs is a bit mask
NO_LINK = -1


class RatedLink(NamedTuple):
    name: str
    rate: Rate
    is_nic: bool = False
    remark: str = ""  # follows the node's name


class NodeModel:
    """Holds the links of one kind of node, and the routes between its GPUs.

    Each link has two directions: 0 leads away from a GPU or to a higher number, and 1 leads back. In a *routed* node,
    each pair of GPUs has its own route. In a node with an NVSwitch or unknown links, each GPU has one port to a hub,
    which serves all its peers alike.
    """

    def __init__(self, kind: NodeKind) -> None:
        self.kind = kind
        self.gpus = kind.gpus
        self.size = len(self.gpus)
        self.links: list[RatedLink] = []
        wiring = tuple(
            GpuWiring(gpu.card, gpu.numa, gpu.lanes > 0, gpu.rail, kind.rails[gpu.rail].numa) for gpu in self.gpus
        )
        self._graph = shared_graph(kind.codes, wiring, kind.nvswitch)
        self.work = 0  # spent on finding rings, in the units of the search's budget
        self._loads: dict[tuple[int, bool], Floats] = {}
        known = (
            any(kind.codes[a][b] != UNKNOWN for a, b in itertools.combinations(range(self.size), 2))
            or len({gpu.numa for gpu in self.gpus}) > 1
            or len({gpu.card for gpu in self.gpus}) < self.size
            or bool(kind.measured)
        )
        self.routed = known and not kind.nvswitch and self.size <= MAX_ROUTED_GPUS
        dead = "+".join(dict.fromkeys(filter(None, kind.dead_nics)))
        down = dead and f", whose {dead} is down"
        nics = [self._add_link(f"NIC {rail.name}".strip(), rail.rate, True, down) for rail in kind.rails]
        cards = {g: self._add_card(gpu) for g, gpu in enumerate(self.gpus) if gpu.card == g}
        self._pcie = [cards[gpu.card] for gpu in self.gpus]
        self._crossing = NO_LINK  # the link between the sockets
        self._link_of: dict[tuple[Vertex, Vertex], int] = {}  # by edge of the graph, in direction 0
        if self.routed:
            self._add_routed_links()
        # By GPU: its port, and the links that its network traffic takes.
        self.ports = [NO_LINK if self.routed else self._add_port(g) for g in range(self.size)]
        self.exits = [
            (self._pcie[g], nics[gpu.rail], self._crossing if self._graph.nic_is_remote(g) else NO_LINK)
            for g, gpu in enumerate(self.gpus)
        ]
        self.seconds_per_byte: Floats = 1 / np.array([link.rate.byte_s for link in self.links])

    def loads(self, members: int, ring: bool) -> Floats:
        """Return the load by direction and link, if the GPUs in a bit mask send a byte round a ring or to all peers."""
        if (members, ring) not in self._loads:
            gpus = [g for g in range(self.size) if members >> g & 1]
            lanes = self._lanes[np.ix_(gpus, gpus)]
            hops, relayed = with_relays(self._hops[np.ix_(gpus, gpus)], lanes)
            self.work += 60_000
            if ring:
                self.work += 100_000 + 1000 * math.factorial(len(gpus) - 1 if len(gpus) <= MAX_SEARCHED_GPUS else 6)
                load = best_rings(hops, lanes, relayed, np.tile(self.seconds_per_byte, 2))
            else:
                load = total(hops.reshape(len(gpus) ** 2, -1).T)
            self._loads[members, ring] = load
        return self._loads[members, ring]

    @cached_property
    def own_copy_steps(self) -> list[float]:
        """The steps that each GPU spends on copying its own part of the data.

        The copy matters only beside a link as fast as an NVSwitch port, and a measured rate already includes it.
        """
        shows = self.kind.nvswitch and not self.kind.measured
        return [constants.OWN_COPY_STEPS * (shows and gpu.lanes > 0) for gpu in self.gpus]

    @cached_property
    def inside_byte_s(self) -> list[float]:
        """The rate of each GPU to its best linked peer."""
        if self.routed and self.size > 1:
            return [float(rate) for rate in self._pair_byte_s.max(axis=1)]
        return [self.links[port].rate.byte_s if port != NO_LINK else 0.0 for port in self.ports]

    @cached_property
    def outside_byte_s(self) -> list[float]:
        """The rate of each GPU to the network, when all the node's GPUs send at once."""
        users = [link for gpu, links in zip(self.gpus, self.exits, strict=True) if gpu.usable for link in links]
        return [
            min(self.links[link].rate.byte_s / max(1, users.count(link)) for link in links if link != NO_LINK)
            for links in self.exits
        ]

    @cached_property
    def preferred(self) -> list[int]:
        """The usable GPUs in the order to take them: each next one is the most tightly linked to those before."""
        free = [g for g, gpu in enumerate(self.gpus) if gpu.usable]
        if not self.routed:  # the healthiest first, and spread over the NICs
            turn = {g: sum(self.gpus[h].rail == self.gpus[g].rail for h in free if h < g) for g in free}
            return sorted(free, key=lambda g: (-self.inside_byte_s[g], -self.outside_byte_s[g], turn[g]))
        rates = self._pair_byte_s.tolist()
        taken: list[int] = []
        while free:
            near = {g: [rates[g][h] for h in taken] or [0] for g in free}
            taken.append(max(free, key=lambda g: (max(near[g]), min(near[g]), self.inside_byte_s[g])))
            free.remove(taken[-1])
        return taken

    @cached_property
    def symmetric(self) -> bool:
        """Whether it makes no difference which of the GPUs a rank gets."""
        rails = {gpu.rail for gpu in self.gpus}
        alike = len(set(self.inside_byte_s)) <= 1 and len(set(self.outside_byte_s)) <= 1
        return not self.routed and alike and len(rails) in (1, self.size)

    def _add_link(self, name: str, rate: Rate, is_nic: bool = False, remark: str = "") -> int:
        self.links.append(RatedLink(name, rate, is_nic, remark))
        return len(self.links) - 1

    def _add_card(self, gpu: GpuFacts) -> int:
        if self.kind.peer_to_peer:
            return self._add_link(f"PCIe link of GPU {gpu.cuda_index}", gpu.pcie)
        # Such a GPU reaches the NICs through host memory too, so another node is no faster way round.
        rate = Rate(gpu.pcie.byte_s * constants.HOST_MEMORY_SHARE, assumed=True)
        return self._add_link(f"path through host memory of GPU {gpu.cuda_index}", rate)

    def _add_port(self, g: int) -> int:
        kind, gpu = self.kind, self.gpus[g]
        if self._graph.on_nvswitch(g):
            name, rate = "NVSwitch port", Rate(gpu.lanes * kind.lane.byte_s, kind.lane.assumed)
        elif gpu.lanes and kind.interconnect == XGMI:  # more partitions than can be routed
            name, rate = "xGMI link", Rate(kind.lane.byte_s, assumed=True)
        else:
            name, rate = "PCIe path", Rate(self.links[self._pcie[g]].rate.byte_s / constants.CPU_PENALTY, assumed=True)
        # A pair is as slow as its slower end, so a GPU's best pair shows its own port.
        if measured := [byte_s for a, b, byte_s in kind.measured if g in (a, b)]:
            rate = Rate(max(measured))
        return self._add_link(f"{name} of GPU {gpu.cuda_index}", rate)

    def _add_routed_links(self) -> None:
        kind, gpus, graph = self.kind, self.gpus, self._graph
        for g, switch in enumerate(graph.pcie_switch):
            self._link_of[(Part.GPU, g), (Part.PCIE_SWITCH, switch)] = self._pcie[g]
            if switch == g:
                rate = max(gpu.pcie for gpu, above in zip(gpus, graph.pcie_switch, strict=True) if above == g)
                uplink = self._add_link(f"PCIe uplink above GPU {gpus[g].cuda_index}", rate)
                self._link_of[(Part.PCIE_SWITCH, g), (Part.SOCKET, graph.socket[g])] = uplink
        fastest = max(gpu.pcie for gpu in gpus)
        rate = Rate(fastest.byte_s * constants.SOCKET_SHARE, fastest.assumed)
        self._crossing = self._add_link("link between the sockets", rate)

        self._lanes: Ints = np.zeros((self.size, self.size), dtype=np.int64)
        measured = {frozenset((a, b)): byte_s for a, b, byte_s in kind.measured}
        direct: dict[tuple[int, int], int] = {}
        for (a, b), lanes in graph.nvlinks.items():
            self._lanes[a, b] = self._lanes[b, a] = lanes
            byte_s = measured.get(frozenset((a, b)))
            rate = Rate(byte_s) if byte_s else kind.lane._replace(byte_s=lanes * kind.lane.byte_s)
            # The partitions of two cards all use the links between those cards.
            ends = (a, b) if gpus[a].card == gpus[b].card else (gpus[a].card, gpus[b].card)
            if ends not in direct:
                name = f"{kind.interconnect.name} between GPUs {gpus[a].cuda_index} and {gpus[b].cuda_index}"
                direct[ends] = self._add_link(name, rate)
            self._link_of[(Part.GPU, a), (Part.GPU, b)] = direct[ends]

    @cached_property
    def _hops(self) -> Floats:
        """The load by direction and link of one byte from GPU a to GPU b, indexed by [a, b]."""
        hops = np.zeros((self.size, self.size, 2, len(self.links)))
        for (a, b), path in self._graph.routes.items():
            if not self.kind.peer_to_peer and (a, b) not in self._graph.nvlinks:
                hops[a, b, 0, self._pcie[a]] = hops[a, b, 1, self._pcie[b]] = 1
                continue
            through_cpu = len(path) > 3 or self.gpus[a].card == self.gpus[b].card
            for start, end in itertools.pairwise(path):
                if start[0] == end[0] == Part.SOCKET:
                    link, load = self._crossing, 1.0
                else:
                    link, load = (
                        self._link_of[min(start, end), max(start, end)],
                        constants.CPU_PENALTY if through_cpu else 1,
                    )
                hops[a, b, int(start > end), link] += load
        for a, b, byte_s in self.kind.measured:  # a route alone then takes just the time that was measured
            route = hops[min(a, b), max(a, b)]
            route /= (route * self.seconds_per_byte).max() * byte_s
        both_ways = hops + hops.transpose(1, 0, 2, 3)[:, :, ::-1]
        return both_ways.reshape(self.size, self.size, -1)

    @cached_property
    def _pair_byte_s(self) -> Floats:
        seconds = (self._hops * np.tile(self.seconds_per_byte, 2)).max(axis=2)
        np.fill_diagonal(seconds, np.inf)
        return np.asarray(1 / seconds)
