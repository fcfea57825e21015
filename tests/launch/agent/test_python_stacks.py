import subprocess
import sys

import pytest

from autolaunch.launch.agent.watching.python_stacks import profile

# The profile goes by the names of files and functions, so these stand in for torch's.
CALLS = "import os\ndef all_reduce(): print(flush=True); os.read(0, 1)\ndef recv(): all_reduce()\n"


@pytest.mark.slow
@pytest.mark.root  # py-spy reads a process that is not its child
@pytest.mark.parametrize(
    ("line", "share_in_calls", "is_in_pipeline"),
    [("all_reduce()", 1, False), ("recv()", 1, True), ("print(flush=True); os.read(0, 1)", 0, False)],
)
def test_a_profile_tells_calls_and_pipelines_from_other_work(tmp_path, line, share_in_calls, is_in_pipeline):
    (library := tmp_path / "lib/python3/site-packages/torch/distributed").mkdir(parents=True)
    (library / "distributed_c10d.py").write_text(CALLS)
    (script := tmp_path / "train.py").write_text(f"from distributed_c10d import *\n{line}\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env={"PYTHONPATH": str(library)}, **pipes) as worker:
        worker.stdout.readline()
        found = profile(0, worker.pid, 1)
    (place,) = found.places
    assert place.frame == f'File "{script}", line 2 in <module>'
    assert (place.share_in_calls, found.is_in_pipeline) == (share_in_calls, is_in_pipeline)
