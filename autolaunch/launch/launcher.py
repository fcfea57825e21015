"""The process that the user started. It becomes the coordinator, or else the guard of its node's agent."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, cast

from autolaunch import console, home
from autolaunch.errors import AutolaunchError
from autolaunch.launch import processes, signals
from autolaunch.launch.agent.agent import fork_agent
from autolaunch.launch.coordinator.coordinator import Coordinator
from autolaunch.launch.coordinator.membership import Membership
from autolaunch.launch.directories import RunDirectories, log_directory
from autolaunch.launch.outcome import JobFailed, Outcome, outcome_of
from autolaunch.launch.output.writer import Writer
from autolaunch.launch.protocol.connection import ControlConnection
from autolaunch.launch.settings import Settings
from autolaunch.launch.start.method import StartMethod
from autolaunch.launch.summary import record_own_ending

if TYPE_CHECKING:
    from autolaunch.launch.start.remote import RemoteStart

Companion = Callable[[Coordinator], contextlib.AbstractAsyncContextManager[None]]  # runs beside the whole job
_AGENT_EXIT_SECONDS = 5  # an agent has no workers by then, so it needs only milliseconds


class Launcher:
    """This machine's part of a launch.

    Create it before any event loop, since a coordinator forks this machine's agents at once.
    """

    def __init__(
        self, method: StartMethod, settings: Settings, join_run: Callable[[Settings], Settings] | None = None
    ) -> None:
        """Find out whether this launcher coordinates, and if so fork this machine's agents.

        A coordinator first calls `join_run`, and takes the settings that this returns.
        """
        # Launchers that start independently must agree on the id without talking.
        self.settings = settings._replace(run_id=method.flags.rdzv_id or method.job or os.urandom(8).hex())
        self._method, self._invitation = method, method.invitation()
        home.preload_nccl_files()
        self._listener = self._listen()
        self.is_coordinator = self._listener is not None or not method.launcher_per_node
        self._agents: dict[int, tuple[str, socket.socket]] = {}
        if self.is_coordinator:
            self.settings = join_run(self.settings) if join_run else self.settings
            self._fork_agents()

    def run_agent(self) -> int:
        """Run this node's agent and return its exit status.

        This is all that a launcher does if it does not coordinate.
        """
        from autolaunch.launch.agent.guard import run_guarded_agent

        (identity,) = self._method.own_agents(self._invitation)
        return run_guarded_agent(self.settings, identity._replace(own_status=True, own_log=not identity.relays_output))

    def _listen(self) -> socket.socket | None:
        """Open the coordinator's socket if that falls to this launcher. No coordinator can record a failure here."""
        began, method = time.time(), self._method
        try:
            return method.listen()
        except AutolaunchError as error:
            console.error(str(error))
            make_directory = functools.partial(log_directory, method.own_name, self.settings, strict=False)
            record_own_ending(make_directory, self.settings, began, outcome_of(error))
            raise JobFailed(Outcome(error.status)) from None

    def _fork_agents(self) -> None:
        method = self._method
        home.warn_through(console.warn)
        processes.require_connections(method.most, method.own_name)
        self.directories = RunDirectories(method.own_name, self.settings)
        identities = method.own_agents(self._invitation)
        sharer = identities[0].name if identities else method.own_name
        self.settings = self.settings._replace(log_home=(sharer, self.directories.logs))
        signals.hold(self.settings)
        self._foreign = processes.adopt_orphans() if identities else set()
        for identity in identities:
            ours, theirs = socket.socketpair()
            self._agents[fork_agent(self.settings, identity, theirs, None)] = identity.name, ours
            theirs.close()

    @contextlib.asynccontextmanager
    async def gather_nodes(self, companion: Companion | None = None) -> AsyncIterator[Coordinator]:
        """Yield the coordinator once enough nodes have joined. On exit, every agent is told the outcome and reaped."""
        loop = asyncio.get_running_loop()
        home.warn_through(lambda text: loop.call_soon_threadsafe(console.warn, text))  # threads write the records
        children = processes.Children(self._foreign)
        method, writer = self._method, Writer(self._method.own_name)
        coordinator = Coordinator(method, self.settings, self._invitation, children, self.directories, writer)
        membership = coordinator.membership
        signals.listen(self.settings, coordinator.on_own_signal)
        if not method.is_local:
            signals.go_to_background_on_ctrl_z(children)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.directories.clean_up)
            if companion:
                await stack.enter_async_context(companion(coordinator))
            await stack.enter_async_context(self._own_agents(membership, children))
            async with coordinator.until_end():
                if self._listener:
                    await membership.listen(self._listener)
                if self._listener and not method.launcher_per_node:
                    invitation = self._invitation._replace(ports=(self._listener.getsockname()[1],))
                    remote = cast("RemoteStart", method).remote_agents(self.settings, invitation, children, membership)
                    await coordinator.unless_interrupted(stack.enter_async_context(remote))
                await coordinator.gather()
                yield coordinator

    @contextlib.asynccontextmanager
    async def _own_agents(self, membership: Membership, children: processes.Children) -> AsyncIterator[None]:
        """Connect the agents that were forked here. On exit, wait for them to end, and kill those that do not."""

        async def clean_up_after(name: str, ended: asyncio.Future[int]) -> None:
            status = await ended
            membership.give_up(name, f"its agent {processes.describe_exit(status)}")
            if status < 0:
                await children.sweep()

        watched = {pid: children.watch(pid) for pid in self._agents}
        pending = [asyncio.ensure_future(clean_up_after(self._agents[pid][0], watched[pid])) for pid in watched]
        try:
            for _, control in self._agents.values():
                membership.attend(await ControlConnection.over(control))
            yield
        finally:
            if pending and (await asyncio.wait(pending, timeout=_AGENT_EXIT_SECONDS))[1]:
                for pid, ended in watched.items():
                    if not ended.done():
                        processes.send_signal(pid, signal.SIGKILL)
                await asyncio.wait(pending)
