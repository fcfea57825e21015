"""A warm second attempt is a cold one in all that a script can see, or else it is cold and says why."""

import json
import os
import re
import signal
import textwrap

import psutil
import pytest

from tests.driving import wait_until_gone
from tests.nvml.stand_in import environment

WARM = ["-v", "--warm-restart", "--max-restarts=1"]
# Each process that imports a library of these tests leaves a line in `imported`.
NOTE = """
import os, sys
with open("imported", "a") as file:
    print(__name__, os.getpid(), file=file)
IS_STANDBY = os.sched_getscheduler(0) == os.SCHED_BATCH
"""
WAIT = """
import os, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    print("WAITS", os.getpid(), ".")
    time.sleep(600)
"""
# It reports in a file, since a line on stdout could arrive in the middle of the traceback on stderr.
OBSERVER = """
import importlib.util, logging, os, random, sys, warnings
sys.path.append("/nowhere")
logging.basicConfig(level="INFO")
random.seed(1)
warnings.filterwarnings("error", "the script's")
before = [importlib.util.find_spec("torch").origin, "torch" in sys.modules, "SET_BY_LIBRARY" in os.environ]
import torch, own
has_part = hasattr(torch, "_dynamo")
os.environ["OF_THE_SCRIPT"] = os.environ["TORCHELASTIC_RESTART_COUNT"]
import torch._dynamo
{wait}
import faulthandler, json, pathlib, re, resource, signal, subprocess, threading
def proc(name):
    return open(f"/proc/self/{name}").read()
main = sys.modules["__main__"]
pathlib.Path("seen.json").write_text(json.dumps({
    "preloaded": torch._dynamo.IS_STANDBY,
    "before": before, "has_part": has_part, "library": torch.SAW, "own": own.VALUE, "random": random.random(),
    "loaders": [type(loader).__name__ for loader in (torch.__loader__, torch.__spec__.loader)],
    "logger": logging.getLogger("torch").getEffectiveLevel(),
    "argv": [sys.argv, sys.orig_argv, proc("cmdline")], "path": sys.path, "cwd": os.getcwd(), "flags": str(sys.flags),
    "main": [main.__file__, main.__package__, type(main.__loader__).__name__],
    "names": sorted(name for name in vars(main) if "__" in name),
    "environ": sorted(map("=".join, os.environ.items())),
    "inherited": sorted(subprocess.check_output(["env"], text=True).splitlines()),
    "handlers": [str(signal.getsignal(n)) for n in range(1, 32)], "faulthandler": faulthandler.is_enabled(),
    "status": re.findall(r"(?m)^(?:Sig(?:Blk|Ign|Cgt)|Umask|Cpus_allowed).*", proc("status")),
    "priority": [os.nice(0), os.sched_getscheduler(0), proc("oom_score_adj")], "leads": os.getsid(0) == os.getpid(),
    "limit": resource.getrlimit(resource.RLIMIT_NOFILE), "descriptors": len(os.listdir("/proc/self/fd")),
    "streams": [(s.isatty(), s.encoding, s.write_through) for s in (sys.stdout, sys.stderr)], "stdin": input(),
    "filters": list(map(str, warnings.filters)), "threads": [t.name for t in threading.enumerate()],
    "files": [os.path.exists(os.environ[name]) for name in ("WORLD_TOPOLOGY_FILE", "_AUTOLAUNCH_LINKS")],
}))
import broken
""".replace("{wait}", WAIT)


@pytest.fixture
def site(launcher):
    """A directory of installed libraries, with stand-ins for torch and torch._dynamo, which load at once."""
    directory = launcher.directory / "env/site-packages"
    (directory / "torch").mkdir(parents=True)
    launcher.env["PYTHONPATH"] = str(directory)
    install(directory, "torch/__init__", "import random; VALUE = os.environ.get('MODE')")
    install(directory, "torch/_dynamo", "VALUE = os.environ.get('LATE_MODE')")
    return directory


def install(site, name, text=""):
    (site / f"{name}.py").write_text(NOTE + textwrap.dedent(text))


def start(launcher, text, *options, **more):
    return launcher.start(*WARM, *options, launcher.script(textwrap.dedent(text)), **more)


