"""Sync mode goes on when ranks leave, join or finish early, and computes what one process does."""

import copy
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from library.test_sync_state import X, assert_same, load, net, sgd, train
from library.threads import run_ranks, start_ranks
from torch.utils.data import DataLoader

from harness import free_port
from harness.processes import PATIENCE_S, wait_until
from ibsync import ClusterError, IBSync
from ibsync.errors import CutOffError
from ibsync.sync.allreduce import buckets

ROUNDING = {"rtol": 1e-12, "atol": 1e-12}


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "_MIN_BUCKET_BYTES", 64)


def data(*ranks):
    return torch.cat([X[rank::3] for rank in ranks])


def alone(*steps, model=None):
    """One process, which takes each step on the batches of the given ranks."""
    optimizer = sgd(model := model or net())
    for ranks in steps:
        train(model, optimizer, data(*ranks), 1)
    return model


def survivors(ends):
    assert sum(isinstance(each.exception(), MemoryError) for each in ends) == 1
    return [each.result() for each in ends if not isinstance(each.exception(), MemoryError)]


def die(*_):
    raise MemoryError


@pytest.mark.parametrize("dead", [0, 2])
@pytest.mark.parametrize("point", ["before the pass", "in the pass", "after the pass"])
def test_a_death_in_a_step(point, dead, caplog):
    def work(rank, join):
        optimizer = sgd(model := net())
        with join(model, optimizer) as sync:
            train(model, optimizer, data(rank), 1)
            if rank == dead:
                hidden = model[0](data(rank))
                if point == "in the pass":  # The last layer's buckets are on their way by then.
                    hidden.register_hook(die)
                if point != "before the pass":
                    optimizer.zero_grad()
                    (model[2](hidden) - data(rank).flip(1)).square().mean().backward()
                die()
            train(model, optimizer, data(rank), 2)
            assert (sync.steps, sync.size) == (3, 2)
        return model

    caplog.set_level("INFO", "ibsync")
    one, other = survivors(start_ranks(3, work, mode="sync"))
    left = {0, 1, 2} - {dead}
    assert_same(one, other)
    second = (0, 1, 2) if point == "after the pass" else left
    assert_same(one, alone((0, 1, 2), second, left), **ROUNDING)
    assert "goes on with a world size of 2" in caplog.text


def test_the_log_gives_the_new_batch_size(caplog):
    def work(rank, join):
        optimizer = sgd(model := net())
        with join(model, optimizer) as sync:
            for x in DataLoader(X, 2, sampler=sync.sampler(X)):
                train(model, optimizer, x, 1)
                if rank == 2:
                    die()

    caplog.set_level("INFO", "ibsync")
    survivors(start_ranks(3, work, mode="sync"))
    assert "goes on with a world size of 2, and a batch size of 4" in caplog.text


def test_a_load_whose_rank_dies_in_the_pass_costs_no_gradient():
    def work(rank, join):
        optimizer = sgd(model := net())
        with join(model, optimizer):
            if rank == 2:
                load(model, net(7))
                (hidden := model[0](X)).register_hook(die)
                model[2](hidden).sum().backward()
            train(model, optimizer, data(rank), 1)
        return model

    assert_same(survivors(start_ranks(3, work, mode="sync"))[0], alone((0, 1)), **ROUNDING)


def test_too_few_ranks_stop_with_sound_weights():
    def work(rank, join):
        optimizer = sgd(model := net())
        with pytest.raises(ClusterError, match="Too few ranks"), join(model, optimizer):
            train(model, optimizer, data(rank), 1)
            if rank == 2:
                die()
            train(model, optimizer, data(rank), 1)
        return model

    for model in survivors(start_ranks(3, work, mode="sync", min_ranks=3)):
        assert_same(model, alone((0, 1, 2)), **ROUNDING)


