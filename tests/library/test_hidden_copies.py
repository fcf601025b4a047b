"""Copies of the weights outside an optimizer's state, which are followed or refused."""

import threading

import pytest
import torch
from library.optimizers import (
    HiddenMasters,
    HiddenMastersWithAClosure,
    Lookahead,
    LookaheadWrapper,
)
from library.problems import assert_same, copy_state, loss_of, make_net
from library.threads import run_ranks, start_ranks

from harness.processes import PATIENCE_S
from ibsync import InputError
from ibsync.library.async_mode.overwrite_check import OverwriteCheck


def make_closure(net, count):
    def closure():
        net.zero_grad()
        (loss := loss_of(net, slice(16 * count, 16 * count + 16))).backward()
        return loss

    return closure


def run_in_turns(make_step, steps, device="cpu"):
    """Two ranks take one step each in turn. Returns the futures of their models.

    `make_step(net)` returns the optimizer for `IBSync`, and a function that is given a closure.
    """
    turn = threading.Barrier(2, timeout=PATIENCE_S)

    def work(index, join):
        optimizer, step = make_step(net := make_net(index, device))
        try:
            with join(net, optimizer, ramp_steps=0, look_ahead=0, max_staleness=0) as sync:
                for count in range(2 * steps):
                    turn.wait()
                    if count % 2 == index:
                        step(make_closure(net, count))
                        if optimizer is None:
                            sync.step()
        except InputError:
            turn.abort()
            raise
        return net

    return start_ranks(2, work)


def by_hand(net, kind):
    optimizer = kind(net.parameters())
    return None, lambda closure: (closure(), optimizer.step())


def with_a_closure(net, kind):
    return (optimizer := kind(net.parameters())), optimizer.step


def with_accumulation(net):
    optimizer = HiddenMasters(net.parameters())
    return None, lambda closure: (closure(), closure(), optimizer.step())


def with_loose_slow_weights(net):
    optimizer, lookahead = torch.optim.SGD(net.parameters(), 0.05), Lookahead(net.parameters(), 3)
    return optimizer, lambda closure: (closure(), optimizer.step(), lookahead.pull())


@pytest.mark.parametrize(
    "make_step",
    [
        lambda net: (None, with_loose_slow_weights(net)[1]),
        lambda net: by_hand(net, HiddenMasters),
        lambda net: with_a_closure(net, HiddenMastersWithAClosure),
        with_accumulation,
        with_loose_slow_weights,
    ],
)
def test_other_loops_that_undo_merges_are_refused_within_the_first_steps(device, make_step):
    errors = [each.exception() for each in run_in_turns(make_step, 16, device)]
    assert any(isinstance(each, InputError) and 'mode="sync"' in str(each) for each in errors)


def from_saved_weights(net):
    @torch.no_grad()
    def step(closure):
        saved = [each.clone() for each in net.parameters()]
        torch.enable_grad()(closure)()
        for each, old in zip(net.parameters(), saved, strict=True):
            each.copy_(old - 0.05 * each.grad)

    return None, step


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")


@pytest.mark.parametrize(
    "make_step",
    [
        lambda net: by_hand(net, lambda each: torch.optim.SGD(each, 0.05)),
        lambda net: with_a_closure(net, lambda each: torch.optim.SGD(each, 0.05)),
        lambda net: with_a_closure(net, lbfgs),
        lambda net: (None, lbfgs(net.parameters()).step),
        from_saved_weights,
    ],
)
def test_probes_leave_a_loop_that_builds_on_the_weights_as_it_is(make_step, monkeypatch):
    def work(_, join):
        optimizer, step = make_step(net := make_net())
        with join(net, optimizer) as sync:
            for count in range(12):
                step(make_closure(net, count))
                sync.step()
        return copy_state(net)

    plain = run_ranks(1, work)
    monkeypatch.setattr(OverwriteCheck, "after_step", lambda *_, **__: 0)
    # Only a loop that loses the first offset has a gradient that sees the second.
    tolerance = 0.03 if make_step is from_saved_weights else 1e-4
    torch.testing.assert_close(run_ranks(1, work), plain, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("period", "is_lazy"), [(3, False), (3, True), (12, False)])
@pytest.mark.parametrize("is_given", [True, False])
def test_the_slow_weights_of_a_wrapper_move_with_the_merges(device, period, is_lazy, is_given):
    """With constant gradients, each pull takes back half of its own rank's steps."""
    together = threading.Barrier(2, timeout=PATIENCE_S)
    slopes = [[each.detach() for each in make_net(seed, device).parameters()] for seed in (5, 6)]

    def work(index, join):
        optimizer = torch.optim.SGD((net := make_net(index, device)).parameters(), 0.001)
        wrapper = LookaheadWrapper(optimizer, period, is_lazy=is_lazy)
        for each, slope in zip(net.parameters(), slopes[index], strict=True):
            each.grad = slope
        with join(net, optimizer if is_given else None, merge="sum") as sync:
            for _ in range(36):
                wrapper.step()
                if not is_given:
                    sync.step()
                together.wait()
        return list(net.parameters()), wrapper.slow

    rate = 0.001 * (36 + period * is_lazy) / 2
    first = make_net(0, device).parameters()
    expected = [w - rate * (a + b) for w, a, b in zip(first, *slopes, strict=True)]
    torch.testing.assert_close(run_ranks(2, work), [(expected, expected)] * 2)


def test_a_checkpoint_that_a_trainer_keeps_is_not_moved():
    class Trainer:
        def __init__(self, net):
            self.net, self.best = net, copy_state(net)
            self.optimizer = torch.optim.SGD(net.parameters(), 0.05)
            self.optimizer.trainer = trainers[net] = self

        def step(self, closure):
            self.optimizer.step(closure)

    trainers = {}
    futures = run_in_turns(lambda net: ((each := Trainer(net)).optimizer, each.step), 5)
    for seed, future in enumerate(futures):
        assert_same(trainers[future.result()].best, copy_state(make_net(seed)))
