"""The logic of one attempt: when its workers are stopped, and what its cause is. It touches no socket and no clock."""

from __future__ import annotations

import signal
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from autolaunch.errors import ClusterError, InputError
from autolaunch.formats.mapping import Worker
from autolaunch.launch.coordinator import events
from autolaunch.launch.coordinator.events import Action, AskNodes, Cue, Order, Send, SetTimer, Timer, Warn
from autolaunch.launch.diagnosis.questions import STATES_SECONDS
from autolaunch.launch.diagnosis.root_cause import Loss, find_cause, is_cause, was_killed_from_outside
from autolaunch.launch.diagnosis.stacks import describe_stacks
from autolaunch.launch.outcome import Cause, Outcome, outcome_of
from autolaunch.launch.processes import describe_exit
from autolaunch.launch.protocol import messages
from autolaunch.launch.protocol.messages import Exited, Message, RankState
from autolaunch.launch.settings import Settings
from autolaunch.launch.states import STOP_REASONS, AttemptState, StopReason, move
from autolaunch.phrases import whereabouts

Actions = Iterator[Action]
Ticks = Mapping[int, Sequence[messages.Tick]]  # by rank
CULPRIT_SECONDS = 10  # how long the rank that its peers lost may take to fail by itself
_NESTING_SECONDS = 60  # from the start; a launcher that comes later is a side job of one that is training
_UNKILLABLE_SECONDS = 300  # freeing a terabyte of pinned memory can take minutes
_SAVE_POLL_SECONDS = 0.5
_LAST_STEP_SECONDS = 1  # for the peers of a rank that was about to write to finish the step that it has finished
_CLEAN_UP_SECONDS = 2  # before Slurm's SIGKILL, which would leave our files on every node


class AttemptResult(NamedTuple):
    outcome: Outcome
    workers: Sequence[Worker]
    stop_reason: StopReason | None = None
    exits: Mapping[int, Exited] = {}
    log_directories: Mapping[str, str] = {}  # by node
    losses: Sequence[Loss] = ()
    seconds: float = 0  # for which its workers ran
    # Of a rehearsal:
    results: Mapping[int, Any] = {}
    loaded: bool = False  # whether any rank has imported torch
    ticks: Mapping[int, Sequence[messages.Tick]] = {}
    prevented: messages.AboutToWrite | None = None  # the change to a file that ended it

    @property
    def timed_out(self) -> bool:
        return self.stop_reason is StopReason.REHEARSAL_TIMED_OUT