def kill_worker(job, after="has imported torch", count=1):
    pid = int(job.expect(r"WAITS (\d+) \.", count)[0])
    job.expect(after, count)
    os.kill(pid, signal.SIGKILL)


def standbys(job):
    family = psutil.Process(job.pid).children(recursive=True)
    return [process for process in family if "_AUTOLAUNCH_STANDBY" in process.environ()]


@pytest.mark.parametrize(("how", "terminal"), [(["train.py"], False), (["-m", "train"], True)])
@pytest.mark.slow
def test_a_warm_attempt_sees_what_a_cold_one_does(launcher, site, how, terminal):
    library = """
    import logging, warnings
    logging.getLogger("torch")
    warnings.filterwarnings("ignore", "the library's")
    warnings.filterwarnings("always", "the library's last", append=True)
    os.environ["SET_BY_LIBRARY"] = "yes"
    OPTIONS = {name: value for name, value in dict(os.environ).items() if name.startswith("TORCH_")}
    SAW = [os.environ["RANK"], os.isatty(1)]
    sys.path.append("/of-the-library")
    """
    install(site, "torch/__init__", library)
    launcher.script(OBSERVER)
    launcher.script("import missing", "broken.py")
    seen = {}
    for option in "--warm-restart", "--no-map":
        launcher.script("VALUE = 1", "own.py")
        job = launcher.start("-v", option, "--max-restarts=1", "--rdzv-id=run", *how, "a b", "", terminal=terminal)
        job.expect("WAITS")
        if is_warm := option == "--warm-restart":
            job.expect("has imported torch, torch._dynamo")
        launcher.script("VALUE = 'edited'", "own.py")
        job.process.stdin.write(b"typed\n")
        job.process.stdin.flush()
        kill_worker(job, "WAITS")
        assert job.finish() == 1
        report = launcher.directory / "seen.json"
        facts = json.loads(
            re.sub(r"(autolaunch_)\w{8}|(PORT\W+|STORE\W+\S+ |AGENT\W+)\d+", r"\1\2", report.read_text())
        )
        report.unlink()
        assert ("rank 0 starts warm" in job.output) == facts.pop("preloaded") == is_warm
        assert not re.findall("starts? .*cold.*", job.output)
        facts["traceback"] = re.search(r"(?s)Traceback.*?No module named 'missing'", job.output)[0]
        seen[option] = facts
    assert seen["--warm-restart"] == seen["--no-map"]
    assert (facts["own"], facts["stdin"], facts["before"][1:]) == ("edited", "typed", [False, False])
    assert "TORCHELASTIC_RESTART_COUNT=1" in facts["environ"]


def test_every_restart_is_warm_and_imports_nothing_again(launcher, site):
    install(site, "lib")
    script = "import os, time, torch, lib\nprint('WAITS', os.getpid(), '.')\ntime.sleep(600)"
    job = start(launcher, script, "--max-restarts=2", "--nproc-per-node=2", "--preload=lib")
    for attempt in 1, 2:
        job.expect("has imported torch, lib", 2 * attempt)
        imports = re.findall(r"lib (\d+)", (launcher.directory / "imported").read_text())
        workers = job.expect(r"WAITS (\d+) \.", 2 * attempt)
        os.kill(int(workers[-1]), signal.SIGKILL)
        # One rank's standby may import before the other rank's worker does, so the order says nothing.
        assert set(job.expect(r"WAITS (\d+) \.", 2 * attempt + 2)[-2:]) == set(imports) - set(workers)
    assert sum(len(child.children()) for child in psutil.Process(job.pid).children()) == 2  # no restart is left
    job.process.terminate()
    job.finish()
    assert "cold" not in job.output
    assert (launcher.directory / "imported").read_text().count("lib") == 6


def test_other_libraries_are_imported_afresh_or_not_at_all(launcher, site):
    install(site, "config", "import glob; LATEST = max(glob.glob('ckpt-*'), default=None)")
    install(site, "evaluation", "import decimal; decimal.getcontext().prec = 5")
    install(site, "loglib", "import logging; log = logging.getLogger('loglib')")
    script = f"""
import decimal, logging.config, os, torch, config
logging.config.dictConfig(dict(version=1))
import loglib
if not config.LATEST:
    import evaluation
{WAIT}
print("SEES", torch.IS_STANDBY, config.LATEST, decimal.getcontext().prec, loglib.log.disabled)
"""
    job = start(launcher, script)
    job.expect("has imported torch")
    launcher.script("", "ckpt-1000")
    kill_worker(job)
    assert job.finish() == 0
    assert "SEES True ckpt-1000 28 False" in job.output


