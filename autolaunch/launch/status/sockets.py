"""Both ends of a coordinator's status socket. A client sends one byte, and gets the job's record.

The sockets are abstract Unix sockets, which need no file system and vanish with their process.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import struct
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

PLAIN, WITH_STACKS = b"?", b"S"  # the whole of a question
MOST_CLIENTS = 16
_CLIENT_SECONDS = 15  # to ask and to read, with the time that stacks can take
_ACCEPT_SECONDS = 0.005  # between connections, so that a flood takes little of the coordinator's time
_REUSE_FACTOR = 20  # an answer is reused for this many times as long as it took to make
_REUSE_SECONDS = {PLAIN: (0.05, 1), WITH_STACKS: (0.5, 2)}  # the least and the most


def tag(kind: Literal["key", "name", "logs", "records"], value: str) -> str:
    """Return one part of a socket's name. The parts say which job it is, so that no other job is asked."""
    return f"{zlib.crc32(os.fsencode(f'{kind} {value}')):08x}"


def own_network() -> str:
    """Return a name that processes share if they see the same sockets, which containers on one host may not."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/net')}"
    return socket.gethostname()


class StatusServer:
    """Answers the job's owner, at a cost to the job that is bounded whatever the clients do."""

    def __init__(self, tags: Iterable[str], answer: Callable[[bool], Awaitable[bytes]]) -> None:
        """Listen under each of `tags`, and reply with what `answer` returns. It is told whether stacks are wanted."""
        self._loop = asyncio.get_running_loop()
        self._answer = answer
        self._answers: dict[bytes, asyncio.Task[bytes]] = {}
        self._clients: list[asyncio.Task[None]] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(f"\0{_socket_prefix()}{'/'.join(tags)}")
        self._listener.listen()
        self._accepting = self._loop.create_task(self._accept())

    async def close(self) -> None:
        tasks = [self._accepting, *self._clients, *self._answers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_ACCEPT_SECONDS)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # such as too many open files
                connection, _ = await self._loop.sock_accept(self._listener)
                if _is_same_user(connection):
                    self._admit(connection)
                else:
                    connection.close()
            await asyncio.sleep(_ACCEPT_SECONDS)

    def _admit(self, connection: socket.socket) -> None:
        if len(self._clients) >= MOST_CLIENTS:
            self._clients[0].cancel()  # the oldest, so that stuck clients lock no one out
        client = self._loop.create_task(self._serve(connection))
        timer = self._loop.call_later(_CLIENT_SECONDS, client.cancel)
        self._clients.append(client)

        def forget(_: object) -> None:
            timer.cancel()
            connection.close()
            self._clients.remove(client)

        client.add_done_callback(forget)

    async def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if (question := await self._loop.sock_recv(connection, 2)) in _REUSE_SECONDS:
                if question not in self._answers:
                    self._answers[question] = self._loop.create_task(self._make_answer(question))
                await self._loop.sock_sendall(connection, await asyncio.shield(self._answers[question]))

    async def _make_answer(self, question: bytes) -> bytes:
        began, (least, most) = self._loop.time(), _REUSE_SECONDS[question]
        try:
            return await self._answer(question == WITH_STACKS)
        finally:
            seconds = min(max(_REUSE_FACTOR * (self._loop.time() - began), least), most)
            self._loop.call_later(seconds, self._answers.pop, question)


def ask_coordinators(tag: str, stacks: bool, seconds: float) -> str:
    """Ask this machine's jobs that have `tag`. Return one line of JSON, with the keys of `transports.Answer`."""
    deadline = time.monotonic() + seconds
    answers, silent, asked = [], [], {}
    with contextlib.ExitStack() as stack:
        for name in _socket_names(tag):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            try:
                connection.connect(f"\0{name}")
                if _is_same_user(connection):  # anyone can take any name
                    connection.send(WITH_STACKS if stacks else PLAIN)
                    asked[name] = connection
            except BlockingIOError:
                silent += name.split("/")[2:]
            except OSError:
                pass  # it has just ended
        for name, connection in asked.items():
            try:
                answers.append(json.loads(_read_all(connection, deadline)))
            except (OSError, ValueError):
                if name in _socket_names(tag):
                    silent += name.split("/")[2:]
    return json.dumps({"network": own_network(), "records": answers, "silent": silent})


def _socket_names(tag: str) -> set[str]:
    with open("/proc/net/unix", errors="replace") as table:
        names = {line.rstrip("\n").partition(" @")[2] for line in table}
    return {name for name in names if name.startswith(_socket_prefix()) and tag in name.split("/")[2:]}


def _read_all(connection: socket.socket, deadline: float) -> bytes:
    data = b""
    while True:
        connection.settimeout(max(deadline - time.monotonic(), 0.05))
        chunk = connection.recv(1 << 20)
        if not chunk:
            return data
        data += chunk


def _socket_prefix() -> str:
    return f"autolaunch/{os.geteuid()}/"


def _is_same_user(connection: socket.socket) -> bool:
    _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())
