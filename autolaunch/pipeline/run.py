"""The path of a launch, from its options to its last restart."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autolaunch import console
from autolaunch.errors import AutolaunchError, InputError
from autolaunch.formats.mapping import Plan, Worker, dump_rank_mapping
from autolaunch.formats.text import write_atomically
from autolaunch.hardware.cluster import Cluster
from autolaunch.launch.coordinator.attempt import AttemptResult
from autolaunch.launch.coordinator.coordinator import Coordinator
from autolaunch.launch.launcher import Companion, Launcher
from autolaunch.launch.start.method import RankZero, pinned_node
from autolaunch.pipeline.discovery import discover
from autolaunch.pipeline.inputs import Inputs, read_inputs
from autolaunch.pipeline.options import Options
from autolaunch.pipeline.planning.plan import Job, plan
from autolaunch.pipeline.planning.sizing import size_job
from autolaunch.pipeline.presenting import present
from autolaunch.pipeline.recovery.bad_nodes import BadNodes

if TYPE_CHECKING:
    from autolaunch.formats.status import NodeTestRecord
    from autolaunch.pipeline.recovery.blame import Blame
    from autolaunch.pipeline.recovery.evidence import Suspicion


def run(options: Options) -> int:
    """Carry out a launch or a dry run, and return the exit status."""
    gc.disable()  # large files and plans make many objects and no garbage
    inputs = read_inputs(options)
    options = inputs.options
    if inputs.method is None:  # a dry run of a cluster file, which needs no node
        assert inputs.cluster
        job = Job(inputs.request, inputs.size(), rank_zero_node=pinned_node(inputs.cluster, options.nodes))
        _plan_and_present(inputs.cluster, job._replace(bad_nodes=BadNodes(options).reasons()), options)
        return 0
    gc.enable()
    long_run = None
    if options.run:
        from autolaunch.pipeline.long_run import LongRun

        long_run = LongRun(options.run, inputs)
    launcher = Launcher(inputs.method, options.settings, long_run.join if long_run else None)
    if not launcher.is_coordinator:
        return launcher.run_agent()
    if long_run:
        return long_run.coordinate(functools.partial(_coordinate, launcher, long_run.inputs, long_run.bad_nodes))
    _coordinate(launcher, inputs, BadNodes(options), None)
    return 0


def _coordinate(launcher: Launcher, inputs: Inputs, bad_nodes: BadNodes, companion: Companion | None) -> None:
    async def coordinate() -> None:
        async with launcher.gather_nodes(companion) as coordinator:
            await launch(coordinator, inputs, bad_nodes, launcher.directories.logs)

    asyncio.new_event_loop().run_until_complete(coordinate())


async def launch(coordinator: Coordinator, inputs: Inputs, bad_nodes: BadNodes, log_directory: str) -> None:
    """Take a job whose nodes have joined from its first probe to its last attempt."""
    options = inputs.options
    cluster, job, rank_zero = await _learn(coordinator, inputs, bad_nodes)
    if options.dry_run:
        await coordinator.in_child("the mapper", lambda: bool(_plan_and_present(cluster, job, options)))
        return
    await _map(coordinator, options, cluster, job)
    if options.settings.keeps_logs:
        _keep_cluster(cluster, log_directory)
    blame = None
    try:
        while True:
            coordinator.tell_of_bad_nodes(bad_nodes.for_record(), bad_nodes.exclude_flag(), "")
            result = await coordinator.train(rank_zero, functools.partial(_grow, coordinator, inputs, cluster, job))
            if not result.outcome.status:
                return
            from autolaunch.pipeline.recovery.blame import Blame

            blame = blame or Blame(bad_nodes)
            cluster, job = await restart(coordinator, inputs, blame, result, cluster, job)
            rank_zero = rank_zero._replace(port=None)  # the last attempt's connections may linger on it
    finally:
        if blame and (last := coordinator.job.latest_result()) and (not last.outcome.status or last.outcome.is_signal):
            blame.confirm(last)
        advice = bad_nodes.advice() if bad_nodes.of_this_job() else ""
        coordinator.tell_of_bad_nodes(bad_nodes.for_record(), bad_nodes.exclude_flag(), advice)


async def restart(
    coordinator: Coordinator, inputs: Inputs, blame: Blame, failed: AttemptResult, before: Cluster, job: Job
) -> tuple[Cluster, Job]:
    """Go from a failed attempt to the next one's rank mapping, or raise if the job ends here."""
    from autolaunch.pipeline.planning import repair
    from autolaunch.pipeline.recovery import evidence, next_nodes

    method, options = inputs.method, inputs.options
    assert method

    # 1. Gather the evidence, test the nodes if hardware may be the cause, and decide which the ranks should leave.
    if failed.outcome.cause and (logs := failed.log_directories.get(failed.outcome.cause.node or "")):
        console.note(f"That node's logs: {logs}")
    clues = await coordinator.unless_interrupted(evidence.gather(coordinator.membership, failed))
    clues = evidence.in_container(clues) if options.settings.container else clues
    test = await _test(coordinator, options, before, failed, clues.suspicion) if clues.calls_for_test else None
    verdict = blame.judge(clues, test, failed)
    coordinator.amend_record(node_tests=tuple(blame.tests))

    # 2. The job's logic decides whether there is another attempt.
    coordinator.restart_or_end(verdict)

    deadline = asyncio.get_running_loop().time() + method.flags.join_timeout
    while True:
        # 3. Take in the nodes that have come late, and probe all once the dead workers' GPU memory is free.
        await next_nodes.admit(coordinator, inputs)
        found, held = await next_nodes.probe_when_free(coordinator, inputs, before, failed.workers)
        blame.compare(before, found.cluster, failed.workers)
        blame.bad_nodes.job_nodes |= {node.name for node in found.cluster.nodes}
        cluster = repair.with_measurements(found.cluster, before) if options.measure else found.cluster

        # 4. Test the spares if one may be needed.
        if blame.needs_untested_spare(cluster, failed, held):
            blame.tested |= (names := {node.name for node in cluster.nodes})
            if test := await _test(coordinator, options, cluster, failed, None):
                blame.on_test(test)
                (console.warn if test.failed or test.unclear else console.note)(test.text)
                coordinator.amend_record(node_tests=tuple(blame.tests))
            if not names <= coordinator.membership.members.keys():
                continue

        # 5. Map the ranks. They stay where they were, unless that place is lost or blamed.
        previous = repair.PreviousAttempt(
            failed.workers, before, dict(blame.avoided), {*blame.bad_gpus, *held}, dict(blame.doubted)
        )
        job = job._replace(
            size=inputs.size(found.nproc),
            granted_cpus=found.cpus,
            previous=previous,
            bad_nodes=blame.bad_nodes.reasons(),
        )
        try:
            await _map(coordinator, options, cluster, job)
        except AutolaunchError as error:
            # 6. Too few nodes are left. Where others start the launchers, a replacement may yet come.
            if not method.takes_replacements:
                raise
            await next_nodes.wait_for_replacement(coordinator, error, deadline, method.flags.join_timeout)
        else:
            if not coordinator.lacks_mapped_nodes():  # else one was lost meanwhile, which must not cost a restart
                return cluster, job


