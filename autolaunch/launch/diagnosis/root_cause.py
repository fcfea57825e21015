"""Finds the one cause of a failed attempt, and words it."""

from __future__ import annotations

import functools
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autolaunch.error_patterns import ErrorPattern, Origin, classify, main_line, message_lines, signature
from autolaunch.errors import ClusterError
from autolaunch.formats.hostlist import compress_hostlist
from autolaunch.formats.mapping import Worker
from autolaunch.launch.diagnosis.wait_text import describe_wait
from autolaunch.launch.diagnosis.waits import find_wait
from autolaunch.launch.outcome import Cause, Outcome
from autolaunch.launch.processes import describe_exit, shell_status
from autolaunch.launch.protocol.messages import Exited, RankState
from autolaunch.phrases import rank_list, whereabouts

_MOST_SHOWN = 3


class Loss(NamedTuple):
    node: str
    reason: str
    began: float
    was_silent: bool = False


def lost_peer(ended: Exited) -> bool:
    return (ended.status != -signal.SIGKILL or ended.stopped) and _tells_of_lost_peer(ended.text)


@functools.lru_cache(maxsize=2**15)  # every rank's error is looked at many times while the job ends
def _tells_of_lost_peer(text: str) -> bool:
    # In a chain, the first exception is the cause: cleaning up after it may well fail on the network.
    first = ErrorPattern.EXCEPTION_LINE.regex.search(text)
    if first and (later := text.find("Traceback (most recent", first.end())) > 0:
        text = text[:later]
    said = message_lines(text)
    if any(map(ErrorPattern.PORT_TAKEN.is_in, said)):
        return False
    in_torch = "torch/distributed/" in "".join(ErrorPattern.FRAME_FILE.regex.findall(text)[-1:])
    from_torch = said if in_torch else filter(ErrorPattern.FROM_TORCH.is_in, said)
    return any(map(ErrorPattern.LOST_PEER.is_in, said)) or any(map(ErrorPattern.CONNECTION_TROUBLE.is_in, from_torch))


def is_cause(ended: Exited) -> bool:
    return bool(ended.status) and (ended.raised or not ended.stopped) and not lost_peer(ended)


def is_network_error(ended: Exited) -> bool:
    known = classify(ended.text)
    return bool(known and known.origin is Origin.HARDWARE and known.part == "network")


def origin_ranks(ended: Exited, exits: Mapping[int, Exited]) -> list[int]:
    """Return the ranks whose errors a distributed checkpoint has raised on this one, if that is what it has done.

    torch counts those ranks within the checkpoint's process group, so a number is trusted only if that rank agrees.
    """
    named = ErrorPattern.ERROR_OF_RANK.regex.findall(ended.text)
    return [
        rank
        for rank in map(int, named)
        if rank in exits and ErrorPattern.ERROR_OF_RANK.regex.findall(exits[rank].text) == named
    ]


def failed_alike(culprit: Exited, exits: Mapping[int, Exited]) -> list[int]:
    """Return the ranks that have met the culprit's error, its own first. Some may have been stopped as they exited."""
    if origins := origin_ranks(culprit, exits):
        return origins
    wanted = signature(main_line(culprit.text))

    def is_alike(other: Exited) -> bool:
        if wanted:
            return signature(main_line(other.text)) == wanted
        return is_cause(other) and other.status == culprit.status

    return [culprit.rank, *(e.rank for e in exits.values() if e.status and e.rank != culprit.rank and is_alike(e))]


def was_killed_from_outside(ended: Exited) -> bool:
    """Tell whether something other than autolaunch or a lack of memory has sent the worker SIGKILL."""
    return ended.status == -signal.SIGKILL and not (ended.stopped or ended.out_of_memory)


def _was_cut_short(ended: Exited) -> bool:
    """Tell whether the worker was stopped before it printed its exception, which may have been only a lost peer."""
    return ended.stopped and not ErrorPattern.EXCEPTION_LINE.is_in(ended.text)


