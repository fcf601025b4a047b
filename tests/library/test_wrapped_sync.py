"""Sync mode on hosts of several processes."""

import contextlib
import itertools
import os
import signal

import pytest
import torch
import torch.distributed as dist
from library.wrapped import Net, loss_of, start_hosts, take_step, whole, wrap
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from harness.processes import PATIENCE_S, wait_until
from ibsync import DivergedError, IBSync

both_wraps = pytest.mark.parametrize("kind", ["ddp", "fsdp"])
SAMPLES = 10**6  # More than any test trains on.


class Checkpointed(Net):
    """Its first layer runs twice, and its last one's gradients come in a nested pass."""

    def forward(self, rows):
        hidden = (self.first(rows) + self.first(rows / 2)).tanh()
        hidden = self.other(self.one(hidden).tanh()).tanh()
        return checkpoint(self.last, hidden, use_reentrant=True)


def plain_net(seed, kind=Net):
    net = kind(seed)
    net.norm = torch.nn.Identity()  # Or the batches' sizes would matter.
    return net


def make_optimizer(net):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def assert_close(weights, net):
    for name, expected in net.state_dict().items():
        torch.testing.assert_close(torch.tensor(weights[name]), expected, rtol=0, atol=2e-5)


@contextlib.contextmanager
def accumulating(net, kind):
    net.set_requires_gradient_sync(False) if kind == "fsdp" else None
    with net.no_sync() if kind == "ddp" else contextlib.nullcontext():
        yield
    net.set_requires_gradient_sync(True) if kind == "fsdp" else None


def train(host, kind, folder):
    """Each step is of two batches, and is clipped."""
    net = wrap(plain_net(host, Checkpointed), kind)
    optimizer, seen = make_optimizer(net), []
    with IBSync(net, optimizer, mode="sync", checkpoint=folder / "last.pt") as sync:
        first = whole(net)
        loader = DataLoader(range(48), 4, sampler=sync.sampler(48))
        schedule = sync.follow(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        for _ in range(2):
            for rows in loader:
                optimizer.zero_grad()
                with accumulating(net, kind):
                    (loss_of(net, rows[:2]) / 2).backward()
                (loss_of(net, rows[2:]) / 2).backward()
                torch.nn.utils.clip_grad_norm_(net.parameters(), 0.2)
                optimizer.step()
                schedule.step()
                seen.append(rows.tolist())
        mean = sync.mean(2.0 * sync.rank + dist.get_rank())
    return first, whole(net), seen, (mean, sync.steps, sync.size, len(loader))


@both_wraps
def test_hosts_compute_what_one_process_does_with_all_their_batches(kind, tmp_path):
    hosts = start_hosts([2, 2], train, kind, tmp_path)[1]
    first, last, seen, facts = zip(*hosts[0].results(), *hosts[1].results(), strict=True)
    assert all(each == last[0] for each in last) and set(facts) == {(1.5, 6, 2, 3)}
    batches = [[*itertools.chain(*each)] for each in zip(*seen, strict=True)]
    assert sorted(itertools.chain(*batches)) == sorted(2 * [*range(48)])
    net = plain_net(0, Checkpointed)
    net.load_state_dict({name: torch.tensor(each) for name, each in first[0].items()})
    optimizer = make_optimizer(net)
    for rows in batches:
        optimizer.zero_grad()
        loss_of(net, rows).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.2)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    assert_close(last[0], net)
    assert torch.load(tmp_path / "last.pt")["sync"]["steps"] == 6


def survive(host, kind, victim, is_last=False):
    """Host 1 dies inside its fourth step. When it is back, it takes three and stops the job."""
    net, index = wrap(plain_net(is_last), kind), dist.get_rank()
    optimizer, seen = make_optimizer(net), {}
    with IBSync(net, optimizer, mode="sync") as sync:
        for rows in DataLoader(range(SAMPLES), 2, sampler=sync.sampler(SAMPLES)):
            step = sync.steps
            if (host, index, step, is_last) == (1, victim, 3, False):
                last = next(iter(net.parameters()))
                last.register_post_accumulate_grad_hook(lambda _: os._exit(1))
            optimizer.param_groups[0]["lr"] = 0.1 if step < 8 or sync.size == 2 else 0.0
            take_step(net, optimizer, rows)
            seen[step] = rows.tolist(), optimizer.param_groups[0]["lr"]
            if is_last and index == 1 and len(seen) == 3:
                sync.stop()
    return whole(net), seen, sync.size