async def _test(
    coordinator: Coordinator, options: Options, cluster: Cluster, failed: AttemptResult, suspicion: Suspicion | None
) -> NodeTestRecord | None:
    from autolaunch.pipeline.recovery.node_test import run_node_test  # only now, since most restarts need no test

    return await run_node_test(coordinator, options, cluster, failed.workers, suspicion)


async def _learn(coordinator: Coordinator, inputs: Inputs, bad_nodes: BadNodes) -> tuple[Cluster, Job, RankZero]:
    """Learn what the plan needs: probe the nodes, and measure, trace or run a trial if the options ask for it."""
    options = inputs.options
    method = inputs.method
    assert method
    found = await discover(coordinator, inputs)
    cluster, rank_zero = found.cluster, method.rank_zero(found.cluster)
    job = Job(
        inputs.request, inputs.size(found.nproc), "train", rank_zero.node, found.cpus, bad_nodes=bad_nodes.reasons()
    )
    bad_nodes.job_nodes |= {node.name for node in cluster.nodes}
    if options.measure:
        from autolaunch.pipeline.rehearsals.check import measure

        size_job(cluster, job.size)  # a job that cannot fit fails before anything is measured
        cluster = await measure(coordinator, cluster, options)
    if options.trial:
        from autolaunch.pipeline.rehearsals.trial.run import run_trial

        job = await run_trial(coordinator, inputs, cluster, job)
    elif options.trace:
        from autolaunch.pipeline.rehearsals.trace import trace

        job = job._replace(traced=await trace(coordinator, cluster, job, options))
    return cluster, job, rank_zero


async def _map(coordinator: Coordinator, options: Options, cluster: Cluster, job: Job) -> None:
    """Map the ranks and write the attempt's rank-mapping file, which ends phase 1."""
    text = await coordinator.in_child("the mapper", lambda: dump_rank_mapping(_plan_and_present(cluster, job, options)))
    coordinator.save_mapping("train", text)


async def _grow(coordinator: Coordinator, inputs: Inputs, cluster: Cluster, job: Job, workers: Sequence[Worker]) -> str:
    await coordinator.membership.wait_for_newcomer()
    from autolaunch.pipeline.recovery.next_nodes import until_growth

    return await until_growth(coordinator, inputs, cluster, job, workers)


def _plan_and_present(cluster: Cluster, job: Job, options: Options) -> Plan:
    """Make the plan and show it.

    Do not call this in a process that goes on to start others, because the mapper's libraries and OPENBLAS_NUM_THREADS
    would stay in it.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the arrays are small, and threads only cost start-up time
    progress = functools.partial(console.progress, "mapping")
    try:
        made = plan(cluster, job, options, progress)
    finally:
        progress(1)
    present(made, options)
    return made


def _keep_cluster(cluster: Cluster, directory: str) -> None:
    from autolaunch.formats.cluster_file import dump_cluster

    console.note(f"Logs: {directory} on {socket.gethostname()}")
    with contextlib.suppress(InputError):  # a full disk must not stop the job
        write_atomically(os.path.join(directory, "cluster.json"), dump_cluster(cluster))
