"""Turns the node test's readings into findings. A node fails only where its peers pass the same task."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from autolaunch.check.blame import is_softwares
from autolaunch.check.node_test import pairing
from autolaunch.check.node_test.readings import Reading, Readings
from autolaunch.formats.hostlist import name_order
from autolaunch.formats.status import NodeFinding
from autolaunch.hardware.cluster import Gpu, Node
from autolaunch.phrases import count, duration, hosts

_FAR_SLOWER = 1.4  # healthy GPUs of one model differ by a tenth or so


class Verdict(NamedTuple):
    tested: str  # what was done, as a phrase
    passed: list[str]
    failed: list[NodeFinding]
    unclear: list[NodeFinding]  # these have neither passed nor proved to be at fault


def judge(readings: Readings, nodes: Sequence[Node]) -> Verdict:
    """Turn the readings of a node test into a verdict on each node.

    `nodes` are in the order of their ranks in the test, each with the GPUs that it was to test.
    """
    verdict = Verdict(_describe_test(readings, nodes), [], [], [])
    verdict.unclear.extend(NodeFinding(nodes[int(n)].name, None, why) for n, why in readings.absent.items())
    for is_proven, finding in (
        *_of_gpus(readings.gpus, nodes),
        *_of_directories(readings.directories, nodes),
        *_of_collectives(readings, nodes),
    ):
        (verdict.failed if is_proven else verdict.unclear).append(finding)
    tested = {nodes[node].name for reading in (*readings.gpus, *readings.collectives) for node in reading.nodes}
    verdict.passed.extend(tested - {finding.node for finding in (*verdict.failed, *verdict.unclear)})
    return verdict


def _describe_test(readings: Readings, nodes: Sequence[Node]) -> str:
    tasks = [f"a matrix product and a copy on each of {count(len(readings.gpus), 'GPU')}"] * bool(readings.gpus)
    tasks += ["a reading of the directory that the error names"] * bool(readings.directories)
    if readings.collectives:
        among = "between pairs of nodes" if len(nodes) > 1 else "between the GPUs"
        tasks.append(f"{_collective(readings)} {among}, in {count(readings.rounds, 'round')}")
    return ", and ".join(tasks)


def _collective(readings: Readings) -> str:
    return "an NCCL all-reduce" if readings.uses_nccl else "an exchange over TCP"


def _of_gpus(readings: Sequence[Reading], nodes: Sequence[Node]) -> Iterator[tuple[bool, NodeFinding]]:
    gpus = {reading: nodes[reading.nodes[0]].gpus[reading.gpu or 0] for reading in readings}
    passed = [reading for reading in readings if reading.passed]
    usual = _usual_product_seconds({reading: gpus[reading] for reading in passed})
    are_most_right = 2 * sum(reading.is_right for reading in passed) >= len(passed)
    problems = {}
    for reading, gpu in gpus.items():
        if reading.was_reading_files:
            problems[reading] = "could not be tested, since the node was still reading libraries from a disk"
        elif reading.timed_out:
            problems[reading] = f"did not finish a matrix product and a copy in {reading.seconds:.0f} s"
        elif reading.error:
            problems[reading] = f"failed: {reading.error}"
        elif are_most_right and not reading.is_right:
            problems[reading] = "gave a wrong result for a matrix product or a copy"
        elif reading.is_shared or gpu.other_processes:
            continue
        elif reading.product_seconds > _FAR_SLOWER * (seconds := usual[gpu.model]):
            took = duration(reading.product_seconds)
            problems[reading] = f"took {took} for a matrix product, where others of its model took {duration(seconds)}"
    # If every node has a GPU that fails, they probably share the cause. A lone node's GPUs are each other's peers.
    tested, troubled = ({reading.nodes for reading in some} for some in (readings, problems))
    has_peer = bool(tested - troubled) if len(tested) > 1 else len(problems) < len(readings)
    # If most nodes are late, the limit that the others have set was too short.
    are_most_late = len({reading.nodes for reading in problems if reading.timed_out}) > max(2, len(tested) / 2)
    for reading, problem in problems.items():
        is_excused = reading.was_reading_files or is_softwares(reading.error) or (reading.timed_out and are_most_late)
        finding = NodeFinding(nodes[reading.nodes[0]].name, gpus[reading].index, f"{_name(gpus[reading])} {problem}")
        yield has_peer and not is_excused, finding


def _usual_product_seconds(gpus: Mapping[Reading, Gpu]) -> dict[str, float]:
    by_model = collections.defaultdict(list)
    for reading, gpu in gpus.items():
        by_model[gpu.model].append(reading.product_seconds)
    return {model: median_low(times) for model, times in by_model.items()}


def _name(gpu: Gpu) -> str:
    """Name a GPU so that the cluster's staff can find it, whatever numbers the job saw."""
    ids = ", ".join(filter(None, (gpu.pci and f"PCI {gpu.pci}", gpu.uuid)))
    return f"GPU {gpu.index}" + (f" ({ids})" if ids else "")


def _of_directories(readings: Sequence[Reading], nodes: Sequence[Node]) -> Iterator[tuple[bool, NodeFinding]]:
    most_passed = 2 * sum(reading.passed for reading in readings) >= len(readings)
    for reading in (reading for reading in readings if not reading.passed):
        # A busy file system can keep one node waiting, so only an error is proof.
        problem = f"failed: {reading.error}" if reading.error else f"got no answer in {reading.seconds:.0f} s"
        finding = NodeFinding(nodes[reading.nodes[0]].name, None, f"its reading of the directory {problem}")
        yield most_passed and bool(reading.error), finding


def _of_collectives(readings: Readings, nodes: Sequence[Node]) -> Iterator[tuple[bool, NodeFinding]]:
    results = readings.collectives
    passed, bad, failures = (
        pairing.passed_nodes(results),
        pairing.proven_bad(results),
        pairing.failures_by_node(results),
    )
    for node in sorted({node for reading in results for node in reading.nodes} - passed):
        own = failures.get(node) or [reading for reading in results if node in reading.nodes]
        partners = sorted({other for reading in own for other in reading.nodes} - {node})
        error = next((reading.error for reading in reversed(own) if reading.error), "")
        how = f"failed ({error})" if error else f"did not finish in {max(r.seconds for r in own):.0f} s"
        text = f"{_collective(readings)} {f'with {_hosts(partners, nodes)}' if partners else 'between its GPUs'} {how}"
        if good := sorted(passed.intersection(partners)):
            text += f", though {_hosts(good, nodes)} passed with others"
        yield node in bad and not is_softwares(error), NodeFinding(nodes[node].name, None, text)


def _hosts(numbers: Sequence[int], nodes: Sequence[Node]) -> str:
    return hosts(sorted((nodes[number].name for number in numbers), key=name_order))