def run_cases(launcher, cases, script, *options):
    """Give each case to one rank, and check the reason why that rank does not start warm. Returns the output."""
    text = f"import logging.config, os, sys\nCASE = {list(cases)}[int(os.environ['RANK'])]\n{script}\n{WAIT}"
    job = start(launcher, text, f"--nproc-per-node={len(cases)}", "--shutdown-timeout=0", *options)
    job.expect("stops short", len(cases))
    job.expect("WAITS", len(cases))
    kill_worker(job, "WAITS")
    assert job.finish() == 0, job.output
    said = re.findall(r"ranks? ([\d, ]+) starts? (.*)", job.output)
    reasons = {int(rank): reason for ranks, reason in said for rank in ranks.split(",")}
    for rank, (case, reason) in enumerate(cases.items()):
        assert re.search(f"cold: {reason}", reasons[rank]), case
    return job.output


@pytest.mark.slow
def test_what_a_script_prepares_for_an_import_makes_that_import_cold(launcher, site):
    for directory, name in ("own", "torch"), ("shadows", "random"):
        (launcher.directory / directory).mkdir()
        install(launcher.directory / directory, name)
    late = "import torch; os.environ['{}'] = '1'; import torch._dynamo as torch"
    cases = {
        "os.environ['OMP_NUM_THREADS'] = '3'": "the script sets OMP_NUM_THREADS before it imports torch$",
        "os.putenv('MKL_NUM_THREADS', '3')": "the script sets MKL_NUM_THREADS",
        "del os.environ['CUDA_VISIBLE_DEVICES']": "the script sets CUDA_VISIBLE_DEVICES",
        late.format("LATE_MODE"): "the script sets LATE_MODE before it imports torch._dynamo",
        late.format("TORCH_LOGS"): "the script sets TORCH_LOGS before it imports torch._dynamo",
        "sys.path.insert(0, 'own')": r"the script finds torch at \S+own/torch.py",
        "sys.path.insert(0, 'shadows')": r"the script finds random at \S+shadows/random.py",
        "logging.config.dictConfig(dict(version=1))": "the script disables loggers",
        "logging.getLogger('torch.nn').setLevel(40)": "the script configures the logger torch.nn",
        "sys.stderr = open(2, 'w', 1)": "the script replaces sys.stdout or sys.stderr",
        "os.chdir('own')": "the script changes its directory",
    }
    output = run_cases(launcher, cases, "exec(CASE)\nif 'torch' not in vars(): import torch\nprint(torch.IS_STANDBY)")
    assert re.findall("True|False", output) == ["False"] * 2 * len(cases)


@pytest.mark.slow
def test_a_named_module_whose_import_is_not_harmless_is_left_to_the_script(launcher, site):
    install(site, "torch/_C", "def _cuda_init(): print('GPU USED BY', os.sched_getscheduler(0))")
    install(site, "torch/__init__", "from . import _C")
    modules = {
        "port": ("os.getenv('MASTER_PORT')", "port reads MASTER_PORT"),
        "counts": ("os.environ['TORCHELASTIC_RESTART_COUNT']", "counts reads TORCHELASTIC_RESTART_COUNT"),
        "copies": ("dict(os.environ)['MASTER_PORT']", "the import of copies failed in the standby: KeyError"),
        "seeds": ("import random; random.seed(1)", "seeds changes the state of random"),
        "handles": ("import signal; signal.signal(15, print)", "handles changes a signal's handler"),
        "logs": ("import logging; logging.basicConfig()", "logs changes the root logger"),
        "gpu": ("import torch; torch._C._cuda_init()", "gpu asks for the GPU"),
    }
    for name, (text, _) in modules.items():
        install(site, name, text)
    cases = {name: reason for name, (_, reason) in modules.items()}
    script = "import torch\nprint(__import__(CASE).IS_STANDBY)"
    output = run_cases(launcher, cases, script, "--preload", ",".join(modules))
    assert re.findall("True|False", output) == ["False"] * 2 * len(cases)
    assert re.findall(r"GPU USED BY (\w+)", output) == [str(os.SCHED_OTHER)] * 2


