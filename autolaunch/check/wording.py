"""Describes a survey in words: what the network looks like, and which parts stand out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from autolaunch.check.annotate import has_inferred, looks_flat, on_data_path, switch_names
from autolaunch.check.plan import measured_gpus, rail_nics
from autolaunch.check.result import FEWEST_TO_GROUP, Failure, FoundSwitch, GpuPairRate, RailRate, Survey
from autolaunch.error_patterns import signature
from autolaunch.formats.hostlist import compress_hostlist
from autolaunch.hardware.cluster import Cluster, Node
from autolaunch.phrases import count, figure, hosts, some

_BACKEND_NAMES = {"nccl": "NCCL", "gloo": "gloo", "tcp": "plain TCP"}
_MOST_SWITCHES = 16
_LONGEST_HOSTLIST = 60
_MOST_ERRORS = 3
_UNDERUSED = 0.5  # NCCL's rate gets a caveat if it is below this share of the NICs' reported rate


def summary(cluster: Cluster, survey: Survey) -> list[str]:
    """Return the lines of the summary: a headline, and then the rates and the switches."""
    nodes = count(len(cluster.nodes), "node")
    through = _BACKEND_NAMES[survey.backend]
    if not survey.rounds and not survey.failures:
        return ["no link was measured"]
    lines = [f"measured {nodes} through {through}: {count(survey.rounds, 'round')} in {survey.seconds:.1f} s"]
    lines += [
        f"Between GPUs ({kind}): {rate.gbyte_s:.3g} GB/s, {rate.latency_us:.0f} us"
        for kind, rate in sorted(survey.gpu_links.items())
    ]
    ramps = {"GPUs": survey.gpu_ramp, "nodes": survey.ramp}
    if felt := [f"{ramp:.1f} between {ends}" for ends, ramp in ramps.items() if ramp and round(ramp, 1)]:
        lines.append(f"Mid-sized messages fall short of the full rate. The cost model's ramp is {', '.join(felt)}.")
    if survey.rails and survey.latency_us:
        rate = _in_both_units(median(rail.usual_gbit_s for rail in survey.rails))
        each = " per rail" if any(rail.local_rank for rail in survey.rails) else ""
        lines += [f"Between nodes, at best: {rate}{each}, {survey.latency_us:.3g} us", *_network(cluster, survey)]
    return lines


def caveats(cluster: Cluster, survey: Survey) -> Iterator[str]:
    """Yield sentences about what the figures do not show."""
    gpus = any(len(measured_gpus(node)) > 1 for node in cluster.nodes)
    if survey.backend != "nccl":
        text = f"{_BACKEND_NAMES[survey.backend]} was used because {survey.reason}."
        if gpus:
            text += " So the links between GPUs were not measured."
        if not on_data_path(cluster.nodes, survey):
            text += (
                " This is not the RDMA path that a job takes. The RDMA NICs and the uplinks keep their rates, and any"
                " switches are those of the IP network."
            )
        yield text
    else:
        shares = [
            rail.usual_gbit_s / reported
            for rail in survey.rails
            for nic in rail_nics(cluster.nodes[rail.node]).get(rail.local_rank, ())[:1]
            if nic.source == "reported" and (reported := nic.gbit_s)
        ]
        if shares and median(shares) < _UNDERUSED:
            yield (
                f"NCCL reaches only {median(shares):.0%} of the NICs' rate on most nodes. "
                "Run with NCCL_DEBUG=INFO to see whether it uses RDMA and GPUDirect."
            )
    if survey.cut_short:
        yield "The time budget ran out, so switches and outliers may have been missed. Raise --check-seconds."


def outliers(cluster: Cluster, survey: Survey) -> list[tuple[str, str]]:
    """Return a node's name and a description for each part that is slow or could not be measured."""
    rails: dict[int, list[RailRate]] = {}
    for rail in survey.rails:
        rails.setdefault(rail.node, []).append(rail)
    pairs: dict[int, list[GpuPairRate]] = {}
    for pair in survey.slow_gpu_pairs:
        pairs.setdefault(pair.node, []).append(pair)
    found = [(node, text) for node, own in rails.items() for text in _slow_rails(cluster.nodes[node], own)]
    found += [(node, text) for node, own in pairs.items() for text in _slow_pairs(cluster.nodes[node], own)]
    found += [entry for failure in survey.failures for entry in _failed(cluster, failure, survey.backend == "nccl")]
    return [(cluster.nodes[node].name, text) for node, text in found]


def errors(cluster: Cluster, failures: Sequence[Failure]) -> str:
    """Return text that lists each distinct error once, with the nodes that met it."""
    alike: dict[str, tuple[str, set[int]]] = {}
    for failure in failures:
        _, nodes = alike.setdefault(signature(failure.reason), (failure.reason, set()))
        nodes.update((failure.node, failure.peer[0]) if failure.peer else (failure.node,))
    lines = [f"  {hosts([cluster.nodes[n].name for n in sorted(nodes)])}: {text}" for text, nodes in alike.values()]
    return some(lines, _MOST_ERRORS, "\n")


def _network(cluster: Cluster, survey: Survey) -> Iterator[str]:
    known = sum(bool(s.name and s.nodes) for s in survey.switches) > 1
    if has_inferred(survey) or known:
        yield from _switches(cluster, survey)
    elif survey.unresolved and not survey.cut_short:
        yield "The network looks flat: some pairs are nearer than others, but they form no clear groups."
    elif looks_flat(survey) and (contrast := survey.switches[0].contrast):
        yield (
            f"The network looks flat: some pairs are a little further apart ({contrast.across_latency_us:.3g} us "
            f"against {contrast.inside_latency_us:.3g}), but that costs them no rate under load."
        )
    elif looks_flat(survey):
        yield "The network looks flat: neither latency nor rate under load parts the nodes into groups."
    elif len({rail.node for rail in survey.rails}) < FEWEST_TO_GROUP:
        yield f"It takes {FEWEST_TO_GROUP} nodes to tell switches apart."
    else:
        yield "No switches were found in that time."


