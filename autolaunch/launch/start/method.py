"""The base class of the ways to start a job."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autolaunch import console
from autolaunch.errors import InputError
from autolaunch.hardware.cluster import Cluster
from autolaunch.launch import network
from autolaunch.launch.agent.identity import AgentIdentity, own_name
from autolaunch.launch.protocol.handshake import Invitation
from autolaunch.launch.start.flags import NodeFlags


class RankZero(NamedTuple):
    """What the user has specified about rank 0 and the store."""

    node: str | None = None  # None lets the mapper choose
    addr: str | None = None  # used only while rank 0 is on that node
    port: int | None = None


class StartMethod:
    is_local = False  # whether the job is one node, whose agent is the launcher's child
    launcher_per_node = False  # whether something else has started a launcher on each node
    takes_replacements = False  # whether such a launcher may also join after the start
    source = ""  # where the nodes' names come from, for messages
    advice_for_missing = "See the missing nodes' own output."
    loopback = "127.0.0.1"  # the nodes' address if all are this machine
    job = ""  # an id that every launcher knows without talking
    node_rank: int | None = None  # this launcher's
    slots: Mapping[str, int | None] = {}  # from a hostfile

    def __init__(self, flags: NodeFlags, names: Sequence[str]) -> None:
        """Work out how many nodes the job may have.

        `names` are the nodes in the scheduler's order, and are empty if only their number is known.
        """
        self.flags, self.names, self.own_name, self.nnodes = flags, tuple(names), own_name(), flags.nnodes
        self.most = len(names) or (self.nnodes or (1, 1))[1]
        self.fewest = self.nnodes[0] if self.nnodes else self.most
        if self.fewest > self.most:
            problem = f"--nnodes asks for {self.fewest} nodes, but {self.source} has {self.most}"
            raise InputError(problem, "Lower --nnodes, or leave it out.")
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            fix = "Name each host once; slots= sets its number of workers."
            raise InputError(f"{self.source} names {repeated} twice", fix)

    def invitation(self) -> Invitation:
        return Invitation((), (), "", os.urandom(32).hex(), self.flags.join_timeout, listening=True)

    def listen(self) -> socket.socket | None:
        """Open the coordinator's socket. Returns None if no other machine needs it, or another launcher coordinates."""
        return None

    def own_agents(self, invitation: Invitation) -> list[AgentIdentity]:
        """Return the agents that run as children of this launcher."""
        return []

    def rank_zero(self, cluster: Cluster) -> RankZero:
        if not (stated := stated_master(self.flags)):
            return RankZero(port=self.flags.master_port)
        if node := node_named(cluster, stated):
            return RankZero(node, stated if network.is_same_everywhere(stated) else None, self.flags.master_port)
        console.warn(f"MASTER_ADDR {stated} is none of the job's nodes; rank 0 stays on {cluster.nodes[0].name}")
        return RankZero(cluster.nodes[0].name, None, self.flags.master_port)


def stated_master(flags: NodeFlags) -> str | None:
    return flags.master_addr or os.environ.get("MASTER_ADDR")


def node_named(cluster: Cluster, host: str) -> str | None:
    addresses, short = {host, *network.resolve(host)}, host.partition(".")[0]
    meant = (n.name for n in cluster.nodes if n.name.partition(".")[0] == short != "" or addresses & set(n.addresses))
    return next(meant, None)


def pinned_node(cluster: Cluster, flags: NodeFlags) -> str | None:
    """Return the node of a cluster file on which a launch would keep rank 0, or None if the mapper may choose."""
    stated = stated_master(flags)
    return (node_named(cluster, stated) or cluster.nodes[0].name) if stated else None