@pytest.mark.parametrize(("kind", "victim"), [("fsdp", 1), ("ddp", 0)])
def test_a_host_dies_inside_a_step_and_rejoins_and_every_step_is_exact(kind, victim):
    start, (survivor, dying) = start_hosts([2, 2], survive, kind, victim)
    outcomes = dying.outcomes()
    assert outcomes[victim] is None and "error" in outcomes[1 - victim]
    dying.end()
    results = start(1, kind, victim, True).results() + survivor.results()
    assert all(weights == results[0][0] and size == 2 for weights, _, size in results)
    seen = [each for _, each, _ in results]
    assert list(seen[0]) == list(seen[2])[-len(seen[0]) :] and len(seen[0]) >= 3
    with IBSync(torch.zeros(1)) as alone:
        order = list(itertools.islice(alone.sampler(SAMPLES), 24))
    net = plain_net(0)
    optimizer, trained = make_optimizer(net), []
    for step, (_, rate) in seen[2].items():
        rows = [row for each in seen if step in each for row in each[step][0]]
        rows = order[8 * step : 8 * step + 8] if step < 3 else rows
        optimizer.param_groups[0]["lr"] = rate
        take_step(net, optimizer, rows)
        trained += rows
    assert len(set(trained)) == len(trained)
    assert_close(results[0][0], net)


def load_and_diverge(host, kind):
    net, index = wrap(Net(host), kind), dist.get_rank()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    with IBSync(net, optimizer, mode="sync") as sync:
        take_step(net, optimizer, [host, index])
        if sync.rank == 1:
            net.load_state_dict({k: torch.ones_like(v) for k, v in net.state_dict().items()})
        sync.flush()
        loaded = whole(net)
        optimizer.step(lambda: loss_of(net, [host, index]).backward())
        for each in net.parameters():
            each.grad = torch.zeros_like(each)
        before = whole(net)["last.bias"]
        list(net.parameters())[-1].grad.fill_(torch.inf if host else 0)  # One shard is empty.
        with pytest.raises(DivergedError, match=r"last\.bias"):
            optimizer.step()
    return loaded, before, whole(net)


@both_wraps
def test_a_load_on_one_host_reaches_all_and_a_bad_gradient_is_refused_in_all(kind):
    hosts = start_hosts([2, 2], load_and_diverge, kind)[1]
    results = hosts[0].results() + hosts[1].results()
    for loaded, before, last in results:
        assert all(torch.tensor(each).eq(1).all() for each in loaded.values())
        assert last == results[0][2] and last["last.bias"] == before


def fall_silent(host, folder):
    net, index = wrap(Net(host), "fsdp"), dist.get_rank()
    optimizer = torch.optim.AdamW(net.parameters(), 0.001)
    options = {"checkpoint": folder / f"{host}.pt", "rejoin_timeout": PATIENCE_S}
    with IBSync(net, optimizer, mode="sync", **options) as sync:
        is_late = sync.rank == 1
        for rows in DataLoader(range(SAMPLES), 2, sampler=sync.sampler(SAMPLES)):
            take_step(net, optimizer, rows)
            if is_late and (index, sync.steps) == (1, 3) and not (folder / "pid").exists():
                (folder / "pid").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)
            if sync.rank > 1 and sync.stats()["steps"] > 5:
                sync.stop()
    return whole(net), whole(optimizer.state_dict()["state"]), sync.size


def test_a_host_with_a_silent_process_is_given_up_and_rejoins_when_that_wakes(tmp_path):
    log = tmp_path / "log"
    hosts = start_hosts([2, 2], fall_silent, tmp_path, IBSYNC_PEER_TIMEOUT=10, TEST_LOG=log)[1]
    wait_until(lambda: log.exists() and "world size of 1" in log.read_text(), log.read_text)
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
    results = hosts[0].results() + hosts[1].results()
    assert all(each == results[0] and each[2] == 2 for each in results)
