"""Saves a checkpoint every 200 steps, and resumes from it. See docs/restarts.md."""

import argparse
import os
import signal
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--die-at", type=int, metavar="STEP", help="die there, as on a lost machine")
args = parser.parse_args()

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512))
optimizer = torch.optim.Adam(model.parameters())
first = 0
if args.checkpoint.exists():
    first, weights, moments = torch.load(args.checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

for step in range(first, 450):
    if step == args.die_at:
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.randn(64, 512)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step + 1) % 200 == 0:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), args.checkpoint)
