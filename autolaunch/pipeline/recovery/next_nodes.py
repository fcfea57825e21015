"""Finds out which nodes the next attempt can have: it admits those that came late, waits for replacements, and
probes again once the dead workers' GPU memory is free, since a new worker would run out of it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from autolaunch import console
from autolaunch.errors import AutolaunchError, ClusterError
from autolaunch.formats.mapping import Worker
from autolaunch.hardware.cluster import Cluster
from autolaunch.launch.coordinator.coordinator import Coordinator
from autolaunch.phrases import count, hosts, some
from autolaunch.pipeline.discovery import Found, discover, warn_of_findings
from autolaunch.pipeline.inputs import Inputs
from autolaunch.pipeline.planning.plan import Job, plan
from autolaunch.pipeline.planning.repair import PreviousAttempt

_COMPANY_SECONDS = 5  # nodes tend to come together, and one restart should serve them all
_STATUS_SECONDS = 30
_POLL_SECONDS = 1
_SHUTDOWN_TIMEOUTS = 2


async def admit(coordinator: Coordinator, inputs: Inputs) -> dict[str, Found]:
    """Probe the newcomers. One that cannot run the job is turned away, and the job goes on."""

    async def one(name: str) -> Found | None:
        member = membership.newcomers.get(name)
        try:
            found = await discover(coordinator, inputs, only=name) if member else None
        except AutolaunchError as error:
            found = None
            if member:
                membership.turn_away(member, error)
        return found if member and found and membership.accept(member) else None

    membership = coordinator.membership
    names = list(membership.newcomers)
    found = await asyncio.gather(*map(one, names))
    return {name: part for name, part in zip(names, found, strict=True) if part}


async def until_growth(
    coordinator: Coordinator, inputs: Inputs, cluster: Cluster, job: Job, workers: Sequence[Worker]
) -> str:
    """Wait, while an attempt runs, until new nodes allow a larger job. Returns a sentence that says so."""
    membership, flags = coordinator.membership, inputs.options.nodes
    fewest, most = flags.nnodes or (0, 0)
    nodes = {node.name: node for node in cluster.nodes}
    while True:
        await membership.wait_for_newcomer()
        used = {worker.node for worker in workers}
        may_grow = fewest < most and len(used) < most
        if may_grow:
            await membership.wait_for_members(most, min(flags.last_call, _COMPANY_SECONDS))
        if not (came := await admit(coordinator, inputs)):
            continue
        for name, found in came.items():
            nodes[name] = found.cluster.nodes[0]
            job = job._replace(size=job.size._replace(nproc_of={**job.size.nproc_of, **found.nproc}))
        why = ""
        if may_grow:
            now = replace(cluster, nodes=tuple(node for node in nodes.values() if node.name in membership.members))
            previous = (job.previous or PreviousAttempt(workers, cluster))._replace(workers=workers, cluster=cluster)
            size = await _planned_size(coordinator, inputs, now, job._replace(previous=previous))
            if size > len(workers):
                return f"{hosts(list(came))} joined; restarting with {count(size, 'rank')}, which costs no restart"
            why = ", since no larger job fits the layout and the healthy nodes"
        for name in came:
            membership.warn(f"{name} has joined, and waits as a spare{why}", [name])


async def _planned_size(coordinator: Coordinator, inputs: Inputs, cluster: Cluster, job: Job) -> int:
    options = inputs.options._replace(no_map=True, report=None)
    try:
        return int(await coordinator.in_child("the mapper", lambda: len(plan(cluster, job, options).workers)))
    except AutolaunchError as error:
        console.detail(f"The job cannot grow: {error.message}")
        return 0


async def wait_for_replacement(
    coordinator: Coordinator, problem: AutolaunchError, deadline: float, timeout: float
) -> None:
    """Return once a node has come. At `deadline`, on the event loop's clock, raise `problem` instead."""
    membership, loop = coordinator.membership, asyncio.get_running_loop()
    while not membership.newcomers and (seconds := deadline - loop.time()) > 0:
        membership.warn(
            f"waiting up to {seconds:.0f} s for a replacement node to join (--rdzv-conf join_timeout=SECONDS): "
            + problem.message,
            membership.members,
        )
        await coordinator.unless_interrupted(membership.wait_for_newcomer(min(seconds, _STATUS_SECONDS)))
    if not membership.newcomers:
        raise ClusterError(f"{problem.message}; no replacement joined in {timeout:g} s", problem.fix)


async def probe_when_free(
    coordinator: Coordinator, inputs: Inputs, before: Cluster, workers: Sequence[Worker]
) -> tuple[Found, list[tuple[str, int]]]:
    """Probe the nodes once the dead workers' GPU memory is free.

    Returns the probe, and the job's GPUs whose memory was still held when the wait ended.
    """
    loop, seconds = asyncio.get_running_loop(), _SHUTDOWN_TIMEOUTS * inputs.options.settings.shutdown_timeout
    deadline, is_said = loop.time() + seconds, False
    while True:
        found = await discover(coordinator, inputs, again=True, warn=False)
        held = _held(before, found.cluster, workers)
        which = some([f"GPU {index} of {node}" for node, index in held], 4)
        if not held or loop.time() >= deadline:
            break
        if not is_said:
            console.warn(f"waiting up to {seconds:g} s for the memory of {which} to be free")
            is_said = True
        await coordinator.unless_interrupted(asyncio.sleep(_POLL_SECONDS))
    if held:
        console.warn(f"the memory of {which} is still held")
    warn_of_findings(found.cluster)
    return found, held


def _held(before: Cluster, now: Cluster, workers: Sequence[Worker]) -> list[tuple[str, int]]:
    """Return the job's GPUs that have more processes on them than they had before the attempt."""
    old, new = (
        {(node.name, gpu.index): gpu.other_processes or 0 for node in cluster.nodes for gpu in node.usable_gpus}
        for cluster in (before, now)
    )
    used = [(worker.node, worker.gpu) for worker in workers if worker.gpu is not None]
    return [key for key in used if new.get(key, 0) > old.get(key, 0)]
