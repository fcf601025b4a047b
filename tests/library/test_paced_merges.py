"""Quick steps that share a merge, and what the loop writes between them."""

import dataclasses
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from library.late import Killed, run_with_deaths
from library.test_merge_rate import FLOATS, MEASURED, Job
from library.threads import run_ranks
from library.writes import barrier
from torch import nn

from harness.processes import PATIENCE_S
from ibsync.library.async_mode.write_finder import BaselineFinder
from ibsync.library.model import serialization
from ibsync.sync.job import job as jobs
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge import context
from ibsync.sync.tensors.device_copy import Part

PACED = dataclasses.replace(MEASURED, may_pace=lambda: True)
LARGE = 100_000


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


@pytest.mark.parametrize("solvers", [2, 4])
def test_shared_merges_leave_a_stiff_model_little_more_noise(solvers):
    """Its large weights show no drift, so the gain alone must limit the sharing."""

    def find_noise(options):
        job = Job(solvers, 0.03, options, size=1000)
        job.train(400)
        return np.mean([job.train(20) for _ in range(10)])

    assert find_noise(PACED) < 1.2 * find_noise(MEASURED)


def test_a_bold_job_merges_every_step():
    job = Job(3, 0.5, PACED)
    assert count_merges(job, 120) == 120
    assert job.train(0) < 0.2


@pytest.mark.parametrize(("bound", "sharing"), [(0, 1), (2, 1), (3, 2)])
def test_a_given_bound_counts_held_steps(bound, sharing):
    job = Job(2, 1e-5, PACED, max_staleness=bound)
    job.train(100)
    assert count_merges(job, 40) == 40 / sharing


@pytest.mark.parametrize("whole", [True, False])
def test_a_load_wipes_out_the_steps_that_others_hold(whole):
    job = Job(2, 1e-5, PACED)
    job.train(240)
    while job.contexts[1].held_steps != 3:
        job.train(1)
    job.contexts[1].fence([Load.Span(start=0, end=FLOATS, whole=whole)])
    job.buffer.assign(np.full(FLOATS, 7, np.float32), 0)
    job.contexts[1].step()
    assert np.unique(job.weights[1]).tolist() == [7]


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def held(request):
    """Three tensors that hold steps of about 0.001, and their finder."""
    tensors = [torch.randn(size).div(50).to(request.param) for size in (LARGE, 50, LARGE)]
    finder = BaselineFinder(torch.cat(tensors).float().numpy(), lambda _: True)
    finder.bind(list(map(Part, [0, LARGE, LARGE + 50], tensors)))
    for each in tensors:
        each += torch.randn_like(each) / 1000
    finder.hold_step()
    return finder, tensors


def test_held_steps_are_no_writes(held):
    finder, _ = held
    finder.look()
    assert not finder.largest().any()


@pytest.mark.parametrize(("tensor", "place"), [(0, 0), (0, 1023), (1, 49), (2, LARGE - 1)])
def test_one_value_that_is_written_among_held_steps_is_found_alone(held, tensor, place):
    finder, tensors = held
    before = tensors[tensor][place].item()
    tensors[tensor][place] = 0.25
    finder.look()
    assert np.flatnonzero(finder.largest()).tolist() == [tensor]
    assert np.flatnonzero(finder.change(tensor)).tolist() == [place]
    assert finder.largest()[tensor] == pytest.approx(0.25 - before, abs=5e-5)


def test_a_write_that_is_much_smaller_than_the_held_steps_is_found_at_its_own_size(held):
    finder, tensors = held
    before = tensors[0].clone()
    tensors[0] *= 1.005
    finder.look()
    written = tensors[0].float() - before.float()
    assert np.abs(finder.change(0) - written.numpy()).max() < 1e-4 < written.max()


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
        shared = int(clamps)  # One merge waits to see whether the first write recurs.
        assert merges < 150 if is_paced else merges >= 300 - shared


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


def undo_roughly(weights):
    weights += (offset := torch.randn_like(weights))
    weights -= offset


@pytest.mark.parametrize("write", [undo_roughly, lambda each: each.copy_(each.bfloat16())])
def test_a_harmless_write_among_held_steps_rolls_nobody_back(write):
    together = barrier(2)

    def work(index, join):
        weights = nn.Parameter(torch.ones(LARGE))
        with join(weights, optimizer := torch.optim.SGD([weights], 1e-4)) as sync:
            train_slowly(weights, optimizer, 200)
            while sync._rank._context.held_steps != 3:
                train_slowly(weights, optimizer, 1)
            together()
            for _ in range(1000 * index):  # While the other rank is busy with a test.
                weights.grad = -torch.ones_like(weights)
                optimizer.step()
            if index:
                sync.flush()
            together()
            if not index:
                write(weights.data)
                train_slowly(weights, optimizer, 1)
        return weights.min().item()

    assert min(run_ranks(2, work)) > 1.05


@pytest.mark.parametrize("leaver", [0, 1])
def test_the_samples_of_steps_that_a_terminated_rank_held_are_dealt_out_again(leaver, monkeypatch):
    trained, has_left = Counter(), threading.Event()
    deliver = jobs.Job._deliver_to_self

    def lose_with_the_view(job, payload):  # As when the departure is read with the last report.
        if not (has_left.is_set() and len(job.ranks) == 2):
            deliver(job, payload)

    monkeypatch.setattr(jobs.Job, "_deliver_to_self", lose_with_the_view)

    def work(index, join):
        weights, mine = nn.Parameter(torch.ones(1000)), []
        with join(weights, optimizer := torch.optim.SGD([weights], 1e-5)) as sync:
            for sample in sync.sampler(2000):
                if len(mine) > 150 and index == leaver and sync._rank._context.held_steps == 3:
                    trained.update(mine[:-3])  # The others never reach the job.
                    sync._rank._termination.came = True
                    has_left.set()
                    raise Killed
                assert index == leaver or len(mine) < 100 or has_left.wait(PATIENCE_S)
                train_slowly(weights, optimizer, 1)
                mine.append(sample)
            trained.update(mine)

    run_with_deaths(2, work)
    assert trained == Counter(range(2000))


def test_a_joiner_is_not_told_that_the_samples_of_held_steps_are_done():
    def work(index, join):
        weights = nn.Parameter(torch.ones(1000))
        with join(weights, optimizer := torch.optim.SGD([weights], 1e-5)) as sync:
            for count, _ in enumerate(() if index else sync.sampler(600)):
                if sync._rank._context.held_steps == 3:
                    (place,) = serialization.unpack(sync._loop.export_state())["sync"]["samplers"]
                    return count - sum(end - start for start, end in place["done"])
                train_slowly(weights, optimizer, 1)

    assert run_ranks(2, work)[0] == 3
