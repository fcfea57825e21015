"""Starts a job with --hosts or --hostfile, through one ssh connection to each host."""

from __future__ import annotations

import asyncio
import json
import os
import re
import shlex
from collections.abc import Sequence

from autolaunch import console
from autolaunch.launch.agent.identity import agent_config_variables
from autolaunch.launch.protocol.handshake import Invitation
from autolaunch.launch.settings import Settings
from autolaunch.launch.slurm.context import GpuLists
from autolaunch.launch.start.flags import NodeFlags
from autolaunch.launch.start.remote import RemoteProcesses, RemoteStart

# These variables describe the launcher's own machine or login, so they are not passed to the hosts.
_NOT_CARRIED = re.compile(
    r"(SSH|XDG|DBUS|SLURM|SLURMD|SRUN|BASH_FUNC|TMUX|_AUTOLAUNCH)_.*|.*_VISIBLE_DEVICES|AUTOLAUNCH_SWITCH_PATH"
    r"|HOSTNAME|HOST|HOME|USER|LOGNAME|MAIL|SHELL|SHLVL|OLDPWD|DISPLAY|XAUTHORITY|TMPDIR|TMUX|KRB5CCNAME|_"
)
# Reads its directory, environment and command from stdin, so that no login shell sees them. It starts
# Python again because LD_LIBRARY_PATH and PYTHONPATH are read only at start-up.
_SSH_BOOTSTRAP = (
    "import sys; del sys.path[0]; import json, os; d, e, c = json.loads(sys.stdin.readline()); "
    'os.path.isdir(d) or sys.exit("autolaunch: " + os.uname()[1] + " has no directory " + d); '
    "os.chdir(d); os.execvpe(c[0], c, dict(os.environ, **e))"
)


class Ssh(RemoteStart):
    source = "the host list"

    def __init__(self, flags: NodeFlags, hosts: Sequence[tuple[str, int | None]], gpu_lists: GpuLists) -> None:
        """Prepare to reach `hosts`, which holds each destination for ssh, such as user@host, with its slots."""
        super().__init__(flags, [login.rpartition("@")[2] for login, _ in hosts])
        self._gpu_lists = gpu_lists
        self._logins = [login for login, _ in hosts]
        self.slots = {name: slots for name, (_, slots) in zip(self.names, hosts, strict=True)}

    async def start(self, remote: RemoteProcesses, settings: Settings, invitation: Invitation) -> None:
        carried = {name: value for name, value in os.environ.items() if not _NOT_CARRIED.fullmatch(name)}
        if self._gpu_lists:
            console.note(f"{self._gpu_lists} applies to every host.")
            carried |= self._gpu_lists
        agent = self.agent_command()
        bootstrap = shlex.join(["exec", agent[0], "-c", _SSH_BOOTSTRAP])
        # ssh keeps the first value that it gets for an option, so the user's come first.
        options = [*self.flags.ssh_args, "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30"]
        for name, login in zip(self.names, self._logins, strict=True):
            theirs, ours = os.pipe()
            try:
                remote.start(["ssh", *options, "--", login, bootstrap], os.environ, {0: theirs}, [name])
            finally:
                os.close(theirs)
            stdin, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, os.fdopen(ours, "wb"))
            environ = carried | agent_config_variables(settings, invitation, name)
            stdin.write(json.dumps([os.getcwd(), environ, agent]).encode() + b"\n")
            stdin.close()
