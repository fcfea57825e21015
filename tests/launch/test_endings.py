"""Every run ends and leaves a true summary, and autolaunch's own files never stop one."""

import json
import os
import re
import signal
import subprocess
import sys
import termios

import psutil
import pytest

from tests.driving import AUTOLAUNCH, PATIENCE, free_ports, wait_until_gone
from tests.launch.status.asking import eventually

SIMULATED = ["--simulate", "--cluster", "example:two-leaves", "--no-map"]
STUBBORN = "import signal; signal.signal(15, signal.SIG_IGN); print('READY'); signal.pause()"


def summaries(launcher):
    return [json.loads(path.read_text()) for path in launcher.directory.rglob("summary.json")]


def in_own_mounts(setup):
    return ["unshare", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh", *AUTOLAUNCH]


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=signal.pause).start()",
        "concurrent.futures.ThreadPoolExecutor().submit(signal.pause)",
        "threading.Thread(target=signal.pause).start(); sys.excepthook = sys.__excepthook__",
    ],
)
@pytest.mark.slow
def test_an_exception_ends_the_job_though_a_thread_lives_on(launcher, start):
    script = launcher.script(f"""
        import concurrent.futures, os, signal, sys, threading
        {start}
        if os.environ["RANK"] == "1": raise ValueError("loss is NaN")
    """)
    done = launcher.run("--nproc-per-node", 2, "--shutdown-timeout", 1, script, status=1)
    assert re.search(r"error: rank 1 .* raised an exception(.|\n)*ValueError: loss is NaN", done.stderr)


@pytest.mark.slow
def test_an_exception_that_was_only_shown_ends_nothing(launcher):
    script = launcher.script("""
        import ctypes, sys, threading
        ctypes.pythonapi.PyRun_SimpleString(b"1 / 0")
        try: 1 / 0
        except ZeroDivisionError: sys.excepthook(*sys.exc_info())
        threading.Timer(0.5, print, ["FINISHED"]).start()
    """)
    assert launcher.run("--shutdown-timeout", 0, script).stdout == "FINISHED\n"


@pytest.mark.parametrize("node_rank", [0, 1])
def test_a_join_timeout_leaves_a_summary_and_the_error_file(launcher, node_rank):
    flags = ["--nnodes", 2, "--node-rank", node_rank, "--master-port", *free_ports(1), "--rdzv-conf", "timeout=0.2"]
    launcher.run(*flags, launcher.script(""), env={"TORCHELASTIC_ERROR_FILE": "error.json"}, status=125)
    (summary,) = summaries(launcher)
    assert (summary["status"], summary["ended"], summary["attempts"]) == (125, True, [])
    assert "join" in summary["cause"]["text"]
    assert "join" in json.loads((launcher.directory / "error.json").read_text())["message"]["message"]


@pytest.mark.parametrize(("warned", "status", "kind"), [(False, None, "launcher"), (True, 143, "signal")])
def test_the_summary_is_true_when_everything_is_killed(launcher, warned, status, kind):
    job = launcher.start("--nproc-per-node", 2, launcher.script(STUBBORN))
    job.expect("READY", 2)
    if warned:
        os.kill(job.pid, signal.SIGTERM)
        job.expect("workers have 30 s")
    expected = status, kind, False, [None, None]

    def said():
        (summary,) = summaries(launcher)
        ranks = [rank["status"] for attempt in summary["attempts"] for rank in attempt["ranks"]]
        return summary["status"], summary["cause"]["kind"], summary["ended"], ranks

    eventually(said, lambda seen: seen == expected)
    everything = [job.pid, *(child.pid for child in psutil.Process(job.pid).children(recursive=True))]
    for pid in everything[:2]:  # the launcher and its agent
        os.kill(pid, signal.SIGKILL)
    assert wait_until_gone(everything) == []
    assert said() == expected


def test_the_question_about_killwait_outlasts_the_sigterm_that_prompts_it(launcher):
    scontrol = launcher.directory / "scontrol"
    scontrol.write_text("#!/bin/sh\nkill -TERM $$\necho JobState=COMPLETING\necho KillWait = 5 sec\n")
    scontrol.chmod(0o755)
    code = "from autolaunch.launch.slurm.scontrol import next_kill; print(*next_kill('7'))"
    done = launcher.run(program=[sys.executable, "-c", code], env={"PATH": str(launcher.directory)})
    assert done.stdout.split() == ["5.0", "True"]


