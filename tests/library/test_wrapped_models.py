"""A host is one solver: models that DDP has wrapped or FSDP2 has sharded."""

import itertools
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from library import wrapped
from library.wrapped import Net, loss_of, start_hosts, whole, wrap
from torch.utils.data import DataLoader

from ibsync import IBSync

both_wraps = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


@pytest.fixture(autouse=True)
def _end_hosts():
    yield
    while wrapped.started:
        wrapped.started.pop().kill()


def take_step(net, optimizer, rows):
    optimizer.zero_grad()
    loss_of(net, rows).backward()
    optimizer.step()


def train(host, kind):
    net, index = wrap(Net(host), kind), dist.get_rank()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    seen, readings = [], []
    with IBSync(net, optimizer) as sync:
        sampler = sync.sampler(240)
        loader = DataLoader(range(240), 4, sampler=sampler)
        schedule = sync.follow(
            torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 3 * len(loader))
        )
        mean = sync.mean(2.0 * sync.rank + index, weight=1 + index)
        told = sync.broadcast("from the last" if (sync.rank, index) == (1, 1) else None)
        for epoch in range(3):
            if index == (host + epoch) % 2:
                next(iter(loader))
            for rows in loader:
                take_step(net, optimizer, rows)
                schedule.step()
                seen += rows.tolist()
                readings.append((sync.steps, sync.size, sync.is_leading_host, schedule.last_epoch))
    with torch.no_grad():
        loss = float(loss_of(net.eval(), range(240)))
    facts = len(sampler), mean, told, sync.steps
    return whole(net), seen, readings, facts, sync.is_leader, loss, sync.stats()


@both_wraps
def test_two_hosts_of_two_processes_train_one_model_on_each_sample_once(kind):
    _, hosts = start_hosts([2, 2], train, kind)
    weights, seen, readings, facts, leads, losses, stats = zip(
        *hosts[0].results(), *hosts[1].results(), strict=True
    )
    assert all(each == weights[0] for each in weights)
    assert Counter(itertools.chain(*seen)) == Counter(3 * [*range(240)])
    assert readings[0] == readings[1] and readings[2] == readings[3]
    steps = len(readings[0]) + len(readings[2])
    assert set(facts) == {(60, 10 / 6, "from the last", steps)}
    assert sum(leads) == 1 and losses[0] < 0.05
    assert all(each["ucast_sent"] for each in stats)