def find_cause(
    workers: Sequence[Worker],
    exits: Mapping[int, Exited],
    losses: Sequence[Loss],
    own_gpu: bool,
    running: Mapping[int, RankState] = {},
) -> Outcome:
    """Find the failure that came first, and describe the attempt's outcome by it.

    `running` has the ranks that still ran when the others were stopped, if they were asked for their state.
    """
    failed = sorted((e for e in exits.values() if e.status), key=lambda e: (e.began, e.rank))
    lost = {loss.node for loss in losses}
    causes = sorted(filter(is_cause, failed), key=_was_cut_short)
    # A killed worker on a node that is lost as well was only the first process there to go.
    causes = [e for e in causes if not (was_killed_from_outside(e) and workers[e.rank].node in lost)]
    followers = [e for e in failed if lost_peer(e)]
    culprit = causes[0] if causes else None
    if losses and not (culprit and culprit.began < losses[0].began and not _was_cut_short(culprit)):
        loss = losses[0]
        ranks = [worker.rank for worker in workers if worker.node == loss.node]
        lines = [
            f"lost node {loss.node}{f' with {rank_list(ranks)}' if ranks else ''}: {loss.reason}",
            *_others(exits, None, losses[1:]),
        ]
        return Outcome(ClusterError.status, "\n".join(lines), Cause("node", loss.reason, loss.node))
    # After an error of the network itself, a rank that has not failed yet is no more to blame than any other.
    is_networks = any(map(is_network_error, followers)) and all(e.status or e.stopped for e in exits.values())
    if not culprit and followers and not is_networks and (awaited := _awaited(workers, exits, followers, running)):
        return awaited
    culprit = culprit or next(filter(is_network_error, followers), None) or (followers or failed)[0]
    culprit = exits[next(iter(origin_ranks(culprit, exits)), culprit.rank)]
    worker = workers[culprit.rank]
    status, how = _ending(culprit)
    if culprit.out_of_memory and shell_status(culprit.status) == 128 + signal.SIGKILL and not culprit.stopped:
        how = "ran out of memory and was killed by the kernel (SIGKILL)"
    lines = [f"{whereabouts(worker)} {how}"]
    if culprit.text:
        lines += [] if culprit.raised else ["Its last lines on stderr:"]
        lines += [f"  {line}" for line in culprit.text.split("\n")]
    hints = _hints(culprit, exits, len(workers), own_gpu)
    cause = Cause("worker", culprit.text, worker.node, worker, hints=tuple(hints))
    return Outcome(shell_status(status), "\n".join([*lines, *_others(exits, culprit, losses), *hints]), cause)


def _ending(ended: Exited) -> tuple[int, str]:
    """Return the status that a failed worker would have had without autolaunch's signal, and the words for it."""
    status = 1 if ended.stopped and ended.raised else ended.status
    if status != ended.status:
        return status, "raised an exception"
    return status, "raised an exception, and then " * (ended.raised and status < 0) + describe_exit(status)


def _awaited(
    workers: Sequence[Worker],
    exits: Mapping[int, Exited],
    followers: Sequence[Exited],
    running: Mapping[int, RankState],
) -> Outcome | None:
    """Name the rank that the others waited for, if they failed only for want of it, as at torch's timeout."""
    gave_up = {e.rank: e.text for e in followers if e.raised or not e.stopped}
    left = {e.rank for e in exits.values() if not (e.status or e.stopped)}
    states = {e.rank: e.state or RankState(e.rank) for e in exits.values()} | dict(running)
    # A rank that has raised and lives on may have aborted the calls that it waited in.
    states |= {e.rank: e.state for e in followers if e.raised and e.state and e.state.is_recorded}
    timed_out = any(ErrorPattern.TIMEOUT.is_in(line) for text in gave_up.values() for line in message_lines(text))
    if not gave_up or len(states) < len(workers) or (len(left) > len(workers) / 2 and not timed_out):
        return None
    if left and not timed_out:  # the connection that closed was theirs, whatever the others were last seen doing
        states = {rank: RankState(rank) for rank in (*gave_up, *left)}
    wait = find_wait(states, states.keys() - gave_up.keys() - left, gave_up, left)
    if not wait or not (wait.awaited or timed_out):
        return None
    first, text = followers[0], describe_wait(wait, states, workers)
    status, how = _ending(first)
    lines = [text, f"The first to give up was rank {first.rank}, which {how}:"]
    lines += [*(f"  {line}" for line in first.text.split("\n")), *_others(exits, None, ())]
    cause = Cause.of_hang(text, wait.awaited, workers)
    cause = cause._replace(kind="worker") if wait.kind == "left" else cause
    return Outcome(shell_status(status), "\n".join(lines), cause)


