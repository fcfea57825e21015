"""Rank 0's side of the program: it gathers the workers, agrees on a backend, and runs rounds on them."""

from __future__ import annotations

import selectors
import time
from collections.abc import Callable, Sequence
from statistics import median_low

from autolaunch.check.inference import schedule
from autolaunch.check.inference.readings import Endpoint, PairReading
from autolaunch.check.inference.switches import ROUNDS_PER_DOUBLING
from autolaunch.check.plan import MeasurementPlan
from autolaunch.check.program import sockets
from autolaunch.check.program.faults import Faults
from autolaunch.check.program.sockets import Message
from autolaunch.check.program.worker import JOIN_SECONDS
from autolaunch.check.result import NEVER_JOINED, Backend, Failure

_BACKENDS: tuple[Backend, ...] = ("tcp", "gloo", "nccl")  # worst first
# The times and counts are set by hand. benchmarks/check_lab.py tries them on TCP and gloo; NCCL's is an estimate.
_PAIR_SECONDS: dict[Backend, float] = {"tcp": 3.0, "gloo": 4.0, "nccl": 30.0}  # until a pair has failed
_GRACE_SECONDS = 5.0  # for a worker to say that it timed out
_WINDOW_SECONDS = (0.02, 0.25)  # the shortest and the longest load of one round
_ORDER_SECONDS = 2e-5  # to send one order
_EXCUSED_TIMEOUTS = 5  # that do not count against the time budget
_SECOND_CHANCE_ROUNDS = 2  # at the end, for pairs that failed once
_ENOUGH_RAMPS = 3


