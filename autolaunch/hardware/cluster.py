"""The records that describe a cluster. Rates are per direction, and None means unknown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Tuple

Source = Literal["reported", "measured", "assumed"]
NicKind = Literal["infiniband", "roce", "efa", "slingshot", "ethernet", "unknown"]
Vendor = Literal["nvidia", "amd"]
Matrix = Tuple[Tuple[str, ...], ...]
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Gpu:
    index: int  # CUDA's number for it under CUDA_DEVICE_ORDER=PCI_BUS_ID, or ROCm's
    model: str = UNKNOWN
    uuid: str | None = None  # GPU-..., or MIG-... for a slice
    pci: str | None = None  # as sysfs spells it: 0000:1b:00.0
    memory_mib: int | None = None
    numa: int | None = None
    cpus: tuple[int, ...] = ()  # the CPUs near it
    pcie_generation: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_gbyte_s: float | None = None  # only where it differs from the node's
    nvlinks: int | None = None  # lanes that are up
    mig_parent: str | None = None  # the UUID of the GPU that this is a slice of
    ecc_errors: int | None = None  # uncorrected, since the driver loaded
    other_processes: int | None = None
    fault: str | None = None  # why it cannot be used; a faulty GPU never gets a rank
    partition: int | None = None  # AMD: which part of the card at `pci` this is
    xgmi_hive: str | None = None  # AMD: GPUs with the same value reach each other over xGMI

    @property
    def card(self) -> str | int:
        """The id of the physical card, which its MIG slices or partitions share."""
        return self.mig_parent or (self.pci if self.partition is not None and self.pci else self.index)

    @property
    def suspicion(self) -> str | None:
        """The reason why no rank should be moved to this GPU although it works, or None."""
        if self.ecc_errors:
            return "it has uncorrected ECC errors"
        return "another process uses it" if self.other_processes else None


@dataclass(frozen=True)
class Nic:
    name: str
    gbit_s: float | None = None
    source: Source = "reported"
    kind: NicKind = "unknown"
    up: bool = True
    pci: str | None = None
    numa: int | None = None
    gpus: tuple[int, ...] = ()  # indices of the GPUs that no other NIC is nearer to

    @property
    def is_rdma(self) -> bool:
        return self.kind in ("infiniband", "roce", "efa", "slingshot")


@dataclass(frozen=True)
class MeasuredLink:
    """The rate measured between two GPUs of one node."""

    gpus: tuple[int, int]
    gbyte_s: float
    latency_us: float | None = None
    ramp: float | None = None  # the extra time of a medium-sized call, as a multiple of sqrt(latency * transfer time)


@dataclass(frozen=True)
class Node:
    name: str
    gpus: tuple[Gpu, ...] = ()  # granted GPUs, in the order that torchrun would use them
    # One row and column per entry of `gpus`: see link_codes.py.
    gpu_links: Matrix = ()
    nics: tuple[Nic, ...] = ()
    switch: str | None = None
    nvlink_domain: str | None = None
    nvswitch: bool = False
    nvlink_gbyte_s: float | None = None  # per lane; on an AMD node, per xGMI link
    nvlink_source: Source = "reported"
    pcie_gbyte_s: float | None = None
    pcie_source: Source = "reported"
    measured_links: tuple[MeasuredLink, ...] = ()
    latency_us: float | None = None  # measured, one way, to a node under the same switch
    cpus: tuple[int, ...] = ()  # those that the job may use
    cores: tuple[tuple[int, ...], ...] = ()  # `cpus` grouped by physical core, where cores have several threads
    addresses: tuple[str, ...] = ()
    vendor: Vendor = "nvidia"  # of its GPUs
    ramp: float | None = None  # like MeasuredLink.ramp, to a node under the same switch
    peer_to_peer: bool | None = None  # whether its GPUs can reach each other's memory over PCIe

    @cached_property
    def usable_gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.fault is None)

    def with_gpus(self, rows: Sequence[int]) -> Node:
        """Return this node with only the GPUs at the positions `rows`, in that order, and with links and NICs to match.

        >>> node = Node("a", (Gpu(4), Gpu(5)), (("X", "NV2"), ("NV2", "X")), (Nic("ib0", gpus=(4, 5)),)).with_gpus([1])
        >>> [gpu.index for gpu in node.gpus], node.gpu_links, node.nics[0].gpus
        ([5], (('X',),), (5,))
        """
        if list(rows) == list(range(len(self.gpus))):
            return self
        node = replace(self, gpus=tuple(self.gpus[row] for row in rows), gpu_links=submatrix(self.gpu_links, rows))
        if len(rows) == len(self.gpus):
            return node
        kept = {gpu.index for gpu in node.gpus}
        return replace(
            node,
            nics=tuple(replace(nic, gpus=tuple(i for i in nic.gpus if i in kept)) for nic in self.nics),
            measured_links=tuple(link for link in self.measured_links if kept.issuperset(link.gpus)),
        )


@dataclass(frozen=True)
class Switch:
    name: str
    parent: str | None = None
    uplink_gbit_s: float | None = None  # of all its uplinks together; with None, they are never the bottleneck
    source: Source = "reported"
    uplinks: int | None = None  # the number of parallel links that share that rate
    adaptive_routing: bool | None = None  # with None, it is as on the switch above


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]  # in the scheduler's order
    switches: tuple[Switch, ...] = ()
    # The nodes on which this launch's probe saw an NVSwitch, whatever a file says. It is not stored in files.
    probed_nvswitch: frozenset[str] = field(default=frozenset(), compare=False)

    def path(self, switch: str | None) -> tuple[str, ...]:
        """Return the names of a switch and of those above it, the top one last. It is empty for None.

        >>> Cluster((), (Switch("spine"), Switch("leaf", "spine"))).path("leaf")
        ('leaf', 'spine')
        """
        return switch_path(self._switch_named, switch)

    @cached_property
    def _switch_named(self) -> dict[str, Switch]:
        return {switch.name: switch for switch in self.switches}


def switch_path(switches: Mapping[str, Switch], name: str | None) -> tuple[str, ...]:
    """Return what `Cluster.path` does, for a tree that is still being built or checked. A cycle ends the path."""
    path: dict[str, None] = {}
    while name is not None and name not in path:
        path[name] = None
        name = switches[name].parent if name in switches else None
    return tuple(path)


def submatrix(matrix: Matrix, rows: Sequence[int]) -> Matrix:
    """Return the links between the GPUs at the positions `rows`, in that order. An empty matrix stays empty."""
    return tuple(tuple(matrix[a][b] for b in rows) for a in rows) if matrix else ()
