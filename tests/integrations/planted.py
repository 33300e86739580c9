"""One job with planted times, five ways: planted.py WAY [callback].

Two epochs of 12 batches of 4, two batches a step. A batch takes 20 ms to fetch, 30 forward and 50
backward. Each epoch ends with 3 batches of validation and a checkpoint. It runs on a fake
clock, so the figures are exact.
"""

import importlib
import pickle
import sys
import tempfile

import torch
from torch.utils.data import DataLoader

import otel_steptime as st
from otel_steptime.testing import FakeClock

clock = FakeClock()
st.setup(clock=clock, warmup_steps=0)


class Data(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        clock.advance(0.005)
        return {"x": torch.ones(3), "attention_mask": torch.tensor([1, 1, 0]), "labels": 0}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, x, attention_mask=None, labels=None):
        clock.advance(0.03)
        loss = self.linear(x).mean()
        if loss.requires_grad:
            loss.register_hook(lambda grad: clock.advance(0.05))
        return {"loss": loss}


def plain():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    train, held_out = DataLoader(Data(48), 4), DataLoader(Data(12), 4)
    for _ in range(2):
        for index, batch in enumerate(train):
            net(**batch)["loss"].backward()
            if index % 2:
                optimizer.step()
        for batch in held_out:
            with torch.no_grad():
                net(**batch)
        with tempfile.TemporaryFile() as file:
            torch.save(net.state_dict(), file)


def accelerate():
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
    loaders = DataLoader(Data(48), 4), DataLoader(Data(12), 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net, optimizer, train, held_out = accelerator.prepare(net, optimizer, *loaders)
    for _ in range(2):
        for batch in train:
            with accelerator.accumulate(net):
                accelerator.backward(net(**batch)["loss"])
                optimizer.step()
        for batch in held_out:
            with torch.no_grad():
                net(**batch)
        accelerator.save(net.state_dict(), "model.pt")


def by_hand():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        for index, batch in enumerate(st.steps(DataLoader(Data(48), 4), accumulate=2)):
            with st.section("forward"):
                loss = net(**batch)["loss"]
            with st.section("backward"):
                loss.backward()
            if index % 2:
                with st.section("optimizer"):
                    optimizer.step()
            if index == 11:
                for batch in st.steps(DataLoader(Data(12), 4), "eval"):
                    with st.section("forward"), torch.no_grad():
                        net(**batch)
                with st.section("checkpoint", pause=True), tempfile.TemporaryFile() as file:
                    torch.save(net.state_dict(), file)


def lightning():
    pl = importlib.import_module("pytorch_lightning" if "old" in sys.argv else "lightning.pytorch")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.net(**batch)

        predict_step = validation_step

        def on_train_start(self):
            pickle.dumps(vars(self.trainer).get("save_checkpoint"))  # as for a spawned worker

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    from otel_steptime.integrations.lightning import StepTimeCallback

    def fit(epochs, checkpoint=None):
        trainer = pl.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            accumulate_grad_batches=2,
            log_every_n_steps=3,
            logger=pl.loggers.CSVLogger("logs", name="", version=""),
            enable_progress_bar=False,
            callbacks=[StepTimeCallback()] if "callback" in sys.argv else None,
        )
        trainer.fit(
            Module(), DataLoader(Data(48), 4), DataLoader(Data(12), 4), ckpt_path=checkpoint
        )
        if "old" in sys.argv:
            trainer.predict(Module(), DataLoader(Data(12), 4))
        return trainer.checkpoint_callback.best_model_path

    saved = fit(2)
    if "resume" in sys.argv:
        st.setup(clock=clock, warmup_steps=0, run_dir="resumed")
        fit(3, saved)


def transformers():
    from transformers import Trainer, TrainingArguments

    from otel_steptime.integrations.transformers import StepTimeCallback

    def fit(epochs, resume=None):
        arguments = TrainingArguments(
            "logs",
            num_train_epochs=epochs,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            eval_strategy="epoch",
            save_strategy="epoch",
            logging_steps=3,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        callbacks = [StepTimeCallback()] if "callback" in sys.argv else None
        held_out = {"a": Data(4), "b": Data(8)} if "sets" in sys.argv else Data(12)
        trainer = Trainer(Net(), arguments, None, Data(48), held_out, callbacks=callbacks)
        trainer.train(resume)

    fit(2)
    if "resume" in sys.argv:
        st.setup(clock=clock, warmup_steps=0, run_dir="resumed")
        fit(3, True)


globals()[sys.argv[1]]()
