"""An ordinary DDP script, which never names ibsync itself: ddp_script.py BACKEND...

It trains over each backend in turn, calls the other collectives, and saves all that it got.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Tanh())
        self.wide, self.head, self.unused = nn.Linear(300, 300), nn.Linear(300, 1), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.wide(self.body(x)).tanh())


def train(rank, steps, hook=None, **options):
    torch.manual_seed(rank)
    net = Net()
    net.unused.requires_grad_("find_unused_parameters" in options)
    model = DistributedDataParallel(net, bucket_cap_mb=0.1, **options)
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with model.join():
        for _ in range(steps):
            x = torch.randn(16, 8)
            optimizer.zero_grad()
            (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
    return [each.detach() for each in net.parameters()]


def call_the_rest(rank, size):
    def mine(*shape):
        return torch.arange(torch.Size(shape).numel()).reshape(shape) * (rank + 1.0)

    def room():
        return [torch.zeros(2, 3) for _ in range(size)]

    got = {"gathered": room(), "objects": [None] * size, "at root": room() if rank == 1 else None}
    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        dist.all_reduce(got.setdefault(op, mine(5).long()), getattr(dist.ReduceOp, op))
    works = [dist.all_reduce(got.setdefault(n, mine(n)), async_op=True) for n in (0, 7, 70001)]
    dist.broadcast(got.setdefault("broadcast", mine(3, 2)), size - 1)
    assert all(work.wait() and work.is_completed() for work in works)
    dist.reduce(reduced := mine(4), 1)
    got["reduced"] = reduced if rank == 1 else None
    dist.all_gather(got["gathered"], mine(2, 3))
    dist.all_gather_into_tensor(got.setdefault("flat", torch.zeros(2 * size)), mine(2))
    dist.gather(mine(2, 3), got["at root"], 1)
    parts = list(mine(size, 2))
    dist.scatter(got.setdefault("scattered", torch.zeros(2)), None if rank else parts, 0)
    dist.reduce_scatter(got.setdefault("part", torch.zeros(2)), parts)
    dist.reduce_scatter_tensor(got.setdefault("flat part", torch.zeros(2)), mine(2 * size))
    dist.all_to_all_single(got.setdefault("swapped", torch.zeros(size)), mine(size))
    uneven, sizes = torch.zeros(rank * size), list(range(size))
    dist.all_to_all_single(got.setdefault("uneven", uneven), mine(sum(sizes)), [rank] * size, sizes)
    dist.all_gather_object(got["objects"], 10**rank * rank)
    if rank == 0:  # Any rank between takes no part.
        sends = [dist.isend(mine(n), size - 1, tag=n) for n in (3, 400001)]
        dist.send(mine(2), size - 1)
        assert all(each.wait() for each in sends)
    elif rank == size - 1:
        for n in (400001, 3):
            dist.recv(got.setdefault(f"tag {n}", torch.zeros(n)), 0, tag=n)
        assert dist.recv(got.setdefault("from any", torch.zeros(2))) == 0
    dist.barrier()
    ring = [
        dist.P2POp(dist.isend, mine(900001), (rank + 1) % size),
        dist.P2POp(dist.irecv, got.setdefault("ring", torch.zeros(900001)), (rank - 1) % size),
    ]
    assert all(each.wait() for each in dist.batch_isend_irecv(ring))
    # On the CPU, only a new group can be given a GPU. torch then does the same as at the start.
    named = {"device_id": torch.device("cuda", 0)} if dist.get_backend() == "ibsync" else {}
    pair = dist.new_group([0, size - 1], **named)
    if rank in (0, size - 1):
        dist.all_reduce(got.setdefault("pair", mine(3)), group=pair)
    dist.barrier()
    return got


if __name__ == "__main__":
    torch.set_default_device(os.environ.get("DEVICE"))
    if os.environ.get("DEVICE") == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), size, not rank)
    for turn, backend in enumerate(sys.argv[1:]):
        device = torch.device("cuda", 0) if os.environ.get("DEVICE") == "cuda" else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device)
        results = {
            "plain": train(rank, 8),
            "uneven": train(rank, 3 + rank, find_unused_parameters=True),
            "compressed": train(rank, 3, fp16_compress_hook, gradient_as_bucket_view=True),
            "rest": call_the_rest(rank, size),
        }
        torch.save(results, f"{turn}.{rank}.pt")
        dist.destroy_process_group()
