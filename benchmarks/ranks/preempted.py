"""One rank of a job that is killed and restarted: preempted.py SYSTEM SEED FOLDER.

An MLP learns Fashion-MNIST. Each step also sleeps, as it would wait for a GPU, so that four
ranks on few cores train at the speed of four machines.
"""

import logging
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ibsync import IBSync

SYSTEM, SEED, FOLDER = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
NODE, NODES = int(os.environ["NODE"]), 4
HOSTS, COORDINATOR = [f"10.78.0.{n + 1}" for n in range(NODES)], "10.78.0.5"
BATCH, EPOCHS, STEP_S, SAVE_STEPS = 64, 7, 0.05, 10

if SYSTEM == "torchft":
    import torchft

torch.manual_seed(SEED)
images, labels, test_images, test_labels = torch.load(FOLDER.parent / "data.pt", mmap=True)
model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
rate = 0.025 if SYSTEM == "async" else 0.1  # Scaled with the batch of one update.
optimizer = torch.optim.SGD(model.parameters(), rate, 0.9)
total = EPOCHS * len(labels)


def say(event: str, value: float = 0) -> None:
    print(f"{event} at {time.monotonic():.4f}: {value}", flush=True)


def backward(net: nn.Module, rows: torch.Tensor) -> None:
    time.sleep(STEP_S)
    nn.functional.cross_entropy(net(images[rows] / 255), labels[rows]).backward()


def step(net: nn.Module, rows: torch.Tensor) -> None:
    optimizer.zero_grad()
    backward(net, rows)
    optimizer.step()


def rows_at(done: int, rank: int) -> torch.Tensor:
    """Also sets the rate for a job that has done so many samples."""
    optimizer.param_groups[0]["lr"] = rate * (1 - done / total)
    return (torch.arange(BATCH) + done + rank * BATCH) * 7919 % len(labels)


def with_ibsync() -> None:
    logging.basicConfig(level=logging.INFO, format="%(created).3f %(message)s")
    path = FOLDER / f"disk{NODE}/last.pt"
    with IBSync(model, optimizer, peers=HOSTS, port=7000, mode=SYSTEM, checkpoint=path) as sync:
        sampler = sync.sampler(labels, seed=SEED)
        loader = DataLoader(range(len(labels)), BATCH, sampler=sampler)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(loader))
        sync.follow(decay)
        for _ in range(sampler.epoch, EPOCHS):
            for rows in loader:
                step(model, rows)
                decay.step()
                say("Step", decay.last_epoch / decay.total_iters)
            sync.save()


def with_torchrun() -> None:
    """It gets a shared disk, and a checkpoint every half second."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=15))
    path, done, steps = FOLDER / "last.pt", 0, 0
    if path.exists():
        weights, history, done = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(history)
    net = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    while done < total:
        try:
            step(net, rows_at(done, dist.get_rank()))
        except RuntimeError:
            os._exit(1)  # A peer has died, and an orderly exit would take seconds.
        done, steps = done + BATCH * dist.get_world_size(), steps + 1
        say("Step", done / total)
        if steps % SAVE_STEPS == 0 and dist.get_rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), done), f"{path}.part")
            Path(f"{path}.part").replace(path)


def with_torchft() -> None:
    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    socket.gethostname = lambda: HOSTS[NODE]  # The test hosts share one name.
    store = dist.TCPStore(HOSTS[NODE], 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=2)),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=NODES - 1,
        rank=0,
        world_size=1,
        store_addr=HOSTS[NODE],
        store_port=store.port,
        lighthouse_addr=f"http://{COORDINATOR}:29510",
        replica_id=f"host{NODE}",
        hostname=HOSTS[NODE],
        timeout=timedelta(seconds=5),
    )
    # Its DDP wrapper raises when a peer dies in mid-call, so the gradients go in one plain call.
    parameters = list(model.parameters())
    gradients = torch.zeros(sum(each.numel() for each in parameters))
    for each, part in zip(
        parameters, gradients.split([p.numel() for p in parameters]), strict=True
    ):
        each.grad = part.view_as(each)
    while (done := manager.batches_committed() * BATCH) < total:
        manager.start_quorum()
        gradients.zero_()
        backward(model, rows_at(done, NODE))
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            optimizer.step()
            say("Step", manager.batches_committed() * BATCH / total)


say("Ready")
{"torchrun": with_torchrun, "torchft": with_torchft}.get(SYSTEM, with_ibsync)()
with torch.no_grad():
    say("Accuracy", (model(test_images / 255).argmax(1) == test_labels).float().mean().item())
os._exit(0)  # The peers' threads may not end by themselves.
