"""Trains a small image classifier whose augmentation is needlessly slow. See docs/tutorial.md."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

BATCH = 32


class Images(Dataset):
    def __init__(self, length, transform):
        self.length, self.transform = length, transform
        self.images = torch.rand(100, 3, 128, 128)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.transform(self.images[index % 100]), index % 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--fast", action="store_true", help="crop before blurring")
    parser.add_argument("--steps", type=int, default=300, help="batches to train on")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # leave a core to the loader
    blur, crop = transforms.GaussianBlur(7), transforms.RandomCrop(32)
    transform = transforms.Compose([crop, blur] if args.fast else [blur, crop])
    loader = DataLoader(Images(args.steps * BATCH, transform), BATCH, num_workers=args.workers)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters())

    for images, labels in loader:
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
