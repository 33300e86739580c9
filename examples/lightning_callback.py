"""Times a Lightning job with one callback."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from otel_steptime.integrations.lightning import StepTimeCallback


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))

    def training_step(self, batch):
        return (self.layers(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", type=int, help="train on the CPU, in this many processes")
    cpus = parser.parse_args().cpus
    trainer = lightning.Trainer(
        callbacks=[StepTimeCallback()],
        max_epochs=2,
        default_root_dir="runs",
        **({"accelerator": "cpu", "devices": cpus} if cpus else {}),
    )
    trainer.fit(Autoencoder(), DataLoader(torch.randn(2048, 256), 64))
