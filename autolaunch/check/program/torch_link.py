"""Links through torch.distributed. Importing this module imports torch.

Each pair is a process group of its own, so a dead NIC fails its own pairs and nothing waits for a world-wide group.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from autolaunch.check.program import sockets

_KEPT_GROUPS = 4  # with other nodes; a NCCL communicator takes long to build, and holds GPU memory
_ABORT_SECONDS = 2.0  # to wait for an abort; less than rank 0's grace for an answer
_FLOAT_BYTES = 4


def why_not_nccl(local_rank: int) -> str:
    """Return the reason why NCCL cannot run on this worker's GPU, or an empty string if it can."""
    if not dist.is_nccl_available():
        return f"torch {torch.__version__} was built without NCCL"
    return "" if local_rank < torch.cuda.device_count() and torch.cuda.is_available() else "torch cannot use the GPUs"


def has_gloo() -> bool:
    return bool(dist.is_available() and dist.is_gloo_available())


class TorchLink:
    def __init__(self, group: Any, buffer: Any, leads: bool) -> None:
        self.leads = leads
        self.largest_power: int = (len(buffer) * _FLOAT_BYTES).bit_length() - 1
        self._group = group
        self._buffer = buffer

    def exchange(self, size: int, word: int) -> int:
        # An all-reduce of two moves the tensor's size in each direction, and its sum carries the word.
        self._buffer[:1].fill_(word if self.leads else 0)
        self._group.allreduce([self._buffer[: size // _FLOAT_BYTES]]).wait()
        return int(self._buffer[0].item())

    def bounce(self, count: int, word: int) -> int:
        message = self._buffer[:1].fill_(word)
        options = dist.BroadcastOptions()
        for turn in range(2 * count):
            options.rootRank = turn % 2
            self._group.broadcast([message], options).wait()
        return int(message.item())


class TorchLinks:
    """Builds and keeps this worker's process groups."""

    def __init__(self, backend: str, local_rank: int, address: str, timeout: float) -> None:
        if backend == "nccl":
            # A failed pair must end its communicator, not the process that would report it.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
            os.environ["TORCH_NCCL_ENABLE_MONITORING"] = os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
            # Or else the watchdog sleeps for a minute before it ends a communicator that timed out.
            os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
            # NVLink between nodes would hide the NICs, and the probe reads NVLink domains exactly.
            os.environ.setdefault("NCCL_MNNVL_ENABLE", "0")
        torch.set_num_threads(1)
        self._device = torch.device("cuda", local_rank) if backend == "nccl" else torch.device("cpu")
        self._timeout = timedelta(seconds=timeout)
        self._buffer = torch.zeros(1 << (26 if backend == "nccl" else 23), dtype=torch.float32, device=self._device)
        listener = sockets.listen(address, 0)
        port = listener.getsockname()[1]
        # Before torch 2.8, the libuv server cannot take over a socket.
        self._store = dist.TCPStore(
            address, port, None, True, self._timeout, False, master_listen_fd=listener.detach(), use_libuv=False
        )
        self._same_node: set[int] = set()
        self._aborted: list[Any] = []  # never freed: the destructor waits for the watchdog, holding the GIL
        self._groups: dict[int, tuple[str, Any]] = {}  # name and group by peer, least recently used first

    def open(self, connection: socket.socket, peer: int, leads: bool) -> TorchLink:
        """Agree with `peer` over `connection` on a group that both still have, or else on a new one."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # per thread
        name, group = self._groups.get(peer, (None, None))
        # Keys lie under a name that cannot be guessed, so nobody else who reaches the store affects the group.
        mine = {"kept": name, "fresh": os.urandom(16).hex(), "port": self._store.port}
        sockets.send(connection, mine)
        theirs = sockets.receive(connection)
        if name is None or theirs["kept"] != name:
            self.forget(peer)
            name = (mine if leads else theirs)["fresh"]
            store = self._store
            if not leads:
                store = dist.TCPStore(connection.getpeername()[0], theirs["port"], None, False, self._timeout)
            group = self._build(dist.PrefixStore(name, store), 0 if leads else 1)
        self._groups.pop(peer, None)
        self._groups[peer] = (name, group)
        # NCCL's proxy thread outlasts an abort while a peer on its node is connected, so those groups all stay.
        if connection.getpeername()[0] == connection.getsockname()[0]:
            self._same_node.add(peer)
        for oldest in [other for other in self._groups if other not in self._same_node][:-_KEPT_GROUPS]:
            self.forget(oldest)
        link = TorchLink(group, self._buffer, leads)
        # NCCL connects each algorithm and protocol on first use, which must not fall into a measurement.
        for power in (14, 22) if self._device.type == "cuda" else ():
            link.exchange(1 << power, 0)
        return link

    def _build(self, store: Any, rank: int) -> Any:
        if self._device.type != "cuda":
            return dist.ProcessGroupGloo(store, rank, 2, self._timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        return dist.ProcessGroupNCCL(store, rank, 2, options)

    def forget(self, peer: int) -> None:
        _, group = self._groups.pop(peer, (None, None))
        if group is not None and self._device.type == "cuda":
            self._aborted.append(group)
            # An abort can block, and a worker that then misses rank 0's next order would be blamed.
            aborting = threading.Thread(target=_abort, args=(group,), daemon=True)
            aborting.start()
            aborting.join(_ABORT_SECONDS)


def _abort(group: Any) -> None:
    # An orderly shutdown would wait for the peer. Where torch has no `abort`, its `_shutdown` aborts.
    with contextlib.suppress(RuntimeError):
        (group.abort if hasattr(group, "abort") else group._shutdown)()
