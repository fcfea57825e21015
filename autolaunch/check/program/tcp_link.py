"""A link between two workers, the measurements on it, and its plain TCP form."""

from __future__ import annotations

import contextlib
import math
import select
import socket
import time
from statistics import median_low
from typing import Protocol

# These are set by hand. benchmarks/check_lab.py shows what a change does on links of a known rate.
_FIRST_POWER = 16  # exchanges move 2**power bytes each way; smaller ones would time a busy host's scheduler
_EXCHANGES = 5  # aimed at in one window: few enough to be bound by rate, enough to have a median
_WARM_UP = 0.15  # of a window
_MOST_STALLED = 3  # typical over sustained rate; a link that pauses more than that between bursts is slow
_BATCHES = 16  # the most for one latency
_BOUNCES = 4  # per batch, so that a GPU waits for the host only once in a while
_STOP = 0
_TINY_POWER = 2  # one float
_MIDDLE = 4  # the bytes of a call of middle size take this many latencies, which is about where the ramp shows most
_MOST_RAMP = 10.0  # beyond this the hosts were busy


class PeerLink(Protocol):
    leads: bool  # true on one end, which decides how long a measurement goes on
    largest_power: int

    def exchange(self, size: int, word: int) -> int:
        """Move `size` bytes each way at once. Both ends get the leader's `word`, which is below 256."""

    def bounce(self, count: int, word: int) -> int:
        """Make `count` round trips with a tiny message. Both ends get the leader's `word`."""


def measure_latency_us(link: PeerLink, seconds: float) -> float:
    """Measure the one-way latency.

    It uses the fastest batch of round trips, because other work on the hosts can only add to the time.
    """
    deadline = time.perf_counter() + seconds
    times: list[float] = []
    going = 1
    while going != _STOP:
        start = time.perf_counter()
        going = link.bounce(_BOUNCES, int(len(times) < 2 or (start < deadline and len(times) < _BATCHES)))
        times.append(time.perf_counter() - start)
    return min(times[1:]) / (2 * _BOUNCES) * 1e6


def measure_gbit_s(link: PeerLink, seconds: float) -> tuple[float, float]:
    """Exchange data for `seconds`, and return the typical and the sustained rate in each direction."""
    begun = time.perf_counter()
    samples: list[tuple[int, float]] = []
    power = wanted = _FIRST_POWER
    byte_s = math.inf
    while power != _STOP:
        size, start = 1 << power, time.perf_counter()
        last = start + size / byte_s / 2 > begun + seconds
        following = link.exchange(size, _STOP if last else wanted)
        end = time.perf_counter()
        byte_s = size / (end - start)
        # The first moments fill buffers and spend a shaper's burst, at any speed. Growing gently survives that too.
        if end > begun + _WARM_UP * seconds or following == _STOP:
            samples.append((size, end - start))
        fitting = int(byte_s * seconds / _EXCHANGES).bit_length() - 1
        wanted = max(_FIRST_POWER, following - 1, min(fitting, following + 1, link.largest_power))
        power = following
    # The median byte's rate, which ignores stalls.
    unit = max(size for size, _ in samples) // 16
    typical = median_low(size / took for size, took in samples for _ in range(size // unit))
    sustained = sum(size for size, _ in samples) / sum(took for _, took in samples)
    return min(typical, _MOST_STALLED * sustained) * 8 / 1e9, sustained * 8 / 1e9


def measure_ramp(link: PeerLink, gbit_s: float, seconds: float) -> float:
    """Measure the link's ramp, which says how slowly it reaches its full rate as messages grow.

    The ramp is the time that a mid-sized exchange takes beyond its latency and its transfer, divided by the square root
    of the product of those two.
    """
    byte_s = gbit_s * 1e9 / 8
    latency = _usual_seconds(link, 1 << _TINY_POWER, seconds / 2)
    fitting = min(max(int(_MIDDLE * latency * byte_s).bit_length(), _TINY_POWER), link.largest_power)
    size = 1 << link.exchange(1 << _TINY_POWER, fitting)
    transfer = size / byte_s
    lost = _usual_seconds(link, size, seconds / 2) - latency - transfer
    return min(max(lost / math.sqrt(latency * transfer), 0), _MOST_RAMP)


def _usual_seconds(link: PeerLink, size: int, seconds: float) -> float:
    """Return the usual time of one exchange. The first is left out, since NCCL connects a protocol on first use."""
    deadline = time.perf_counter() + seconds
    times: list[float] = []
    going = 1
    while going != _STOP:
        start = time.perf_counter()
        going = link.exchange(size, int(len(times) < 2 or (start < deadline and len(times) < _BATCHES)))
        times.append(time.perf_counter() - start)
    return median_low(times[1:])


class TcpLink:
    largest_power = 28
    _BLOCK = 1 << 18  # stays in the CPU's cache

    def __init__(self, connection: socket.socket, leads: bool, timeout: float) -> None:
        self.leads = leads
        self._connection = connection
        self._timeout = timeout
        self._outgoing = memoryview(bytearray(self._BLOCK))
        self._incoming = memoryview(bytearray(self._BLOCK))

    def exchange(self, size: int, word: int) -> int:
        self._connection.setblocking(False)
        self._outgoing[0] = word
        poller = select.poll()
        unsent = unread = size
        while unsent or unread:
            poller.register(self._connection, (select.POLLOUT if unsent else 0) | (select.POLLIN if unread else 0))
            if not poller.poll(self._timeout * 1000):
                raise TimeoutError("timed out")
            with contextlib.suppress(BlockingIOError):
                unsent -= self._connection.send(self._outgoing[:unsent]) if unsent else 0
            with contextlib.suppress(BlockingIOError):
                count = self._receive(unread) if unread else 0
                if unread == size and not self.leads:
                    word = self._incoming[0]
                unread -= count
        return word

    def bounce(self, count: int, word: int) -> int:
        self._connection.settimeout(self._timeout)
        for _ in range(count):
            if self.leads:
                self._connection.sendall(bytes([word]))
            self._receive(1)
            if not self.leads:
                self._connection.sendall(self._incoming[:1])
        return self._incoming[0]

    def _receive(self, most: int) -> int:
        count = self._connection.recv_into(self._incoming[:most])
        if not count:
            raise ConnectionError("the connection was closed")
        return count