def with_joiner(first, late):
    """Call `first(rank, join, await_joiner)` on two ranks, and `late(join)` once they await it."""
    port, awaited = free_port(), threading.Event()

    def await_joiner(sync):
        awaited.set()
        wait_until(lambda: sync._loop.rank._joiners_waiting)

    def run_late():
        assert awaited.wait(PATIENCE_S)
        place = {"server": "127.0.0.1", "port": port, "interface": "lo", "transport": "udp"}
        return late(lambda *given: IBSync(*given, mode="sync", peer_timeout=60, **place))

    with ThreadPoolExecutor() as threads:
        joiner = threads.submit(run_late)
        ends = run_ranks(2, lambda *given: first(*given, await_joiner), mode="sync", port=port)
        return [*ends, joiner.result()]


@pytest.mark.parametrize(
    "habit", ["none", "loads", "flushes", "misses a flush", "has a lower rate"]
)
def test_a_joiner_takes_part_in_the_step_at_which_it_enters(habit):
    def first(rank, join, await_joiner):
        optimizer = sgd(model := net())
        with join(model, optimizer) as sync:
            train(model, optimizer, data(rank), 2)
            await_joiner(sync)
            sync.flush()  # Nobody enters here.
            train(model, optimizer, data(rank), 1)
            if habit == "misses a flush":
                sync.flush()
            train(model, optimizer, data(rank), 1)
        return model

    def late(join):
        old = sgd(saved := net(7), 0.5)
        train(saved, old, X, 1)
        optimizer = sgd(model := net(3), 0.7)
        with join(model, optimizer) as sync:
            assert (sync.steps, sync.rank, sync.size) == (2, 2, 3)
            assert_same(model, alone((0, 1), (0, 1)), **ROUNDING)
            if habit == "loads":
                load(model, saved)
                optimizer.load_state_dict(old.state_dict())
            for _ in range(2):
                if habit == "flushes":
                    sync.flush()
                if habit == "has a lower rate":
                    optimizer.param_groups[0]["lr"] = 1e-4
                train(model, optimizer, data(2), 1)
            assert sync.steps == 4
        return model

    models = with_joiner(first, late)
    third = (0, 1) if habit == "loads" else (0, 1, 2)
    assert_same(models[0], alone((0, 1), (0, 1), third, (0, 1, 2)), **ROUNDING)
    assert_same(models[0], models[2])


@pytest.mark.parametrize("loader", [0, 1])
def test_a_load_at_the_step_at_which_a_rank_joins(loader):
    def first(rank, join, await_joiner):
        optimizer = sgd(model := net())
        with join(model, optimizer) as sync:
            await_joiner(sync)
            if rank == loader:
                load(model, net(7))
            train(model, optimizer, data(rank), 2)
        return model

    def late(join):
        optimizer = sgd(model := net())
        with join(model, optimizer):
            train(model, optimizer, data(2), 2)
        return model

    for model in with_joiner(first, late):
        assert_same(model, alone([loader], (0, 1, 2), model=net(7)), **ROUNDING)


def test_a_joiner_of_a_job_that_takes_no_more_steps():
    def first(_rank, join, await_joiner):
        with join(net()) as sync:
            await_joiner(sync)

    def late(join):
        with pytest.raises(ClusterError, match="The job finished before this rank"):
            join(net())

    with_joiner(first, late)


@pytest.mark.parametrize("loads", [False, True])
def test_a_joiner_with_an_array(loads):
    def first(rank, join, await_joiner):
        with join(array := np.full(4, 100, np.float32)) as sync:
            array += 1
            sync.step()
            await_joiner(sync)
            array += 1 + rank
            sync.step()
        return array.tolist()

    def late(join):
        with join(array := np.zeros(4, np.float32)) as sync:
            assert (array.tolist(), sync.steps) == ([101] * 4, 1)
            array[:] = 5 if loads else 107
            sync.step()
        return array.tolist()

    assert with_joiner(first, late) == [[102.5 if loads else 104] * 4] * 3


