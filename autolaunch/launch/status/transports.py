"""The ways to ask a live job: directly on this machine, or by running `autolaunch status --relay` on another."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from autolaunch.errors import InputError
from autolaunch.formats import records
from autolaunch.launch.status.sockets import ask_coordinators
from autolaunch.launch.status.stored import Published

CONNECT_SECONDS = 15
_KEPT_FOR_SRUN = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# Runs autolaunch under the Python in $0, or else from PATH. It starts in /, where no file of the user's shadows a
# module. It succeeds if there is neither, since a failed step would show in the job's accounts.
_RUN_AUTOLAUNCH = (
    'cd /; test -x "$0" && exec "$0" -m autolaunch "$@"; command -v autolaunch >/dev/null && exec autolaunch "$@"; '
    'echo "it has neither $0 nor autolaunch on PATH"'
)


class Question(NamedTuple):
    tag: str
    stacks: bool
    seconds: float  # how long a coordinator may take


class Answer(NamedTuple):
    network: str = ""  # empty if the machine was not reached
    records: tuple[Published, ...] = ()
    silent: tuple[str, ...] = ()  # the tags of coordinators that are there, and did not answer
    problem: str = ""


class Transport:
    """Asks the coordinators on this machine."""

    def ask(self, question: Question) -> Future[Answer]:
        return _in_thread(lambda: _read_answer(ask_coordinators(*question)))


class _Remote(Transport):
    """Asks through one relay on another machine, which answers every question, so --watch makes only one Slurm step.

    The relay ends when its input closes, at our exit. Killing it would put a failed step in the job's accounts.
    """

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        self._command, self._environ = command, environ
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()

    def ask(self, question: Question) -> Future[Answer]:
        return _in_thread(lambda: self._exchange(json.dumps(question._asdict())))

    def _exchange(self, question: str) -> Answer:
        if not self._turn.acquire(blocking=False):
            return Answer(problem=f"{self._command[0]} is slow to answer")
        try:
            return self._send_and_read(question)
        except OSError as error:
            self._process = None
            return Answer(problem=f"cannot run {self._command[0]}: {error.strerror}")
        finally:
            self._turn.release()

    def _send_and_read(self, question: str) -> Answer:
        pipe = subprocess.PIPE
        process = self._process = self._process or subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=self._environ, start_new_session=True
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):  # its output says why
            os.write(process.stdin.fileno(), f"{question}\n".encode())
        said = []
        for line in process.stdout:  # banners and warnings may come first
            if (start := line.find(b'{"network":')) >= 0:
                return _read_answer(line[start:])
            said.append(line.decode(errors="replace").strip())
        self._process = None
        process.communicate()
        return Answer(problem="; ".join(filter(None, said[-2:])) or f"{self._command[0]} ended")


def through_srun(job_id: str, node: str, python: str) -> Transport:
    """Ask through a step that takes nothing from the job, and that the job's own steps do not wait for."""
    step = ["--overlap", "--gres=none", "--mem=0", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--mpi=none"]
    plain = ["--job-name=autolaunch-status", "--export=ALL", "--chdir=/", f"--immediate={CONNECT_SECONDS}"]
    command = ["srun", f"--jobid={job_id}", f"--nodelist={node}", *step, *plain, *_relay_command(python)]
    # The user's shell may be that of another job, or hold srun's options for their own steps.
    environ = {n: v for n, v in os.environ.items() if n in _KEPT_FOR_SRUN or not n.startswith(("SLURM_", "SRUN_"))}
    return _Remote(command, environ)


def through_ssh(host: str, ssh_args: Sequence[str], python: str) -> Transport:
    options = [*ssh_args, "-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={CONNECT_SECONDS}"]
    return _Remote(["ssh", *options, "--", host, shlex.join(_relay_command(python))], os.environ)


def relay(questions: Iterable[bytes]) -> Iterator[str]:
    """Answer each line that another machine's `status` sends with one line, from this machine's coordinators."""
    for line in questions:
        try:
            question = records.read_record(Question, json.loads(line))
        except records.MALFORMED:
            fix = "`autolaunch status` runs --relay by itself on a job's node. Leave the option out."
            raise InputError("--relay cannot read the question on its input", fix) from None
        yield ask_coordinators(*question)


def _relay_command(python: str) -> list[str]:
    """Return the command that runs `autolaunch status --relay` under the job's `python`, or else under our own."""
    return ["/bin/sh", "-c", _RUN_AUTOLAUNCH, python or sys.executable, "status", "--relay"]


def _read_answer(line: str | bytes) -> Answer:
    try:
        return records.read_record(Answer, json.loads(line))
    except records.MALFORMED:
        return Answer(problem="its answer cannot be read, and may be that of a later autolaunch")


def _in_thread(work: Callable[[], Answer]) -> Future[Answer]:
    """Do `work` in a daemon thread. An executor's thread would delay our exit if the answer never came."""
    future: Future[Answer] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except OSError as error:
            future.set_result(Answer(problem=str(error)))

    threading.Thread(target=run, daemon=True).start()
    return future
