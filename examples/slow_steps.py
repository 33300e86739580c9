"""A job in which a step is slow now and then, for a reason that its code does not show."""

import torch
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
optimizer = torch.optim.Adam(model.parameters())
annotations = [{"id": number, "boxes": [[0, 0, 8, 8]]} for number in range(200_000)]

log = []
for step in range(400):
    outputs = model(torch.randn(256, 256))
    outputs.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    log.append([{"step": step, "scores": [row]} for row in outputs.tolist()])