def two_optimizers(model):
    optimizers = [sgd(model[0]), sgd(model[2])]

    def step(x, reach):
        for optimizer in optimizers:
            model.zero_grad()
            (hidden := model[0](x)).register_hook(lambda _: reach())
            reach()
            model[2](hidden).square().mean().backward()
            reach()
            optimizer.step()

    return optimizers, step


def line_search(model):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def step(x, reach):
        def closure():
            model.zero_grad()
            reach()
            (loss := (model(x) - torch.rand_like(x)).square().mean()).backward()
            reach()
            return loss

        optimizer.step(closure)

    return optimizer, step


@pytest.mark.parametrize(
    ("make", "point"),
    [(two_optimizers, 0), (two_optimizers, 4), (two_optimizers, 5), (line_search, 3)],
)
def test_a_rank_that_is_cut_off_in_a_step_takes_part_in_a_later_one(make, point):
    last_step = [math.inf]

    def work(rank, join):
        optimizers, step = make(model := net())
        with join(model, optimizers) as sync:
            step(data(rank), lambda: None)
            points, own = itertools.count(), sync._loop.rank

            async def cut():
                own.job.fail(CutOffError("It is cut off."))

            def reach():
                if next(points) == point:
                    own._loop.run(cut())

            while sync.steps < last_step[0]:
                step(data(rank), reach if rank == 2 else lambda: None)
                if sync.rank == 3:
                    last_step[0] = min(last_step[0], sync.steps + 3)
            assert sync.size == 3
            return copy.deepcopy(model)  # Before close() makes any rounding even.

    first, *others = run_ranks(3, work, mode="sync")
    for model in others:
        assert_same(model, first)


@pytest.mark.parametrize("lengths", [(1, 4, 2), (3, 0, 3)], ids=str)
def test_ranks_with_fewer_batches_wait_for_the_last_weights(lengths):
    def work(rank, join):
        optimizer = sgd(model := net())
        with join(model, optimizer) as sync:
            train(model, optimizer, data(rank), lengths[rank])
        assert sync.steps == max(lengths)
        return model

    models = run_ranks(3, work, mode="sync")
    steps = [[rank for rank in range(3) if lengths[rank] > step] for step in range(max(lengths))]
    assert_same(models[0], alone(*steps), **ROUNDING)
    for model in models[1:]:
        assert_same(model, models[0])


def test_the_last_rank_that_trains_dies():
    def work(rank, join):
        optimizer = sgd(model := net())
        with join(model, optimizer):
            train(model, optimizer, data(rank), 1 + rank)
            if rank == 2:
                die()
        return model

    for model in survivors(start_ranks(3, work, mode="sync")):
        assert_same(model, alone((0, 1, 2), (1, 2)), **ROUNDING)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("at_close", [False, True])
def test_a_load_into_an_array_replaces_the_jobs_values(steps, at_close):
    saved = np.linspace(-7, 9, 50, dtype=np.float32)

    def work(rank, join):
        with join(array := np.ones(50, np.float32)) as sync:
            for _ in range(steps):
                array += 0.01 * (1 + rank)
                sync.step()
            array[:] = saved if rank == 1 else array + 0.01
            if not at_close:
                sync.step()
        return array.tolist()

    assert run_ranks(3, work, mode="sync") == [saved.tolist()] * 3


def add_to_one(weight):
    weight[0, 1] += 0.5


def swap_two(weight):
    weight[0, [1, 2]] = weight[0, [2, 1]]


@pytest.mark.parametrize("write", [add_to_one, swap_two])
@pytest.mark.parametrize(("ranks", "writer"), [(2, 0), (2, 1), (3, 2)])
def test_a_write_through_data_that_the_sample_misses_is_spread(device, ranks, writer, write):
    def work(rank, join):
        optimizer = sgd(model := net().to(device))
        with join(model, optimizer):
            train(model, optimizer, data(rank).to(device))
            if rank == writer:
                write(model[2].weight.data)
            own = copy.deepcopy(model)
        return model, own

    ends = run_ranks(ranks, work, mode="sync")
    for model, _ in ends:
        assert_same(model, ends[writer][1])
