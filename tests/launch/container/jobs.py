"""Scripts for workers in a container."""

from tests.driving import REPORTER

# It adds to REPORTER's line what only a container changes.
INSIDE = (
    """
import importlib.util, os, sys, autolaunch
os.environ.update(
    PYTHON=sys.executable,
    PLACE=str(autolaunch.placement().rank),
    LINKED=str(autolaunch.topology().world_size),
    MODULES=" ".join(n for n in ("of_image", "of_host", "psutil", "click", "pynvml") if importlib.util.find_spec(n)),
    WRITES_OURS=str(os.access(autolaunch.__file__, os.W_OK)),
)
"""
    + REPORTER
)

# On each signal it reads files of the image that it has not read before, as a script that saves does.
SAVER = """
import os, signal, sys
def say(word): os.write(1, f"{word} {os.environ['RANK']} {os.getpid()}\\n".encode())
def warn(*_):
    import decimal
    say("WARNED")
def save(*_):
    import email.parser
    say("SAVED")
    sys.exit()
signal.signal(signal.SIGUSR1, warn)
signal.signal(signal.SIGTERM, save)
say("READY")
while True: signal.pause()
"""

# The first attempt fails on rank 1, and the second ends well.
TRAINER = """
import atexit, os, sys, torch, torch.distributed as dist
import torch.distributed.nn  # or the optimizer imports it, and it keeps the group open
dist.init_process_group("gloo")
atexit.register(dist.destroy_process_group)  # also after the exception, or gloo can crash while Python exits
weights = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.1)
for step in range(8):
    dist.all_reduce(total := torch.ones(1))
    optimizer.step()
is_real = "AUTOLAUNCH_TRACING" not in os.environ
if is_real and os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise ValueError("bad shard")
dist.barrier()
os.write(1, f"SUM {total.item()} {sys.executable}\\n".encode())
"""
