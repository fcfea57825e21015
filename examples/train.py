"""An ordinary DDP script, as written for torchrun. It needs PyTorch, and uses the GPUs if there are any.

autolaunch examples/train.py --steps 20
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # DDP would import it later, and it would then keep the process group open

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=0.05)
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
for step in range(1, args.steps + 1):
    inputs = torch.randn(32, 16, device=device)
    loss = (model(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 5 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
del model  # it keeps the group open too, and an open gloo group can crash while Python exits
dist.destroy_process_group()
