"""Quick steps that share a merge, and what the loop writes between them."""

import dataclasses

import numpy as np
import pytest
import torch
from library.test_merge_rate import FLOATS, MEASURED, Job
from library.threads import run_ranks
from library.writes import barrier
from torch import nn

from ibsync.library.async_mode.write_finder import BaselineFinder
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge import context
from ibsync.sync.tensors.device_copy import Part

PACED = dataclasses.replace(MEASURED, may_pace=lambda: True)
LARGE = 100_000  # A parameter of this size is not copied.


@pytest.fixture(autouse=True)
def costly_merges(monkeypatch):
    """Leaves the pace to the rule alone, whatever the clock says."""
    monkeypatch.setattr(context, "_MERGING_SHARE", 1e-12)


def count_merges(job, rounds):
    before = job.buffer.tickets
    job.train(rounds)
    return (job.buffer.tickets - before) / len(job.contexts)


@pytest.mark.parametrize(("solvers", "sharing"), [(2, 8), (4, 4), (8, 2), (16, 1)])
def test_a_cautious_jobs_steps_share_merges_and_teach_as_much(solvers, sharing):
    paced, unpaced = Job(solvers, 1e-5, PACED), Job(solvers, 1e-5)
    first = paced.train(0)
    paced.train(240)
    assert count_merges(paced, 80) == 80 / sharing
    assert first - paced.train(0) > 0.95 * (first - unpaced.train(320))


def test_a_bold_job_merges_every_step():
    job = Job(3, 0.5, PACED)
    assert count_merges(job, 120) == 120
    assert job.train(0) < 0.2


@pytest.mark.parametrize(("bound", "sharing"), [(0, 1), (2, 1), (3, 2)])
def test_a_given_bound_counts_held_steps(bound, sharing):
    job = Job(2, 1e-5, PACED, max_staleness=bound)
    job.train(100)
    assert count_merges(job, 40) == 40 / sharing


def test_a_load_wipes_out_the_steps_that_others_hold():
    job = Job(2, 1e-5, PACED)
    job.train(240)
    while job.contexts[1].held_steps != 3:
        job.train(1)
    job.contexts[1].fence([Load.Span(start=0, end=FLOATS, whole=True)])
    job.buffer.assign(np.full(FLOATS, 7, np.float32), 0)
    job.contexts[1].step()
    assert np.unique(job.weights[1]).tolist() == [7]


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def held(request):
    """Two large parameters, a small one and a large buffer, which hold a step of 1."""
    tensors = [torch.zeros(size, dtype=request.param) for size in (LARGE, LARGE, 50, LARGE)]
    starts = np.cumsum([0, *map(len, tensors)]).tolist()
    finder = BaselineFinder(np.zeros(starts[-1], np.float32), lambda _: True, starts[3])
    finder.bind(list(map(Part, starts, tensors)))
    for each in tensors:
        each += 1
    finder.hold_step()
    return finder, tensors


def test_held_steps_are_no_writes(held):
    finder, _ = held
    finder.look()
    assert not finder.largest().any()


@pytest.mark.parametrize("place", [0, 1023, 54_321, LARGE - 1])
def test_one_value_that_is_written_among_held_steps_is_found_with_its_block(held, place):
    finder, tensors = held
    tensors[1][place] = 9
    finder.look()
    assert finder.largest().tolist() == [0, 9, 0, 0]
    block = range(place // 1024 * 1024, min(place // 1024 * 1024 + 1024, LARGE))
    assert np.flatnonzero(finder.change(1)).tolist() == list(block)


@pytest.mark.parametrize("tensor", [2, 3])
def test_a_write_to_a_small_parameter_or_a_buffer_is_known_exactly(held, tensor):
    finder, tensors = held
    tensors[tensor][7] = 9
    finder.look()
    assert finder.largest().tolist() == [8 * (each == tensor) for each in range(4)]
    assert np.flatnonzero(finder.change(tensor)).tolist() == [7]


def test_a_slight_write_to_most_values_is_not_taken_for_the_size_of_the_held_steps(held):
    finder, tensors = held
    tensors[0] += 1 / 64
    finder.look()
    assert finder.largest().tolist() == [1 / 64, 0, 0, 0]


def train_slowly(weights, optimizer, steps, after_step=lambda: None):
    for _ in range(steps):
        weights.grad = torch.randn_like(weights)
        optimizer.step()
        after_step()


@pytest.mark.parametrize(
    ("options", "clamps", "is_paced"),
    [({}, False, True), ({}, True, False), ({"merge": "sum"}, False, False)],
)
def test_which_loops_are_paced(options, clamps, is_paced):
    def work(index, join):
        weights = nn.Parameter(torch.ones(LARGE))
        with join(weights, optimizer := torch.optim.SGD([weights], 1e-5), **options) as sync:
            train_slowly(weights, optimizer, 300, lambda: clamps and weights.data.clamp_(max=1))
            return sync._rank._path.buffer.tickets

    for merges in run_ranks(2, work):
        assert merges < 150 if is_paced else merges >= 300


def test_a_write_of_a_few_values_among_held_steps_is_a_load():
    trained = barrier(2)

    def work(index, join):
        weights = nn.Parameter(torch.ones(LARGE))
        with join(weights, optimizer := torch.optim.SGD([weights], 1e-5)) as sync:
            train_slowly(weights, optimizer, 200)
            while sync._rank._context.held_steps != 2:
                train_slowly(weights, optimizer, 1)
            trained()
            if index:
                trained()
                weights.data[50_001:50_004] = 5
            else:
                sync.flush()
                trained()
        return weights.detach()

    first, second = run_ranks(2, work)
    assert torch.equal(first, second)
    assert first[50_001:50_004].tolist() == [5, 5, 5]
    assert (first != 1).float().mean() > 0.99 and (first - 1).abs().gt(0.1).sum() == 3
