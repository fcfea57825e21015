"""A small data-parallel training loop that saves checkpoints, and that can be told to go wrong.

It needs PyTorch but no GPU, and it runs under torchrun too. docs/tutorial.md uses it.
"""

import argparse
import atexit
import os
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--checkpoint", help="save to this file every 10 steps, and resume from it")
parser.add_argument("--fault", choices=["crash", "hang", "slow"], help="what happens to rank 1 at step 25")
args = parser.parse_args()

dist.init_process_group("gloo")
atexit.register(dist.destroy_process_group)  # also after an exception, or gloo can crash while Python exits
rank = dist.get_rank()
is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
fault = args.fault if rank == 1 and is_first_attempt else None


def load_batch(step):
    if fault == "crash" and step == 25:
        raise OSError("shard 17 of the data set is unreadable")
    if fault == "hang" and step == 25:
        time.sleep(3600)
    if fault == "slow" and step >= 25:
        time.sleep(0.1)
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(1000 * step + rank))
    return inputs, inputs.sum(dim=1)


weights, steps_done = torch.zeros(16), 0
if args.checkpoint and os.path.exists(args.checkpoint):
    weights, steps_done = torch.load(args.checkpoint, weights_only=True)
    if rank == 0:
        print(f"resuming after step {steps_done}")

for step in range(steps_done + 1, args.steps + 1):
    inputs, targets = load_batch(step)
    errors = inputs @ weights - targets
    gradient = 2 * errors @ inputs / len(inputs)
    dist.all_reduce(gradient)
    weights -= 0.02 * gradient / dist.get_world_size()
    if rank == 0 and step % 10 == 0:
        print(f"step {step}: loss {errors.square().mean():.2f}")
        if args.checkpoint:
            # A crash in the middle of a save must not damage the last checkpoint.
            torch.save((weights, step), f"{args.checkpoint}.new")
            os.replace(f"{args.checkpoint}.new", args.checkpoint)
