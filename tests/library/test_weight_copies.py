"""Optimizers whose state holds the weights, in async mode."""

import copy
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from library.optimizers import (
    DualAveraging,
    FlatMasters,
    HiddenMasters,
    Interpolated,
    Masters,
    MastersAroundTheParentsStep,
    MastersInAList,
    SlowWeights,
    WithALookahead,
)
from library.problems import assert_same, copy_state, loss_of, make_net, train
from library.threads import start_ranks
from torch import nn
from torch.optim import Optimizer

from harness import free_port
from harness.processes import PATIENCE_S, wait_until
from ibsync import IBSync, InputError
from ibsync.library.async_mode.overwrite_check import OverwriteCheck
from ibsync.library.async_mode.weight_copies import WeightCopies
from ibsync.library.async_mode.weight_history import TensorSpan, WeightHistory


def train_in_step(make_optimizer, device, dtype, ranks=2, steps=150):
    """The ranks keep pace, as on machines of their own. Returns the futures."""
    together = threading.Barrier(ranks, timeout=PATIENCE_S)

    def work(index, join):
        net = make_net(index, device).to(dtype)
        with join(net, optimizer := make_optimizer(net.parameters()), ramp_steps=50):
            try:
                train(net, optimizer, steps, index, after_step=together.wait)
            except InputError:
                together.abort()
                raise
        return net, optimizer

    return start_ranks(ranks, work)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (Masters, torch.bfloat16),
        (Masters, torch.float32),
        (MastersInAList, torch.float16),
        (FlatMasters, torch.bfloat16),
        (SlowWeights, torch.float32),
        (Interpolated, torch.float32),
        (DualAveraging, torch.float32),
        (MastersAroundTheParentsStep, torch.float32),
        (WithALookahead, torch.float32),
    ],
)
def test_two_ranks_learn_at_least_what_one_does_in_as_many_steps(device, kind, dtype):
    alone = make_net(0, device).to(dtype)
    train(alone, kind(alone.parameters()), 150)
    (net, _), (other, _) = (each.result() for each in train_in_step(kind, device, dtype))
    assert_same(copy_state(net), copy_state(other))
    assert loss_of(net) < 1.1 * loss_of(alone)


@pytest.mark.parametrize(("kind", "key"), [(SlowWeights, "slow"), (Masters, "wide")])
def test_the_copies_of_an_optimizer_that_ibsync_was_not_given_follow_too(device, kind, key):
    together = threading.Barrier(2, timeout=PATIENCE_S)

    def work(index, join):
        optimizer = kind((net := make_net(0, device)).parameters())
        with join(net) as sync:
            train(net, optimizer, 40, index, after_step=lambda: (sync.step(), together.wait()))
        return net, optimizer

    for net, optimizer in (each.result() for each in start_ranks(2, work)):
        assert loss_of(net) < loss_of(make_net(0, device)) / 2
        for each in net.parameters():
            torch.testing.assert_close(optimizer.state[each][key], each)


@pytest.mark.parametrize(
    ("make_optimizer", "key"),
    [(Masters, "wide"), (lambda each: torch.optim.ASGD(each, 0.05), "ax")],
)
def test_the_copies_end_at_the_jobs_weights(device, make_optimizer, key):
    for future in train_in_step(make_optimizer, device, torch.float32, steps=20):
        net, optimizer = future.result()
        for each in net.parameters():
            torch.testing.assert_close(optimizer.state[each][key], each)


@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "Adagrad",
        "Adadelta",
        "Adafactor",
        "RMSprop",
        "Rprop",
        "LBFGS",
    ],
)
@pytest.mark.parametrize("start", ["random", "zeros", "ones"])
@pytest.mark.parametrize("loss", ["fit", "norm"])
def test_statistics_of_the_gradients_are_left_alone(name, start, loss):
    net = make_net() if start == "random" else nn.Sequential(nn.Linear(8, 1))
    for each in net.parameters() if start != "random" else ():
        nn.init.constant_(each, start == "ones")
    options = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9, "centered": True}}
    optimizer = getattr(torch.optim, name)(net.parameters(), lr=0.01, **options.get(name, {}))
    copies = WeightCopies([optimizer])
    copies.note_start()

    def closure():
        optimizer.zero_grad()
        squares = sum(each.square().sum() for each in net.parameters())
        (value := loss_of(net) if loss == "fit" else squares / 2).backward()
        return value

    for _ in range(17):
        optimizer.step(closure)
        copies.after_step()
        assert not copies._copies


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RMSprop", "Adagrad", "Adamax"])
@pytest.mark.parametrize("scale", [1, 30])
def test_they_are_left_alone_when_the_weights_have_outgrown_their_first_values(name, scale):
    for each in (net := make_net()).parameters():
        each.data /= 15
    copies = WeightCopies([optimizer := getattr(torch.optim, name)(net.parameters(), 0.003)])
    copies.note_start()
    for step in range(260):
        train(net, optimizer, 1, step, scale, copies.after_step)
        assert not copies.has_any


