"""Loads that the job must not take: unfinished, not finite, or by a rank that has just joined."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from library.problems import assert_same, copy_state, make_net, train
from library.threads import start_ranks
from library.writes import by_copies, by_state_dict, sgd

from harness import free_port
from harness.processes import wait_until
from ibsync import DivergedError, IBSync
from ibsync.sync.merge.context import Context


@pytest.mark.parametrize(("ranks", "loader"), [(2, 0), (2, 1), (3, 0), (3, 2)])
def test_a_load_that_its_rank_does_not_finish_is_taken_back(ranks, loader, monkeypatch):
    assign = Context.assign

    def assign_half(context, assignments):
        assign(context, assignments[:1])
        raise KeyboardInterrupt

    monkeypatch.setattr(Context, "assign", assign_half)

    def work(_, join):
        with join(net := make_net(), sgd(net)) as sync:
            if sync.rank == loader:
                net.load_state_dict(copy_state(make_net(9)))
        return copy_state(net)

    states = [each.result() for each in start_ranks(ranks, work) if not each.exception()]
    assert_same(states, [copy_state(make_net())] * (ranks - 1))


def test_a_load_that_is_not_finite_reaches_nobody():
    def work(index, join):
        with join(net := make_net(), sgd(net)):
            if index:
                net.load_state_dict({"2.bias": torch.tensor([torch.nan])}, strict=False)
                net.load_state_dict({"0.bias": torch.ones(16)}, strict=False)
        return copy_state(net)

    healthy, diverged = start_ranks(2, work)
    assert_same(healthy.result(), copy_state(make_net()))
    with pytest.raises(DivergedError, match=r"2\.bias"):
        diverged.result()


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("load", [by_state_dict, by_copies])
def test_a_rank_that_rejoins_from_its_checkpoint_rolls_nobody_back(
    device, load, has_optimizer, caplog
):
    caplog.set_level(logging.INFO, "ibsync")
    address = {"port": free_port(), "interface": "lo", "transport": "udp", "peer_timeout": 60}
    net = make_net(device=device, norm=True)
    old = copy_state(net)

    def rejoin():
        net = make_net(1, device, norm=True)
        optimizer = torch.optim.SGD(net.parameters(), 0) if has_optimizer else None
        with IBSync(net, optimizer, server="127.0.0.1", **address) as sync:
            load(net, old)
            sync.load_state_dict({"version": 1, "steps": 1020, "samplers": []})
            (optimizer or sync).step()
            steps.append(sync.steps)
        return copy_state(net), sync.steps

    steps = []
    with ThreadPoolExecutor(1) as threads:
        with IBSync(net, optimizer := sgd(net), clients=0, **address) as sync:
            sync.load_state_dict({"version": 1, "steps": 1000, "samplers": []})
            train(net, optimizer, 50)
            sync.flush()
            learnt, rejoined = copy_state(net), threads.submit(rejoin)
            wait_until(lambda: steps or rejoined.done())
        state, total = rejoined.result()
    assert_same(state, copy_state(net))
    torch.testing.assert_close(state, learnt)
    assert steps == [1051] and total == sync.steps == 1051 and "discarded" in caplog.text
