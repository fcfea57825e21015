"""Combines several readings into one cluster: which nodes there are, what is in them, and where they are."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from autolaunch.errors import InputError
from autolaunch.formats.cluster_file import MAX_GPUS, is_plain_name
from autolaunch.formats.hostlist import expand_hostlist
from autolaunch.formats.validate import did_you_mean
from autolaunch.hardware.cluster import Cluster, Node
from autolaunch.importers.assume import complete, with_usual_gpus
from autolaunch.importers.blocks import with_blocks
from autolaunch.importers.gpu_models import model_named
from autolaunch.importers.merge import merge_clusters, namesakes
from autolaunch.importers.overlay import anonymous, disagreeing, one_network, placed_like, repositioned, with_details
from autolaunch.importers.reading import Choices, ClusterReading
from autolaunch.phrases import hosts

_NAMELESS = Node("")


def combine(readings: Sequence[ClusterReading], choices: Choices) -> tuple[Cluster, list[str]]:
    combination = _Combination(readings, choices)
    return combination.cluster(), combination.notes


class _Combination:
    def __init__(self, readings: Sequence[ClusterReading], choices: Choices) -> None:
        self.choices = choices
        self.notes: list[str] = []
        self.machines, self.networks, self.clusters = (
            [reading for reading in readings if reading.kind == kind] for kind in ("machine", "network", "cluster")
        )
        self.asked = _asked_names(choices.nodes)
        self.blocks = {name: block for reading in reversed(self.networks) for name, block in reading.blocks.items()}
        self.network = self._network()
        self.matrices = self._matrices()
        parts = [reading.cluster for reading in self.clusters]
        parts += [Cluster((replace(reading.cluster.nodes[0], name=name),)) for name, reading in self.matrices.items()]
        self.described = merge_clusters(
            parts, [reading.origin for reading in (*self.clusters, *self.matrices.values())]
        )
        # The one node that stands for all that have no description of their own.
        self.sample = self.machines[0] if len(self.machines) == 1 else None
        if len(self.described.nodes) == 1 and not self.machines and (self.networks or self.asked):
            self.sample = self.clusters[0]
        self.completed: dict[Node, Node] = {}

    def cluster(self) -> Cluster:
        bare = [Node(name) for name in self._names()]
        own, listed = namesakes(bare, self.described.nodes), namesakes(bare, self.network.nodes)
        self._check_names([node.name for node in bare], own, listed)
        sample = anonymous(self.sample.cluster.nodes[0]) if self.sample else None
        nodes, gpu_count = [], 0
        for empty in bare:
            node = own.get(empty.name, empty)
            source = self.matrices.get(node.name)
            if sample and not node.gpus:
                source = self.sample
                place = sample if node is empty and not self.networks else node
                node = with_details(placed_like(sample, place), node)
            nodes.append(self._filled(replace(node, name=empty.name), listed.get(empty.name), source, len(bare) > 1))
            if (gpu_count := gpu_count + len(nodes[-1].gpus)) > MAX_GPUS:
                raise InputError(
                    f"the cluster passes the limit of {MAX_GPUS:,} GPUs", "Select fewer nodes with --nodes."
                )
        cluster = repositioned(Cluster(tuple(nodes), self.described.switches), self.network)
        cluster = _without_amd_domains(cluster)
        cluster, notes = with_blocks(cluster, self.blocks, self.sample.cluster.nodes[0] if self.sample else None)
        self.notes += notes
        self._review(cluster)
        return cluster

    def _network(self) -> Cluster:
        network = one_network([reading.cluster for reading in self.networks])
        ids = [node.name for node in network.nodes]
        if self.networks and not ids:
            raise InputError(
                f"{self.networks[0].origin} names no node", "Check that its switches or blocks list Nodes."
            )
        # AWS knows instance ids and no host names, so --nodes may give one name for each.
        are_instances = bool(ids) and all(name.startswith("i-") for name in ids)
        if not are_instances or len(self.asked) != len(ids) or set(ids) & set(self.asked):
            return network
        self.notes.append(f"The instances take the names of --nodes in the input's order: {ids[0]} is {self.asked[0]}.")
        nodes = tuple(replace(node, name=name) for node, name in zip(network.nodes, self.asked, strict=True))
        self.blocks = {new: self.blocks[old] for old, new in zip(ids, self.asked, strict=True) if old in self.blocks}
        return replace(network, nodes=nodes)

    def _matrices(self) -> dict[str, ClusterReading]:
        """Return the readings of single machines by node name, if there are several, since each is then one node."""
        if len(self.machines) < 2:
            return {}
        names = [os.path.splitext(os.path.basename(reading.origin))[0] for reading in self.machines]
        if len(self.asked) == len(names) and set(self.asked) != set(names):
            self.notes.append(
                f"The matrices take the names of --nodes in order: {self.machines[0].origin} is {self.asked[0]}."
            )
            names = self.asked
        elif len(set(names)) < len(names):
            raise InputError("two matrices come from files of one name", "Name their nodes, in order, with --nodes.")
        else:
            self.notes.append(f"Each matrix is one node, named after its file: {hosts(names)}; --nodes names them.")
        if unfit := [name for name in names if not is_plain_name(name)]:
            raise InputError(
                f"{unfit[0]!r} cannot be a node's name", "Name the matrices' nodes, in order, with --nodes."
            )
        return dict(zip(names, self.machines, strict=True))

    def _names(self) -> list[str]:
        if self.asked:
            return self.asked
        nodes = self.described.nodes
        if self.sample and self.networks:
            listed = namesakes(nodes, self.network.nodes)
            unlisted = [node for node in nodes if node.name not in listed and self.machines]
            nodes = (*self.network.nodes, *unlisted)
        elif self.sample and nodes and all(node.gpus for node in nodes):
            raise InputError(f"no node is left for {self.sample.origin} to describe", "Name all nodes with --nodes.")
        return [node.name for node in nodes or self.network.nodes] or ["node0"]

    def _check_names(self, names: list[str], own: dict[str, Node], listed: dict[str, Node]) -> None:
        if self.sample and not self.networks:
            return
        # Beside described nodes, one that only the network names would have no GPUs.
        needs_own = not self.sample and bool(self.described.nodes)
        missing = [name for name in names if name not in own and (needs_own or name not in listed)]
        if not missing:
            return
        known = [node.name for node in (self.described if needs_own else self.network).nodes]
        guess = "" if missing[0] in listed else did_you_mean(missing[0], sorted(set(known[:2000]) - set(names)), "")
        fix = f"{guess} The inputs describe {hosts(known)}.".strip()
        raise InputError(f"--nodes names {hosts(missing)}, which no input describes", fix)

    def _filled(self, node: Node, listed: Node | None, source: ClusterReading | None, networked: bool) -> Node:
        """Complete a node with what the network's listing says about it, and with assumptions.

        `source` is the sample or the matrix that the node's hardware came from.
        """
        if source and listed and (misfit := _misfit(node, listed, self.choices)):
            self.notes.append(f"{source.origin} has {misfit[0]} GPUs: not used for nodes with {misfit[1]}.")
            node, source = placed_like(_NAMELESS, node), None
        elif source and source is self.sample and networked:
            self.notes.append(f"Each node without a description of its own is taken to be like {source.origin}.")
        is_whole = bool(node.gpus) and (source is None or source.kind == "cluster")
        near = any(nic.gpus for nic in node.nics)
        node, choices = with_details(node, listed, is_copy=bool(source and source is self.sample)), self.choices
        if source and near and not any(nic.gpus for nic in node.nics):
            self.notes.append(
                f"The network's NICs have other names than those of {source.origin}, and replace them: "
                "which GPU is near which NIC is not known."
            )
        if is_whole and (choices.gpu_model, choices.nvswitch, choices.nic_gbit_s) == (None, None, None):
            return node
        inside = placed_like(node, _NAMELESS)
        if (filled := self.completed.get(inside)) is None:
            filled, notes = complete(
                inside if inside.gpus else with_usual_gpus(inside, choices),
                choices,
                networked=networked,
                wiring_known=is_whole or bool(source and source.wiring_known),
                pci_only=bool(source and source.pci_only),
                family=source.family if source else None,
            )
            self.completed[inside] = filled
            self.notes += notes
        return placed_like(filled, node)

    def _review(self, cluster: Cluster) -> None:
        """Check the finished cluster against --gpus-per-node, and add notes about what is missing or contradictory."""
        sizes, stated = {len(node.gpus) for node in cluster.nodes}, self.choices.gpus_per_node
        if stated and sizes != {stated}:
            problem = f"--gpus-per-node is {stated}, but the input has nodes of {max(sizes - {stated})} GPUs"
            raise InputError(problem, "Leave it out. To use fewer GPUs, launch with --nproc-per-node.")
        if self.networks and sizes == {0}:
            self.notes.append(
                "The input says nothing of GPUs, so the nodes have none. Give `autolaunch import` a node's "
                "`nvidia-smi topo -m` as well, or --gpu-model and --gpus-per-node."
            )
        if len(sizes) > 1 and (empty := [node.name for node in cluster.nodes if not node.gpus]):
            self.notes.append(f"No input gives GPUs to {hosts(empty)}, so no rank is placed there.")
        kept = namesakes(self.network.nodes, cluster.nodes)
        if not self.asked and (left := [node.name for node in self.network.nodes if node.name not in kept]):
            self.notes.append(f"Left out the network's nodes that no other input describes: {hosts(left)}.")
        networks = [reading.cluster for reading in self.networks]
        if twice := disagreeing(networks):
            self.notes.append(
                f"The networks put {hosts(twice)} under different switches; the first input takes precedence."
            )
        if moved := disagreeing([self.described, self.network]):
            self.notes.append(f"The network's switches replace those that {hosts(moved)} had.")
        if self.network.switches and (lost := [node.name for node in cluster.nodes if node.switch is None]):
            self.notes.append(f"No switch is known for {hosts(lost)}.")


def _misfit(node: Node, listed: Node, choices: Choices) -> tuple[object, object] | None:
    """Return the two counts or the two models that differ if a listing contradicts the node's GPUs, and else None."""
    if not listed.gpus:
        return None
    if len(listed.gpus) != len(node.gpus):
        return len(node.gpus), len(listed.gpus)
    names = node.gpus[0].model, listed.gpus[0].model
    one, other = map(model_named, names)
    return names if one and other and one != other and not choices.gpu_model else None


def _without_amd_domains(cluster: Cluster) -> Cluster:
    """Remove the NVLink domains of AMD nodes, which can arise when the domain and the GPUs come from two inputs."""
    nodes = (replace(n, nvlink_domain=None) if n.nvlink_domain and n.vendor == "amd" else n for n in cluster.nodes)
    return replace(cluster, nodes=tuple(nodes))


def _asked_names(hostlist: str | None) -> list[str]:
    if hostlist is None:
        return []
    names = expand_hostlist(hostlist)
    if not names:
        raise InputError("--nodes is empty", "Give a host list, like gpu[01-04].")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"--nodes names {hosts(repeated)} more than once", "Name each node once.")
    return names