@pytest.mark.slow
def test_bad_names_for_preload(launcher, site):
    assert "Add --warm-restart" in launcher.run("--preload=pandas", "train.py", status=2).stderr
    for names in "a b", "a,,b", "models/gpt.py", "model.py":
        assert "a list of modules" in launcher.run(*WARM, "--preload", names, "train.py", status=2).stderr
    job = start(launcher, WAIT, "--preload=pandsa")
    kill_worker(job, "--preload names pandsa, which is neither installed nor on PYTHONPATH")
    assert job.finish() == 0
    assert not (launcher.directory / "imported").exists()
    assert "rank 0 starts cold: --preload names pandsa, which the script has not imported" in job.output


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("env/site-packages/torch/__init__.py", "VALUE = 1", r"cold: \S+__init__.py has changed"),
        ("env/site-packages/extra.py", "VALUE = 1", r"cold: the script finds extra at \S+extra.py"),
        (
            "train.py",
            "import os; os.environ['MODE'] = '1'; import torch; print('VALUE', torch.VALUE)",
            "over, cold: the script sets MODE before it imports torch",
        ),
    ],
)
@pytest.mark.slow
def test_a_change_since_the_last_attempt_makes_the_start_cold(launcher, site, file, text, reason):
    library = "try:\n    from extra import VALUE\nexcept ImportError:\n    VALUE = os.environ.get('MODE')"
    install(site, "torch/__init__", library)
    job = start(launcher, f"import torch\n{WAIT}\nprint('VALUE', torch.VALUE)")
    job.expect("has imported torch")
    launcher.script(text, file)
    kill_worker(job)
    assert job.finish() == 0
    assert re.search(f"rank 0 starts {reason}", job.output)
    assert re.findall(r"VALUE (\w+)", job.output) == ["1"]


@pytest.mark.slow
def test_a_difference_that_shows_too_late_fails_the_attempt_and_the_next_is_cold(launcher, site):
    script = f"""
import os, sys, types, torch
sys.modules["torch.distributed.distributed_c10d"] = c10d = types.ModuleType("c10d")
c10d._world = types.SimpleNamespace(pg_map=[1])
if (attempt := os.environ["TORCHELASTIC_RESTART_COUNT"]) != "0":
    os.environ["LATE_MODE"] = attempt
import torch._dynamo
{WAIT}
print("VALUE", torch._dynamo.VALUE)
"""
    job = start(launcher, script, "--max-restarts=2")
    kill_worker(job, "has imported torch, torch._dynamo")
    assert job.finish() == 0
    assert "rank 0 starts cold: the last warm start failed, as the script sets LATE_MODE" in job.output
    assert re.findall(r"VALUE (\w+)", job.output) == ["2"]


@pytest.mark.compiler
def test_a_changed_gpu_makes_the_start_cold(launcher, site, tmp_path):
    env = {**environment("cube-mesh", tmp_path / "nvml"), "CUDA_VISIBLE_DEVICES": None}
    script = f"import torch\n{WAIT}\nprint('GPU', os.environ['AUTOLAUNCH_GPU'], '.')"
    job = start(launcher, script, "--no-map", "--nproc-per-node=1", env=env)
    job.expect("has imported torch")
    environment("cube-mesh", tmp_path / "nvml", lost=[0])
    kill_worker(job)
    assert job.finish() == 0
    assert "rank 0 starts cold: its GPU has changed" in job.output
    assert re.findall(r"GPU (\d) \.", job.output) not in ([], ["0"])


