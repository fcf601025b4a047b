"""`sync.sampler` and `sync.shards`: each sample once in an epoch, whatever loops and ranks do."""

import itertools
import logging
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from library.late import Killed, run_with_deaths, run_with_joiners, wait_for_joiner
from library.threads import run_ranks
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from harness.processes import PATIENCE_S, wait_until
from ibsync import ClosedError, IBSync, InputError

both_modes = pytest.mark.parametrize("mode", ["async", "sync"])
LOADERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}
all_loaders = pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)


def zeros():
    return np.zeros(10, np.float32)


def train(sync, batches, limit=None):
    seen = []
    for batch in itertools.islice(batches, limit):
        seen += batch.tolist()
        sync.step()
    return seen


def order(count, epoch, seed=0):
    return np.random.default_rng([seed, epoch]).permutation(count).tolist()


def flat(lists):
    return sorted(itertools.chain(*lists))


@both_modes
def test_lists_of_a_sampler_share_each_epoch(mode):
    def work(_, join):
        with join(zeros(), mode=mode) as sync:
            sampler = sync.sampler("eleven here", seed=5)
            return len(sampler), list(sampler), list(sampler), sync.barrier()

    told, first, second, _ = zip(*run_ranks(3, work), strict=True)
    assert told == (4, 4, 4) and first != second
    for epoch in (first, second):
        if mode == "sync":
            assert tuple(map(len, epoch)) == told and {*flat(epoch)} == {*range(11)}
        else:
            assert max(map(len, epoch)) == 4 and flat(epoch) == [*range(11)]


def test_in_sync_mode_ranks_take_turns_at_the_samples():
    def work(_, join):
        with join(zeros(), mode="sync") as sync:
            loader = DataLoader(range(50), 4, sampler=sync.sampler(50))
            return sync.rank, [train(sync, loader) for _ in range(2)]

    for rank, epochs in run_ranks(2, work):
        assert epochs == [order(50, epoch)[rank::2] for epoch in range(2)]


def test_a_fast_rank_takes_the_samples_that_a_stalled_one_does_not():
    has_stalled, has_finished = threading.Event(), threading.Event()

    def work(index, join):
        with join(zeros()) as sync:
            batches = iter(DataLoader(range(400), 4, sampler=sync.sampler(400)))
            if not index:
                seen = train(sync, batches, 1)
                has_stalled.set()
                assert has_finished.wait(PATIENCE_S)
                return seen + train(sync, batches)
            assert has_stalled.wait(PATIENCE_S)
            seen = train(sync, batches)
            has_finished.set()
            return seen

    slow, fast = run_ranks(2, work)
    assert flat([slow, fast]) == [*range(400)] and len(slow) <= 12


@both_modes
@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_ranks_samples_are_dealt_out_again(mode, victim):
    seen, has_died = [], threading.Event()

    def work(_, join):
        with join(zeros(), mode=mode) as sync:
            loader = DataLoader(range(960), 8, sampler=sync.sampler(960))
            for epoch in range(2):
                for step, batch in enumerate(loader):
                    if step == 5 and not has_died.is_set():
                        if sync.rank == victim:
                            sync.flush() if mode == "async" else None
                            has_died.set()
                            raise Killed
                        wait_until(lambda: mode == "sync" or sync.size == 2)
                    elif step == 5 and mode == "async":
                        wait_until(lambda: sync.size == 2)
                    sync.step()
                    seen.extend((epoch, each, sync.rank) for each in batch.tolist())
                sync.barrier()

    run_with_deaths(3, work)
    for epoch in range(2):
        counts = Counter(each for at, each, _ in seen if at == epoch)
        assert {*counts} == {*range(960)}
        victims = {each for at, each, rank in seen if at == epoch and rank == victim}
        assert {each for each in counts if counts[each] > 1} <= victims


