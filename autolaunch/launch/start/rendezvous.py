"""Starts jobs that have a launcher on each node. They meet as torchrun's flags say, or as tasks of the user's srun."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import zlib
from collections.abc import Sequence

from autolaunch.errors import ClusterError, InputError
from autolaunch.formats.hostlist import expand_hostlist
from autolaunch.hardware.cluster import Cluster
from autolaunch.launch import network
from autolaunch.launch.agent.identity import AgentIdentity
from autolaunch.launch.network import QUIET_PORTS
from autolaunch.launch.outcome import JobFailed, Outcome
from autolaunch.launch.protocol.handshake import Invitation, listen_or_find_coordinator
from autolaunch.launch.settings import Settings
from autolaunch.launch.start.flags import C10D_PORT, STATIC_PORT, NodeFlags, split_endpoint
from autolaunch.launch.start.method import RankZero, StartMethod

_PORTS = 4  # how many ports srun's launchers try in turn, in case another program has the first


class LauncherPerNode(StartMethod):
    launcher_per_node = True
    host: str  # the coordinator's
    ports: tuple[int, ...]
    settings: Settings | None = None  # None where the launchers' scripts need not be compared
    _invitation: Invitation | None = None

    def invitation(self) -> Invitation:
        if not self._invitation:
            secret, credentials = os.environ.get("AUTOLAUNCH_SECRET", ""), None
            if not secret:
                from autolaunch.launch.protocol.credentials import Credentials

                granted = os.environ.get("SLURM_JOB_NODELIST")
                is_within_slurm_job = len(expand_hostlist(granted) if granted else ()) >= self.most
                credentials = Credentials(self.job, self.settings, is_within_slurm_job)
            timeout = self.flags.join_timeout
            self._invitation = Invitation((self.host,), self.ports, self.job, secret, timeout, False, credentials)
        return self._invitation

    def listen(self) -> socket.socket | None:
        if self.node_rank or self.flags.is_host is False:
            return None
        if not (listener := network.listen("", self.ports)):
            raise ClusterError(
                f"port {self.ports[0]} is in use on {self.own_name}, perhaps by another job",
                "Give each job its own --master-port, and each node its own --node-rank.",
            )
        return listener


class Rendezvous(LauncherPerNode):
    takes_replacements = True

    def __init__(self, flags: NodeFlags, settings: Settings) -> None:
        super().__init__(flags, ())
        self.settings = settings
        static = flags.rdzv_backend == "static"
        port = (flags.master_port or STATIC_PORT) if static else C10D_PORT
        if flags.rdzv_endpoint:
            self.host, port = split_endpoint(flags.rdzv_endpoint, port)
        elif static:
            self.host = (flags.master_addr or os.environ.get("MASTER_ADDR") or "127.0.0.1").strip("[]")
        else:
            raise InputError("--rdzv-backend c10d needs --rdzv-endpoint", "Give every node the same HOST:PORT.")
        self.ports, self.job = (port,), flags.rdzv_id or "none"
        self.node_rank = (flags.node_rank or 0) if static else None
        if self.host == "::1":
            self.loopback = self.host
        if self.node_rank is not None and self.node_rank >= self.most:
            raise InputError(
                f"--node-rank {self.node_rank} is outside a job of {self.most} nodes",
                f"Node ranks go from 0 to {self.most - 1}.",
            )

    def listen(self) -> socket.socket | None:
        if self.node_rank is not None:
            return super().listen()
        return None if self.flags.is_host is False else self._elect()

    def _elect(self) -> socket.socket | None:
        """Return the coordinator's socket if this is the first launcher on the endpoint's machine, as c10d has it."""

        def stop(number: signal.Signals) -> None:
            stopped.append(number)
            deciding.cancel()

        stopped: list[signal.Signals] = []
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            deciding = loop.create_task(listen_or_find_coordinator(self.invitation(), bool(self.flags.is_host)))
            for number in signal.SIGINT, signal.SIGTERM:  # a container's first process would otherwise ignore them
                loop.add_signal_handler(number, stop, number)
            while not (deciding.done() or stopped):
                loop.run_until_complete(asyncio.wait([deciding], timeout=1))
            while deciding.cancel():  # before Python 3.12, wait_for can swallow a cancellation
                loop.run_until_complete(asyncio.wait([deciding], timeout=0.05))
        if stopped:
            raise JobFailed(Outcome.of_signal(stopped[0], f"while waiting for {self.host}"))
        return deciding.result()

    def own_agents(self, invitation: Invitation) -> list[AgentIdentity]:
        return [AgentIdentity(self.own_name, invitation, self.node_rank, self.nnodes)]

    def rank_zero(self, cluster: Cluster) -> RankZero:
        first = cluster.nodes[0].name
        if self.node_rank is None or self.fewest < self.most:
            return RankZero(first)  # the coordinator keeps its port, for nodes that come late
        return RankZero(first, self.host if network.is_same_everywhere(self.host) else None, self.ports[0])


class SlurmStep(LauncherPerNode):
    source = "this srun"

    def __init__(self, flags: NodeFlags, names: Sequence[str]) -> None:
        super().__init__(flags, names)
        self.host, self.job = names[0], f"{os.environ.get('SLURM_JOB_ID')}.{os.environ['SLURM_STEP_ID']}"
        first = zlib.crc32(self.job.encode())
        self.ports = tuple(QUIET_PORTS[(first + 97 * i) % len(QUIET_PORTS)] for i in range(_PORTS))
        listed = self.own_name in names
        self.node_rank = names.index(self.own_name) if listed else int(os.environ.get("SLURM_NODEID", "0"))

    def own_agents(self, invitation: Invitation) -> list[AgentIdentity]:
        return [AgentIdentity(self.own_name, invitation, self.node_rank, self.nnodes, relays_output=True)]