def test_a_standby_that_is_still_importing_goes_on_as_the_worker(launcher, site):
    os.mkfifo(launcher.directory / "gate")
    install(site, "torch/__init__", "if IS_STANDBY: open('gate').read()")
    job = start(
        launcher, f"import os, torch._dynamo\n{WAIT}\nprint('SEES', torch.IS_STANDBY, torch._dynamo.IS_STANDBY)"
    )
    with open(launcher.directory / "gate", "w"):
        (standby,) = standbys(job)
        assert os.sched_getscheduler(standby.pid) == os.SCHED_BATCH
        kill_worker(job, "WAITS")
        job.expect("is called")
    assert job.finish() == 0
    assert "SEES True False" in job.output
    assert "partly cold: its standby had not finished importing" in job.output


def test_a_dead_standby_means_a_cold_start(launcher, site):
    job = start(launcher, f"import torch\n{WAIT}")
    job.expect("has imported torch")
    (standby,) = standbys(job)
    standby.kill()
    wait_until_gone([standby.pid])
    kill_worker(job)
    assert job.finish() == 0
    assert "rank 0 starts cold: its standby was killed by SIGKILL" in job.output


def test_a_program_restarts_cold_and_runs_once_in_each_attempt(launcher):
    done = launcher.run(*WARM, "--no-python", "sh", "-c", "echo RUNS; exit 3", status=3)
    assert "restarts will be cold: --warm-restart needs a Python script" in done.stderr
    assert done.stdout.count("RUNS") == 2


@pytest.mark.parametrize("ending", ["success", "SIGTERM", "launcher", "agent", "both"])
@pytest.mark.slow
def test_no_standby_outlives_the_job(launcher, site, ending):
    job = start(launcher, "import torch\ninput()")
    job.expect("has imported torch")
    (standby,) = standbys(job)
    agent = standby.parent()
    standby.suspend()  # so that it cannot leave by itself
    if ending == "success":
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
    elif ending == "SIGTERM":
        job.process.terminate()
    else:
        victims = {"launcher": [job.pid], "agent": [agent.pid], "both": [job.pid, agent.pid]}[ending]
        for number in [signal.SIGSTOP] * (ending == "both") + [signal.SIGKILL]:
            for pid in victims:
                os.kill(pid, number)
    job.finish()
    assert wait_until_gone([standby.pid], 0 if ending in ("success", "SIGTERM") else 30) == []


@pytest.mark.lab
def test_under_slurm_every_node_restarts_warm(launcher, site, lab):
    script = launcher.script(
        """
        import os, pathlib, signal, sys, time, torch
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            while len(pathlib.Path("imported").read_text().splitlines()) < 4:
                time.sleep(0.1)
            sys.exit(3)
        print("USR1", signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGUSR1)
        """
    )
    output = lab.sbatch("--nodes=2 --gpus-per-node=1", f"autolaunch --warm-restart --max-restarts=1 {script}")
    assert sorted(re.findall(r"rank \d starts .*", output)) == ["rank 0 starts warm", "rank 1 starts warm"]
    assert output.count("USR1 True") == 2


TORCH = f"""
import os, random, sys, numpy, torch, torch.distributed as dist
unseeded = [random.random(), numpy.random.rand(), torch.rand(1).item()]
dist.init_process_group("gloo")
torch.manual_seed(0)
torch.optim.SGD([torch.ones(1)], lr=1)
{WAIT}
total = torch.rand(1)
dist.all_reduce(total)
print("UNSEEDED", *unseeded, ".")
print("TOTAL", total.item() == 2 * torch.rand(1, generator=torch.Generator().manual_seed(0)).item())
print("AGENTS STORE", os.environ["TORCHELASTIC_USE_AGENT_STORE"])
print("WATCHED", f"torch-{{os.getpid()}}" in os.listdir(os.path.dirname(os.environ["_AUTOLAUNCH_NOTIFY"])))
dist.destroy_process_group()
"""


@pytest.mark.torch
def test_torch_gets_this_attempts_store_and_its_own_random_state(launcher):
    job = start(launcher, TORCH, "--nproc-per-node=2")
    job.expect("has imported numpy, torch, torch._dynamo", 2, patience=400)
    kill_worker(job, "WAITS", count=2)
    assert job.finish() == 0, job.output
    assert "warm" in job.output and "cold" not in job.output
    assert len(set(" ".join(re.findall(r"UNSEEDED (.*) \.", job.output)).split())) == 6
    assert re.findall(r"(?:TOTAL|STORE|WATCHED) (\w+)", job.output) == ["True"] * 6
