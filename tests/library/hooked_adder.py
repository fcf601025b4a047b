"""python hooked_adder.py: this test host's two ranks add whole numbers through an optimizer.

The second rank of each host uses a GPU's context, on CPU tensors.
"""

import hashlib
import json
import multiprocessing
import os

import torch
import torch._dynamo

from ibsync import IBSync
from ibsync.sync.tensors import contexts


def add(lane):
    if lane % 2:
        contexts.is_in_host_memory = lambda _: False
    model = torch.nn.Sequential(torch.nn.Linear(4, 30_001), torch.nn.Conv2d(4, 9, 3))
    model.to(memory_format=torch.channels_last)
    for each in model.parameters():
        torch.nn.init.constant_(each, 1000 * lane)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    place = {"server": "10.78.0.1"} if lane else {"clients": 3}
    with IBSync(model, optimizer, port=7000, merge="sum", peer_timeout=60, **place) as sync:
        for _ in range(20 + 10 * lane):
            optimizer.zero_grad()
            (-model[0].weight[:, lane].sum() - model[0].bias.sum()).backward()
            (-model[1].weight[:, lane].sum() - model[1].bias.sum()).backward()
            optimizer.step()
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    result = {
        "lanes": [[each.weight[:, n].unique().tolist() for n in range(4)] for each in model],
        "all": [each.bias.unique().tolist() for each in model],
        "steps": sync.steps,
        "resent": sync.stats()["resent"],
        "digest": hashlib.sha256(weights).hexdigest(),
    }
    os.write(1, f"{json.dumps(result)}\n".encode())


if __name__ == "__main__":
    first = 2 * int(os.environ["NODE"])
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(add, [first, first + 1], chunksize=1)
