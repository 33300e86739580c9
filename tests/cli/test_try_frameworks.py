"""`steptime try` under the trainers and torchrun."""

import json
import sys

import pytest

from tests.support import contents, free_port, python, script

pytestmark = pytest.mark.jobs

# Each job is slow only while its optimizer is not fused, so the verdict does not hang on noise.
PRELUDE = """
import time, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
register_optimizer_step_pre_hook(lambda x, *_: time.sleep(0.01 if x.defaults["fused"] else 0.1))
"""
LIGHTNING = """
import lightning as L
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
saver = L.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
trainer = L.Trainer(accelerator="cpu", max_epochs=1000, callbacks=[saver])
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(40, 4), 4))
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
arguments = TrainingArguments(
    "out", max_steps=9999, save_steps=10, save_total_limit=1, optim="adamw_torch", use_cpu=True,
    report_to="none",
)
Trainer(Model(4, 1), arguments, train_dataset=[{"x": x} for x in torch.randn(80, 4)]).train()
"""
RANKS = """
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(9999):
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.save(step, f"out/{torch.distributed.get_rank()}.pt")
"""


@pytest.mark.parametrize(
    ("library", "code", "edit"),
    [
        ("lightning", LIGHTNING, "AdamW(..., fused=True)"),
        ("transformers", TRANSFORMERS, 'TrainingArguments(optim="adamw_torch_fused")'),
        ("torch", RANKS, "AdamW(..., fused=True)"),
    ],
    ids=["lightning", "transformers", "torchrun"],
)
def test_a_gain_is_found_in_the_users_terms_and_no_checkpoint_is_left(
    tmp_path, library, code, edit
):
    pytest.importorskip(library)
    script(tmp_path, PRELUDE + code, "train.py")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/0.pt").write_text("the real run's")
    before = contents(tmp_path)
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    command = sys.executable, *(torchrun if code is RANKS else ()), "train.py"
    options = "--budget=200", "--format=json", "--only=fused_optimizer"
    out, _ = python("-m", "otel_steptime", "try", *options, *command, cwd=tmp_path)
    (fused,) = json.loads(out)["experiments"]
    assert (fused["verdict"], fused["edit"]) == ("faster", edit)
    assert fused["results"] in ("identical", "close")
    assert contents(tmp_path) == before
