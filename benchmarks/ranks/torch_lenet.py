"""One rank of LeNet in plain torch, on a test host: torch_lenet.py SETTINGS_AS_JSON.

The peers get their best: channels-last, a fused optimizer, the data in memory as floats, ib-train's
allocator settings, and the rate scaled by the ranks and ramped, with Nesterov momentum. Tests stop
the clock.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import lmdb
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from ibsync import IBSync
from ibsync.bench import peers
from ibsync.caffe.caffe_pb2 import Datum

NODE, NODES, SERVER = int(os.environ["NODE"]), int(os.environ["NODES"]), "10.78.0.1"
BATCH, WARM_UP_STEPS, RAMP_BATCHES, LOCAL_PERIOD = 64, 10, 400, 16


@dataclass(frozen=True)
class Settings:
    system: str  # ddp, ddp-fp16, post-local or ibsync.
    seed: int = 0
    seconds: float = 0  # Measure images/s for this long; or else train up to `accuracy`.
    accuracy: float = 0
    test_batches: int = 200  # Between tests, over all ranks.
    most_batches: int = 8000


def load(name: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    database = lmdb.open(f"data/fashion-mnist/{name}_lmdb", readonly=True, lock=False)
    with database, database.begin() as reader:
        records = zip(range(count), reader.cursor(), strict=False)
        datums = [Datum.FromString(value) for _, (_, value) in records]
    pixels = np.frombuffer(b"".join(each.data for each in datums), np.uint8) / np.float32(256)
    images = torch.from_numpy(pixels).view(-1, 28, 28, 1).permute(0, 3, 1, 2)
    return images, torch.tensor([each.label for each in datums])


def make_lenet() -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(inplace=True), nn.Linear(500, 10)),
    )
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear):  # Caffe's "xavier".
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.bias)
    return model.to(memory_format=torch.channels_last)


class Trainer:
    def __init__(self, settings: Settings, stack: contextlib.ExitStack) -> None:
        torch.manual_seed(settings.seed)
        self.steps, self.settings = 0, settings
        self.net = self.model = make_lenet()
        self.images, self.labels = load("train", 6400 if settings.seconds else 60_000)
        parameters = list(self.net.parameters())
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2]}]
        self.optimizer = torch.optim.SGD(groups, 0.01, 0.9, 0, 5e-4, nesterov=True, fused=True)
        if settings.system == "ibsync":
            place = {"server": SERVER} if NODE else {"clients": NODES - 1}
            self.sync = stack.enter_context(IBSync(self.net, self.optimizer, port=7000, **place))
        else:
            self.model = nn.parallel.DistributedDataParallel(self.net, gradient_as_bucket_view=True)
        if settings.system == "ddp-fp16":
            self.model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        if settings.system == "post-local":
            from torch.distributed.algorithms.model_averaging import averagers

            # A throughput run stands for the long phase after the synchronous start.
            periods = 0 if settings.seconds else RAMP_BATCHES // NODES // LOCAL_PERIOD
            self.synchronous_steps = periods * LOCAL_PERIOD
            self.averager = averagers.PeriodicModelAverager(LOCAL_PERIOD, self.synchronous_steps)

    def step(self) -> None:
        batch, system = self.steps * NODES + NODE, self.settings.system
        scale = 1 if system == "ibsync" else 1 + (NODES - 1) * min(1, batch / RAMP_BATCHES)
        for multiplier, group in enumerate(self.optimizer.param_groups, 1):
            group["lr"] = multiplier * scale * 0.01 * (1 + 1e-4 * batch) ** -0.75
        first = batch % (len(self.labels) // BATCH) * BATCH
        local = system == "post-local" and self.steps >= self.synchronous_steps
        scores = (self.net if local else self.model)(self.images[first : first + BATCH])
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(scores, self.labels[first : first + BATCH]).backward()
        self.optimizer.step()
        if system == "post-local":
            self.averager.average_parameters(self.net.parameters())
            if self.steps % LOCAL_PERIOD == 0:  # The averager leaves the weights contiguous.
                self.net.to(memory_format=torch.channels_last)
        self.steps += 1

    def average(self) -> None:
        """Before a test, and off the clock."""
        for weights in self.net.parameters():
            dist.all_reduce(summed := weights.detach().contiguous())
            weights.detach().copy_(summed / NODES)


def total(value: float) -> float:
    dist.all_reduce(tensor := torch.tensor([value], dtype=torch.float64))
    return tensor.item()


def images_per_s(trainer: Trainer) -> float:
    def timed_steps(count: int) -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(count):
            trainer.step()
        return time.perf_counter() - began

    timed_steps(WARM_UP_STEPS)
    if trainer.settings.system == "ibsync":  # Its ranks need not take equally many steps.
        dist.barrier()
        began = time.perf_counter()
        while (took_s := time.perf_counter() - began) < trainer.settings.seconds:
            trainer.step()
        return total((trainer.steps - WARM_UP_STEPS) * BATCH / took_s)
    count = round(trainer.settings.seconds / total(timed_steps(12) / 12 / NODES))
    return count * BATCH * NODES / total(timed_steps(count) / NODES)


def accuracies(trainer: Trainer) -> Iterator[tuple[float, float]]:
    """Seconds of training, and the accuracy that they gave. The ranks share each test."""
    images, labels = (each.chunk(NODES)[NODE] for each in load("test", 10_000))
    settings, trained_s = trainer.settings, 0.0
    trainer.step()  # Warms up.
    while trainer.steps * NODES < settings.most_batches:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(settings.test_batches // NODES):
            trainer.step()
        trained_s += total(time.perf_counter() - began) / NODES
        if settings.system == "post-local":
            trainer.average()
        elif settings.system == "ibsync":
            trainer.sync.flush()
            dist.barrier()
            trainer.sync.step()  # Takes what the other has flushed.
        with torch.no_grad():
            guesses = torch.cat([trainer.net(part).argmax(1) for part in images.split(100)])
        yield trained_s, total((guesses == labels).sum().item()) / 10_000


def main() -> None:
    settings = Settings(**json.loads(sys.argv[1]))
    peers.tune()
    dist.init_process_group("gloo", f"tcp://{SERVER}:7002", rank=NODE, world_size=NODES)
    with contextlib.ExitStack() as stack:
        trainer = Trainer(settings, stack)
        print("Start training", flush=True)
        if settings.seconds:
            figure = images_per_s(trainer)
        else:
            reached = (s for s, accuracy in accuracies(trainer) if accuracy >= settings.accuracy)
            figure = next(reached, float("inf"))
    print(f"Figure: {figure}", flush=True)
    dist.destroy_process_group()
    peers.leave()


main()