def _others(exits: Mapping[int, Exited], culprit: Exited | None, losses: Sequence[Loss]) -> list[str]:
    others = [e for e in exits.values() if e.status and e is not culprit]
    alike: dict[str, tuple[str, list[int]]] = {}  # by signature, the first one's words and the ranks
    passed_on = {e.rank for e in others if culprit and (origins := origin_ranks(e, exits)) and e.rank not in origins}
    for other in others:
        if is_cause(other) and other.rank not in passed_on:
            how = (other.raised and main_line(other.text)) or describe_exit(other.status)
            alike.setdefault(signature(how) if other.raised else how, (how, []))[1].append(other.rank)
    lines = [f"Also failed: {rank_list(ranks)}: {how}" for how, ranks in list(alike.values())[:_MOST_SHOWN]]
    if rest := [rank for _, ranks in list(alike.values())[_MOST_SHOWN:] for rank in ranks]:
        lines.append(f"Also failed, in other ways: {rank_list(rest)}")
    if passed_on:
        lines.append(f"Only raised that rank's error, which torch passes on: {rank_list(passed_on)}")
    if losses:
        lines.append(f"Also lost: {compress_hostlist(loss.node for loss in losses)}")
    if followers := [e.rank for e in others if lost_peer(e)]:
        lines.append(f"Only lost a peer: {rank_list(followers)}")
    if stopped := [e.rank for e in others if not is_cause(e) and not lost_peer(e)]:
        lines.append(f"Stopped by autolaunch: {rank_list(stopped)}")
    return lines


def _hints(culprit: Exited, exits: Mapping[int, Exited], world_size: int, own_gpu: bool) -> list[str]:
    hints = []
    if main_line(culprit.text) and not lost_peer(culprit) and len(failed_alike(culprit, exits)) == world_size > 1:
        hints.append(f"All ranks met this error ({world_size:,} of {world_size:,}).")
    if ErrorPattern.OUT_OF_GPU_MEMORY_IN_NCCL.is_in(culprit.text):
        hints.append("The GPU ran out of memory. NCCL needs some of its own, beside what torch has reserved.")
    if culprit.status < 0 and not culprit.raised and ErrorPattern.CRASH_AT_EXIT.is_in(culprit.text):
        hints.append(
            "Its script had already ended, and it crashed while Python was exiting. That often happens if a process "
            "group is still open, so call torch.distributed.destroy_process_group() at the end of the script. "
            "For that call to close the group, import torch.distributed.nn at the top, and delete a DDP model first."
        )
    if any(ErrorPattern.SAME_GPU.is_in(other.text) for other in exits.values()):
        hints.append(
            "Two ranks used one GPU. If the script uses cuda:0 or plain .cuda(), add --gpu-visibility own; "
            "else call torch.cuda.set_device(LOCAL_RANK) first."
        )
    if own_gpu and ErrorPattern.NO_SUCH_GPU.is_in(culprit.text):
        hints.append("With --gpu-visibility own, each worker's only GPU is cuda:0.")
    if ErrorPattern.WANTS_HIP_LIST.is_in(culprit.text):
        hints.append(
            "Set HIP_VISIBLE_DEVICES before autolaunch, to 0,1,... for all GPUs, and workers will have it too."
        )
    if culprit.out_of_memory:
        hints.append(
            "That node's cgroup counted an out-of-memory kill. "
            "Ask for more host memory (--mem under Slurm), or use fewer data loader workers."
        )
    elif was_killed_from_outside(culprit):
        hints.append("autolaunch did not send it, and the cgroup shows no out-of-memory kill; see dmesg on that node.")
    if is_network_error(culprit):
        hints.append("This is an error of the network, and the node that reports it need not be the one at fault.")
    elif lost_peer(culprit):
        hints.append("This is a lost or silent peer, but no other rank failed first.")
        if done := [e.rank for e in exits.values() if not e.status and not e.stopped]:
            hints.append(f"Exited with status 0, perhaps too early: {rank_list(done)}")
    return hints