@all_loaders
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_look_at_a_batch_and_a_break_lose_nothing(options, sets_epoch):
    with IBSync(zeros()) as sync:
        sampler = sync.sampler(100)
        loader = DataLoader(range(100), 8, sampler=sampler, **options)
        next(iter(loader))
        sampler.set_epoch(0) if sets_epoch else None
        first = []
        for batch in loader:
            if len(first) == 24:
                break
            first += train(sync, [batch])
        assert sampler.epoch == 0
        sampler.set_epoch(1) if sets_epoch else None
        rest = train(sync, loader)
        assert first + rest == order(100, 0) + order(100, 1) * sets_epoch
        assert sampler.epoch == 1 + sets_epoch


def test_a_look_at_a_batch_in_the_middle_of_a_pass():
    with IBSync(zeros()) as sync:
        loader, seen = DataLoader(range(40), 4, sampler=sync.sampler(40)), []
        for batch in loader:
            seen += train(sync, [batch])
            next(iter(loader))
        assert seen == order(40, 0)


def test_a_loop_that_makes_an_iterator_for_each_batch():
    with IBSync(zeros()) as sync:
        loader = DataLoader(range(40), 4, sampler=sync.sampler(40))
        seen = [train(sync, [next(iter(loader))]) for _ in range(20)]
    assert [*itertools.chain(*seen)] == order(40, 0) + order(40, 1)


@both_modes
def test_only_the_leader_looks_at_a_batch(mode):
    def work(_, join):
        with join(zeros(), mode=mode) as sync:
            sampler, epochs = sync.sampler(512), []
            loader = DataLoader(range(512), 16, sampler=sampler)
            if sync.rank == 0:
                next(iter(loader))
            for epoch in range(2):
                sampler.set_epoch(epoch)
                epochs.append(train(sync, loader))
                sync.barrier()
            return epochs

    for epoch in zip(*run_ranks(2, work), strict=True):
        assert flat(epoch) == [*range(512)]


@all_loaders
def test_what_drop_last_leaves_comes_first_in_the_next_pass(options, caplog):
    caplog.set_level(logging.INFO, "ibsync")
    with IBSync(zeros()) as sync:
        loader = DataLoader(range(30), 8, sampler=sync.sampler(30), drop_last=True, **options)
        epochs = [train(sync, loader) for _ in range(3)]
    assert list(map(len, epochs)) == [24, 32, 32]
    assert [*itertools.chain(*epochs)] == (order(30, 0) + order(30, 1) + order(30, 2))[:88]
    assert "ended 2 samples short" in caplog.text


def test_the_numbers_of_a_streams_batches_are_no_shortfall(caplog):
    caplog.set_level(logging.INFO, "ibsync")
    with IBSync(zeros()) as sync:
        (sampler := sync.sampler(30)).set_stream_epoch(0)
        train(sync, DataLoader(range(30), 8, sampler=sampler, drop_last=True))
    assert "short" not in caplog.text


@all_loaders
@both_modes
def test_a_resume_in_mid_epoch_on_other_ranks_skips_nothing(options, mode):
    with IBSync(zeros()) as sync:
        batches = iter(DataLoader(range(1000), 8, sampler=sync.sampler(1000), **options))
        before, state = train(sync, batches, 11), sync.state_dict()

    def work(_, join):
        with join(zeros(), mode=mode) as sync:
            sync.load_state_dict(state)
            return train(sync, DataLoader(range(1000), 8, sampler=sync.sampler(1000)))

    assert flat([before, *run_ranks(2, work)]) == [*range(1000)]