@pytest.mark.lab
@pytest.mark.alone  # Slurm has two seconds to answer
@pytest.mark.parametrize(("header", "line"), [("-N2", "exec autolaunch"), ("-N1", "exec autolaunch --standalone")])
def test_a_checkpoint_that_outlasts_killwait(lab, launcher, header, line):
    job = lab.submit(f"{header} --gres=gpu:1", f"{line} -v {launcher.script(STUBBORN)}")
    job.expect("READY", int(header[2]))
    lab.control("exec", "scancel", *["--full"] * ("standalone" in line), job.id)
    job.finish()
    assert "workers have 5 s to exit. That is Slurm's KillWait" in job.output, job.output
    assert [summary["status"] for summary in summaries(launcher)] == [143]
    # Slurm's SIGKILL can fall into the last rewrite of the summary, whose temporary file then stays beside it.
    left = [path for path in (launcher.directory / "tmpdir").glob("*/*") if not path.match(".autolaunch-*.tmp")]
    assert [path.name for path in left] == ["summary.json"]


@pytest.mark.lab
def test_a_sigterm_that_does_not_end_the_slurm_job_gives_the_whole_timeout(lab, launcher):
    job = lab.submit("-N1 --gres=gpu:1", f"exec autolaunch --shutdown-timeout 600 {launcher.script(STUBBORN)}")
    job.expect("READY")
    lab.control("exec", "scancel", "--batch", "--signal=TERM", job.id)
    assert job.expect(r"got SIGTERM; (.*)\n")[0].startswith(("workers have 600 s to exit.", "workers have up to 600 s"))


def test_a_signal_during_the_stop_after_a_failure_is_the_cause(launcher):
    script = launcher.script("""
        import os, signal, sys
        if os.environ["RANK"] == "1":
            sys.exit(input() and 3)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("READY")
        signal.sigwait([signal.SIGTERM])
        print("SAVING")
        input()
    """)
    job = launcher.start("--nproc-per-node", 2, "--max-restarts", 2, script)
    job.expect("READY")
    os.write(job.process.stdin.fileno(), b"fail\n")
    job.expect("SAVING")
    os.kill(job.pid, signal.SIGTERM)
    job.expect("got SIGTERM while the workers were being stopped")
    os.write(job.process.stdin.fileno(), b"saved\n")
    assert job.finish() == 143
    assert re.search(r"stopped by SIGTERM, so the job is not restarted.*\n.*rank 1 .* status 3", job.output)
    [summary] = summaries(launcher)
    assert (summary["cause"]["kind"], summary["attempts"][0]["cause"]["rank"]) == ("signal", 1)


FLOODS = """
import os, select, signal, sys
os.set_blocking(1, False)
while select.select([], [1], [], 1)[1]:
    os.write(1, b"x" * 4095 + b"\\n")
print("STILL HEARD", file=sys.stderr)
open("blocked", "a").close()
sys.exit(3) if sys.argv[1:] else signal.pause()
"""


@pytest.mark.parametrize("flags", [[], [*SIMULATED, "--nnodes", "1"]])
@pytest.mark.parametrize("ending", ["signal", "failure"])
@pytest.mark.slow
def test_a_stdout_that_nobody_reads_holds_up_neither_stderr_nor_the_end(launcher, flags, ending):
    os.mkfifo(unread := launcher.directory / "unread")
    reader = os.open(unread, os.O_RDONLY | os.O_NONBLOCK)
    program = ["sh", "-c", 'exec "$@" > unread', "sh", *AUTOLAUNCH]
    job = launcher.start(*flags, launcher.script(FLOODS), *["fail"] * (ending == "failure"), program=program)
    job.expect("STILL HEARD")
    if ending == "signal":
        os.kill(job.pid, signal.SIGTERM)
    assert job.finish() == (143 if ending == "signal" else 3)
    assert "autolaunch: error:" in job.output
    os.close(reader)


@pytest.mark.slow
def test_a_signal_ends_a_launcher_whose_stderr_nobody_reads_either(launcher):
    os.mkfifo(launcher.directory / "blocked")
    job = launcher.start(launcher.script(FLOODS))
    (launcher.directory / "blocked").read_text()
    os.kill(job.pid, signal.SIGTERM)
    assert job.process.wait(PATIENCE) == 143


@pytest.mark.parametrize("flags", [["--local-ranks-filter", 0, "--tee", 3], ["--redirects", 1]])
def test_a_hidden_prompt_is_announced(launcher, flags):
    job = launcher.start(
        "--nproc-per-node", 2, *flags, launcher.script("import os\nos.environ['RANK'] == '1' and breakpoint()")
    )
    job.expect("rank 1 .* waits at a prompt")


