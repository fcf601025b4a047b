"""Loads that are no larger than the steps beside them, so that their size does not show them."""

import pytest
import torch
from library.problems import assert_same
from library.threads import run_ranks
from library.writes import barrier
from torch import nn
from torch.nn.utils import prune

from harness.processes import wait_until


def step(optimizer, size):
    for each in optimizer.param_groups[0]["params"]:
        each.grad = torch.full_like(each, -size)
    optimizer.step()


@pytest.mark.parametrize("then_steps", [1, 2])
@pytest.mark.parametrize("values", [slice(None), slice(8, 11)])
def test_a_small_write_straight_after_the_first_step(device, values, then_steps):
    together, wanted = barrier(2), torch.linspace(1.1, 1.2, 40)

    def work(index, join):
        weights = nn.Parameter(torch.zeros(40, device=device))
        with join(weights, optimizer := torch.optim.SGD([weights], 1), merge="sum") as sync:
            together()
            for turn in range(2):  # The second step is what the load must replace.
                if turn == index:
                    step(optimizer, 1)
                    sync.flush()
                together()
            if not index:
                weights.data[values] = wanted[values].to(device)
                for _ in range(then_steps):
                    step(optimizer, 0)
        return weights.detach()

    expected = torch.full([40], 2.0)
    expected[values] = wanted[values]
    assert_same(run_ranks(2, work), [expected] * 2)


def test_a_small_write_to_a_few_values_before_the_first_step(device):
    def work(index, join):
        weights = nn.Parameter(torch.ones(100, 100, device=device))
        with join(weights, optimizer := torch.optim.SGD([weights], 1)) as sync:
            if not index:
                weights.data[3, 1:4] = 1.02
            for _ in range(4):
                weights.grad = torch.full_like(weights, 0.05)
                weights.grad[3] = 0
                optimizer.step()
                sync.barrier()
        return weights.detach()[3, :5]

    assert_same(run_ranks(2, work), [torch.tensor([1, 1.02, 1.02, 1.02, 1])] * 2)


def test_a_load_is_not_taken_for_learning_that_another_rank_repeats(device):
    together = barrier(2)

    def work(index, join):
        weights = nn.Parameter(torch.ones(40, device=device))
        with join(weights, optimizer := torch.optim.SGD([weights], 1), look_ahead=0) as sync:
            together()
            if not index:
                weights.data[:] = 1.5
                sync.flush()
            together()
            if index:  # Its step goes the way of the load, in half of the values.
                wait_until(lambda: sync._loop.rank._context.shared(slice(0, 40)).min() == 1.5)
                weights.grad = torch.zeros_like(weights)
                weights.grad[20:] = -0.1
                optimizer.step()
        return weights.detach()

    for each in run_ranks(2, work):
        assert each[:20].unique().tolist() == [1.5] and each[20:].min() > 1.54


@pytest.mark.parametrize("period", [2, 10])
def test_a_mask_that_is_pruned_again_and_again_stays_one(device, period):
    def work(index, join):
        layer = prune.identity(nn.Linear(20, 20, device=device), "weight")
        with join(layer, optimizer := torch.optim.SGD(layer.parameters(), 1)) as sync:
            for count in range(1, 6 * period):
                step(optimizer, 0.001)
                if not (index or count % period):
                    prune.l1_unstructured(layer, "weight", 40)
                sync.barrier()
        return [each.tolist() for each in layer.weight_mask.unique(return_counts=True)]

    assert run_ranks(2, work) == [[[0, 1], [200, 200]]] * 2


def test_small_writes_after_every_step_beside_a_frozen_tensor(device):
    def work(_, join):
        trained = [nn.Parameter(torch.zeros(40, device=device)) for _ in range(2)]
        frozen = nn.Parameter(torch.ones(1 << 15, device=device), requires_grad=False)
        with join([frozen, *trained], optimizer := torch.optim.SGD(trained, 1), ramp_steps=0):
            for _ in range(5):
                step(optimizer, 1)
                for each in trained:
                    each.data += torch.linspace(0.1, 0.2, 40, device=device)
        return frozen.unique().tolist(), trained[0].min().item() > 1

    assert run_ranks(2, work) == [([1], True)] * 2


def test_a_rollback_of_one_tensor_is_a_load_however_often_it_comes(device):
    together, rounds = barrier(2), 5

    def work(index, join):
        head, body = (nn.Parameter(torch.arange(40.0, device=device)) for _ in range(2))
        with join([head, body], optimizer := torch.optim.SGD([head, body], 1), merge="sum") as sync:
            best = head.detach().clone()
            for _ in range(rounds):
                together()
                for size in () if index else [4, -4] * 5 + [1]:
                    step(optimizer, size)
                sync.flush()
                together()
                if index:  # What the load must replace.
                    step(optimizer, 1)
                    sync.flush()
                together()
                if not index:
                    head.data.copy_(best)
                    step(optimizer, 0)
                    sync.flush()
            together()
            wait_until(lambda: sync.flush() or body[0] == 2 * rounds)
        return head.detach(), body.detach()

    start = torch.arange(40.0)
    assert_same(run_ranks(2, work), [(start, start + 2 * rounds)] * 2)


def test_a_tensor_that_is_put_back_after_every_step_is_no_load(device, caplog):
    caplog.set_level("INFO", "ibsync")

    def work(_, join):
        head, body = (nn.Parameter(torch.ones(40, device=device)) for _ in range(2))
        with join([head, body], optimizer := torch.optim.SGD([head, body], 0.01)):
            for count in range(30):
                if count == 5:
                    caplog.clear()
                head.data.fill_(1)
                step(optimizer, 1)
                together()

    together = barrier(2)
    run_ranks(2, work)
    assert "loaded" not in caplog.text