@pytest.mark.parametrize("load_first", [True, False])
def test_a_plain_sampler_resumes_on_another_number_of_ranks(load_first):
    with IBSync(zeros()) as sync:
        sampler = sync.sampler(50)
        list(sampler)
        indices = iter(sampler)
        for _ in range(20):
            next(indices)
        state = sync.state_dict()
        rest, following = list(indices), list(sampler)

    def work(_, join):
        with join(zeros()) as sync:
            if load_first:
                sync.load_state_dict(state)
            sampler = sync.sampler(50)
            if not load_first:
                sync.load_state_dict(state)
            sampler.set_epoch(1)
            return sampler.epoch, list(sampler), sync.barrier(), list(sampler)

    epochs, firsts, _, seconds = zip(*run_ranks(2, work), strict=True)
    assert epochs == (1, 1) and flat(firsts) == sorted(rest) and flat(seconds) == sorted(following)


def test_a_loop_that_counts_its_samples_gets_every_epoch():
    with IBSync(zeros()) as sync:
        sampler = sync.sampler(8)
        for epoch in range(3):
            assert sampler.epoch == epoch
            assert list(itertools.islice(sampler, len(sampler))) == order(8, epoch)
        for bad in (-1, None, 2**70):
            with pytest.raises(InputError, match=f"epoch is {bad}"):
                sampler.set_epoch(bad)


@both_modes
def test_an_epoch_may_be_repeated_or_jumped_to(mode):
    def work(_, join):
        with join(zeros(), mode=mode) as sync:
            sampler, passes = sync.sampler(40), []
            for epoch in (7, 7, 1000, 0):
                sampler.set_epoch(epoch)
                passes.append(train(sync, DataLoader(range(40), 4, sampler=sampler)))
                sync.barrier()
            return passes

    for each in zip(*run_ranks(2, work), strict=True):
        assert flat(each) == [*range(40)]


@all_loaders
def test_a_validation_is_not_taken_for_training(options):
    with IBSync(zeros()) as sync:
        loaders = [DataLoader(range(n), 4, sampler=sync.sampler(n), **options) for n in (16, 40)]
        for _ in range(2):
            train(sync, loaders[0])
            list(loaders[1])
        sync.stop()
        assert [len(list(each)) for each in loaders] == [0, 10]


def test_a_rollback_takes_the_sampler_back():
    with IBSync(zeros()) as sync:
        loader = DataLoader(range(40), 4, sampler=sync.sampler(40))
        train(sync, loader, 3)
        state, rest = sync.state_dict(), train(sync, loader)
        train(sync, loader)
        sync.load_state_dict(state)
        assert train(sync, loader) == rest == order(40, 0)[12:]


@pytest.mark.parametrize("is_sampler", [True, False])
def test_batch_samplers(is_sampler):
    with IBSync(zeros()) as sync:
        batches = BatchSampler(sync.sampler(100), 8, drop_last=False)
        given = (
            {"sampler": batches, "batch_size": None} if is_sampler else {"batch_sampler": batches}
        )
        loader = DataLoader(torch.arange(100), num_workers=1, **given)
        assert train(sync, loader, 2) + train(sync, loader) == order(100, 0)


