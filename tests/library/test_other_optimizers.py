"""Loops in which the last optimizer that `IBSync` was given stands still, while another trains."""

import logging
import threading

import pytest
import torch
from library.late import run_with_joiners
from library.optimizers import Masters
from library.problems import assert_same, copy_state, loss_of, make_net, train
from library.threads import run_ranks
from torch import nn
from torch.optim import SGD
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ibsync import IBSync

both_modes = pytest.mark.parametrize("mode", ["async", "sync"])


class SAM(torch.optim.Optimizer):
    """Its loop calls `climb` and `descend`, and never `step`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = SGD(self.param_groups, 0.1)

    def climb(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["before"] = each.data.clone()
            each.data += 0.01 * each.grad
        self.zero_grad()

    def descend(self):
        for each in self.param_groups[0]["params"]:
            each.data = self.state[each]["before"]
        self.base.step()
        self.zero_grad()


@both_modes
@pytest.mark.parametrize("kind", ["new", "listed", "wrapped"])
def test_its_steps_are_merged_and_counted(mode, kind, caplog):
    caplog.set_level(logging.INFO, "ibsync")

    def work(index, join):
        weights = nn.Parameter(torch.zeros(2, 2048))
        other, idle = SGD([weights], 0.1), SGD([weights], 0.1)
        given = {"new": idle, "listed": [other, idle], "wrapped": SAM([weights])}[kind]

        def backward():  # Each rank alone can learn its row.
            (weights[index] - 1).square().sum().backward()

        with join(weights, given, mode=mode) as sync:
            for _ in range(200):
                other.zero_grad()
                backward()
                if kind == "wrapped":
                    given.climb()
                    backward()
                given.descend() if kind == "wrapped" else other.step()
        return weights.detach(), sync.stats()["steps"]

    for weights, steps in run_ranks(2, work):
        torch.testing.assert_close(weights, torch.ones(2, 2048), atol=0.02, rtol=0)
        assert steps == (200 if kind == "wrapped" else 200 - 64)
    assert "loaded" not in caplog.text
    assert not _global_optimizer_pre_hooks and not _global_optimizer_post_hooks


@both_modes
def test_an_inner_loop_that_is_undone_counts_for_nothing(mode):
    def work(index, join):
        net = make_net()
        outer, inner = SGD(net.parameters(), 0), SGD(net.parameters(), 0.1)
        with join(net, outer, mode=mode) as sync:
            for _ in range(3):
                before = [each.detach().clone() for each in net.parameters()]
                train(net, inner, 50, index)
                for each, values in zip(net.parameters(), before, strict=True):
                    each.data.copy_(values)
                train(net, outer, 1, index)
        return copy_state(net), sync.stats()["steps"]

    assert_same(run_ranks(2, work), [(copy_state(make_net()), 3)] * 2)


@both_modes
def test_a_resumed_job_saves_what_a_few_such_steps_have_learnt(mode, tmp_path):
    for is_given in (True, False):
        optimizer = SGD((net := make_net()).parameters(), 0.1)
        with IBSync(net, optimizer, checkpoint=tmp_path / "last.pt", mode=mode):
            train(net, optimizer if is_given else SGD(net.parameters(), 0.1), 5)
        assert_same(torch.load(tmp_path / "last.pt")["model"], net.state_dict())


@both_modes
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_rank_joins_after_another_optimizer_has_taken_over(mode, is_listed):
    may_join = threading.Event()

    def work(index, join):
        net = make_net()
        other, idle = (SGD(net.parameters(), 0.01) for _ in range(2))
        with join(net, [other, idle] if is_listed else idle, mode=mode) as sync:
            train(net, other, 70, index)
            may_join.set()
            if index:
                sync.stop()
            while not sync.stopped:
                train(net, other, 1, index)
        return copy_state(net)

    assert_same(*run_with_joiners(1, 1, work, may_join))


@pytest.mark.parametrize("alternates", [False, True])
def test_the_copies_of_an_optimizer_that_was_not_given_move_with_the_merges(alternates):
    def work(index, join):
        weights = nn.Parameter(torch.randn(2, 2048, generator=torch.Generator().manual_seed(0)))
        target, other, idle = weights.detach() + 0.3, Masters([weights]), SGD([weights], 0)
        with join(weights, idle) as sync:
            for step in range(264):
                other.zero_grad()
                (weights[index] - target[index]).square().sum().backward()
                other.step()
                if alternates:
                    idle.step()
                if step > 64 and step % 8 == 0:
                    sync.flush()
                    sync.barrier()
        return weights.detach() - target

    for error in run_ranks(2, work):
        assert error.abs().max() < 0.02


def test_a_load_before_a_second_phase_is_not_merged_as_its_learning():
    def work(index, join):
        weights = nn.Parameter(torch.zeros(2048))
        first, second = SGD([weights], 0.01), SGD([weights], 1e-5)
        with join(weights, first) as sync:
            for step in range(100):
                if step == 20:
                    sync.barrier()
                    sync.flush()
                    sync.barrier()
                    weights.data.copy_(torch.linspace(4, 5, 2048))
                weights.grad = torch.ones(2048)
                (first if step < 20 else second).step()
        return weights.detach()

    for weights in run_ranks(3, work):
        torch.testing.assert_close(weights, torch.linspace(4, 5, 2048), atol=0.01, rtol=0)


def test_a_copy_that_becomes_the_parameters_memory_is_not_moved_with_it():
    def work(_, join):
        net = make_net()
        optimizer = SAM(net.parameters())
        for each in net.parameters():  # As a checkpoint leaves them.
            optimizer.state[each]["before"] = each.data.clone()
        with join(net, optimizer):
            for _ in range(30):
                loss_of(net).backward()
                optimizer.climb()
                loss_of(net).backward()
                optimizer.descend()
        return loss_of(net).item()

    assert max(run_ranks(2, work)) < 0.3 * loss_of(make_net()).item()
