"""Writes each step's figures to TensorBoard. Usage: tensorboard_hook.py LOG_DIR"""

import sys

import torch
from torch.utils.tensorboard import SummaryWriter

import otel_steptime as st


class TensorBoard(st.Hook):
    def __init__(self, log_dir):
        self.writer = SummaryWriter(log_dir)

    def after_step(self, step):
        self.writer.add_scalar(f"{step.loop}/step_s", step.step_s, step.number)
        for path, seconds in step.sections.items():
            self.writer.add_scalar(f"{step.loop}/{path}_s", seconds, step.number)

    def end(self, summary):
        self.writer.close()


st.setup("tensorboard", hooks=[TensorBoard(sys.argv[1] if sys.argv[1:] else "runs/tensorboard")])
model = torch.nn.Linear(256, 256)
for batch in st.steps(torch.randn(30, 64, 256)):
    with st.section("forward"):
        loss = model(batch).square().mean()
    with st.section("backward"):
        loss.backward()
