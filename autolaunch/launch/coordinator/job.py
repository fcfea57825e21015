"""The logic of a job: it takes events and the time, and returns actions. It touches no socket and no process.

`JobLogic.will_restart` and `JobLogic.outcome` are the only places that decide those two things.
"""

from __future__ import annotations

import signal
from typing import NamedTuple

from autolaunch.errors import ClusterError
from autolaunch.launch import signals
from autolaunch.launch.coordinator import events
from autolaunch.launch.coordinator.attempt import Actions, Attempt, AttemptResult
from autolaunch.launch.coordinator.events import Action, Cue, Dismiss, Note, Order, Warn
from autolaunch.launch.outcome import Cause, Outcome
from autolaunch.launch.protocol import messages
from autolaunch.launch.protocol.connection import beat_seconds
from autolaunch.launch.settings import ABANDONED_SECONDS, Settings
from autolaunch.launch.states import AttemptState, JobState, StopReason, move

_KILL_SECONDS = 0.25  # for a SIGKILL to take effect


class NodeRules(NamedTuple):
    """What the job's logic needs to know of the way in which its nodes were started."""

    own_name: str
    fewest: int  # with fewer nodes, the first attempt is not worth preparing
    is_local: bool = False
    takes_replacements: bool = False
    under_slurm: bool = False


