"""A worker finds Python and torch as it would under torchrun."""

import json
import signal
import sys

import pytest

from tests.driving import AUTOLAUNCH

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
# Prints what a script can see of the process that it runs in, before its first process group and while it trains.
LOOKS_AROUND = """
import sys
from sys import meta_path
import code, faulthandler, json, os, signal, subprocess, threading, torch, torch.distributed as dist

def threads_in_a_fork():
    if not (child := os.fork()):
        os._exit(len(os.listdir("/proc/self/task")))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

class Console(code.InteractiveInterpreter):
    text = ""
    def write(self, text):
        self.text += text

def origin(function):
    return getattr(getattr(function, "__code__", None), "co_filename", "built in")

seen = {"threads": len(os.listdir("/proc/self/task")), "in a fork": threads_in_a_fork()}
(console := Console()).runsource("1/0")
seen["console"] = console.text
descriptors = sorted(os.listdir("/proc/self/fd"))
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
c10d = dist.distributed_c10d
functions = [subprocess.Popen.__init__, os.execvpe, dist.TCPStore.__init__]
functions += [c10d.rendezvous, c10d._new_process_group_helper]
childs_path = subprocess.run(["printenv", "PYTHONPATH"], capture_output=True, text=True).stdout.strip()
seen |= {
    "functions": list(map(origin, functions)),
    "finders": [getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path],
    "same list": meta_path is sys.meta_path,
    "python threads": len(sys._current_frames()),
    "children agree": childs_path == os.environ.get("PYTHONPATH", ""),
    "path": sys.path,
    "store": os.environ["TORCHELASTIC_USE_AGENT_STORE"],
}
more = {
    "hooks": [origin(sys.__excepthook__), type(sys.exit).__name__, faulthandler.is_enabled()],
    "signals": [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "SigCgt"))],
    "modules": sorted(name for name in sys.modules if "autolaunch" in name or "sitecustomize" in name),
    "variables": sorted(name for name in os.environ if "AUTOLAUNCH" not in name and name != "WORLD_TOPOLOGY_FILE"),
    "descriptors": descriptors,
    "threads": len(os.listdir("/proc/self/task")),  # not their names, which they set only when they first run
}
print(json.dumps([seen, more]))
dist.destroy_process_group()
"""


@pytest.mark.torch
def test_by_default_little_differs_and_with_no_inject_nothing(launcher):
    script, env = launcher.script(LOOKS_AROUND), {"OMP_NUM_THREADS": "1"}
    ours = ["env", "--default-signal=HUP", *AUTOLAUNCH]  # torchrun undoes a nohup of the tests
    usual, plain = (launcher.run("-q", *flags, script, env=env, program=ours) for flags in ([], ["--no-inject"]))
    theirs = json.loads(launcher.run(script, env=env, program=TORCHRUN).stdout)
    if theirs[0]["store"] == "False":
        pytest.skip("this torchrun shares no store under --standalone")

    assert (usual.stderr, plain.stderr) == ("", "")
    assert json.loads(usual.stdout)[0] == theirs[0]
    for seen, expected in zip(json.loads(plain.stdout), theirs, strict=True):
        assert seen == expected


def test_with_no_inject_a_failure_and_a_hang_are_still_explained(launcher):
    failed = launcher.run("--no-inject", launcher.script("raise KeyError('no shard')"), status=1)
    assert "KeyError: 'no shard'" in failed.stderr.partition("autolaunch: error")[2]
    job = launcher.start("--no-inject", launcher.script("def load():\n    print('READY'); input()\nload()"))
    job.expect("READY")
    job.process.send_signal(signal.SIGURG)
    job.expect(r"on request\n(.*\n)*.* in load")


@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(3)", 1), ("sys.exit(0)", 0), ("try: sys.exit(3)\nexcept SystemExit: pass", 0)],
    ids=["failed", "succeeded", "caught"],
)
def test_only_a_failed_exit_ends_a_worker_whose_thread_lives_on(launcher, ending, status):
    seconds = 600 if status else 0.5
    script = f"import sys, threading, time\nthreading.Thread(target=time.sleep, args=[{seconds}]).start()\n{ending}"
    launcher.run("--shutdown-timeout", 0.3, launcher.script(script), status=status)


def test_sys_exit_still_pickles_and_does_not_bind(launcher):
    script = "import pickle, sys\nclass Job: leave = pickle.loads(pickle.dumps(sys.exit))\nJob().leave(7)"
    launcher.run(launcher.script(script), status=7)


def test_the_cause_is_the_workers_exception_though_its_child_fails_later(launcher):
    script = launcher.script("""
        import atexit, subprocess, sys
        atexit.register(subprocess.run, [sys.executable, "-c", "raise OSError('the parent is gone')"])
        raise KeyError("no shard")
    """)
    cause = launcher.run(script, status=1).stderr.partition("autolaunch: error")[2]
    assert "no shard" in cause
    assert "the parent is gone" not in cause
