"""Train a small image classifier whose augmentation is needlessly slow. See docs/tutorial.md."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

BATCH, SIZE, CROP, BLUR = 32, 160, 32, 7


def blur(image):
    return F.avg_pool2d(image.float() / 255, BLUR, stride=1)


class Images(Dataset):
    """Synthetic uint8 images, served as blurred random crops."""

    def __init__(self, length, fast):
        self.length, self.fast = length, fast
        self.images = torch.randint(256, (256, 3, SIZE, SIZE), dtype=torch.uint8)
        self.labels = torch.randint(10, (256,))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        index %= len(self.images)
        image = self.images[index]
        span = CROP + BLUR - 1  # the pixels that one blurred crop depends on
        y, x = torch.randint(SIZE - span + 1, (2,)).tolist()
        if self.fast:  # crop, then blur what is left: the same pixels
            crop = blur(image[:, y : y + span, x : x + span])
        else:  # blur the whole image, then throw most of it away
            crop = blur(image)[:, y : y + CROP, x : x + CROP]
        return crop, self.labels[index]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fast", action="store_true", help="crop before blurring")
    parser.add_argument("--steps", type=int, default=80, metavar="N", help="batches to train on")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # leave a core to the loader
    loader = DataLoader(Images(args.steps * BATCH, args.fast), BATCH, num_workers=1)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters())

    for images, labels in loader:
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"final loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
