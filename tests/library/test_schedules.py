"""Learning rate schedules that were sized by `len(loader)`, when ranks die, join or run faster."""

import copy
import itertools
import pickle
import threading

import pytest
import torch
from library.late import Killed, run_with_deaths, run_with_joiners, wait_for_joiner
from library.problems import loss_of, make_net
from library.threads import run_ranks
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader

from harness.processes import PATIENCE_S, wait_until
from ibsync import IBSync, InputError

both_modes = pytest.mark.parametrize("mode", ["async", "sync"])
SAMPLES, EPOCHS = 250, 3


def one_cycle(optimizer, loader):
    return lr_scheduler.OneCycleLR(optimizer, 0.05, epochs=EPOCHS, steps_per_epoch=len(loader))


def run_script(join, *, follows, on_step=lambda *_: None, make=one_cycle, **loading):
    """Return the scheduler, the rates of the steps and the samples."""
    net, rates, seen = make_net(), [], []
    with join(net, optimizer := torch.optim.SGD(net.parameters(), 0.1, 0.9)) as sync:
        sampler = sync.sampler(SAMPLES)
        loader = DataLoader(range(SAMPLES), 8, sampler=sampler, **loading)
        scheduler = make(optimizer, loader)
        sync.follow(scheduler) if follows else None
        for epoch in range(EPOCHS):
            sampler.set_epoch(epoch)
            for step, rows in enumerate(loader):
                on_step(sync, epoch, step)
                optimizer.zero_grad()
                loss_of(net, rows).backward()
                optimizer.step()
                rates.append(optimizer.param_groups[0]["lr"])
                scheduler.step()
                seen += rows.tolist()
    return scheduler, rates, seen


def die_early(sync, epoch, step):
    if sync.rank == 1:
        raise Killed
    wait_until(lambda: sync.size == 2 or sync._loop._in_lockstep)


@both_modes
def test_an_unchanged_script_does_not_overrun_when_a_rank_dies(mode, caplog):
    results = run_with_deaths(
        3, lambda _, join: run_script(join, follows=False, on_step=die_early), mode=mode
    )
    schedulers, _, seen = zip(*filter(None, results), strict=True)
    assert [each.last_epoch for each in schedulers] == [33, 33]
    seen = [*seen[0], *seen[1]]  # What the first passes left has come first in the later ones.
    assert len(seen) == 2 * EPOCHS * 84 and min(map(seen.count, range(SAMPLES))) >= 1
    assert f"ended {EPOCHS * (SAMPLES - 2 * 84)} samples short" in caplog.text


@both_modes
def test_a_followed_schedule_ends_with_the_job_though_a_rank_dies(mode):
    results = run_with_deaths(
        3, lambda _, join: run_script(join, follows=True, on_step=die_early), mode=mode
    )
    schedulers, _, seen = zip(*filter(None, results), strict=True)
    seen = [*seen[0], *seen[1]]
    assert min(map(seen.count, range(SAMPLES))) == EPOCHS
    assert 28 <= max(each.last_epoch for each in schedulers) <= 33


def test_a_fast_rank_stays_within_an_unchanged_scripts_schedule():
    has_finished = threading.Event()

    def work(index, join):
        def on_step(_, epoch, step):
            if (index, epoch, step) == (0, EPOCHS - 1, 15):
                has_finished.set()
            assert index == 0 or has_finished.wait(PATIENCE_S)

        return run_script(join, follows=False, on_step=on_step)

    schedulers, _, seen = zip(*run_ranks(2, work), strict=True)
    assert [each.last_epoch for each in schedulers] == [48, 48]
    assert sorted([*seen[0], *seen[1]]) == sorted([*range(SAMPLES)] * EPOCHS)


def warm_then_cosine(optimizer, loader):
    warm = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader) - 5)
    return lr_scheduler.SequentialLR(optimizer, [warm, cosine], [5])


def chained(optimizer, _):
    parts = [lr_scheduler.ExponentialLR(optimizer, 0.95), lr_scheduler.StepLR(optimizer, 10)]
    return lr_scheduler.ChainedScheduler(parts)


