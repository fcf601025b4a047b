"""torchrun wrapped_script.py ddp|fsdp KEYWORDS: trains on hosts, and prints a digest."""

import hashlib
import json
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import ibsync

_, kind, keywords = sys.argv
if (group := ibsync.host_group()) is None:
    dist.init_process_group("gloo")
model = torch.nn.Linear(3, 5)
if kind == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
else:
    fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
optimizer = torch.optim.Adam(model.parameters())
data = torch.rand(48, 3)
with ibsync.IBSync(model, optimizer, **json.loads(keywords)) as sync:
    for rows in DataLoader(data, 2, sampler=sync.sampler(data)):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
weights = [(each.full_tensor() if kind == "fsdp" else each).tolist() for each in model.parameters()]
digest = hashlib.sha256(repr(weights).encode()).hexdigest()
sys.stdout.write(f"result {digest} {sync.size} {sync.steps}.\n")
dist.destroy_process_group()