class JobLogic:
    def __init__(self, settings: Settings, rules: NodeRules) -> None:
        self._settings, self._rules = settings, rules
        self.state = JobState.GATHERING
        self._before_test = JobState.JUDGING
        self._nodes: dict[str, events.NodeJoined] = {}

        self.attempt: Attempt | None = None  # the one under way, which may be a rehearsal
        self.results: list[AttemptResult] = []  # of the training attempts that are over
        self.rehearsal_result: AttemptResult | None = None  # of the latest
        self.restarts = 0  # those that count against --max-restarts, which one to take in more nodes does not
        self._verdict = ""  # on the latest failure
        self.lost_workers_end = 0.0  # the time by which the workers of lost nodes are dead, so that no rank runs twice

        self._bursts = signals.Bursts()
        self._interrupts = 0  # presses of Ctrl-C
        self._signal: Outcome | None = None  # the first stop signal since the last restart
        self._signalled: dict[str, Outcome] = {}  # the nodes that got one, and are still there
        self.is_told_to_stop = False  # the whole job was, and not just some of its nodes
        self.got_save_signal = False  # which is one way to be told to stop
        self.forwarded_at: float | None = None  # when the workers last got SIGUSR1 or SIGUSR2 from outside

        self._error: Outcome | None = None  # one that no attempt explains
        self._final: Outcome | None = None

    @property
    def has_restart_left(self) -> bool:
        return self.restarts < self._settings.max_restarts

    @property
    def will_restart(self) -> bool:
        """Tell whether another attempt will follow the latest, as far as is known now."""
        return self._is_worth_restarting() and not (self.is_told_to_stop or self._error or self._final)

    def _is_worth_restarting(self) -> bool:
        if not (failed := self.failed_attempt()):
            return False
        state = self._before_test if self.state is JobState.TESTING else self.state
        if state is JobState.RESTARTING or failed.outcome.is_growth:
            return True
        # A nested launcher means that the command is wrong, and it would be wrong again.
        return self.has_restart_left and failed.stop_reason is not StopReason.NESTED_LAUNCHER

    def outcome(self) -> Outcome:
        """Decide how the job ends if it ends now."""
        if self._final:
            return self._final
        failure = failed.outcome if (failed := self.failed_attempt()) else None
        if failure and self._verdict:
            failure = failure._replace(text=f"{failure.text}\n{self._verdict}")
        if self._signal and self.is_told_to_stop:
            if not failure or failure.is_signal or failure.is_growth:
                return self._signal
            if self._is_worth_restarting():
                text = f"{self._signal.text}, so the job is not restarted after this failure:\n{failure.text}"
                return self._signal._replace(text=text)
        elif failure and self._error:
            cause = self._error if failure.is_growth else failure
            return cause._replace(text=f"{failure.text}\nCannot restart: {self._error.text}")
        return failure or self._error or Outcome(0)

    def failed_attempt(self) -> AttemptResult | None:
        """Return the latest training attempt if it has failed or been stopped, or is bound to be."""
        result = self.latest_result()
        return result if result and result.outcome.status else None

    def latest_result(self) -> AttemptResult | None:
        """Return what is known of the latest training attempt, which may still be under way."""
        if self.attempt and not self.attempt.is_rehearsal:
            return self._result_of(self.attempt)
        return self.results[-1] if self.results else None

    def _result_of(self, attempt: Attempt) -> AttemptResult:
        result, signalled = attempt.result(), self._signal
        # Slurm may signal a worker before its agent, and the worker's death is then no failure of its own.
        if signalled and (result.outcome.is_growth or result.outcome.status in (0, signalled.status)):
            return result._replace(outcome=signalled)
        return result

    def handle(self, event: events.Event, now: float) -> list[Action]:
        return [] if self.state is JobState.ENDED else list(self._handle(event, now))

    def _handle(self, event: events.Event, now: float) -> Actions:
        match event:
            case events.NodeJoined(node):
                self._nodes[node] = event
            case events.NodeAccepted(node):
                self._nodes[node] = self._nodes[node]._replace(is_newcomer=False)
            case events.NodeLeft(node):
                self._forget(node)
            case events.NodeLost():
                yield from self._on_loss(event, now)
            case events.SignalCame():
                yield from self._on_signal(event, now)
            case events.TimeIsShort(number):
                yield from self._on_short_time(number)
            case Cue.GATHERED:
                self.state = move(self.state, JobState.PLANNING)
            case events.BeginAttempt():
                yield from self._begin(event, now)
            case Cue.OUTPUT_WRITTEN:
                yield from self._put_attempt_away()
            case events.Judged(verdict):
                self._verdict = verdict
                yield from self._restart_or_end()
            case events.Finish(error, advice):
                yield from self._end(error, advice)
            case _ if self.attempt:
                yield from self.attempt.handle(event, now)

    def _begin(self, begin: events.BeginAttempt, now: float) -> Actions:
        if begin.rehearsal and begin.rehearsal.is_node_test:
            self._before_test, self.state = self.state, move(self.state, JobState.TESTING)
        else:
            self.state = move(self.state, JobState.REHEARSING if begin.rehearsal else JobState.TRAINING)
            self._verdict = ""
        here = {node for node, facts in self._nodes.items() if facts.is_here}
        self.attempt = Attempt(begin, self._settings, here, self._rules.own_name)
        for node in [node for node in self.attempt.nodes if not self._is_member(node)][:1]:
            yield from self.attempt.on_loss(events.NodeLost(node, "it went while the ranks were mapped"), now)

    def _put_attempt_away(self) -> Actions:
        assert self.attempt and self.attempt.state is AttemptState.ENDED
        result, self.attempt = self._result_of(self.attempt), None
        if self.state is JobState.TRAINING:
            self.state = move(self.state, JobState.JUDGING)
            self.results.append(result)
        elif self.state is JobState.TESTING:
            self.state, self.rehearsal_result = move(self.state, self._before_test), result
        else:
            self.state = move(self.state, JobState.PLANNING)
            self.rehearsal_result = result
            self.is_told_to_stop |= bool(self._signal)
        if self.is_told_to_stop:
            yield Order.INTERRUPT

    def _restart_or_end(self) -> Actions:
        if not self.will_restart:
            yield Order.INTERRUPT
            return
        failure = self.outcome()
        self.state = move(self.state, JobState.RESTARTING)
        # Nodes that were told to stop, as on preemption, leave the job.
        yield from (Dismiss(node, outcome) for node, outcome in self._signalled.items())
        self._signal, self._signalled = None, {}
        if not failure.is_growth:
            self.restarts += 1
            yield Warn(f"{failure.text}\nRestarting: {self.restarts} of {self._settings.max_restarts}.")

    def _end(self, error: Outcome | None, advice: str) -> Actions:
        self._error = self._error or error
        outcome = self.outcome()
        if advice and outcome.status:
            outcome = outcome._replace(text=f"{outcome.text}\n{advice}")
        elif advice:
            yield Warn(advice)
        self.state, self._final = move(self.state, JobState.ENDED), outcome

    def _is_member(self, node: str) -> bool:
        return node in self._nodes and not self._nodes[node].is_newcomer

    def _forget(self, node: str) -> None:
        self._nodes.pop(node, None)
        self._signalled.pop(node, None)
        self._see_if_all_are_signalled()

    def _see_if_all_are_signalled(self) -> None:
        self.is_told_to_stop |= 0 < len(self._signalled) == len(self._nodes)

    def _on_loss(self, lost: events.NodeLost, now: float) -> Actions:
        self._forget(lost.node)
        if self.attempt:
            if self.attempt.may_have_workers_on(lost.node) and self.state is not JobState.TESTING:
                # Its agent kills them once it misses us. Each side may notice a silence a heartbeat early or late.
                lag = 2 * beat_seconds(self._settings.heartbeat_timeout) * lost.was_silent
                self.lost_workers_end = max(self.lost_workers_end, now + lag + ABANDONED_SECONDS + _KILL_SECONDS)
            yield from self.attempt.on_loss(lost, now)
        elif self.state is JobState.PLANNING and sum(map(self._is_member, self._nodes)) < self._rules.fewest:
            text = f"lost node {lost.node}: {lost.reason}"
            self._error = self._error or Outcome(ClusterError.status, text, Cause("node", lost.reason, lost.node))
            yield Order.INTERRUPT
        else:  # after the first attempt, it is for the next plan to say whether enough are left
            yield Warn(f"lost node {lost.node}: {lost.reason}")

    def _on_signal(self, came: events.SignalCame, now: float) -> Actions:
        name, attempt = signal.Signals(came.number).name, self.attempt
        is_new = self._bursts.is_new(came.number, (came.node, came.receiver), now)
        has_workers = attempt and attempt.state not in (AttemptState.STARTING, AttemptState.ENDED)
        if signals.ends_job(came.number):
            yield from self._on_stop_signal(came.number, came.node, is_new, now)
        elif not is_new:
            return
        elif has_workers and came.number == signals.STACKS:
            yield Order.SHOW_STACKS
        elif attempt and has_workers and not attempt.is_rehearsal:
            self.forwarded_at = now
            yield Note(f"passing {name} on to every worker")
            yield attempt.to_all(messages.SignalWorkers(name))
        else:
            yield Warn(f"{name} came before the workers started, and was not passed on")

    def _on_short_time(self, number: int) -> Actions:
        """End the job before Slurm's time limit. Workers that are training get the signal, and time to save."""
        attempt, latest, name = self.attempt, self.latest_result(), signal.Signals(number).name
        has_finished = latest and not latest.outcome.status and (not attempt or attempt.state is AttemptState.ENDED)
        if self.is_told_to_stop or has_finished:
            return
        self._signal = Outcome.of_signal(number, "before the time limit")
        self.is_told_to_stop = self.got_save_signal = True
        if not attempt:
            yield Order.INTERRUPT
        elif attempt.is_rehearsal or attempt.state is AttemptState.STARTING:
            yield from attempt.on_stop_signal(number, self._signal, self._rules.under_slurm)
        else:
            yield from attempt.on_save_signal(name, self._signal)

    def _on_stop_signal(self, number: int, node: str | None, is_new: bool, now: float) -> Actions:
        name, attempt = signal.Signals(number).name, self.attempt
        everywhere = Outcome.of_signal(number)
        outcome = Outcome.of_signal(number, f"on {node}") if node else everywhere
        if node and self._may_leave(node):
            yield Warn(f"the {'spare ' * self._has_job_workers()}node {node} got {name}, and has left")
            yield Dismiss(node, outcome)
            if attempt and node in attempt.nodes:  # a node test cannot go on without it
                yield from attempt.on_loss(events.NodeLost(node, f"it got {name}"), now)
            return
        if not self._signal:
            self._signal = everywhere if self._rules.is_local else outcome
        elif node not in self._signalled:  # it is no one node's doing
            assert self._signal.cause
            self._signal = self._signal._replace(text=f"stopped by {self._signal.cause.text}")
        if node:
            self._signalled.setdefault(node, outcome)
            self._see_if_all_are_signalled()
        self.is_told_to_stop |= not (self._has_job_workers() and node) or self._nodes[node or ""].is_own
        self._interrupts += is_new and number == signal.SIGINT
        yield Order.STOP_BLOCKING
        if not attempt:
            yield Order.INTERRUPT
        elif self._interrupts > 1 and is_new and attempt.state is AttemptState.STOPPING:
            yield attempt.to_all(messages.KillWorkers())
        else:
            yield from attempt.on_stop_signal(number, self._signal, self._rules.under_slurm)

    def _has_job_workers(self) -> bool:
        """Tell whether an attempt is under way. For signals, a node test counts as the time between two."""
        return bool(self.attempt) and self.state is not JobState.TESTING

    def _may_leave(self, node: str) -> bool:
        """Tell whether the job can go on as it is without that node."""
        if self._nodes[node].is_own:
            return False
        if self._nodes[node].is_newcomer:
            return True
        if self.attempt and self._has_job_workers():
            return node not in self.attempt.nodes
        return self._rules.takes_replacements and bool(self.results) and not self._signal
