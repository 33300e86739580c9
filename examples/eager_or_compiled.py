"""Lets the job find out whether torch.compile pays on this machine, and keep to the answer."""

import argparse

import torch
from torch import nn

import otel_steptime as st

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="inductor")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True).to(device)
optimizer = torch.optim.AdamW(model.parameters())
compiled = torch.compile(model, backend=st.compile_backend(args.backend))


def with_gradients(forward):
    # The backward pass is compiled too, so it belongs in what is compared.
    return lambda batch: forward(batch).square().mean().backward()


train = st.fastest(with_gradients(model), with_gradients(compiled), name="encoder")
st.setup("eager-or-compiled", warmup_steps=20)
for batch in st.steps(torch.randn(16, 32, 128, device=device) for _ in range(80)):
    train(batch)
    with st.section("optimizer"):
        optimizer.step()
        optimizer.zero_grad()
print("chose the", train.decision)
