"""`mean`, `broadcast`, `barrier`, `stop` and `is_leader`, among ranks that come and go."""

import itertools
import threading

import numpy as np
import pytest
import torch
from library.late import Killed, run_with_deaths, run_with_joiners
from library.threads import run_ranks
from torch.utils.data import DataLoader

from harness.processes import PATIENCE_S, wait_until
from ibsync import IBSync, InputError
from ibsync.library.coordination.leader import LoopLeader
from ibsync.library.library_pb2 import Call, CallResult, LoopReport, RankStatus

both_modes = pytest.mark.parametrize("mode", ["async", "sync"])


def zeros():
    return np.zeros(10, np.float32)


@both_modes
def test_means_and_broadcasts_of_every_kind(mode):
    def work(_, join):
        with join(zeros(), mode=mode) as sync:
            rank = sync.rank
            value = {"b": torch.full([2], rank), "a": (rank, np.float32([[rank]]))}
            weighted = sync.mean(np.nan if rank == 0 else rank, weight=rank)
            first = sync.broadcast({"rank": rank, "values": torch.arange(3.0), "set": {1}})
            last = sync.broadcast("the last" if rank == 2 else None)
            return sync.mean(value), weighted, sync.mean(0.1), first, last

    for mean, weighted, same, first, last in run_ranks(3, work):
        assert list(mean) == ["b", "a"] and torch.equal(mean["b"], torch.ones(2))
        assert mean["a"][0] == 1 and mean["a"][1].tolist() == [[1]]
        assert (weighted, same, last) == (pytest.approx(5 / 3), 0.1, "the last")
        assert (first["rank"], first["values"].tolist(), first["set"]) == (0, [0, 1, 2], {1})


@both_modes
def test_a_barrier_waits_for_all_also_after_set_epoch(mode):
    arrived = []

    def work(index, join):
        with join(zeros(), mode=mode) as sync:
            sampler = sync.sampler(12)
            for epoch in (5, 6, 6):
                sampler.set_epoch(epoch)
                wait_until(lambda: len(arrived) % 3 >= index)
                arrived.append(index)
                sync.barrier()
                assert len(arrived) % 3 == 0
                for _ in DataLoader(range(12), 2, sampler=sampler):
                    sync.step()
                sync.barrier(key="after")

    run_ranks(3, work)


def test_after_a_flush_and_a_barrier_every_rank_knows_all_that_is_done():
    def work(_, join):
        with join(zeros()) as sync:
            sampler, done = sync.sampler(48), []
            for _ in range(20):
                for _ in DataLoader(range(48), 2, sampler=sampler):
                    sync.step()
                sync.flush()
                sync.barrier()
                done.append(sampler.samples_done)
                sync.barrier(key="before the next epoch")
            return done

    assert run_ranks(3, work) == [list(range(48, 21 * 48, 48))] * 3


@both_modes
@pytest.mark.parametrize("victim", [0, 1])
def test_a_call_survives_a_death(mode, victim):
    waiting = threading.Semaphore(0)

    def work(_, join):
        with join(zeros(), mode=mode) as sync:
            if sync.rank == victim:
                assert all(waiting.acquire(timeout=PATIENCE_S) for _ in range(2))
                raise Killed
            waiting.release()
            return sync.mean(sync.rank), sync.broadcast(sync.rank)

    survivors = [each for each in range(3) if each != victim]
    results = [each for each in run_with_deaths(3, work) if each]
    assert results == [(np.mean(survivors), survivors[0])] * 2


def test_a_new_leader_gives_the_result_that_its_predecessor_gave_to_only_some():
    leader, result = LoopLeader([1, 2]), CallResult(tickets={0: 4, 1: 7, 2: 9}, value=b"mean")
    leader.add(1, LoopReport(status=RankStatus(call=Call(ticket=8)), last_result=result))
    leader.add(2, LoopReport(status=RankStatus(call=Call(ticket=9))))
    updates = leader.updates(to_all=True)
    assert updates[2].result == result and not updates[1].HasField("result")


def test_ranks_that_take_different_numbers_of_steps_pair_only_related_calls():
    def work(_, join):
        with join(zeros()) as sync:
            loader, means = DataLoader(range(44), 4, sampler=sync.sampler(44)), []
            for epoch in range(3):
                for _ in loader:
                    sync.step()
                    assert sync.mean(1000 + sync.rank) >= 1000
                means.append(sync.mean(10 * epoch + sync.rank))
            return means

    assert run_ranks(3, work) == [[1, 11, 21]] * 3


@both_modes
def test_a_call_that_one_rank_alone_makes_does_not_hang(mode):
    def work(_, join):
        with join(zeros(), mode=mode) as sync:
            alone = sync.mean(5) if sync.rank == 0 else 5
            sync.step()
            together = sync.mean(sync.rank)
            return alone, together, sync.mean(7) if sync.rank == 1 else 7

    assert run_ranks(3, work) == [(5, 1, 7)] * 3


def test_calls_on_different_lines_match_by_a_key():
    def work(index, join):
        with join(zeros()) as sync:
            if index:
                return sync.mean(3, key=("loss", 1))
            return sync.mean(1, key=("loss", 1))

    assert run_ranks(2, work) == [2, 2]