@pytest.mark.parametrize("make", [one_cycle, warm_then_cosine, chained])
def test_in_sync_mode_a_followed_schedule_is_ddps(make):
    def rates(follows):
        def work(_, join):
            return run_script(join, follows=follows, make=make)[1]

        return run_ranks(2, work, mode="sync")

    assert rates(follows=True) == rates(follows=False)


@both_modes
@pytest.mark.parametrize("follows", [False, True])
def test_a_joiner_takes_up_the_schedule_where_the_job_is(mode, follows):
    may_join, has_joined = threading.Event(), threading.Event()

    def work(index, join):
        def on_step(sync, epoch, step):
            if index:
                has_joined.set()
            elif (epoch, step) == (1, 10):
                may_join.set()
                wait_for_joiner(sync, has_joined)

        return run_script(join, follows=follows, on_step=on_step)

    (_, first, _), (scheduler, joiners, _) = run_with_joiners(1, 1, work, may_join, mode=mode)
    assert joiners[0] in first[42:] and scheduler.last_epoch <= EPOCHS * 32


def test_a_scheduler_that_steps_once_an_epoch_or_for_several_batches():
    net = make_net()
    optimizers = [torch.optim.SGD(net[layer].parameters(), 1) for layer in (0, -1)]
    with IBSync(net, optimizers) as sync:
        loader = DataLoader(range(64), 8, sampler=sync.sampler(64))
        by_epoch, by_step = (sync.follow(lr_scheduler.StepLR(each, 1)) for each in optimizers)
        for _ in range(3):
            for batch, _ in enumerate(loader, 1):
                if batch % 2 == 0:
                    [each.step() for each in optimizers]
                    by_step.step()
            by_epoch.step()
        assert (by_epoch.last_epoch, by_step.last_epoch) == (3, 12)
        pickle.dumps(by_step.state_dict())
        with pytest.raises(InputError, match="not a str"):
            sync.follow("cosine")
    assert type(copy.copy(by_step)) is lr_scheduler.StepLR


