"""Finds the hardware faults that a probe shows, without measuring anything.

They are reported at every launch, so hardware that is merely modest (a spare port, a card without a bridge, an x8 slot)
must not count. Most checks therefore compare a part with others of its kind.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autolaunch.hardware.cluster import Cluster, Gpu, Nic, Node
from autolaunch.phrases import count


class HardwareProblem(NamedTuple):
    node: str
    gpu: int | None  # None if the problem concerns the node as a whole
    text: str  # names the GPU or port, but not the node


def findings(cluster: Cluster) -> list[HardwareProblem]:
    """Return the hardware problems of all nodes, in the order of the nodes."""
    widths: dict[str, int] = defaultdict(int)
    lanes: dict[tuple[str, bool], int] = defaultdict(int)
    alike: dict[tuple[str, ...], list[Node]] = defaultdict(list)
    for node in cluster.nodes:
        alike[tuple(nic.name for nic in _rdma_ports(node))].append(node)
        for gpu in node.gpus:
            widths[gpu.model] = max(widths[gpu.model], gpu.pcie_width or 0)
            lanes[gpu.model, node.nvswitch] = max(lanes[gpu.model, node.nvswitch], gpu.nvlinks or 0)
    ports = {name: texts for nodes in alike.values() for name, texts in _dead_ports(nodes)}
    found = []
    for node in cluster.nodes:
        if node.gpus[1:] and all(gpu.fault and gpu.fault == node.gpus[0].fault and not gpu.pci for gpu in node.gpus):
            found.append(HardwareProblem(node.name, None, f"no GPU can be used: {node.gpus[0].fault}"))
            continue
        for gpu in node.gpus:
            texts = _gpu_problems(node, gpu, widths[gpu.model], lanes[gpu.model, node.nvswitch])
            found += [HardwareProblem(node.name, gpu.index, text) for text in texts]
        found += [HardwareProblem(node.name, None, text) for text in ports.get(node.name, ())]
    return found


def _gpu_problems(node: Node, gpu: Gpu, best_width: int, best_lanes: int) -> Iterator[str]:
    name = f"GPU {gpu.index}"
    if gpu.fault:
        yield f"{name}{f' ({gpu.pci})' if gpu.pci else ''} cannot be used: {gpu.fault}"
        return
    width, max_width = gpu.pcie_width, gpu.pcie_max_width
    # Many servers give every card half its lanes by design, so that alone is no problem.
    if width and max_width and width < max_width and (width < best_width or width * 4 <= max_width):
        yield f"{name} has a narrow PCIe link: x{width} of x{max_width}"
    if gpu.nvlinks is not None and gpu.nvlinks < best_lanes and _should_match_lanes(node, gpu):
        yield f"{name} is missing NVLinks: {gpu.nvlinks} are up, against {best_lanes} on others of its model"
    if gpu.ecc_errors:
        yield f"{name} has had {count(gpu.ecc_errors, 'uncorrected ECC error')} since the driver loaded"
    if gpu.other_processes:
        yield f"{name} is already in use by {count(gpu.other_processes, 'other process', 'other processes')}"


def _should_match_lanes(node: Node, gpu: Gpu) -> bool:
    """Return whether this GPU should have as many NVLinks as the best of its model."""
    if node.nvswitch:
        return True
    if len(node.usable_gpus) < len(node.gpus):
        return False  # the lanes to a lost GPU are down at both ends
    if ("V100" in gpu.model or "P100" in gpu.model) and len(node.gpus) < 8:
        return False  # a virtual machine with part of a cube mesh has uneven links
    if gpu.nvlinks:
        return True
    # A card may have no bridge, but an SXM module always has its lanes.
    return ("SXM" in gpu.model or "HBM" in gpu.model) and any(other.nvlinks for other in node.gpus)


def _rdma_ports(node: Node) -> list[Nic]:
    return [nic for nic in node.nics if nic.is_rdma]


def _dead_ports(nodes: Sequence[Node]) -> Iterator[tuple[str, list[str]]]:
    """Yield each node's RDMA ports that are down but evidently meant to be up. The nodes have the same ports."""
    if len(nodes) == 1:
        yield nodes[0].name, _dead_rails(nodes[0])
        return
    up = {node.name: [nic.name for nic in _rdma_ports(node) if nic.up] for node in nodes}
    votes = Counter(name for names in up.values() for name in names)
    others = len(nodes) - 1
    usual = {name for name, total in votes.items() if total * 2 > others}
    typical = sorted(map(len, up.values()))[len(nodes) // 2]
    for node in nodes:
        if len(up[node.name]) < typical:  # with the usual number up, it is only cabled on other ports
            dead = [nic.name for nic in _rdma_ports(node) if not nic.up and nic.name in usual]
            yield node.name, [f"port {name} is down, but up on {votes[name]} of {others} like it" for name in dead]


def _dead_rails(node: Node) -> list[str]:
    """Report the dead ports of a lone node, which has no peer to compare with.

    Only ports that are nearest to a GPU count, and only if at least three in four of those are up.
    """
    rails = [nic for nic in _rdma_ports(node) if nic.gpus]
    dead = [nic for nic in rails if not nic.up]
    if len(dead) * 4 > len(rails):
        return []
    return [f"port {nic.name} is down, and is the nearest to GPU {', '.join(map(str, nic.gpus))}" for nic in dead]