@both_modes
def test_a_joiner_gets_what_was_broadcast_before_it_came(mode):
    may_join, has_joined = threading.Event(), threading.Event()

    def work(index, join):
        with join(zeros(), mode=mode) as sync:
            opening = [sync.broadcast(None if index else word) for word in ("name", "seed")]
            own = sync.mean(index)
            sync.barrier()
            sync.step()
            (has_joined if index else may_join).set()
            while sync.mean(has_joined.is_set()) < 1:
                sync.step()
            return opening, own

    assert run_with_joiners(1, 1, work, may_join) == [(["name", "seed"], n) for n in range(2)]


@both_modes
@pytest.mark.parametrize("in_pass", [True, False])
def test_one_ranks_stop_ends_the_loops_of_all(mode, in_pass):
    def work(index, join):
        with join(zeros(), mode=mode) as sync:
            loader, steps = DataLoader(range(60), 2, sampler=sync.sampler(60)), 0
            held_out = sync.sampler(9)
            while not sync.stopped:
                for _ in loader:
                    sync.step()
                    steps += 1
                    if index == 1 and in_pass and steps == 3:
                        sync.stop()
                if index == 1 and not in_pass:
                    sync.stop()
            assert not list(loader)
            return steps, sync.mean(3 * 2**index), list(held_out), sync.barrier()

    steps, means, held_out, _ = zip(*run_ranks(3, work), strict=True)
    assert means == (7, 7, 7) and sorted(itertools.chain(*held_out)) == [*range(9)]
    assert mode == "async" or len(set(steps)) == 1


def test_a_last_mean_takes_all_ranks_though_they_stopped_in_different_passes():
    has_passed = threading.Event()

    def work(index, join):
        with join(zeros()) as sync:
            sampler = sync.sampler(60)
            for epoch in range(2 if index else 1):
                for _ in DataLoader(range(60), 2, sampler=sampler):
                    sync.step()
                if index and epoch:
                    has_passed.set()
                    sync.mean(0, key="of the epoch")
            if not index:
                assert has_passed.wait(PATIENCE_S)
                sync.stop()
            return sync.mean(index)

    assert run_ranks(2, work) == [0.5, 0.5]


def test_a_rank_that_joins_between_two_epochs_pairs_with_no_call_of_the_first():
    may_join, has_trained = threading.Event(), threading.Event()

    def work(index, join):
        with join(zeros()) as sync:
            sampler, told = sync.sampler(40), {}
            for epoch in range(sampler.epoch, 4):
                for _ in DataLoader(range(40), 2, sampler=sampler):
                    sync.step()
                if index:
                    has_trained.set()
                elif epoch == 1:
                    may_join.set()
                    assert has_trained.wait(PATIENCE_S)
                told[epoch] = sync.broadcast(epoch)
            return told

    assert run_with_joiners(1, 1, work, may_join) == [{0: 0, 1: 1, 2: 2, 3: 3}, {2: 2, 3: 3}]


def test_the_lead_passes_to_a_rank_that_still_trains():
    def work(index, join):
        with join(zeros()) as sync:
            before = sync.is_leader
            sync.barrier()
            if index:
                wait_until(lambda: sync.is_leader)
        return before, sync.is_leader

    assert run_ranks(2, work) == [(True, True), (False, False)]


def test_mistakes_in_calls():
    def work(index, join):
        with join(zeros()) as sync:
            with pytest.raises(InputError, match=r"shape \(1,\) on rank 0, but .*\(2,\) on rank 1"):
                sync.mean(np.zeros(index + 1))
            return sync.mean(index)

    assert run_ranks(2, work) == [0.5, 0.5]
    with IBSync(zeros()) as sync:
        for call, message in [
            (lambda: sync.mean("loss"), "given a str"),
            (lambda: sync.mean(1, weight=-1), "weight"),
            (lambda: sync.mean(1, key=object()), "key is"),
            (lambda: sync.mean(np.zeros(1 << 20)), "8 MiB"),
            (lambda: sync.broadcast(print), "only pickle"),
            (sync.save, "checkpoint="),
        ]:
            with pytest.raises(InputError, match=message):
                call()


def test_a_rank_that_has_had_no_batch_takes_part_in_the_calls_after_its_pass():
    def work(index, join):
        with join(zeros()) as sync:
            sync.sampler(5)  # For a validation.
            loader = DataLoader(range(8), sampler=sync.sampler(8))
            assert not index or has_trained.wait(PATIENCE_S)
            for _ in loader:
                sync.step()
            has_trained.set()
            return sync.mean(index)

    has_trained = threading.Event()
    assert run_ranks(2, work) == [0.5, 0.5]


def test_a_last_barrier_outwaits_the_calls_of_a_rank_that_trains_on():
    def work(index, join):
        with join(zeros()) as sync:
            for _ in sync.sampler(2) if not index else ():
                sync.barrier(last=True)  # Any other call inside a pass would go first.
                return list(means)
            means.extend([sync.mean(1.0), sync.mean(2.0)])
            sync.barrier(last=True)

    means = []
    assert run_ranks(2, work)[0] == [1, 2]


def test_a_validation_by_the_leader_before_any_step_leaves_the_calls_paired():
    def work(_, join):
        with join(zeros()) as sync:
            sync.sampler(8)
            loader = DataLoader(range(4), sampler=sync.sampler(4))
            return sync.broadcast(len(list(loader)) if sync.is_leader else None)

    assert run_ranks(2, work) == [2, 2]
