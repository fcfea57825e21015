"""job.py ddp|grid|pipeline SECONDS: four ranks train over gloo, a step in about SECONDS, until `orders` says "end".

The file `orders` may also hold a rank and what it is to do: be slow, hang, hold the gil, stop itself, enter a barrier
or exit. Unless it holds "quiet", the job prints all the time, also while it waits.
"""

import atexit
import ctypes
import datetime
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

# On a busy machine the start can outlast a short --hang-timeout, so a child prints meanwhile.
starting = subprocess.Popen(["sh", "-c", "while echo .; do sleep 1; done"])

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

kind, seconds = sys.argv[1], float(sys.argv[2])
timeout = datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", "1800")))
dist.init_process_group("gloo")
atexit.register(dist.destroy_process_group)  # also after an early exit, or gloo can crash while Python exits
rank, orders, data = dist.get_rank(), Path("orders"), torch.ones(4, 16)


def mine():
    words = orders.read_text().split()
    return words if str(rank) in words else []


def load_batch():
    while "hang" in mine():
        time.sleep(0.2)
    if "gil" in mine():
        ctypes.PyDLL(None).system(b"while grep -q gil orders; do sleep 0.2; done")
    if "stop" in mine():
        print(f"STOPPING {os.getpid()}")
        os.kill(os.getpid(), signal.SIGSTOP)
    if "barrier" in mine():
        dist.barrier()
    if "exit" in mine():
        sys.exit(0)
    return seconds * (1.2 if "slow" in mine() else 1)


def chatter():
    while not time.sleep(0.3):
        if "quiet" not in orders.read_text():
            print(".")


def ddp(work):
    time.sleep(work)
    model(data).sum().backward()


def grid(work):
    for _ in range(2):
        time.sleep(work / 2)
        dist.all_reduce(data.clone(), group=tp)
    dist.all_reduce(data.clone(), group=dp)


def pipeline(work):
    sent = []
    for _ in range(8):
        if rank > 0:
            dist.recv(data, rank - 1)
        time.sleep(work / 8)
        if rank < 3:
            sent.append(dist.isend(data.clone(), rank + 1))
    for request in sent:
        request.wait()


if kind == "ddp":
    layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.001)
tp, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]], timeout)
dp, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], timeout)
list(torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=sum))
dist.barrier()
starting.kill()
starting.wait()
if rank < 2:  # one of them may be the one that stops
    threading.Thread(target=chatter, daemon=True).start()
for step in range(10**9):
    globals()[kind](load_batch())
    if step == 2 and rank == 0:
        print("TRAINING")
    if step % 10 == 9:
        dist.all_reduce(ending := torch.tensor(float("end" in orders.read_text())))
        if ending:
            break