class ByBudget(BatchSampler):
    """Batches of 3, 4 and 5 in turn. It drops a last one that is short."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = iter(self.sampler)
        for size in itertools.cycle([3, 4, 5]):
            if len(batch := list(itertools.islice(indices, size))) < size:
                return
            yield batch


@both_modes
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
def test_a_batch_sampler_of_the_users_loses_nothing_that_workers_fetch_ahead(mode, workers):
    def make_loader():
        return DataLoader(torch.arange(98), batch_sampler=ByBudget(sampler), **workers)

    with IBSync(zeros(), mode=mode) as sync:
        sampler = sync.sampler(98)
        loader = make_loader()
        seen = train(sync, loader, 3) + train(sync, loader, 3)
        saved = sync.state_dict()
    with IBSync(zeros(), mode=mode, resume=saved) as sync:
        sampler = sync.sampler(98)
        assert seen + train(sync, make_loader()) == order(98, 0)[:96]
        assert sampler.epoch == 1


@both_modes
@pytest.mark.parametrize("loop", ["from the sampler", "from 0", "with set_epoch"])
def test_a_joiner_takes_up_the_present_epoch_and_repeats_nothing(mode, loop):
    may_join, has_joined, seen = threading.Event(), threading.Event(), []

    def work(index, join):
        with join(zeros(), mode=mode) as sync:
            sampler = sync.sampler(960)
            loader = DataLoader(range(960), 8, sampler=sampler)
            next(iter(loader))
            for epoch in range(sampler.epoch if loop == "from the sampler" else 0, 4):
                sampler.set_epoch(epoch) if loop == "with set_epoch" else None
                for step, batch in enumerate(loader):
                    if index == 2:
                        has_joined.set()
                    elif (epoch, step) == (2, 3):
                        may_join.set()
                        wait_for_joiner(sync, has_joined)
                    sync.step()
                    seen.extend((epoch, each, index) for each in batch.tolist())
                assert sync.broadcast(epoch) == epoch or epoch < 2

    run_with_joiners(2, 1, work, may_join)
    assert min(epoch for epoch, _, index in seen if index == 2) == 2
    for epoch in range(4):
        samples = [each for at, each, _ in seen if at == epoch]
        assert {*samples} == {*range(960)} and len(samples) <= 960 + 2 * (mode == "sync")


def test_a_shard_that_was_not_finished_is_dealt_out_again():
    finished, has_begun = [], threading.Event()

    def work(index, join):
        with join(zeros()) as sync:
            for name in sync.shards([f"part-{n}" for n in range(6)]):
                sync.step()
                if index:
                    sync.flush()
                    has_begun.set()
                    raise Killed
                wait_until(lambda: sync.size == 1)
                finished.append(name)

    run_with_deaths(2, work)
    assert has_begun.is_set() and sorted(finished) == [f"part-{n}" for n in range(6)]


class Stream(IterableDataset):
    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        for shard in self.shards:
            yield from range(10 * shard, 10 * shard + 10)


def test_an_iterable_data_set_leases_its_shards():
    def work(_, join):
        with join(zeros()) as sync:
            loader = DataLoader(Stream(sync.shards(range(9))), 4)
            return [(train(sync, loader), sync.barrier())[0] for _ in range(2)]

    for epoch in zip(*run_ranks(2, work), strict=True):
        assert flat(epoch) == [*range(90)]


def test_shards_in_a_loaders_workers_are_refused():
    with IBSync(zeros()) as sync:
        batches = iter(DataLoader(Stream(sync.shards(range(9))), 4, num_workers=1))
        with pytest.raises(ClosedError, match="in its own process"):
            next(batches)
        assert not list(batches)


def test_a_sampler_still_shares_its_data_after_close():
    def work(_, join):
        with join(zeros()) as sync:
            sampler = sync.sampler(9)
        return list(sampler)

    assert flat(run_ranks(2, work)) == [*range(9)]


def test_mistakes_with_samplers():
    def work(index, join):
        with join(zeros()) as sync:
            try:
                return list(sync.sampler(9, seed=index))
            except InputError as error:
                return str(error)
            finally:
                sync.barrier()

    assert sum("Give all ranks the same" in each for each in map(str, run_ranks(2, work))) == 1
    with IBSync(zeros()) as sync:
        with pytest.raises(InputError, match="in one order on all ranks, not a set"):
            sync.shards({"a", "b"})
        sampler = sync.sampler(40)
        pair = [DataLoader(range(40), 4, sampler=sampler) for _ in range(2)]
        with pytest.raises(InputError, match="Two loops"):
            train(sync, (one for one, _ in zip(*pair, strict=True)))


def test_a_loop_that_never_steps_comes_to_its_last_epoch():
    with IBSync(np.zeros(3, np.float32)) as sync:
        loader = DataLoader(range(6), 2, sampler=(sampler := sync.sampler(6)))
        for _ in range(10):
            list(loader)
        assert sampler.epoch == 6
