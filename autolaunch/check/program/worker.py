"""The part of the program that runs on every worker: on rank 0's orders, it measures against one peer at a time."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from autolaunch.check.program import sockets
from autolaunch.check.program.sockets import Message
from autolaunch.check.program.tcp_link import PeerLink, TcpLink, measure_gbit_s, measure_latency_us, measure_ramp

if TYPE_CHECKING:
    from autolaunch.check.program.torch_link import TorchLinks

JOIN_SECONDS = 600.0  # the first import of torch from a shared file system can take minutes
_LONGEST_ERROR = 300
_OF_THE_NETWORK = (ConnectionError, TimeoutError, socket.timeout)  # the last two are one from Python 3.10 on


class MeasuringWorker:
    def __init__(self, control: socket.socket, token: str, rank: int, local_rank: int) -> None:
        self._control = control
        self._token = token
        self._rank = rank
        self._local_rank = local_rank
        self._address: str = control.getsockname()[0]
        self._acceptor: sockets.Acceptor | None = None
        self._torch_links: TorchLinks | None = None
        self._timeout = JOIN_SECONDS
        self._peer = rank
        self._connection: socket.socket | None = None
        self._link: PeerLink | None = None

    def serve(self) -> None:
        """Answer rank 0 until it hangs up."""
        steps = {
            "look": self._look,
            "prepare": self._prepare,
            "meet": self._meet,
            "load": self._load,
            "ramp": self._ramp,
        }
        self._control.settimeout(None)
        with contextlib.suppress(OSError):
            while True:
                order = sockets.receive(self._control)
                answer = _attempt(steps[order["step"]], order)
                sockets.send(self._control, answer)
                if "error" in answer and self._torch_links:
                    self._torch_links.forget(self._peer)

    def _look(self, order: Message) -> Message:
        """Report the best backend that this worker has, and why it has no better one."""
        try:
            from autolaunch.check.program import torch_link
        except ModuleNotFoundError as error:
            return {
                "backend": "tcp",
                "reason": "torch is not installed" if error.name == "torch" else describe_error(error),
            }
        except Exception as error:
            return {"backend": "tcp", "reason": f"torch does not load ({describe_error(error)})"}
        if not torch_link.has_gloo():
            return {"backend": "tcp", "reason": "torch was built without torch.distributed"}
        reason = torch_link.why_not_nccl(self._local_rank) if order["gpus"] else "there are no GPUs"
        return {"backend": "gloo" if reason else "nccl", "reason": reason}

    def _prepare(self, order: Message) -> Message:
        self._timeout = order["timeout"]
        self._acceptor = sockets.Acceptor(sockets.listen(self._address, 0), self._token)
        if order["backend"] != "tcp":
            from autolaunch.check.program.torch_link import TorchLinks

            self._torch_links = TorchLinks(order["backend"], self._local_rank, self._address, self._timeout)
        return {"host": self._address, "port": self._acceptor.port}

    def _meet(self, order: Message) -> Message:
        if self._connection:
            self._connection.close()
        self._peer = order["peer"]
        leads = self._rank < self._peer
        hello = {"token": self._token, "turn": order["turn"]}
        if leads:
            connection = self._admit(order["turn"])
        else:
            connection = sockets.connect(order["host"], order["port"], hello, self._timeout)
        connection.settimeout(self._timeout)
        self._connection = connection
        if self._torch_links:
            self._link = self._torch_links.open(connection, self._peer, leads)
        else:
            self._link = TcpLink(connection, leads, self._timeout)
        return {"latency_us": measure_latency_us(self._link, order["seconds"])}

    def _admit(self, turn: int) -> socket.socket:
        assert self._acceptor
        deadline = time.monotonic() + self._timeout
        while True:
            connection, hello = self._acceptor.admit(deadline)
            if hello.get("turn") == turn:
                return connection
            connection.close()  # a peer that came too late for an earlier round

    def _load(self, order: Message) -> Message:
        assert self._link
        time.sleep(order["delay"])
        return {"gbit_s": measure_gbit_s(self._link, order["seconds"])}

    def _ramp(self, order: Message) -> Message:
        assert self._link
        time.sleep(order["delay"])
        return {"ramp": measure_ramp(self._link, order["gbit_s"], order["seconds"])}


def _attempt(step: Callable[[Message], Message], order: Message) -> Message:
    """Run a step in a thread that can be abandoned: a call into a broken driver may never return."""
    answers: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def run() -> None:
        try:
            answers.put(step(order))
        except Exception as error:
            answers.put({"error": describe_error(error)})

    threading.Thread(target=run, daemon=True).start()
    try:
        return answers.get(timeout=order["limit"])
    except queue.Empty:
        return {"error": "timed out"}


def describe_error(error: Exception) -> str:
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    # The class tells a fault of the program from one of the network, unless it is one of these.
    if not isinstance(error, _OF_THE_NETWORK) and type(error) not in (OSError, RuntimeError):
        text = ": ".join(filter(None, [type(error).__name__, text]))
    return (" ".join(text.split()) or type(error).__name__)[:_LONGEST_ERROR]