class Attempt:
    def __init__(self, begin: events.BeginAttempt, settings: Settings, here: Collection[str], own_name: str) -> None:
        """Begin an attempt. `here` are the nodes on the coordinator's machine, whose name is `own_name`."""
        self.workers, self._limits, self._settings = begin.workers, begin.rehearsal, settings
        self._is_node_test = bool(begin.rehearsal and begin.rehearsal.is_node_test)
        self.state = AttemptState.STARTING
        self.stop_reason: StopReason | None = None
        self._stated_outcome: Outcome | None = None  # where the reason for stopping is itself the cause
        self._was_signalled = False
        self._started_at = self._latest = 0.0  # the latter is the time of the latest event

        self.nodes = dict.fromkeys(worker.node for worker in self.workers)  # those that are not lost
        self.unfinished = dict(self.nodes)
        self._remote = self.nodes.keys() - here
        self._own_name = next((node for node in self.nodes if node in here), own_name)
        self._losses: list[Loss] = []
        self._log_directories: dict[str, str] = {}

        self.exits: dict[int, Exited] = {}
        self._clock_offsets: dict[str, float] = {}
        self._dying: set[int] = set()  # ranks that have failed and have not exited
        self._running_at_stop: dict[int, RankState] = {}
        self._heard: set[str] = set()  # the kinds of worker event that count only once
        self._nesting: dict[str, int] = {}  # by node, the first rank that started a launcher

        self._settled: set[int] = set()  # ranks of a rehearsal that are done or have exited
        self._results: dict[int, Any] = {}
        self.ticks: dict[int, list[messages.Tick]] = {}
        self._prevented: messages.AboutToWrite | None = None

    @property
    def is_rehearsal(self) -> bool:
        return self._limits is not None

    def result(self) -> AttemptResult:
        """Sum up the attempt so far. The outcome's status is 0 unless the attempt is bound to fail."""
        return AttemptResult(
            self._stated_outcome or self._outcome_from_evidence(),
            self.workers,
            self.stop_reason,
            self.exits,
            self._log_directories,
            self._losses,
            self._latest - self._started_at,
            self._results,
            "loaded" in self._heard,
            self.ticks,
            self._prevented,
        )

    def _outcome_from_evidence(self) -> Outcome:
        if not (self._losses or any(e.status and (not e.stopped or self._dying) for e in self.exits.values())):
            return Outcome(0)
        losses, running = self._losses, self._running_at_stop
        # If every other machine fell silent at once, it is this one that was cut off.
        if len(self._remote) > 1 and self._remote == {loss.node for loss in losses if loss.was_silent}:
            reason = f"it runs the coordinator, and was cut off from all {len(self._remote)} other nodes at once"
            losses = [Loss(self._own_name, reason, losses[0].began)]
        outcome = find_cause(self.workers, self.exits, losses, self._settings.own_gpu, running)
        if running and not (outcome.cause and outcome.cause.ranks) and not any(map(is_cause, self.exits.values())):
            name_odd = not any(state.uses_nccl for state in running.values())
            stacks = describe_stacks({rank: state.stack for rank, state in running.items()}, self.workers, name_odd)[0]
            return outcome._replace(text=f"{outcome.text}\nStill running then: {stacks}")
        return outcome

    def handle(self, event: events.Event, now: float) -> Actions:
        if self.state is AttemptState.ENDED:
            return
        self._latest = now
        match event:
            case Cue.WORKERS_STARTED:
                self.state, self._started_at = move(self.state, AttemptState.RUNNING), now
                if self._limits:
                    yield SetTimer(Timer.LIMIT, self._limits.seconds)
                if self._limits and self._limits.load_seconds is not None:
                    yield SetTimer(Timer.LOAD, self._limits.load_seconds)
            case events.Reported(node, message) if node in self.unfinished and self.state is not AttemptState.STARTING:
                yield from self._on_report(node, message, now)
            case Timer.CULPRIT if self.state is AttemptState.AWAITING_CULPRIT:
                question = messages.ReadStates(may_signal=True, calls=True)
                yield AskNodes(tuple(self.unfinished), question, messages.States, STATES_SECONDS)
            case events.Answered(messages.ReadStates(), answers) if self.state is AttemptState.AWAITING_CULPRIT:
                self._running_at_stop = self.states_in(answers)
                yield from self._stop(StopReason.PEER_LOST)
            case events.Hung(outcome):
                why = f"the job made no progress for {self._settings.hang_timeout or 0:g} s; stopping it"
                yield from self._stop(StopReason.HUNG, why, outcome)
            case events.Finding(text) if self.state is AttemptState.RUNNING:
                yield from self._announce(text)
            case events.CanGrow(news) if not self.exits:
                yield from self._stop(StopReason.GROWTH, news, Outcome(128 + signal.SIGTERM, news, Cause("join", news)))
            case events.SlurmAnswered(grace, kill_seconds):
                yield from self._announce(f"got SIGTERM; {grace}")
                if kill_seconds is not None:
                    yield SetTimer(Timer.SLURM_KILL, kill_seconds - _CLEAN_UP_SECONDS)
            case Timer.KILLED:
                yield SetTimer(Timer.UNKILLABLE, _UNKILLABLE_SECONDS)
            case Timer.UNKILLABLE:
                stuck = {w.node: w.rank for w in self.workers if w.rank not in self.exits and w.node in self.unfinished}
                for node, rank in stuck.items():
                    why = f"rank {rank} is stuck in the kernel, and has outlived SIGKILL by {_UNKILLABLE_SECONDS} s"
                    yield events.GiveUp(node, why)
            case Timer.SLURM_KILL:
                yield Order.REMOVE_FILES
                yield self.to_all(messages.RemoveFiles())
            case _ if self.is_rehearsal:
                yield from self._on_rehearsal_event(event)

    def _on_rehearsal_event(self, event: events.Event) -> Actions:
        match event:
            case Cue.SEEN_ENOUGH | Timer.LAST_STEP:
                yield from self._stop(StopReason.REHEARSAL_DONE)
            case Timer.LIMIT | Timer.LOAD if event is Timer.LIMIT or "loaded" not in self._heard:
                yield from self._stop(StopReason.REHEARSAL_TIMED_OUT)
            case Timer.SAVE:
                yield self._freeze()
            case events.Answered(messages.Freeze(), answers) if saves := [p for one in answers for p in one.saves]:
                yield self.to_all(messages.Thaw())  # on every node, since a save may need collectives
                yield SetTimer(Timer.SAVE, _SAVE_POLL_SECONDS)
                if self._is_first("save"):
                    yield Warn(f"waiting for the script to finish writing {saves[0]}")
            case events.Answered(messages.Freeze()) | Timer.GRACE:
                yield self.to_all(messages.KillWorkers())

    def _stop(
        self, reason: StopReason, why: str = "", outcome: Outcome | None = None, number: int = signal.SIGTERM
    ) -> Actions:
        """Stop the workers, unless the attempt's state makes this reason too late. `why` is told to the user."""
        if reason not in STOP_REASONS[self.state]:
            return
        self.stop_reason, self._stated_outcome = reason, outcome
        if self.state is AttemptState.STARTING:
            self.state = move(self.state, AttemptState.ENDED)
            return
        self.state = move(self.state, AttemptState.STOPPING)
        if self.is_rehearsal:
            yield self._freeze()
        else:
            yield self.to_all(messages.StopWorkers(signal.Signals(number).name, reason is StopReason.SIGNAL))
            yield SetTimer(Timer.KILLED, self._settings.shutdown_timeout)
        yield from self._announce(why)

    def _freeze(self) -> Action:
        """Freeze all of a rehearsal's workers before any is killed, so that none runs its `finally` blocks."""
        return AskNodes(tuple(self.unfinished), messages.Freeze(), messages.Frozen, None)

    def on_stop_signal(self, number: int, outcome: Outcome, under_slurm: bool) -> Actions:
        if self._was_signalled or self.state is AttemptState.ENDED:  # each of thousands of agents reports it
            return
        self._was_signalled = True
        name, timeout, why = signal.Signals(number).name, self._settings.shutdown_timeout, ""
        if self.state is AttemptState.STARTING:
            pass
        elif self.is_rehearsal:
            yield SetTimer(Timer.GRACE, timeout)
        elif self.state is AttemptState.STOPPING:  # their time runs already
            yield self.to_all(messages.StopWorkers(name, True))
            yield from self._announce(f"got {name} while the workers were being stopped")
        elif number == signal.SIGTERM and under_slurm:
            yield Order.ASK_SLURM
        else:
            why = f"got {name}; workers have {timeout:g} s to exit."
            why += " Press Ctrl-C again to kill them now." * (number == signal.SIGINT)
        yield from self._stop(StopReason.SIGNAL, why, outcome, number)

    def on_save_signal(self, name: str, outcome: Outcome) -> Actions:
        """Signal the workers, and wait for them. Whatever one exits with, the others go on saving."""
        if self.state is AttemptState.RUNNING:
            self.stop_reason, self._stated_outcome = StopReason.SIGNAL, outcome
            self.state = move(self.state, AttemptState.STOPPING)
            yield events.Note(f"The time limit is near, so every worker gets {name}.")
            yield self.to_all(messages.SignalWorkers(name, is_last=True))

    def on_loss(self, lost: events.NodeLost, now: float) -> Actions:
        node = lost.node
        self.nodes.pop(node, None)
        exits = [self.exits.get(worker.rank) for worker in self.workers if worker.node == node]
        if self.state is AttemptState.STARTING and exits:
            text = f"lost node {node} before its workers started: {lost.reason}"
            outcome = Outcome(ClusterError.status, text, Cause("node", lost.reason, node))
            yield from self._stop(StopReason.NODE_LOST, outcome=outcome)
        elif self.may_have_workers_on(node) and any(not ended or was_killed_from_outside(ended) for ended in exits):
            self._losses.append(Loss(node, lost.reason, now, lost.was_silent))
            del self.unfinished[node]
            yield from self._stop(StopReason.NODE_LOST, f"lost node {node}; stopping the other workers")
        else:
            yield Warn(f"lost node {node}, which had no worker running: {lost.reason}")
        yield from self._finish(node)

    def may_have_workers_on(self, node: str) -> bool:
        return node in self.unfinished and self.state not in (AttemptState.STARTING, AttemptState.ENDED)

    def _finish(self, node: str) -> Actions:
        self.unfinished.pop(node, None)
        if not self.unfinished and self.state is not AttemptState.ENDED:
            self.state = move(self.state, AttemptState.ENDED)
            yield Send(tuple(self.nodes), messages.EndAttempt())

    def _on_report(self, node: str, message: Message, now: float) -> Actions:
        if (rank := getattr(message, "rank", None)) is not None and self.workers[rank].node != node:
            raise ValueError(f"rank {rank} is not on {node}")
        match message:
            case Exited(rank) if rank not in self.exits:
                yield from self._on_exit(message, now)
            case messages.WorkerEvent():
                yield from self._on_worker_event(message)
            case messages.Nested():
                yield from self._on_nested(message, now)
            case messages.Tick(rank):
                self.ticks.setdefault(rank, []).append(message)
            case messages.AboutToWrite(rank) if not self._prevented:
                self._prevented = message
                yield SetTimer(Timer.LAST_STEP, _LAST_STEP_SECONDS)
                yield from self._settle(rank)
            case messages.AboutToWrite(rank):
                yield from self._settle(rank)
            case messages.Result(rank, value):
                self._results[rank] = value
            case messages.CannotStart(error):
                cause = Cause("node", error.message, node, could_not_start=True)
                yield from self._stop(StopReason.CANNOT_START, outcome=Outcome(error.status, str(error.error()), cause))
            case messages.Finished(log_directory):
                if log_directory:
                    self._log_directories[node] = log_directory
                yield from self._finish(node)

    def _on_exit(self, ended: Exited, now: float) -> Actions:
        rank = ended.rank
        # Nodes' clocks differ. One offset for each keeps the order of its own events exact.
        offset = self._clock_offsets.setdefault(self.workers[rank].node, now - ended.now)
        if rank in self._dying and not ended.status:  # its handler of our SIGTERM must not undo its exception
            ended = ended._replace(status=1, raised=True)
        self.exits[rank] = ended._replace(began=ended.began + offset)
        who = whereabouts(self.workers[rank])
        if self._is_node_test:  # a node whose test crashes must not end the others'
            yield from self._settle(rank)
        elif is_cause(ended):
            why = f"{who} {describe_exit(ended.status)}; stopping the other workers"
            yield from self._stop(StopReason.WORKER_FAILED, why)
        elif not ended.status:
            yield from self._settle(rank)
        elif not ended.stopped:
            why = f"{who} lost a peer; waiting up to {CULPRIT_SECONDS} s for the rank that caused it"
            yield from self._await_culprit(why)

    def _await_culprit(self, why: str, seconds: float = CULPRIT_SECONDS) -> Actions:
        """Wait, ask where the ranks are, and only then stop them, which may cut the culprit's traceback short."""
        if self.state is AttemptState.RUNNING:
            self.state = move(self.state, AttemptState.AWAITING_CULPRIT)
            yield from self._announce(why)
            yield SetTimer(Timer.CULPRIT, seconds)

    def _on_worker_event(self, event: messages.WorkerEvent) -> Actions:
        who = whereabouts(self.workers[event.rank])
        match event.kind:
            case "loaded" | "group":
                self._heard.add(event.kind)
            case "done":
                yield from self._settle(event.rank)
            case "progress":
                yield events.ShowProgress(event.fraction)
            case "dying" if event.rank not in self.exits:
                self._dying.add(event.rank)
                why = f"{who} has failed and has not exited; stopping the workers"
                # Its error is not known yet, and may be a timeout. The culprit has had its time to print by now.
                yield from self._await_culprit(why, 0)
            case "watchdog" if event.rank not in self.exits:  # the wait also lets torch dump its flight recorders
                self._dying.add(event.rank)
                why = f"torch's NCCL watchdog has given up on {who}; stopping the workers in {CULPRIT_SECONDS} s"
                yield from self._await_culprit(why)
            case "prompt":
                fix = "To see it, leave out --local-ranks-filter and --redirects."
                yield from self._announce(f"{who} waits at a prompt, and its output is hidden. {fix}")
            case "store" if self._is_first("store") and self.workers[0].node in self.nodes:
                yield Send([self.workers[0].node], messages.ServeStore())
            case "mpi" if self._is_first("mpi") and len(self.workers) > 1:
                yield from self._announce(
                    "the script uses MPI (mpi4py or Horovod), which autolaunch does not set up, so each worker is an "
                    "MPI job of one rank. If it communicates through MPI, it needs srun or mpirun in place of "
                    "autolaunch."
                )
            case "accelerate" if self._is_first("accelerate"):
                yield from self._announce(self._settings.accelerate_warning)

    def _on_nested(self, nested: messages.Nested, now: float) -> Actions:
        """Handle a worker that starts a launcher of its own.

        One worker may do so on purpose, as for an evaluation. If two on one node do so, each would start a whole job.
        """
        worker, is_first = self.workers[nested.rank], not self._nesting
        other = self._nesting.setdefault(worker.node, worker.rank)
        is_training = "group" in self._heard or now - self._started_at > _NESTING_SECONDS
        if other != worker.rank and not is_training:
            ranks = " and ".join(map(str, sorted([other, worker.rank])))
            problem = f"ranks {ranks} on {worker.node} have each started {nested.launcher}, and so a whole job"
            yield from self._stop(StopReason.NESTED_LAUNCHER, outcome=outcome_of(InputError(problem, nested.advice)))
        elif is_first:
            yield from self._announce(
                f"{whereabouts(worker)} has started {nested.launcher}. Unless that is a side job, launchers are "
                f"nested, and this is not the job that you meant.\n{nested.advice}"
            )

    def _settle(self, rank: int) -> Actions:
        self._settled.add(rank)
        is_done = 0 in self._settled if self._is_node_test else len(self._settled) == len(self.workers)
        if self.is_rehearsal and is_done and len(self.exits) < len(self.workers):
            yield from self._stop(StopReason.REHEARSAL_DONE)

    def _is_first(self, kind: str) -> bool:
        is_first = kind not in self._heard
        self._heard.add(kind)
        return is_first

    def _announce(self, text: str) -> Actions:
        """Warn in every node's log, unless all workers have exited, and the cause is about to say it anyway."""
        if text and len(self.exits) < len(self.workers):
            yield Warn(text, tuple(self.unfinished))

    def to_all(self, message: Message) -> Action:
        return Send(tuple(self.unfinished), message)

    def states_in(self, answers: Sequence[messages.States]) -> dict[int, RankState]:
        """Return the states of the ranks that still run, from their nodes' answers."""
        return {state.rank: state for answer in answers for state in answer.ranks if state.rank not in self.exits}