@both_modes
def test_a_plateau_is_decided_once_for_all(mode):
    def work(index, join):
        net, rates = make_net(), []
        with join(net, optimizer := torch.optim.SGD(net.parameters(), 1.0), mode=mode) as sync:
            scheduler = sync.follow(lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
            for loss in [[4, 1, 1, 0], [4, 5, 7, 1]][index]:
                scheduler.step(torch.tensor(loss))
                rates.append(optimizer.param_groups[0]["lr"])
        return rates

    assert run_ranks(2, work) == [[1, 1, 0.1, 0.1]] * 2


class Buckets:
    """A batch sampler that sorts pools of indices, as by their samples' lengths."""

    def __init__(self, sampler, way):
        self._sampler, self._way = sampler, way

    def __len__(self):
        return len(self._sampler) // 5

    def __iter__(self):
        pools = BatchSampler(self._sampler, 25, False)
        if self._way != "by torch's":
            indices = iter(self._sampler)
            pools = iter(lambda: list(itertools.islice(indices, 25)), [])
        for pool in map(sorted, pools):
            yield from (pool[start : start + 5] for start in range(0, len(pool), 5))


@both_modes
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("way", ["by hand", "by torch's", "as the sampler"])
def test_a_schedule_follows_the_steps_under_a_batch_sampler_of_the_users(mode, workers, way):
    def work(_, join):
        with join(net := make_net(), optimizer := torch.optim.SGD(net.parameters(), 0.01)) as sync:
            batches = Buckets(sampler := sync.sampler(SAMPLES), way)
            given = {"batch_sampler": batches}
            if way == "as the sampler":
                given = {"sampler": batches, "batch_size": None}
            loader = DataLoader(torch.arange(SAMPLES), num_workers=workers, **given)
            scheduler, counts = sync.follow(lr_scheduler.StepLR(optimizer, 1000)), []
            for rows in loader:
                loss_of(net, rows).backward()
                optimizer.step()
                scheduler.step()
                counts.append(scheduler.last_epoch)
            assert (sampler.epoch, sampler.samples_done) == (1, SAMPLES)
        return counts

    ranks = run_ranks(2, work, mode=mode) if mode == "sync" else [work(0, IBSync)]
    assert ranks == [list(range(1, 1 + 50 // len(ranks)))] * len(ranks)


@both_modes
@pytest.mark.parametrize("when", ["first", "each epoch"])
@pytest.mark.parametrize("loop", ["from 0", "from the sampler's", "by set_epoch"])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_pass_with_no_step_moves_neither_the_schedule_nor_the_epoch(mode, when, loop, tmp_path):
    def run(path, end=EPOCHS, when=when):
        rates, optimizer = [], torch.optim.SGD((net := make_net()).parameters(), 0.1)
        with IBSync(net, optimizer, mode=mode, checkpoint=path) as sync:
            loader = DataLoader(range(SAMPLES), 8, sampler=(sampler := sync.sampler(SAMPLES)))
            list(loader) if when == "first" else None
            scheduler = sync.follow(one_cycle(optimizer, loader))
            for epoch in range(0 if loop == "from 0" else sampler.epoch, end):
                sampler.set_epoch(epoch) if loop == "by set_epoch" else None
                for rows in loader:
                    loss_of(net, rows).backward()
                    rates.append(optimizer.param_groups[0]["lr"])
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                list(loader) if when == "each epoch" else None
            assert (sampler.epoch, sampler.samples_done) == (end, end * SAMPLES)
        return rates

    expected = run(None, when="never")
    assert run(None) == expected
    assert run(tmp_path / "last.pt", 2) + run(tmp_path / "last.pt") == pytest.approx(expected)


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("stop", [1, 2])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_is_stepped_as_each_epoch_begins_resumes(follows, skips, stop, tmp_path):
    def run(end):
        rates, optimizer = [], torch.optim.SGD((net := make_net()).parameters(), 0.1)
        with IBSync(net, optimizer, checkpoint=tmp_path / "last.pt") as sync:
            loader = DataLoader(range(16), 8, sampler=(sampler := sync.sampler(16)))
            scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
            sync.follow(scheduler) if follows else None
            for _ in range(sampler.epoch if skips else 0, end):
                scheduler.step()
                for rows in loader:
                    loss_of(net, rows).backward()
                    optimizer.step()
                    rates.append(optimizer.param_groups[0]["lr"])
        return rates[::2]

    assert run(stop) + run(4) == pytest.approx([0.05, 0.025, 0.0125, 0.00625])


def test_a_quick_pass_with_no_step_leaves_a_late_rank_its_share():
    def work(index, join):
        with join(net := make_net(), optimizer := torch.optim.SGD(net.parameters(), 0.01)) as sync:
            loader = DataLoader(range(SAMPLES), 5, sampler=(sampler := sync.sampler(SAMPLES)))
            for step, rows in enumerate(loader):
                loss_of(net, rows).backward()
                optimizer.step()
                sync.barrier(key="both have stepped") if not step else None
            assert not index or has_measured.wait(PATIENCE_S)
            measured = sum(map(len, loader))
            has_measured.set()
            return measured, sampler.epoch

    has_measured = threading.Event()
    assert run_ranks(2, work) == [(SAMPLES // 2, 1)] * 2


def test_an_iterator_that_outlives_its_pass_leaves_a_scheduler_counting_epochs():
    optimizer, counts = torch.optim.SGD((net := make_net()).parameters(), 0.01), []
    with IBSync(net, optimizer) as sync:
        sampler, scheduler = sync.sampler(SAMPLES), sync.follow(lr_scheduler.StepLR(optimizer, 9))
        for batch in (5, 25, 5, 5):
            for _, rows in (bar := enumerate(DataLoader(range(SAMPLES), batch, sampler=sampler))):
                loss_of(net, rows).backward()
                optimizer.step()
            scheduler.step()
            counts.append(scheduler.last_epoch)
            assert next(bar, None) is None
    assert counts == [1, 2, 3, 4]
