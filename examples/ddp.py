"""Data-parallel training, with one rank made slow or stuck on request.

torchrun --nproc-per-node 4 examples/ddp.py --slow-rank 1
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn

import otel_steptime as st

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--slow-rank", type=int, help="this rank's forward takes 50 ms longer")
parser.add_argument("--stuck-rank", type=int, help="this rank hangs for 12 s in step 30")
args = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo" if device == "cpu" else "nccl")
layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
model = nn.parallel.DistributedDataParallel(layers.to(device))
optimizer = torch.optim.AdamW(model.parameters())

st.setup("ddp")
for step in st.steps(range(50), samples=64):
    with st.section("forward"):
        batch = torch.randn(64, 256, device=device)
        loss = (model(batch) - batch).square().mean()
        if dist.get_rank() == args.slow_rank:
            time.sleep(0.05)
        if dist.get_rank() == args.stuck_rank and step == 30:
            time.sleep(12)
    with st.section("backward"):
        loss.backward()
    with st.section("optimizer"):
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
