"""`autolaunch import`: makes a cluster file from the output of other tools."""

from __future__ import annotations

import os
from typing import Any

import click

from autolaunch import console
from autolaunch.cli import flags, nodes
from autolaunch.cli.flags import Flag
from autolaunch.errors import InputError

_HELP = """Make a cluster file from the output of other tools. Each FILE is recognised by its content, and - is stdin.

\b
One node:  nvidia-smi topo -m, NCCL's or RCCL's topology XML
A network: topology.conf, topology.yaml, scontrol show topology, ibnetdiscover,
           kubectl get nodes -o json, aws ec2 describe-instance-topology
Both:      autolaunch probe, a cluster file, example:NAME, Paddle's cluster JSON

If you give one node and a network, every node of the network is taken to be like that node.
"""
_EXAMPLES = """Examples:
  nvidia-smi topo -m | autolaunch import - --gpu-model H100 -o node.json
  autolaunch import topo.txt topology.conf --nodes 'gpu[01-16]' -o cluster.json"""


def _import(sources: tuple[str, ...], output: str | None, **choices: Any) -> None:
    from autolaunch.formats.cluster_file import dump_cluster
    from autolaunch.formats.text import write_result
    from autolaunch.importers import import_cluster
    from autolaunch.importers.reading import Choices

    cluster, notes = import_cluster(sources, Choices(**choices))
    for note in notes:
        console.note(note)
    if output is None or output == "-":
        return write_result("-", dump_cluster(cluster))
    for source in sources:
        if _would_lose(source, output):
            raise InputError(f"-o would replace the input {source}, which is not a cluster file", "Name another file.")
    write_result(output, dump_cluster(cluster))
    gpus = sum(len(node.gpus) for node in cluster.nodes)
    console.note(f"Wrote {output} (nodes: {len(cluster.nodes)}, GPUs: {gpus}, switches: {len(cluster.switches)}).")


def _would_lose(source: str, output: str) -> bool:
    """Tell whether writing `output` would destroy `source`. Updating a cluster file in place loses nothing."""
    from autolaunch.formats.cluster_file import cluster_from_json
    from autolaunch.formats.json_text import parse_json
    from autolaunch.formats.text import read_text

    if not (os.path.isfile(source) and os.path.isfile(output) and os.path.samefile(source, output)):
        return False
    try:
        cluster_from_json(parse_json(read_text(source), source), source)
    except InputError:
        return True
    return False


def _gbit_s(text: str) -> float:
    if not 0.001 <= float(text) <= 1e6:
        raise ValueError(text)
    return float(text)


_NVSWITCH = Flag("--nvswitch/--no-nvswitch", default=None, help="Say whether an NVSwitch joins each node's GPUs.")
_NVSWITCH.envvar = "AUTOLAUNCH_OPT_NVSWITCH"
_RATE = flags.Parsed("rate", "a rate in Gbit/s, such as 400", _gbit_s)

command = flags.SectionedCommand(
    "import",
    {
        "Most used options": [nodes.OUTPUT, *flags.verbosity_flags()],
        "What to read": [
            Flag("--nodes", metavar="HOSTLIST", help="Keep these nodes in this order, or give nodes these names."),
            Flag("--topology", metavar="NAME", help="Read this topology of a topology.yaml, not its default one."),
            Flag("--switch-labels", metavar="KEY,...", help="Read switches from these Kubernetes labels, top first."),
        ],
        "What the inputs do not say": [
            Flag("--gpu-model", metavar="NAME", help="Assume the link rates of this GPU model, such as H100."),
            Flag(
                "--gpus-per-node",
                type=click.IntRange(1, 256),
                metavar="N",
                help="Give each node this many GPUs, if the inputs describe none.",
            ),
            _NVSWITCH,
            Flag("--nic-gbit-s", type=_RATE, help="Assume this rate, in Gbit/s, for NICs whose rate is unknown."),
            nodes.OVERSUBSCRIPTION,
        ],
    },
    [click.Argument(["sources"], metavar="FILE...", nargs=-1, required=True, type=flags.FILE)],
    callback=_import,
    help=_HELP,
    epilog=_EXAMPLES,
)
