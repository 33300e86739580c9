"""A script that knows nothing of the timer. Time it with: steptime run examples/unmodified.py"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

inputs = torch.randn(2560, 128)
labels = (inputs[:, 0] > 0).long()
train = DataLoader(TensorDataset(inputs[:2048], labels[:2048]), 64, shuffle=True)
held_out = DataLoader(TensorDataset(inputs[2048:], labels[2048:]), 64)
model = nn.Sequential(nn.Linear(128, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Linear(1024, 2))
optimizer = torch.optim.Adam(model.parameters())

for epoch in range(2):
    for x, y in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    with torch.no_grad():
        right = sum((model(x).argmax(1) == y).sum().item() for x, y in held_out)
    print(f"epoch {epoch}: accuracy {right / 512:.2f}")
