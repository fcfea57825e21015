"""Combines the agents' probes into one cluster, and adds what Slurm and the --cluster file say about it."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import NamedTuple

from autolaunch import console
from autolaunch.errors import AutolaunchError, ClusterError
from autolaunch.formats.cluster_file import cluster_from_json, cluster_to_json
from autolaunch.hardware.cluster import Cluster
from autolaunch.launch.coordinator.coordinator import Coordinator
from autolaunch.launch.protocol.messages import ProbeNode
from autolaunch.launch.start.flags import excluded, without_excluded
from autolaunch.phrases import by_text
from autolaunch.pipeline.inputs import Inputs
from autolaunch.probe.health import findings

_MOST_WARNINGS = 8


class Found(NamedTuple):
    cluster: Cluster
    cpus: dict[str, int] | None  # how many CPUs each node was granted; None if the nodes are simulated
    nproc: dict[str, int | str]  # the --nproc-per-node of each launcher that was given one


async def discover(
    coordinator: Coordinator, inputs: Inputs, *, again: bool = False, warn: bool = True, only: str | None = None
) -> Found:
    """Probe every node, or `only` one that has come late, and return the cluster.

    A node whose probe fails is left out if the job can do without it. `again` means that the nodes were probed before,
    so notes and checks are not repeated.
    """
    options, method = inputs.options, inputs.method
    assert method
    check_command = bool(options.settings.argv) and not (again or options.dry_run)
    # Apply --exclude here if the nodes' names were unknown until they joined. Otherwise an excluded node was never
    # started.
    unwanted = () if method.names else tuple(excluded(options.nodes))
    if only in unwanted:
        raise ClusterError("the coordinator's --exclude names it")
    answers = await coordinator.probe(ProbeNode(check_command, not options.simulate, unwanted), only)
    if unwanted and answers and not only:
        # A Slurm step's nodes were checked against --exclude at the start.
        is_said = again or "SLURM_STEP_ID" in os.environ
        answers = {name: answers[name] for name in without_excluded(list(answers), options.nodes, warn=not is_said)}
    errors = {name: answer.error.error() for name, answer in answers.items() if answer.error}
    answers = {name: answer for name, answer in answers.items() if not answer.error}
    for text, nodes in by_text((name, error.message) for name, error in errors.items()):
        error = next(error for error in errors.values() if error.message == text)
        where = "" if method.is_local else f"{nodes}: "
        if len(answers) < (1 if again or only else method.fewest) or error.status != ClusterError.status:
            raise type(error)(f"{where}{text}", error.fix)
        console.warn(f"leaving out {where}{text}")
    if not answers:
        raise ClusterError("no node is left")
    for text, nodes in by_text((name, n) for name, answer in answers.items() for n in answer.notes if not again):
        console.note(text if len(answers) == 1 else f"{nodes}: {text}")
    if options.simulate:
        assert inputs.cluster
        return Found(
            replace(inputs.cluster, nodes=tuple(n for n in inputs.cluster.nodes if n.name in answers)), None, {}
        )
    parts = [cluster_from_json(answer.cluster, f"the probe of {name}") for name, answer in answers.items()]
    cluster = await _join(coordinator, parts, inputs, again)
    if inputs.cluster:
        from autolaunch.pipeline.unused_nics import without_unused_nics

        cluster = without_unused_nics(
            cluster, lambda node: dict(answers[node.name].nccl_variables), str(options.cluster)
        )
    if warn:
        warn_of_findings(cluster)
    nproc: dict[str, int | str] = {name: n for name, answer in answers.items() if (n := answer.nproc_per_node)}
    if options.line:
        from autolaunch.pipeline.planning.line_sizes import require_fit, with_named_gpus

        if not method.takes_replacements:  # otherwise each launcher has its own line, and has chosen its own GPUs
            cluster = with_named_gpus(cluster, options.line)
        if not (again or only):
            is_allocation = "SLURM_JOB_ID" in os.environ and not (options.nodes.hosts or options.nodes.hostfile)
            require_fit(cluster, inputs.size(nproc), options.line, is_allocation)
    switched = frozenset(node.name for part in parts for node in part.nodes if node.nvswitch)
    cluster = replace(cluster, probed_nvswitch=switched)
    return Found(cluster, {name: answer.cpus for name, answer in answers.items()}, nproc)


def warn_of_findings(cluster: Cluster) -> None:
    found = by_text((finding.node, finding.text) for finding in findings(cluster))
    for text, nodes in found[:_MOST_WARNINGS]:
        console.warn(f"{nodes}: {text}")
    if len(found) > _MOST_WARNINGS:
        console.warn(f"and {len(found) - _MOST_WARNINGS} more; `autolaunch check` lists them all")


async def _join(coordinator: Coordinator, parts: list[Cluster], inputs: Inputs, again: bool) -> Cluster:
    """Merge the probes with each other and with the --cluster file, and fill in unknown switches and uplinks."""
    cluster = parts[0]
    if len(parts) == 1 and not inputs.cluster:
        return cluster
    from autolaunch.hardware.rates import DEFAULT_OVERSUBSCRIPTION
    from autolaunch.importers.merge import assume_uplinks, merge_clusters
    from autolaunch.importers.reconcile import reconcile

    cluster = merge_clusters(parts)
    if inputs.cluster:
        cluster = reconcile(cluster, inputs.cluster, str(inputs.options.cluster))
    if "SLURM_JOB_ID" in os.environ and len(parts) > 1 and not any(n.switch or n.nvlink_domain for n in cluster.nodes):
        placed = await coordinator.in_child("scontrol", lambda: _ask_slurm(cluster))
        cluster = cluster_from_json(placed, "scontrol show topology") if placed else cluster
    if inputs.cluster and inputs.cluster.switches and all(node.nics for node in inputs.cluster.nodes):
        return cluster  # its uplinks were already assumed, from the same NICs, when the file was read
    ratio = inputs.options.oversubscription or DEFAULT_OVERSUBSCRIPTION
    assumed = assume_uplinks(cluster, ratio)
    matters = assumed.switches != cluster.switches and len({node.switch for node in cluster.nodes}) > 1
    if matters and not (again or inputs.options.measure or inputs.options.no_map):
        console.note(f"Uplink rates are unknown, so {ratio:g}:1 oversubscription is assumed (--oversubscription).")
    return assumed


def _ask_slurm(cluster: Cluster) -> object:
    """Place the nodes under the switches of `scontrol show topology`. Returns the cluster as JSON, or None.

    This is for Slurm versions and plugins that put no switches into SLURM_TOPOLOGY_ADDR.
    """
    from autolaunch.importers.sources.slurm import apply_topology
    from autolaunch.launch.slurm.scontrol import scontrol

    try:
        placed = apply_topology(cluster, scontrol("show", "topology"), "scontrol show topology")
    except AutolaunchError as error:
        console.detail(f"Slurm gave no topology: {error.message}")
        return None
    return cluster_to_json(placed) if placed != cluster else None