def test_an_optimizers_running_average_is_that_of_the_merged_weights(device):
    together = threading.Barrier(2, timeout=PATIENCE_S)

    def work(index, join):
        weights = nn.Parameter(torch.linspace(-9, 9, 256, device=device))
        optimizer, seen = torch.optim.ASGD([weights], 0.01, lambd=0, t0=20), []
        with join(weights, optimizer, merge="mean") as sync:
            for _ in range(200):  # The merges take back all of these opposite steps.
                weights.grad = torch.full_like(weights, 2 * index - 1)
                optimizer.step()
                seen.append(weights.detach().clone())
                sync.flush()
                together.wait()
        return optimizer.state[weights]["ax"] - torch.stack(seen[20:]).mean(0)

    for future in start_ranks(2, work):
        assert future.result().abs().max() < 0.05  # With the merges added it is about 1.


def test_copies_that_cannot_be_found_are_refused_within_the_first_steps(device):
    errors = [
        each.exception() for each in train_in_step(HiddenMasters, device, torch.float32, 2, 12)
    ]
    refusals = [str(each) for each in errors if isinstance(each, InputError)]
    assert refusals and all('mode="sync"' in each and "overwrites" in each for each in refusals)


def test_copies_that_a_second_optimizer_hides_are_refused():
    together = threading.Barrier(3, timeout=PATIENCE_S)

    def work(index, join):
        net = make_net()
        first, last = torch.optim.SGD(net[0].parameters(), 0.05), HiddenMasters(net[2].parameters())
        with join(net, [first, last]):
            try:
                for _ in range(60):
                    train(net, first, 1, index)
                    last.step()
                    last.zero_grad()
                    together.wait()
            finally:
                together.abort()

    assert any("overwrites 2.weight" in str(each.exception()) for each in start_ranks(3, work))


def test_masters_that_are_made_in_mid_run_are_found_at_once():
    weights = [nn.Parameter(torch.randn(50)) for _ in range(2)]
    optimizer = Masters(weights)
    copies = WeightCopies([optimizer])
    for step in range(35):
        optimizer.weights = weights[: 1 + (step == 34)]
        for each in weights:
            each.grad = torch.randn(50) / 100
        optimizer.step()
        copies.after_step()
    with copies.following():
        weights[1].data += 1
    torch.testing.assert_close(optimizer.state[weights[1]]["wide"], weights[1].data)


def test_a_rank_that_rejoins_with_old_masters_rolls_nobody_back():
    address = {"port": free_port(), "interface": "lo", "transport": "udp", "ramp_steps": 0}
    net, stepped = make_net(), threading.Event()
    train(net, optimizer := Masters(net.parameters()), 1)
    old = copy.deepcopy(optimizer.state_dict())

    def rejoin():
        other = make_net()
        with IBSync(other, own := Masters(other.parameters()), server="127.0.0.1", **address):
            own.load_state_dict(old)
            train(other, own, 3)
            stepped.set()

    with ThreadPoolExecutor(1) as threads, IBSync(net, optimizer, clients=0, **address) as sync:
        train(net, optimizer, 150)
        sync.flush()
        learnt, rejoined = loss_of(net), threads.submit(rejoin)
        wait_until(lambda: stepped.is_set() or rejoined.done())
    rejoined.result()
    assert loss_of(net) < 1.2 * learnt


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_wrapper_that_skips_the_base_classs_constructor(mode):
    class Wrapper(Optimizer):
        def __init__(self, inner):
            self._optimizer_step_pre_hooks = OrderedDict()
            self._optimizer_step_post_hooks = OrderedDict()
            self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
            self.state = inner.state

        def step(self):
            self.inner.step()

        def state_dict(self):
            return self.inner.state_dict()

    net = make_net()
    with IBSync(net, wrapper := Wrapper(torch.optim.SGD(net.parameters(), 1)), mode=mode) as sync:
        loss_of(net).backward()
        wrapper.step()
    assert sync.steps == 1


def test_a_warm_up_from_zero_makes_no_small_merge_look_grown():
    """Steps that undo each merge, as near an optimum, while the rate climbs a thousandfold."""
    weights = np.random.default_rng(0).standard_normal(64).astype(np.float32)
    history = WeightHistory([TensorSpan("w", 0, 64, 1e-7)], lambda _: weights.copy().copy)
    check, merged = OverwriteCheck(history), np.zeros_like(weights)
    for step in range(1, 100):
        weights -= merged
        history.mark_writes()
        check.after_step(history.written, can_probe=False)
        weights += (merged := np.full_like(weights, 1e-6 * step**2))
        history.mark_merge(after_step=True)
    with pytest.raises(InputError, match="overwrites w"):
        for _ in range(20):
            weights -= merged
            history.mark_writes()
            check.after_step(history.written, can_probe=False)
            weights += (merged := 2 * merged)
            history.mark_merge(after_step=True)


@pytest.mark.parametrize(("rate", "bound"), [(5e-5, 0.01), (5e-3, 0.01), (5e-3, 0.2)])
def test_an_optimizer_that_clips_the_weights_is_not_refused(device, rate, bound):
    class Clipping(torch.optim.RMSprop):
        def step(self):
            super().step()
            for each in self.param_groups[0]["params"]:
                each.data.clamp_(-bound, bound)

    alone = make_net(0, device)
    train(alone, Clipping(alone.parameters(), rate), 60)
    for future in train_in_step(lambda each: Clipping(each, rate), device, torch.float32, 3, 60):
        assert loss_of(future.result()[0]) < 1.1 * loss_of(alone)
