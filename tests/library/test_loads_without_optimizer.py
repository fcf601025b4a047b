"""Loads in a loop with no optimizer, whose steps are writes too."""

import logging

import numpy as np
import pytest
import torch
from library.threads import run_ranks
from library.writes import barrier
from torch import nn

from harness.processes import wait_until


def test_an_array_that_has_stood_still_is_loaded():
    together = barrier(3)

    def work(_, join):
        with join(array := np.ones(500, np.float32)) as sync:
            for step in range(25):
                array += 0.01 * (step < 5)
                sync.step()
            together()
            array[...] = 3
        return set(array)

    assert run_ranks(3, work) == [{3}] * 3


@pytest.mark.parametrize("kind", ["module", "array"])
def test_a_loop_with_no_optimizer_loads_too(kind):
    together = barrier(3)

    def work(index, join):
        net = nn.Linear(40, 1, bias=False)
        values = net.weight.detach().numpy()
        with join(net if kind == "module" else values) as sync:
            for _ in range(10):
                values += 0.001 * (index + 1)
                sync.step()
            together()
            if kind == "module":
                net.load_state_dict({"weight": torch.full([1, 40], 0.5)})
            else:
                values[...] = 0.5
        return set(values.flat)

    assert run_ranks(3, work) == [{0.5}] * 3


@pytest.mark.parametrize("first", [0, 1])
def test_a_large_first_step_is_no_load(first):
    turn = barrier(2)

    def work(index, join):
        with join(array := np.ones(500, np.float32), merge="mean") as sync:
            for rank in (first, 1 - first):
                for _ in range(4 * (rank == index)):
                    array += [2, 10][index]
                    sync.step()
                turn()
        return set(array)

    assert run_ranks(2, work) == [{25}] * 2


def test_a_large_first_step_is_no_load_under_a_rate_that_lowers_the_staleness_bound(caplog):
    caplog.set_level(logging.INFO, "ibsync")
    together = barrier(3)

    def work(index, join):
        with join(array := np.ones(500, np.float32)) as sync:
            wait_until(lambda: sync.flush() or sync.stats()["merge_rate"] < 0.5)
            together()
            for _ in range(2 * (index == 1)):
                array += 10
                sync.step()
            together()

    run_ranks(3, work)
    assert "loaded" not in caplog.text


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("count", [100, 500])
def test_a_checkpoint_that_is_copied_in_before_the_first_step_is_a_load(steps, count):
    def work(index, join):
        with join(array := np.ones(500, np.float32), merge="mean") as sync:
            if index:
                array[:count] = 9
                for _ in range(steps):
                    array += 2**-8
                    sync.step()
        return array

    for array in run_ranks(2, work):
        np.testing.assert_allclose(array, [9] * count + [1] * (500 - count), atol=0.02)
