"""Acts once, as the script creates its first process group, and then puts torch back as it was.

It points torch at the job's store, turns on the flight recorder, and starts torch's own C++ server, through which the
agent reads that recorder. None of this can be done when torch is imported. The server's threads would disturb a script
that forks and never communicates, and a script may use the store's port for something else.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlparse

from . import agent_pipe, agent_variables

_PATIENCE_SECONDS = 10  # after which torch's own, slower retries take over
_OWN_NAMES = ("localhost", "127.0.0.1", "0.0.0.0")
_STORE_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant"),
    *("master_listen_fd", "use_libuv"),
)
_NCCL_ENTRIES = "2000"  # torch's own default, since it has had one
_GLOO_ENTRIES = "64"  # torch lists all of gloo's entries for every question, at 0.04 ms each


def arm(c10d: Any, on_first_group: Callable[[], None]) -> None:
    """Wrap the functions that connect to a store and that create a group, until init_process_group has been called."""
    store_type = sys.modules["torch"]._C._distributed_c10d.TCPStore
    connect, rendezvous, new_group = store_type.__init__, c10d.rendezvous, c10d._new_process_group_helper
    identity = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")

    def connect_to_jobs(store: Any, *args: Any, **kwargs: Any) -> None:
        """Make a TCPStore with the job's address a client of the job's store, for a script that uses it directly."""
        given = {**dict(zip(_STORE_PARAMETERS, args)), **kwargs}
        if given.get("master_listen_fd") is None and (
            host := _serve_if_jobs(given.get("host_name"), given.get("port"))
        ):
            args, kwargs = (), {**given, "host_name": host, "is_master": False}
        connect(store, *args, **kwargs)

    def rendezvous_once(url: str, *args: Any, **kwargs: Any) -> Any:
        stop_redirecting()
        return rendezvous(_redirected(url), *args, **kwargs)

    def stop_redirecting() -> None:
        _put_back(store_type, "__init__", connect_to_jobs, connect)
        _put_back(c10d, "rendezvous", rendezvous_once, rendezvous)

    def new_group_once(size: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        stop_redirecting()
        if _put_back(c10d, "_new_process_group_helper", new_group_once, new_group):
            on_first_group()
            name = ""
            if agent_variables.WATCH in os.environ and (str(rank), str(size)) == identity:
                with contextlib.suppress(Exception):  # the job goes on unwatched if torch's private parts have changed
                    name = _start_server(sys.modules["torch"])
            is_rocm = bool(getattr(sys.modules["torch"].version, "hip", None))
            agent_pipe.tell(agent_pipe.CreatesGroup(os.getpid(), is_rocm, _aborts_after_errors(), name))
        return new_group(size, rank, *args, **kwargs)

    store_type.__init__ = connect_to_jobs
    c10d.rendezvous, c10d._new_process_group_helper = rendezvous_once, new_group_once


def _aborts_after_errors() -> bool:
    """Tell whether torch's NCCL watchdog is set to end this process after an error, with its default delay."""

    def setting(name: str, default: str) -> str:
        return os.environ.get(f"TORCH_{name}", os.environ.get(name, default))

    is_default = setting("NCCL_BLOCKING_WAIT", "0") == "0" and not setting("NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "")
    return is_default and setting("NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3")


def _put_back(module: Any, name: str, wrapper: object, original: object) -> bool:
    """Restore a function, and return whether it was still wrapped. A library may have taken a copy of the wrapper."""
    is_wrapped = getattr(module, name) is wrapper
    if is_wrapped:
        setattr(module, name, original)
    return is_wrapped


def _redirected(url: str) -> str:
    """Return the url of the job's store if `url` means that store, and otherwise `url`."""
    parsed = urlparse(url)
    if parsed.scheme == "env":
        wanted = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    else:
        wanted = parsed.hostname, str(parsed.port) if parsed.scheme == "tcp" else None
    return "env://" + (f"?{parsed.query}" if parsed.query else "") if _serve_if_jobs(*wanted) else url


def _serve_if_jobs(wanted_host: object, wanted_port: object) -> str | None:
    """Have the job's store served if the script asks for its address, and return the host to dial.

    The script then connects as a client, as it does under torchrun. For any other address, this returns None.
    """
    if not (address := os.environ.get(agent_variables.STORE)):
        return None
    master_addr, port, host, side = address.split()
    names = [master_addr.lower(), host, *(_OWN_NAMES if side == "here" else ())]
    is_one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"  # there, the port is the same under any name
    is_jobs = str(wanted_port) == port and (is_one_node or str(wanted_host).lower() in names)
    if not (is_jobs and agent_pipe.tell(agent_pipe.NeedsStore())):
        return None
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR=host, MASTER_PORT=port)
    os.environ.setdefault("TORCHELASTIC_RESTART_COUNT", "0")  # torch 2.4 needs it then
    _await_listener(host, int(port))
    return host


def _await_listener(host: str, port: int) -> None:
    """Wait until the port is open, because torch pauses for half a second or more after a refused connection."""
    pause, deadline = 0.002, time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            return socket.create_connection((host, port), _PATIENCE_SECONDS).close()
        except ConnectionRefusedError:
            time.sleep(pause := min(2 * pause, 0.5))
        except OSError:
            return


def _start_server(torch: Any) -> str:
    """Turn the recorders on, start torch's server beside the agent's pipe, and return its socket's name."""
    native, pid = torch._C._distributed_c10d, os.getpid()
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    if size == "0":  # the user has turned the recorder off
        return ""
    if not size:
        if dump_gloo := getattr(native, "_dump_fr_trace_json", None):  # it came with the variable's new name
            os.environ["TORCH_FR_BUFFER_SIZE"] = _GLOO_ENTRIES
            try:
                dump_gloo(False, False)  # a recorder reads its size when it is first used
            finally:
                os.environ["TORCH_FR_BUFFER_SIZE"] = _NCCL_ENTRIES
        else:
            os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = _NCCL_ENTRIES
    directory, name = os.path.dirname(agent_pipe.PATH), f"torch-{pid}"
    fd = os.open(directory, os.O_RDONLY)
    try:
        with _without_line(name, os.path.join(directory, f"stderr-{pid}")):
            server = native._WorkerServer(f"/proc/self/fd/{fd}/{name}")  # a socket's path ends at 107 bytes
    finally:
        os.close(fd)
    # The server must never be destroyed: in a forked child, that would close the parent's socket and then hang.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))

    def refuse_questions() -> None:
        """Remove the socket, so that no question arrives while the process destroys torch's static objects."""
        with contextlib.suppress(OSError):
            if os.getpid() == pid:
                os.unlink(os.path.join(directory, name))

    atexit.register(refuse_questions)
    return name


@contextlib.contextmanager
def _without_line(word: str, scratch: str) -> Iterator[None]:
    """Drop the lines with `word` from standard error, since torch logs a warning as its server starts."""
    with open(scratch, "w+b") as file, open(os.dup(2), "wb") as stderr:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            file.seek(0)
            stderr.writelines(line for line in file if word.encode() not in line)
