"""Followed schedules in loops whose steps do not each take equally many samples."""

import functools
import itertools
import queue
import threading

import pytest
import torch
from library.problems import loss_of, make_net
from library.threads import run_ranks
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

from ibsync import IBSync

SAMPLES, EPOCHS = 96, 4


def load(sampler, batch=4):
    return DataLoader(range(SAMPLES), batch, sampler=sampler)


def looking_ahead(sampler, _):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(load(sampler), [None])))


def in_a_thread(sampler, _):
    def fill():
        for batch in load(sampler):
            batches.put([batch])
        batches.put([])

    batches = queue.Queue(3)
    threading.Thread(target=fill).start()
    return itertools.chain.from_iterable(iter(batches.get, []))


LOOPS = {
    "looking ahead": looking_ahead,
    "in a thread": in_a_thread,
    "each batch twice": lambda sampler, _: (each for each in load(sampler) for _ in range(2)),
    "a growing batch": lambda sampler, epoch: load(sampler, 4 if epoch < 2 else 8),
    "a shrinking batch": lambda sampler, epoch: load(sampler, 8 if epoch < 2 else 4),
    "skipping some": lambda sampler, _: (b for n, b in enumerate(load(sampler)) if n % 3 != 1),
}


def train(join, batches_of, epochs=EPOCHS, window=1, is_due=lambda _: True):
    """Return the scheduler's count after each of its calls."""
    net, counts = make_net(), []
    with join(net, optimizer := torch.optim.SGD(net.parameters(), 0.01)) as sync:
        sampler, scheduler = sync.sampler(SAMPLES), sync.follow(StepLR(optimizer, 1000))
        for epoch in range(sampler.epoch, epochs):
            for number, rows in enumerate(batches_of(sampler, epoch), 1):
                loss_of(net, rows).backward()
                if number % window == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                if is_due(epoch * SAMPLES // 4 + number):
                    scheduler.step()
                    counts.append(scheduler.last_epoch)
    return counts


def assert_as_in_torch(counts):
    assert counts and counts == list(range(1, len(counts) + 1))


@pytest.mark.parametrize("loop", LOOPS)
def test_ranks_that_step_together_count_as_torch_does(loop):
    for counts in run_ranks(2, lambda _, join: train(join, LOOPS[loop]), mode="sync"):
        assert_as_in_torch(counts)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_resumed_job_counts_on(loop, tmp_path):
    join = functools.partial(IBSync, checkpoint=tmp_path / "last.pt")
    assert_as_in_torch(train(join, LOOPS[loop], 3) + train(join, LOOPS[loop]))


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("loop", [looking_ahead, lambda sampler, _: load(sampler)])
def test_a_scheduler_may_be_called_for_each_batch_of_an_accumulation(loop):
    assert_as_in_torch(train(IBSync, loop, window=3))


@pytest.mark.parametrize(
    "is_due",
    [lambda step: step % 10 == 0, lambda step: step > 7, lambda step: step > 50],
    ids=["every ten steps", "after a warm-up", "after a warm-up of epochs"],
)
@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_scheduler_may_be_called_at_only_some_steps(is_due, stop, tmp_path):
    def run(epochs):
        join = functools.partial(IBSync, checkpoint=tmp_path / "last.pt")
        return train(join, lambda sampler, _: load(sampler), epochs, is_due=is_due)

    assert_as_in_torch(run(stop) + run(EPOCHS))


def test_the_batches_that_cycle_keeps_move_the_schedule():
    def cycling(sampler, _):
        return itertools.islice(itertools.cycle(load(sampler)), 60)

    assert_as_in_torch(train(IBSync, cycling, 1))


def test_a_rank_that_does_all_the_work_counts_half_of_its_steps():
    def work(index, join):
        def batches_of(sampler, epoch):
            return () if index else looking_ahead(sampler, epoch)

        return train(join, batches_of)

    assert run_ranks(2, work)[0][-1] == EPOCHS * SAMPLES // 4 // 2
