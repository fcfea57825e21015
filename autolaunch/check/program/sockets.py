"""Small JSON messages over TCP, and a listener that admits only this job's workers."""

from __future__ import annotations

import contextlib
import hmac
import json
import selectors
import socket
import time
from typing import Any, Dict

Message = Dict[str, Any]

_HEADER_BYTES = 4
_MOST_BYTES = 4096  # the longest message is an error of a few hundred characters
_HELLO_SECONDS = 30.0  # for a new connection to show its token
_RETRY_SECONDS = 0.1


def send(connection: socket.socket, message: Message) -> None:
    body = json.dumps(message).encode()
    connection.sendall(len(body).to_bytes(_HEADER_BYTES, "big") + body)


def receive(connection: socket.socket) -> Message:
    inbox = Inbox(connection)
    while (message := inbox.read()) is None:
        pass
    return message


class Inbox:
    """Reads one message at a time and never beyond it, since raw data may follow."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._data = b""

    def read(self) -> Message | None:
        """Receive once; the message if that completed it. Raises OSError at the end of the stream, and on garbage."""
        part = self.connection.recv(self._missing())
        if not part:
            raise ConnectionError("the connection was closed")
        self._data += part
        if self._missing():
            return None
        body, self._data = self._data[_HEADER_BYTES:], b""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(body), dict):
                return message
        raise ConnectionError("received something that is not a message")

    def _missing(self) -> int:
        size = int.from_bytes(self._data[:_HEADER_BYTES], "big") if len(self._data) >= _HEADER_BYTES else 0
        if size > _MOST_BYTES:
            raise ConnectionError("received something that is not a message")
        return _HEADER_BYTES + size - len(self._data)


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket. An empty host means every interface, in both IP versions where there are both."""
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def connect(host: str, port: int, hello: Message, seconds: float, patient: bool = False) -> socket.socket:
    """Connect to a peer and send it `hello`. If `patient`, wait for the peer to start listening."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection((host, port), timeout=seconds)
        except ConnectionRefusedError:
            if not patient or time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            send(connection, hello)
            return connection


class Acceptor:
    """Accepts connections whose first message holds the token. Garbage and idle connections hold nothing up."""

    def __init__(self, listener: socket.socket, token: str) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._token = token.encode()
        self._selector = selectors.DefaultSelector()
        self._unproven: dict[Inbox, float] = {}  # and when each is dropped, oldest first
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def admit(self, deadline: float) -> tuple[socket.socket, Message]:
        """Return the next connection of this job with its first message, or raise TimeoutError at `deadline`."""
        while (now := time.monotonic()) < deadline:
            while self._unproven and next(iter(self._unproven.values())) < now:
                self._release(next(iter(self._unproven))).close()
            for key, _ in self._selector.select(min(deadline - now, _HELLO_SECONDS)):
                if key.data is None:
                    self._accept()
                elif hello := self._hear(key.data):
                    connection = self._release(key.data)
                    connection.setblocking(True)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return connection, hello
        raise TimeoutError("timed out")

    def close(self) -> None:
        for inbox in list(self._unproven):
            self._release(inbox).close()
        self._selector.close()
        self._listener.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        connection.setblocking(False)
        inbox = Inbox(connection)
        self._unproven[inbox] = time.monotonic() + _HELLO_SECONDS
        self._selector.register(connection, selectors.EVENT_READ, inbox)

    def _hear(self, inbox: Inbox) -> Message | None:
        with contextlib.suppress(OSError):
            hello = inbox.read()
            if hello is None or hmac.compare_digest(str(hello.get("token")).encode(errors="replace"), self._token):
                return hello
        self._release(inbox).close()
        return None

    def _release(self, inbox: Inbox) -> socket.socket:
        del self._unproven[inbox]
        self._selector.unregister(inbox.connection)
        return inbox.connection
