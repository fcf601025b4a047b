"""Sync mode: N ranks with batch B compute what one computes with batch N x B."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import free_port
from ibsync import ClusterError, DivergedError, IBSync, InputError
from ibsync.config.launch import LaunchConfig
from ibsync.library import interface
from ibsync.sync.allreduce import buckets

BATCH, STEPS = 4, 5
OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, weight_decay=0.01),
    "Nesterov": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, nesterov=True),
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, 0.001),
}


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "_MIN_BUCKET_BYTES", 64)


def in_step(ranks, work):
    """Call `work(rank, join)` for each rank, which keeps its number as under a launcher."""
    port, own = free_port(), threading.local()

    def run(rank):
        where = {"server": "127.0.0.1"} if rank else {"clients": ranks - 1}
        own.launch = LaunchConfig(**where, port=port, rank=rank, loopback_only=True)
        with contextlib.ExitStack() as made:
            return work(rank, lambda *a, **k: made.enter_context(IBSync(*a, mode="sync", **k)))

    launch = mock.patch.object(interface, "launch_from_keywords", lambda *_: own.launch)
    with launch, ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, range(ranks)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)
        self.hidden, self.rare, self.never = nn.Linear(12, 12), nn.Linear(12, 1), nn.Linear(2, 2)
        self.out = nn.Linear(12, 1)
        self.nested = False
        self.double()

    def forward(self, x):
        features = self.conv(x).flatten(1)
        for _ in range(2):
            twice = (self.hidden, features.tanh())
            features = checkpoint(*twice, use_reentrant=True) if self.nested else twice[0](twice[1])
        odd = x[:, 0, 0, 0] > 1.5
        loss = (self.out(features) - x.mean((1, 2, 3))[:, None]).square().mean()
        return loss + self.rare(features[odd]).sum() / len(x) if odd.any() else loss


def batches(ranks):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(STEPS, ranks, BATCH, 2, 4, 4, generator=generator, dtype=torch.float64)


def plain(model, optimizer, step, x):
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()


def clipped(model, optimizer, step, x):
    optimizer.zero_grad()
    model(x).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def accumulated(model, optimizer, step, x):
    optimizer.zero_grad(set_to_none=False)
    for half in (x[::2], x[1::2]):
        model(half).backward()
    optimizer.step()


def by_hand(model, optimizer, step, x):
    weights = list(model.parameters())
    for each, gradient in zip(
        weights, torch.autograd.grad(model(x), weights, allow_unused=True), strict=True
    ):
        each.grad = gradient
    optimizer.step()


def with_closure(model, optimizer, step, x):
    optimizer.zero_grad()
    optimizer.step(lambda: model(x).backward())


def thawed(model, optimizer, step, x):
    model.conv.requires_grad_(step not in (1, 2))
    clipped(model, optimizer, step, x)


def thawed_and_checkpointed(model, optimizer, step, x):
    model.nested = True
    model.out.requires_grad_(step not in (1, 2))
    clipped(model, optimizer, step, x)


def checkpointed(model, optimizer, step, x):
    model.nested = True
    plain(model, optimizer, step, x)


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.state_dict().values()])


def train_both_ways(ranks, make_optimizer, loop):
    torch.manual_seed(0)
    models, data = [Net() for _ in range(ranks)], batches(ranks)
    alone = copy.deepcopy(models[0])

    def work(rank, join):
        optimizer = make_optimizer(models[rank].parameters())
        sync = join(models[rank], optimizer)
        for step in range(STEPS):
            loop(models[rank], optimizer, step, data[step, rank])
        sync.close()
        assert sync.steps == STEPS
        return flat(models[rank])

    together = in_step(ranks, work)
    optimizer = make_optimizer(alone.parameters())
    for step in range(STEPS):
        loop(alone, optimizer, step, data[step].flatten(0, 1))
    assert all(torch.equal(each, together[0]) for each in together)
    torch.testing.assert_close(together[0], flat(alone), rtol=1e-9, atol=1e-9)
    return together[0]


def test_the_data_leave_a_layer_unused_on_some_ranks_and_on_all():
    used = (batches(3)[:, :, :, 0, 0, 0] > 1.5).any(2).sum(1)
    assert 0 in used
    assert 1 in used


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ranks_equal_one_large_batch(name):
    first = train_both_ways(3, OPTIMIZERS[name], plain)
    assert torch.equal(first, train_both_ways(3, OPTIMIZERS[name], plain))


@pytest.mark.parametrize(
    "loop",
    [clipped, accumulated, by_hand, with_closure, thawed, checkpointed, thawed_and_checkpointed],
)
def test_other_loops(loop):
    train_both_ways(3, OPTIMIZERS["SGD"], loop)


def test_a_thawed_layer_is_averaged_with_no_optimizer():
    def work(rank, join):
        model = nn.Linear(1, 1)
        model.weight.requires_grad_(False)
        join(model)
        model.weight.requires_grad_(True)
        model(torch.tensor([2.0 * rank])).backward()
        return model.weight.grad.item()

    assert in_step(2, work) == [1, 1]


def test_statistics_are_averaged_and_constants_keep_their_bits():
    def work(rank, join):
        model = nn.BatchNorm1d(1, momentum=1.0)
        model.register_buffer("table", torch.linspace(0, 1, 1001))
        sync = join(model, torch.optim.SGD(model.parameters(), 0.1))
        model(torch.full((2, 1), 10.0 * rank))
        sync.close()
        assert torch.equal(model.table, torch.linspace(0, 1, 1001))
        return model.running_mean.item()

    assert in_step(3, work) == [10, 10, 10]


def test_a_nan_on_one_rank_stops_all_before_the_weights_change():
    def work(rank, join):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        join(model, optimizer)
        model(torch.tensor([1.0, torch.nan if rank else 1.0])).backward()
        with pytest.raises(DivergedError, match="gradient of weight"):
            optimizer.step()
        assert flat(model).isfinite().all()

    in_step(2, work)


def test_a_flush_on_one_rank_is_an_error():
    def work(rank, join):
        sync = join(np.zeros(3, np.float32))
        with pytest.raises(ClusterError, match=r"rank 1 is at flush\(\), and rank 0 is at a step"):
            sync.flush() if rank else sync.step()

    in_step(2, work)


def test_different_models_do_not_start():
    def work(rank, join):
        with pytest.raises(InputError, match="weight is"):
            join(nn.Linear(2 + rank, 1))

    in_step(2, work)


@pytest.mark.parametrize(("merge", "expected"), [("adaptive", 7 + 2 * 2), ("sum", 7 + 2 * 6)])
def test_an_array(merge, expected):
    def work(rank, join):
        array = np.full(5, 7 + rank, np.float32)
        sync = join(array, merge=merge)
        array += rank + 1
        sync.step()
        array[0] = np.inf if rank == 1 else 0
        with pytest.raises(DivergedError):
            sync.step()
        array += rank + 1
        sync.close()
        return array.tolist()

    assert in_step(3, work) == [[expected] * 5] * 3
