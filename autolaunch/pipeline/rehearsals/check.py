"""`autolaunch check` and --measure: a launch of the measuring program, and what is made of its result."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from autolaunch import console
from autolaunch.check import wording
from autolaunch.check.annotate import annotate
from autolaunch.check.blame import own_failures
from autolaunch.check.plan import MeasurementPlan, make_plan
from autolaunch.check.program.worker import JOIN_SECONDS
from autolaunch.check.result import Survey
from autolaunch.errors import ClusterError
from autolaunch.formats.hostlist import compress_hostlist
from autolaunch.formats.mapping import dump_rank_mapping
from autolaunch.hardware.cluster import Cluster
from autolaunch.hardware.rates import DEFAULT_OVERSUBSCRIPTION
from autolaunch.importers.merge import assume_uplinks
from autolaunch.launch.coordinator.coordinator import Coordinator
from autolaunch.phrases import by_text
from autolaunch.pipeline.options import Options
from autolaunch.pipeline.planning.plan import Job, plan
from autolaunch.pipeline.planning.sizing import SizeRequest
from autolaunch.probe.health import findings
from autolaunch.workload import read_job

Outliers = Sequence[tuple[str, str]]  # a node, and what is wrong with it


class _Unfinished(ClusterError):
    """The measuring launch left no result, or failed for reasons of its own."""

    outliers: Outliers = ()  # what was found all the same


async def check(coordinator: Coordinator, cluster: Cluster, options: Options) -> tuple[Cluster, int]:
    """Run `autolaunch check`, and return the measured cluster and the exit status."""
    probed = [(finding.node, finding.text) for finding in findings(cluster)]
    try:
        cluster, measured = await _survey(coordinator, cluster, options)
    except _Unfinished as error:
        _name([*probed, *error.outliers], cluster, options)  # they may well be the cause
        raise
    _name([*probed, *measured], cluster, options)
    if not probed and not measured:
        console.note("No outliers were found.")
    return cluster, 1 if probed or measured else 0


async def measure(coordinator: Coordinator, cluster: Cluster, options: Options) -> Cluster:
    """Measure the links for --measure, and return the cluster with those rates.

    The job goes on whatever is found, because it already has its nodes and the mapper then knows the slow ones.
    """
    try:
        cluster, measured = await _survey(coordinator, cluster, options)
    except _Unfinished as error:
        _name(error.outliers, cluster, options)
        console.warn(f"{error}\nThe job is mapped without measurements.")
    else:
        _name(measured, cluster, options)
    return cluster


async def _survey(coordinator: Coordinator, cluster: Cluster, options: Options) -> tuple[Cluster, Outliers]:
    wanted = make_plan(cluster, options.check_seconds)
    if len(cluster.nodes) == 1 and wanted.kinds[0].workers == 1:
        console.note("There is no link to measure: that takes two GPUs or two nodes.")
        return cluster, []
    console.note(f"measuring for at most {wanted.seconds:g} s, plus the time to start autolaunch's measuring program")
    # The program keeps to its budget by itself; this limit is for a rank 0 that hangs.
    limit = 3 * JOIN_SECONDS + 2 * wanted.seconds
    job = Job(read_job(()), SizeRequest(), "check", granted_cpus={})
    coordinator.save_mapping("check", dump_rank_mapping(plan(cluster, job, options)))
    result = await coordinator.rehearse("check", wanted.to_json(), limit_seconds=limit)
    see_log = f"The workers' output is in {coordinator.rehearsal_log('check')}"
    if result.outcome.status or 0 not in result.results:
        why = f"it took more than {limit:g} s" if result.timed_out else result.outcome.text
        raise _Unfinished(f"measuring failed: {why}", see_log)
    survey = Survey.from_json(result.results[0])
    if own := own_failures(survey, len(cluster.nodes)):
        error = _Unfinished(
            f"measuring failed, which is held against no node:\n{wording.errors(cluster, own)}", see_log
        )
        excused = set(own)
        rest = [failure for failure in survey.failures if failure not in excused]
        error.outliers = wording.outliers(cluster, survey._replace(failures=rest))
        raise error
    console.note("\n".join(wording.summary(cluster, survey)))
    for text in wording.caveats(cluster, survey):
        console.warn(text)
    if survey.failures:
        console.note(see_log)
    return _annotated(cluster, wanted, survey, options), wording.outliers(cluster, survey)


def _annotated(cluster: Cluster, wanted: MeasurementPlan, survey: Survey, options: Options) -> Cluster:
    measured = annotate(cluster, wanted, survey)
    if len(measured.switches) <= len(cluster.switches):
        return measured
    # Switches that were found over TCP beside RDMA NICs have no rates.
    return assume_uplinks(measured, options.oversubscription or DEFAULT_OVERSUBSCRIPTION, again=False)


def _name(outliers: Outliers, cluster: Cluster, options: Options) -> None:
    for text, nodes in by_text(outliers):
        console.warn(f"{nodes}: {text}")
    bad = {node for node, _ in outliers}
    if not bad or len(cluster.nodes) == 1:
        return
    hosts = compress_hostlist(node.name for node in cluster.nodes if node.name in bad)
    # What was excluded already must stay so when this list takes the place of the old one.
    hosts = shlex.quote(f"{options.nodes.exclude},{hosts}" if options.nodes.exclude else hosts)
    stand = f"{len(bad)} of {len(cluster.nodes)} nodes stand{'s' * (len(bad) == 1)} out"
    console.warn(f"{stand}. For sbatch, salloc or autolaunch: --exclude={hosts}")
