"""Fixtures for running the real command, and the markers that sort the tests into tiers."""

import fcntl
import functools
import importlib.util
import os
import shutil
import subprocess

import pytest

from tests.driving import SAMPLES, WAIT_FOR_GLOO, Launcher
from tests.lab.cluster import Lab, why_no_lab
from tests.lab.cuda import why_no_cuda_lab
from tests.launch.container.images import why_no_apptainer
from tests.nvml import stand_in

# A test with none of these markers is `quick`: it needs only the `test` extra, and never skips.
NOT_QUICK = {
    "slow",
    "alone",
    "compiler",
    "root",
    "samples",
    "torch",
    "lab",
    "apptainer",
    "browser",
    "frameworks",
    "install",
    "gpu",
    "cuda",
}
FRAMEWORKS = ("transformers", "accelerate", "lightning", "megatron", "paddle", "omegaconf", "wandb")
FRAMEWORKS += ("deepspeed", "trl", "jax")


def _missing(*modules):
    absent = [name for name in modules if importlib.util.find_spec(name) is None]
    return f"not installed: {', '.join(absent)}" if absent else None


@functools.cache
def _why_not(marker):
    if marker == "torch":
        return _missing("torch")
    if marker == "frameworks":
        return _missing("torch", *FRAMEWORKS)
    if marker == "compiler":
        return None if shutil.which("cc") else "no C compiler (cc) for the stand-in NVML library"
    if marker == "root":
        can_mount = not os.geteuid() and not subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode
        return None if can_mount else "needs root, and the right to make a mount namespace"
    if marker == "samples":
        return None if SAMPLES.is_dir() else "the published samples are absent"
    if marker == "lab":
        return why_no_lab()
    if marker == "apptainer":
        return why_no_apptainer()
    if marker == "cuda":
        return why_no_cuda_lab()
    if marker == "browser":
        return None if shutil.which("chromium") or shutil.which("chromium-browser") else "no Chromium on PATH"
    if marker == "gpu":
        return None if shutil.which("nvidia-smi") and os.path.exists("/dev/nvidiactl") else "no NVIDIA GPU"
    return None


def pytest_addoption(parser):
    parser.addoption("--require", default="", help="markers whose tests fail, not skip, if their parts are missing")
    parser.addoption("--first-case", action="store_true", help="run each test with its first parameters only")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not NOT_QUICK.intersection(marker.name for marker in item.iter_markers()):
            item.add_marker("quick")
    yield  # to pytest's own selection by -m
    if config.getoption("first_case"):
        firsts = {item.nodeid.partition("[")[0]: item for item in reversed(items)}
        items[:] = [item for item in items if item is firsts[item.nodeid.partition("[")[0]]]
    # Together at the end, these do not keep a core idle while they wait for long tests.
    items.sort(key=lambda item: bool(item.get_closest_marker("alone")))


def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if reason := _why_not(marker.name):
            (pytest.fail if marker.name in item.config.getoption("require").split(",") else pytest.skip)(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("quick"):
        report.outcome, report.longrepr = "failed", "A quick test may not skip. Give it a marker for what it needs."
    if report.failed and report.when == "call" and (driver := item.funcargs.get("launcher")):
        # The cause is often in another launcher than the one that the test was waiting for.
        report.sections += [(f"Started process {running.pid}", running.account()) for running in driver.started]
    return report


@pytest.fixture(autouse=True)
def _no_compiler_in_quick_tests(request, monkeypatch):
    if request.node.get_closest_marker("quick"):
        monkeypatch.setattr(stand_in, "compiled", lambda *_: pytest.fail("This test needs the marker `compiler`."))


@pytest.fixture
def tmp_path(tmp_path_factory):
    """A short path, since Unix sockets are made below it, and their paths end at 107 bytes."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture(autouse=True)
def _take_turns(request, tmp_path_factory):
    """Under `pytest -n`, a test marked `alone` has the machine to itself."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        yield
        return
    common = tmp_path_factory.getbasetemp().parent
    with open(common / "machine.lock", "w") as machine:
        with open(common / "queue.lock", "w") as queue:  # so that later tests cannot overtake one that waits
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(machine, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield
        fcntl.flock(machine, fcntl.LOCK_UN)


@pytest.fixture
def launcher(tmp_path, request):
    """Runs `autolaunch` in an empty directory, on a machine that shows no GPU."""
    with Launcher(tmp_path) as driver:
        if any(map(request.node.get_closest_marker, ["torch", "frameworks"])):
            driver.env |= WAIT_FOR_GLOO
        yield driver


@pytest.fixture(scope="session")
def _booted_lab():
    with Lab() as cluster:
        yield cluster


@pytest.fixture
def lab(_booted_lab, launcher):
    """Real Slurm and sshd on 4 nodes of 4 GPUs; n1 and n3 share one leaf switch, n2 and n4 the other."""
    with _booted_lab.lent_to(launcher):
        yield _booted_lab
