"""Starts the real command, and waits for what it prints."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from autolaunch.launch.network import is_free

AUTOLAUNCH = [sys.executable, "-m", "autolaunch"]
PATIENCE = 240  # seconds; only a broken test ever waits this long
SAMPLES = Path(__file__).parents[2] / "shared/data"  # other people's files, which are not ours to distribute
WAIT_FOR_GLOO = {"PYTHONPATH": str(Path(__file__).with_name("gloo_exit"))}  # its sitecustomize.py says why
# Each test process has a hundred ports of its own, below those that autolaunch and the kernel choose.
_PORTS = itertools.cycle(10000 + os.getpid() % 100 * 100 + offset for offset in range(100))
_PIDFD_OPEN = 434  # on every architecture; conda's builds of Python lack os.pidfd_open
_FOREIGN = re.compile(
    r"(SLURM|SRUN|SBATCH|PET|AUTOLAUNCH|TORCHELASTIC|MASTER|GLOO|NCCL)_.*"
    r"|OMP_NUM_THREADS|NO_COLOR|XDG_(CACHE|STATE)_HOME|PYTHONDONTWRITEBYTECODE"
)
# A worker that prints its arguments, environment and CPUs: in one write, or other launchers would mix the lines.
REPORTER = """
import json, os, sys
sys.stdout.write("REPORT " + json.dumps({"argv": sys.argv[1:], "cpus": sorted(os.sched_getaffinity(0)),
                                         "cwd": os.getcwd(), "host": os.uname().nodename, **os.environ}) + os.linesep)
"""


def reports(output):
    """What REPORTER's workers printed, by rank."""
    found = [json.loads(line.partition("REPORT ")[2]) for line in output.splitlines() if "REPORT {" in line]
    return sorted(found, key=lambda report: int(report.get("RANK", 0)))


def free_ports(count):
    return list(itertools.islice(filter(is_free, _PORTS), count))


def is_alive(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False


def wait_until_gone(pids, seconds=PATIENCE):
    """Returns those that are still alive."""
    deadline = time.monotonic() + seconds
    for pid in pids:
        if (fd := ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)) >= 0:
            select.select([fd], [], [], max(0, deadline - time.monotonic()))
            os.close(fd)
    return [pid for pid in pids if is_alive(pid)]


class Running:
    """A process whose stdout and stderr arrive together in `output`."""

    def __init__(self, process, fd=None):
        self.process, self.pid = process, process.pid
        self._fd = process.stdout.fileno() if fd is None else fd
        self.raw = bytearray()

    @property
    def output(self):
        return self.raw.decode(errors="surrogateescape")

    def _read(self, deadline):
        assert select.select([self._fd], [], [], max(0, deadline - time.monotonic()))[0], f"stuck:\n{self.output}"
        try:
            data = os.read(self._fd, 2**20)
        except OSError:  # the end of a pseudo-terminal
            data = b""
        self.raw += data
        return bool(data)

    def expect(self, pattern, count=1, patience=PATIENCE):
        """Read until `pattern` has come `count` times; returns the matches."""
        deadline = time.monotonic() + patience
        while len(found := re.findall(pattern, self.output)) < count:
            assert self._read(deadline), f"ended without {count} x {pattern!r}:\n{self.output}"
        return found

    def finish(self):
        deadline = time.monotonic() + PATIENCE
        while self._read(deadline):
            pass
        return self.process.wait(PATIENCE)

    def account(self):
        """Its exit status and the end of its output, with what no test has read yet."""
        if self.process.stdout and not self.process.stdout.closed:
            with contextlib.suppress(AssertionError):
                self._read(0)
        return f"{self.process.args}\nexit status: {self.process.poll()}\n{self.raw[-4000:].decode(errors='replace')}"


class Launcher(contextlib.AbstractContextManager):
    def __init__(self, directory):
        self.directory = Path(directory)
        self.env = {name: value for name, value in os.environ.items() if not _FOREIGN.fullmatch(name)}
        for name in "HOME", "TMPDIR":
            self.env[name] = str(self.directory / name.lower())
            os.makedirs(self.env[name], exist_ok=True)
        self.env["CUDA_VISIBLE_DEVICES"] = ""
        self.started = []

    def script(self, text, name="train.py"):
        (self.directory / name).write_text(textwrap.dedent(text))
        return name

    def _environment(self, changes):
        return {name: value for name, value in {**self.env, **(changes or {})}.items() if value is not None}

    def run(self, *arguments, env=None, status=0, program=AUTOLAUNCH, input=""):
        """Run to the end, and check the exit status unless `status` is None. None in `env` unsets a variable."""
        done = subprocess.run(
            [*program, *map(str, arguments)],
            cwd=self.directory,
            env=self._environment(env),
            input=input,
            capture_output=True,
            errors="surrogateescape",
            timeout=PATIENCE,
        )
        assert status in (None, done.returncode), f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def start(self, *arguments, env=None, program=AUTOLAUNCH, terminal=False):
        ours, theirs = os.openpty() if terminal else (None, None)
        process = subprocess.Popen(
            [*program, *map(str, arguments)],
            cwd=self.directory,
            env=self._environment(env),
            stdin=subprocess.PIPE,
            stdout=theirs or subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        if theirs:
            os.close(theirs)
        self.started.append(running := Running(process, ours))
        return running

    def __exit__(self, *exception):
        for process in (running.process for running in self.started):
            if process.poll() is None:
                process.kill()
            with contextlib.suppress(OSError), process:
                pass
