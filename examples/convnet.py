"""A convnet with BatchNorm learns Fashion-MNIST, by SGD with momentum.

    python examples/convnet.py
    torchrun --nproc-per-node 4 examples/convnet.py
    IBSYNC_PEERS=node0,node1 IBSYNC_PORT=7000 python examples/convnet.py --checkpoint last.pt

It reads the four files that Debian's dataset-fashion-mnist installs; --data names another folder.
"""

import argparse
import gzip
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ibsync import IBSync

BATCH = 64


def read_split(folder: Path, name: str) -> TensorDataset:
    def read(kind: str, header_bytes: int) -> torch.Tensor:
        packed = (folder / f"{name}-{kind}-ubyte.gz").read_bytes()
        return torch.tensor(np.frombuffer(gzip.decompress(packed), np.uint8, offset=header_bytes))

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return TensorDataset(images, read("labels-idx1", 8).long())


def make_model() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*stage(1, 16), *stage(16, 32), *head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, default=60000, help="train on the first so many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    args = parser.parse_args()
    if args.epochs < 1 or args.samples < BATCH:
        parser.error(f"It needs at least one epoch, and {BATCH} samples.")
    try:
        train, test = read_split(args.data, "train"), read_split(args.data, "t10k")
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. Install dataset-fashion-mnist, or give --data.")
    train = TensorDataset(*train[: args.samples])

    local_ranks = map(os.getenv, ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"))
    gpu = int(next(filter(None, local_ranks), 0))
    device = torch.device(f"cuda:{gpu}" if gpu < torch.cuda.device_count() else "cpu")
    torch.manual_seed(args.seed)
    model = make_model().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)

    with IBSync(model, optimizer, checkpoint=args.checkpoint) as sync:
        sampler = sync.sampler(train, seed=args.seed)
        loader = DataLoader(train, BATCH, sampler=sampler)
        steps = args.epochs * len(loader)
        schedule = sync.follow(torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps))
        for epoch in range(sampler.epoch, args.epochs):
            total_loss, batches = torch.zeros((), device=device), 0
            for images, labels in loader:
                optimizer.zero_grad()
                scores = model(images.to(device) / 255)
                loss = nn.functional.cross_entropy(scores, labels.to(device))
                loss.backward()
                optimizer.step()
                schedule.step()
                total_loss, batches = total_loss + loss.detach(), batches + 1
            mean_loss = sync.mean(total_loss / batches, weight=batches)
            if args.checkpoint:
                sync.save()
            if sync.is_leader:
                print(f"Epoch {epoch + 1}: step {sync.steps}, loss {mean_loss:.3f}")

    if sync.is_leader:
        model.eval()
        with torch.no_grad():
            right = sum(
                (model(images.to(device) / 255).argmax(1).cpu() == labels).sum().item()
                for images, labels in DataLoader(test, 500)
            )
        print(f"Test accuracy: {100 * right / len(test):.2f}")


if __name__ == "__main__":
    main()
