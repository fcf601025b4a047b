"""torchrun wrapped.py DATA SEED SAMPLES SYSTEM:SLOWNESS...: one process of benchmarks/hosts.py."""

import contextlib
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import ibsync

BATCH, STEP_S, WIDTH = 32, 0.05, 1024


def run(system: str, slowness: int, samples: int, port: int) -> str:
    torch.manual_seed(int(seed))
    layers = [nn.Linear(784, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    model: nn.Module = nn.Sequential(*layers, nn.Linear(WIDTH, 10))
    if system == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("shard"))
    else:
        for part in (layers[0], layers[2], model):
            fully_shard(part, mesh=mesh if system == "hsdp" else mesh["shard"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    sleep_s = STEP_S * (slowness if mesh.get_local_rank("replicate") else 1)
    with contextlib.ExitStack() as stack:
        if system == "hsdp":
            sampler = DistributedSampler(range(samples), seed=int(seed))
        else:
            peers = ["10.78.0.1", "10.78.0.2"]
            sync = stack.enter_context(ibsync.IBSync(model, optimizer, peers=peers, port=port))
            sampler = sync.sampler(samples, seed=int(seed))
        dist.barrier()
        began = time.monotonic()
        for rows in DataLoader(range(samples), BATCH, sampler=sampler):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[rows] / 255), labels[rows])
            time.sleep(sleep_s)
            loss.backward()
            optimizer.step()
    rate = samples / (time.monotonic() - began)
    with torch.no_grad():
        accuracy = (model(test_images / 255).argmax(1) == test_labels).float().mean()
    return f"Result {system} {slowness}: {rate} {accuracy}"


_, path, seed, count, *runs = sys.argv
images, labels, test_images, test_labels = torch.load(path)
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
run("fsdp", 1, 16 * BATCH, 7000)  # The first steps of a process import much.
for port, each in enumerate(runs, 7001):
    result = run(each.partition(":")[0], int(each.partition(":")[2]), int(count), port)
    if dist.get_rank() == 0:
        print(result, flush=True)
dist.destroy_process_group()