class RoundRunner:
    """Has the workers carry out the rounds of a survey. It is the `Network` of a real check."""

    def __init__(self, plan: MeasurementPlan, on_progress: Callable[[float], None]) -> None:
        self._plan = plan
        self._on_progress = on_progress
        workers = [plan.kinds[kind].workers for kind in plan.kind_of]
        self._ends = [(node, local) for node, count in enumerate(workers) for local in range(count)]  # by rank
        self._ranks = {end: rank for rank, end in enumerate(self._ends)}
        self._inboxes: dict[Endpoint, sockets.Inbox] = {}
        self._addresses: dict[Endpoint, Message] = {}
        self._turn = 0
        self._timeout = JOIN_SECONDS
        self._start = time.monotonic()
        # Sized so that the longest survey fits, with half of each round spent on connecting.
        rounds = ROUNDS_PER_DOUBLING * schedule.doublings(len(workers)) + 20
        self._window = min(max(plan.seconds / rounds / 2, _WINDOW_SECONDS[0]), _WINDOW_SECONDS[1])
        self._lost_seconds = 0.0
        self._faults = Faults()
        self._retired: dict[Endpoint, str] = {}
        self._ramps: dict[bool, list[float]] = {True: [], False: []}  # by whether the two share a node

    def gather(self, acceptor: sockets.Acceptor) -> None:
        deadline = time.monotonic() + JOIN_SECONDS
        while len(self._inboxes) < len(self._ends):
            try:
                connection, hello = acceptor.admit(deadline)
            except TimeoutError:
                break
            self._inboxes[self._ends[hello["rank"]]] = sockets.Inbox(connection)
        acceptor.close()
        self._retired = {end: NEVER_JOINED for end in self._ends if end not in self._inboxes}

    def choose_backend(self) -> tuple[Backend, str]:
        """Return the best backend that the nodes have, and the reason if it is not NCCL.

        Only one worker on each node imports torch for this.
        """
        plan = self._plan
        orders = {(node, 0): {"gpus": plan.kinds[kind].gpus} for node, kind in enumerate(plan.kind_of)}
        answers = [answer for answer in self._ask_all("look", orders).values() if "backend" in answer]
        if sum(answer["backend"] == "nccl" for answer in answers) * 2 > len(answers):
            # Where NCCL is the rule, a node without it is a finding, and no reason to measure the wrong network.
            return "nccl", ""
        worst = min(answers, key=lambda answer: _BACKENDS.index(answer["backend"]), default=None)
        if worst is None:
            return "tcp", "no worker answered"
        everywhere = all(answer["backend"] == worst["backend"] for answer in answers)
        return worst["backend"], worst["reason"] + ("" if everywhere else " on some nodes")

    def prepare(self, backend: Backend, on_gpus: bool) -> None:
        """Dismiss the workers that are not needed, and start the clock."""
        for end in [end for end in self._inboxes if end[1] and not on_gpus]:
            self._inboxes.pop(end).connection.close()
        timeout = _PAIR_SECONDS[backend]
        self._addresses = self._ask_all(
            "prepare", {end: {"backend": backend, "timeout": timeout} for end in self._inboxes}
        )
        self._timeout = timeout
        self._start = time.monotonic()

    def spent(self) -> float:
        # Waiting for a dead NIC to time out must not use up the time that was meant for the healthy ones.
        excused = min(self._lost_seconds, _EXCUSED_TIMEOUTS * self._timeout)
        return (self.elapsed() - excused) / self._plan.seconds

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def measure(self, pairs: Sequence[tuple[Endpoint, Endpoint]]) -> list[PairReading]:
        start = self.elapsed()
        pairs = [(a, b) for a, b in pairs if a in self._inboxes and b in self._inboxes and self._faults.may_try(a, b)]
        orders = {}
        for a, b in pairs:
            for end, peer in ((a, b), (b, a)):
                orders[end] = {**self._addresses[peer], "peer": self._ranks[peer], "seconds": self._window / 4}
        # All pairs connect and take their latency before any of them loads the network.
        met = self._ask("meet", orders, self._timeout)
        ready = [pair for pair in pairs if not _error(pair, met)]
        loaded = self._ask("load", {end: {"seconds": self._window} for pair in ready for end in pair}, self._timeout)
        errors = {pair: _error(pair, met) or _error(pair, loaded) for pair in pairs}
        for end, reason in self._faults.record(errors).items():
            self._retire(end, reason)
        if any(errors.values()):
            self._lost_seconds += self.elapsed() - start
        self._on_progress(self.spent())
        flows = []
        for a, b in (pair for pair in pairs if not errors[pair]):
            # The slower view, because the end that sends into a slow link is done once the kernel has its data.
            rates = map(min, loaded[a]["gbit_s"], loaded[b]["gbit_s"])
            flows.append(PairReading(a, b, min(met[a]["latency_us"], met[b]["latency_us"]), *rates))
        self._take_ramps(flows)
        return flows

    def ramp(self, in_node: bool) -> float | None:
        return median_low(self._ramps[in_node]) if self._ramps[in_node] else None

    def _take_ramps(self, flows: Sequence[PairReading]) -> None:
        """Time calls of middle size on pairs whose rate is known, until there are enough for a median."""
        wanted = [flow for flow in flows if len(self._ramps[flow.a[0] == flow.b[0]]) < _ENOUGH_RAMPS]
        orders = {
            end: {"gbit_s": flow.gbit_s, "seconds": self._window / 2} for flow in wanted for end in (flow.a, flow.b)
        }
        answers = self._ask("ramp", orders, self._timeout)
        for a, b, *_ in wanted:
            if not _error((a, b), answers):
                self._ramps[a[0] == b[0]].append(min(answers[a]["ramp"], answers[b]["ramp"]))

    def failures(self) -> list[Failure]:
        """Return the workers that were given up, and the pairs that fail again when they get a second chance."""
        for _ in range(_SECOND_CHANCE_ROUNDS):
            if pairs := self._faults.unconfirmed(self._retired):
                self.measure(pairs)
        retired = [Failure(*end, reason, None) for end, reason in sorted(self._retired.items())]
        return retired + self._faults.confirmed(self._retired)

    def dismiss(self) -> None:
        while self._inboxes:
            self._inboxes.popitem()[1].connection.close()

    def _retire(self, end: Endpoint, reason: str) -> None:
        if inbox := self._inboxes.pop(end, None):
            inbox.connection.close()
            self._retired[end] = reason

    def _ask_all(self, step: str, orders: dict[Endpoint, Message]) -> dict[Endpoint, Message]:
        """Have the workers do a step that they cannot go on without, and give up those that fail in it."""
        answers = self._ask(step, {end: order for end, order in orders.items() if end in self._inboxes}, JOIN_SECONDS)
        for end, answer in answers.items():
            if "error" in answer:
                self._retire(end, answer["error"])
        return answers

    def _ask(self, step: str, orders: dict[Endpoint, Message], seconds: float) -> dict[Endpoint, Message]:
        """Give each worker its order and wait for all answers. One that stays silent or hangs up is retired."""
        self._turn += 1
        limit = seconds + self._window + 1
        # Loads must overlap, so the workers that hear first wait for the last.
        together = time.monotonic() + _ORDER_SECONDS * len(orders)
        answers: dict[Endpoint, Message] = {}
        with selectors.DefaultSelector() as waiting:
            for end, order in orders.items():
                connection = self._inboxes[end].connection
                waiting.register(connection, selectors.EVENT_READ, end)
                delay = max(0.0, together - time.monotonic())
                try:
                    sockets.send(
                        connection, {**order, "step": step, "turn": self._turn, "limit": limit, "delay": delay}
                    )
                except OSError:
                    continue  # reading will fail too
            deadline = together + limit + _GRACE_SECONDS
            while waiting.get_map() and (ready := waiting.select(deadline - time.monotonic())):
                for key, _ in ready:
                    try:
                        answer = self._inboxes[key.data].read()
                    except OSError:
                        waiting.unregister(key.fileobj)
                        continue
                    if answer is not None:
                        answers[key.data] = answer
                        waiting.unregister(key.fileobj)
        for end in orders.keys() - answers.keys():
            answers[end] = {"error": "its worker stopped answering"}
            self._retire(end, answers[end]["error"])
        return answers


def _error(pair: tuple[Endpoint, Endpoint], answers: dict[Endpoint, Message]) -> str:
    # The longer one, since the other end has often just timed out.
    return max((str(answers[end].get("error", "")) for end in pair), key=len)