def _switches(cluster: Cluster, survey: Survey) -> Iterator[str]:
    names = switch_names(cluster, survey)
    children: dict[int | None, list[int]] = {}
    for position, switch in enumerate(survey.switches):
        children.setdefault(switch.parent, []).append(position)
    leaves = count(sum(bool(switch.nodes) for switch in survey.switches), "leaf switch", "leaf switches")
    yield f"{leaves}, {'inferred' if has_inferred(survey) else 'as the cluster lists them'}, with the measured rates:"

    def walk(position: int, depth: int) -> Iterator[str]:
        name = names[position]
        if name:
            yield f"{'  ' * depth}{name}{_switch_facts(cluster, survey.switches[position])}"
        for child in children.get(position, ()):
            yield from walk(child, depth + bool(name))

    lines = list(walk(0, 1))
    yield from lines[:_MOST_SWITCHES]
    if len(lines) > _MOST_SWITCHES:
        yield f"  and {len(lines) - _MOST_SWITCHES} more, which `autolaunch show` draws from the cluster file"
    contrasts = [switch.contrast for switch in survey.switches if switch.contrast and not switch.nodes]
    for contrast in contrasts[-1:]:
        yield (
            f"With all nodes busy, a pair gets {_rate(contrast.inside_gbit_s)} inside a switch, and "
            f"{_rate(contrast.across_gbit_s)} across. The latencies are {contrast.inside_latency_us:.0f} us and "
            f"{contrast.across_latency_us:.0f} us."
        )


def _switch_facts(cluster: Cluster, switch: FoundSwitch) -> str:
    facts = []
    if switch.nodes:
        names = compress_hostlist([cluster.nodes[node].name for node in switch.nodes])
        facts.append(names if len(names) <= _LONGEST_HOSTLIST else count(len(switch.nodes), "node"))
    if switch.uplink:
        facts.append(f"uplink {'' if switch.uplink.full else 'at least '}{_in_both_units(switch.uplink.gbit_s)}")
    elif not switch.name and len(switch.nodes) == 1:
        facts.append("near no other node")
    return f": {', '.join(facts)}" if facts else ""


def _slow_rails(node: Node, rails: list[RailRate]) -> Iterator[str]:
    slow = [rail for rail in rails if rail.slow]
    if len(slow) == len(rails):
        rate, usual = sum(rail.gbit_s for rail in slow), sum(rail.usual_gbit_s for rail in slow)
        yield f"its network is slow: {_rate(rate)}, against {_rate(usual)} on other nodes"
        return
    for rail in slow:
        nics = " or ".join(nic.name for nic in rail_nics(node)[rail.local_rank])
        yield (
            f"the path from GPU {measured_gpus(node)[rail.local_rank].index} through NIC {nics} is slow: "
            f"{_rate(rail.gbit_s)}, against {_rate(rail.usual_gbit_s)} on other nodes"
        )


def _slow_pairs(node: Node, pairs: list[GpuPairRate]) -> Iterator[str]:
    gpus = measured_gpus(node)
    while pairs:
        # One bad GPU slows many pairs, and is named once.
        rank, slow_pairs = Counter(rank for pair in pairs for rank in pair.local_ranks).most_common(1)[0]
        worst = min((pair for pair in pairs if rank in pair.local_ranks), key=lambda pair: pair.gbyte_s)
        rates = f"{worst.gbyte_s:.3g} GB/s, against {worst.usual_gbyte_s:.3g} GB/s on links of that kind"
        a, b = (gpus[local].index for local in worst.local_ranks)
        if slow_pairs == 1:
            yield f"the link between GPUs {a} and {b} is slow: {rates}"
        else:
            yield f"GPU {gpus[rank].index} is slow with {slow_pairs} other GPUs: down to {rates}"
        pairs = [pair for pair in pairs if rank not in pair.local_ranks]


def _failed(cluster: Cluster, failure: Failure, on_gpus: bool) -> Iterator[tuple[int, str]]:
    def part(node: int, rank: int) -> str:
        gpus = measured_gpus(cluster.nodes[node])
        return f"GPU {gpus[rank].index}" if on_gpus and gpus else "it"

    own = (failure.node, failure.local_rank)
    if failure.peer is None:
        yield failure.node, f"{part(*own)} could not be measured: {failure.reason}"
    elif failure.peer[0] == failure.node:
        yield failure.node, f"{part(*own)} could not exchange data with {part(*failure.peer)}: {failure.reason}"
    else:
        for end, peer in ((own, failure.peer), (failure.peer, own)):
            yield end[0], f"{part(*end)} could not exchange data with {cluster.nodes[peer[0]].name}: {failure.reason}"


def _rate(gbit_s: float) -> str:
    value, unit = (gbit_s, "Gbit/s") if gbit_s >= 0.9995 else (gbit_s * 1000, "Mbit/s")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _in_both_units(gbit_s: float) -> str:
    """Format a network's rate in bits, as networks are sold, and in bytes, as a dry run shows every link.

    >>> _in_both_units(400), _in_both_units(0.2)
    ('400 Gbit/s (50 GB/s)', '200 Mbit/s (0.025 GB/s)')
    """
    return f"{_rate(gbit_s)} ({figure(gbit_s / 8)} GB/s)"