def test_the_terminal_gets_its_echo_back(launcher):
    script = launcher.script("import os, tty; tty.setraw(0); os.kill(os.getpid(), 9)")
    ours, theirs = os.openpty()
    before = termios.tcgetattr(theirs)
    done = subprocess.run(
        [*AUTOLAUNCH, script], stdin=theirs, cwd=launcher.directory, env=launcher.env, capture_output=True
    )
    assert (done.returncode, termios.tcgetattr(theirs)) == (137, before)
    os.close(ours), os.close(theirs)


@pytest.mark.root
def test_a_childs_out_of_memory_kill_is_told(launcher):
    counter = "/sys/fs/cgroup/memory/memory.oom_control /sys/fs/cgroup/memory.events"
    setup = f"mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory && echo oom_kill 0 | tee {counter}"
    command = ["--no-python", "sh", "-c", f"echo oom_kill 1 | tee {counter}; exit 1"]
    stderr = launcher.run(*command, program=in_own_mounts(setup), status=1).stderr
    assert "exited with status 1" in stderr
    assert "cgroup counted an out-of-memory kill" in stderr


def test_a_crash_among_many_threads_keeps_its_message(launcher):
    script = launcher.script("""
        import os, signal, threading
        def deep(n): deep(n - 1) if n else signal.pause()
        for _ in range(60): threading.Thread(target=deep, args=[20], daemon=True).start()
        os.write(2, b"terminate called after throwing an instance of 'c10::Error'\\n  what(): the reason\\n")
        os.abort()
    """)
    verdict = launcher.run(script, status=134).stderr.rpartition("autolaunch: error:")[2]
    assert "what(): the reason" in verdict
    assert "line 6 in <module>" in verdict


@pytest.mark.parametrize("free_kib", [0, 4, 20])
@pytest.mark.root
def test_a_full_tmpdir_gives_way_to_another(launcher, free_kib):
    setup = f"mount -t tmpfs -o size=64k none tmpdir && head -c {64 - free_kib}k /dev/zero > tmpdir/full"
    script = launcher.script("import json, os; print(len(json.load(open(os.environ['WORLD_TOPOLOGY_FILE']))['ranks']))")
    done = launcher.run(*SIMULATED, "--log-dir", "logs", script, program=in_own_mounts(setup))
    assert done.stdout == "2\n" * 8
    assert [summary["status"] for summary in summaries(launcher)] == [0]


@pytest.mark.root
def test_with_nowhere_to_write_the_node_and_the_places_are_named(launcher):
    places = "tmpdir /tmp /var/tmp /dev/shm ."
    setup = f"for p in {places}; do mount --rbind $p $p && mount -o remount,bind,ro $p || exit; done; cd $PWD"
    stderr = launcher.run(launcher.script(""), program=in_own_mounts(setup), status=125).stderr
    assert f"{os.uname().nodename} has nowhere to write" in stderr
    assert f"{launcher.directory}/tmpdir: Read-only file system" in stderr


def test_a_node_that_cannot_use_the_log_directory_says_where_its_logs_are(launcher):
    launcher.script("", "file")
    flags = ["--nnodes", 2, "--master-port", *free_ports(1), "--redirects", 1]
    script = launcher.script("print('kept')")
    jobs = [launcher.start(*flags, "--node-rank", n, "--log-dir", d, script) for n, d in enumerate(["logs", "file"])]
    assert [job.finish() for job in jobs] == [0, 0]
    (moved,) = re.findall(r"cannot make a directory in file: .* Its logs go to (.*)", jobs[1].output)
    assert (launcher.directory / moved / "attempt_0/0/stdout.log").read_text() == "kept\n"


def test_a_low_limit_on_files_stops_only_a_job_that_needs_more(launcher):
    limited = ["sh", "-c", 'ulimit -n 48; exec "$@"', "sh", *AUTOLAUNCH]
    assert launcher.run("--nproc-per-node", 2, "--no-python", "echo", program=limited).stdout == "\n\n"
    assert (
        "ulimit -n" in launcher.run("--nproc-per-node", 40, "--no-python", "echo", program=limited, status=125).stderr
    )


def test_a_script_that_uses_mpi_is_warned_of_once(launcher):
    launcher.script("", "mpi4py.py")
    assert launcher.run("--nproc-per-node", 4, launcher.script("import mpi4py")).stderr.count("srun or mpirun") == 1
    only_looks = launcher.script("import importlib.util; importlib.util.find_spec('mpi4py')")
    assert "mpirun" not in launcher.run("--nproc-per-node", 4, only_looks).stderr
