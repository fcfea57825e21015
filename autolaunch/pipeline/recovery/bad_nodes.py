"""The bad nodes that are remembered from job to job.

Each has a file of its own, replaced in one step, so concurrent jobs need no lock, which NFS may not give.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from autolaunch import console, home
from autolaunch.errors import InputError
from autolaunch.formats import records
from autolaunch.formats.hostlist import compress_hostlist, name_order
from autolaunch.formats.status import BadNodeRecord
from autolaunch.formats.text import write_atomically
from autolaunch.launch.directories import state_directory
from autolaunch.launch.start.flags import excluded
from autolaunch.pipeline.options import Options

VERSION = 1
LIFETIME_SECONDS = 24 * 3600
_MOST_BYTES = 2**16
_MOST_SHOWN = 8


class BadNode(NamedTuple):
    node: Annotated[str, r"[^\x00]+"]
    reason: str
    expires: float  # Unix time


class BadNodes:
    """Remembers the bad nodes of one user on one cluster. An error in doing so never fails a job."""

    def __init__(self, options: Options, cluster: str | None = None) -> None:
        cluster = cluster or os.environ.get("SLURM_CLUSTER_NAME") or "default"
        if options.simulate:
            cluster = f"simulated-{os.path.basename(str(options.cluster))}"
        self.directory = os.path.join(state_directory(), "bad-nodes", _file_name(cluster))
        self._excluded = excluded(options.nodes)
        self.known = {bad.node: bad for path in self._paths() if (bad := _read(path))}
        self.job_nodes: set[str] = set()

    def reasons(self) -> dict[str, str]:
        return {name: bad.reason for name, bad in self.known.items()}

    def remember(self, node: str, reason: str) -> None:
        bad = BadNode(node, reason, round(time.time() + LIFETIME_SECONDS))
        self.known[node] = bad
        self.job_nodes.add(node)
        text = json.dumps({"version": VERSION, **bad._asdict()}) + "\n"

        def write() -> None:
            os.makedirs(self.directory, 0o700, exist_ok=True)
            write_atomically(self._path(node), text, durable=False, private=True)  # a reason may quote arguments

        try:
            home.ask(self.directory, write)
        except home.NoAnswer:
            return
        except (OSError, InputError):
            console.warn(
                f"cannot write in {self.directory}, so later jobs will not know of {node}. Set XDG_STATE_HOME."
            )
        for path in self._paths():
            with contextlib.suppress(OSError):  # another job may be pruning too
                if _is_old(path) and not _read(path):
                    home.ask(path, functools.partial(os.unlink, path))

    def of_this_job(self) -> list[BadNode]:
        return [self.known[name] for name in sorted(self.job_nodes & self.known.keys(), key=name_order)]

    def exclude_flag(self) -> str | None:
        """Return an --exclude option for sbatch or autolaunch, with the bad nodes and those that the user excluded."""
        names = [bad.node for bad in self.of_this_job()]
        return f"--exclude={compress_hostlist(sorted({*names, *self._excluded}, key=name_order))}" if names else None

    def for_record(self) -> list[BadNodeRecord]:
        return [BadNodeRecord(bad.node, bad.reason, bad.expires) for bad in self.of_this_job()]

    def advice(self) -> str:
        import shlex

        found = self.of_this_job()
        lines = [f"Bad node {bad.node}: {bad.reason}" for bad in found[:_MOST_SHOWN]]
        lines += [f"and {len(found) - _MOST_SHOWN} more"] * (len(found) > _MOST_SHOWN)
        them = "it" if len(found) == 1 else "them"
        flag = "--exclude=" + shlex.quote((self.exclude_flag() or "").partition("=")[2])
        return "\n".join([*lines, f"To leave {them} out: {flag}", f"To forget: rm -r {shlex.quote(self.directory)}"])

    def _path(self, node: str) -> str:
        return os.path.join(self.directory, f"{_file_name(node)}.json")

    def _paths(self) -> Iterator[str]:
        with contextlib.suppress(OSError):
            names = home.ask(self.directory, lambda: os.listdir(self.directory))
            yield from (os.path.join(self.directory, name) for name in names if name.endswith(".json"))


def _file_name(name: str) -> str:
    """Turn a node's name into a safe file name.

    >>> _file_name("gpu-07.site"), _file_name("../a b")
    ('gpu-07.site', '%2e.%2fa%20b')
    """
    return re.sub(r"^\.|[^A-Za-z0-9_.-]", lambda match: f"%{ord(match[0]):02x}", name)[:240]


def _is_old(path: str) -> bool:
    return home.ask(path, lambda: os.path.getmtime(path)) < time.time() - LIFETIME_SECONDS


def _read(path: str) -> BadNode | None:
    """Read a bad node's file, or return None if the entry has expired or cannot be used."""

    def read() -> bytes:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            return file.read(_MOST_BYTES)

    try:
        doc = json.loads(home.ask(path, read))
        if doc["version"] == VERSION:
            bad = records.read_record(BadNode, doc)
            return bad if bad.expires > time.time() else None
        problem = f"has version {doc['version']!r:.20}, and this autolaunch reads {VERSION}"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except records.MALFORMED:
        problem = "is damaged"
    with contextlib.suppress(OSError):
        if not _is_old(path):
            console.note(f"Ignoring {path}, which {problem}.")
    return None
