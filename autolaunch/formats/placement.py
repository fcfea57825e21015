"""The constraints that the mapper is given, and the placement and predictions that it returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from autolaunch.hardware.cluster import Cluster


class Slot(NamedTuple):
    node: str
    gpu: int  # Gpu.index


class Constraints(NamedTuple):
    limits: tuple[int, ...] | None = None  # the most ranks on each node of the cluster
    pin_rank_zero: bool = False  # whether rank 0 must stay on the first node
    split_nodes: bool = False
    effort: float = 1.0  # scales the search's work; 0 keeps the default order


class EntryCost(NamedTuple):
    """How long one traffic entry takes, and which link it waits for."""

    name: str
    seconds: float
    link: str  # in words, such as "uplink of leaf-a" or "NVLink between GPUs 0 and 3 of gpu01"
    gbyte_s: float  # that link's rate
    latency_seconds: float = 0.0  # the part of `seconds` that is due to the number of calls, not to their bytes


@dataclass(frozen=True)
class Prediction:
    seconds: float
    entries: tuple[EntryCost, ...]
    # For how many seconds of a step the busiest link of each kind is in use, by the name of its switch or node.
    uplink_seconds: dict[str, float] = field(default_factory=dict)
    nic_seconds: dict[str, float] = field(default_factory=dict)
    inside_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    slots: tuple[Slot, ...]  # by rank
    default_slots: tuple[Slot, ...]
    mapped: Prediction | None = None  # None when nothing was predicted
    default: Prediction | None = None
    assumed_rates: bool = False
    notes: tuple[str, ...] = ()  # what was left out and why, and what --split-nodes would gain
    assumed_routing: bool = False  # the times include collisions on uplinks whose routing is not known
    # The least and the most of the default order's time that is saved, over plausible values of the assumed inputs.
    gain_range: tuple[float, float] | None = None

    @property
    def predicted_seconds(self) -> dict[str, float] | None:
        if not (self.mapped and self.default):
            return None
        return {"mapped": self.mapped.seconds, "default": self.default.seconds}


def default_slots(cluster: Cluster, world_size: int, limits: tuple[int, ...] | None = None) -> tuple[Slot, ...]:
    """Return the slots in torchrun's order: the nodes as the scheduler lists them, each with its first usable GPUs."""
    slots = [
        Slot(node.name, gpu.index)
        for position, node in enumerate(cluster.nodes)
        for gpu in node.usable_gpus[: limits[position] if limits else None]
    ]
    return tuple(slots[:world_size])
