"""What `steptime run` costs loops whose modules are tiny, as in reinforcement learning."""

import sys
import tempfile

import torch
from torch import nn
from turns import serve, spread, take_turns

import otel_steptime as st

TURNS, WARM, ROUNDS = 120, 30, 3


def on_policy(actor, critic, optimizer):
    one, many = torch.randn(4, 4), torch.randn(128, 4)
    with torch.no_grad():
        for _ in range(128):
            actor(one), critic(one)
    for _ in range(16):
        (actor(many).mean() + critic(many).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def replay_buffer(actor, target, optimizer):
    one, many = torch.randn(1, 4), torch.randn(128, 4)
    for _ in range(16):
        for _ in range(10):
            actor(one).argmax().item()
        with torch.no_grad():
            wanted = target(many)
        (actor(many) - wanted).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def contend(job, timed):
    torch.set_num_threads(1)
    layers = [(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()) for _ in range(2)]
    models = [nn.Sequential(*each, nn.Linear(64, 2)) for each in layers]
    optimizer = torch.optim.Adam(p for model in models for p in model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        if timed == "timed":
            st.setup(run_dir=folder, print_summary=False)
            st.instrument()
        serve(lambda: globals()[job](*models, optimizer))
        st.shutdown()


if sys.argv[1:]:
    contend(*sys.argv[1:])
else:
    for job in ("on_policy", "replay_buffer"):
        contenders = {way: ([__file__, job, way], None) for way in ("plain", "timed")}
        rounds = [take_turns(contenders, TURNS) for _ in range(ROUNDS)]
        added = [sum(each["timed"][WARM:]) / sum(each["plain"][WARM:]) - 1 for each in rounds]
        step_ms = sum(rounds[0]["plain"]) / TURNS / 16 * 1e3
        print(f"{job}, {step_ms:.1f} ms an update: {spread(added)} more CPU time")
