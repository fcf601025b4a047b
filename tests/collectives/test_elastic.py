"""Sync mode's group outlives its members, and all survivors agree on each operation."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from harness import free_port
from harness.processes import PATIENCE_S, wait_until
from ibsync import ClusterError
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.collectives.group import communicator_of
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import GroupSettings, Settings
from ibsync.sync.allreduce import buckets
from ibsync.sync.allreduce.elastic import ElasticGroup
from ibsync.sync.allreduce.path import AllReducePath
from ibsync.sync.job.job import Job


class Rank:
    """A job's rank whose solvers are threads."""

    own_steps = 0

    def __init__(self, launch, solvers, of_groups=(), **options):
        self._of_groups = {"transport": "tcp", "peer_timeout": 60, **dict(of_groups)}
        self.solvers, self.groups, self.joiners = solvers, [], False
        self.loop = BackgroundLoop()
        settings = Settings(mode="sync", peer_timeout=60, **options)
        self.path = AllReducePath(
            solvers,
            settings,
            lambda: [each.interrupt() for each in self.groups],
            lambda waiting: setattr(self, "joiners", waiting),
            heartbeats=True,
        )
        self.job = Job(launch, settings, self.path)

    def on_view(self, view):
        pass

    def solve(self, index, work):
        def regroup(check_in):
            return self.loop.run(self.job.guard(self.path.regroup(index, check_in)))

        async def remove():
            self.path.remove_solver(index)

        group = ElasticGroup(
            self.path.place,
            GroupSettings.read(self._of_groups),
            f"solver {index} of rank {self.job.rank}",
            regroup,
            lambda: self.joiners,
            has_state=(self.job.rank, index) == (0, 0),
            batch_size=16,
        )
        self.groups.append(group)
        try:
            result = work(group, (self.job.rank, index))
        except DeathError:
            group.close()
            if self.solvers > 1:
                self.loop.run(remove())
            raise
        except ClusterError:
            group.close()
            raise
        group.finish()
        return result

    def run(self, work):
        """Return each solver's finished future."""
        try:
            self.loop.run(self.job.start(self, {}))
            with ThreadPoolExecutor(self.solvers) as threads:
                ends = [threads.submit(self.solve, index, work) for index in range(self.solvers)]
            if not all(each.exception() for each in ends):
                self.loop.run(self.job.converge())
                self.loop.run(self.job.conclude())
            return ends
        finally:
            self.loop.run(self.job.close())
            self.loop.close()


class DeathError(Exception):
    """Ends a solver, and its rank if it is the only one."""


def launch(rank, ranks, port):
    where = {"server": "127.0.0.1"} if rank else {"clients": ranks - 1}
    return LaunchConfig(**where, port=port, rank=rank if rank < ranks else None, loopback_only=True)


def run_job(ranks, work, solvers=1, port=None, **options):
    """Return what the solvers that did not die have returned or raised."""
    port = port or free_port()

    def run(rank):
        return Rank(launch(rank, ranks, port), solvers, **options).run(work)

    with ThreadPoolExecutor(ranks) as threads:
        ends = [each for rank in threads.map(run, range(ranks)) for each in rank]
    outcomes = [each.exception() or each.result() for each in ends]
    return [each for each in outcomes if not isinstance(each, DeathError)]


def enter(group, value=0):
    return group.admit(lambda g, source: g.broadcast(np.array([value]), source)[0])


def total(solver):
    return lambda g: int(g.all_reduce(np.array([10 ** solver[0] * (1 + solver[1])]))[0])


def die(_=None):
    raise DeathError


@pytest.mark.parametrize("dead", [0, 2])
def test_an_operation_that_nobody_completed_is_done_again(dead, caplog):
    def work(group, solver):
        assert enter(group, 7 + solver[0]) == 7
        first = group.run(total(solver))
        dies_late = lambda g: die(total(solver)(g))  # noqa: E731
        return first, group.run(dies_late if solver[0] == dead else total(solver))

    caplog.set_level("INFO", "ibsync")
    assert run_job(3, work) == [(111, 111 - 10**dead)] * 2
    assert "goes on with a world size of 2, and a batch size of 32" in caplog.text


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("kind", ["run", "exchange"])
def test_an_operation_that_one_survivor_completed_is_committed(kind, is_last):
    def work(group, solver):
        enter(group)
        if solver[0] == 1:  # It loses the last message of the operation.
            gather = group.current.all_gather

            def lose(data):
                gather(data)
                raise ClusterError("The link broke.")

            group.current.all_gather = lose
        result = group.run(total(solver)) if kind == "run" else group.exchange([solver[0] / 3])
        if solver[0] != 1:
            completed.wait(PATIENCE_S)
        if solver[0] == 2:
            die()
        return result, is_last or group.run(total(solver))

    completed = threading.Barrier(2)
    first = 111 if kind == "run" else {(rank, 0): [rank / 3] for rank in range(3)}
    assert run_job(3, work) == [(first, is_last or 11)] * 2


def test_a_second_death_while_the_group_forms():
    def work(group, solver):
        enter(group)
        entered.wait(PATIENCE_S)
        if solver[0] == 3:
            die()
        if solver[0] == 0:  # The leader, once its address has gone to the others.
            regroup = group._regroup
            group._regroup = lambda check_in: die(regroup(check_in))
        return group.run(total(solver))

    entered = threading.Barrier(4)
    assert run_job(4, work) == [110, 110]


def test_a_rank_goes_on_without_one_of_its_solvers():
    def work(group, solver):
        enter(group)
        return group.run(die if solver == (1, 0) else total(solver)), group.members

    assert run_job(2, work, solvers=2) == [(23, [(0, 0), (0, 1), (1, 1)])] * 3


def test_too_few_ranks_stop_at_the_same_operation():
    def work(group, solver):
        enter(group)
        with pytest.raises(ClusterError, match=r"left: 2, and --min-ranks .* 3\. Rank 1 is gone"):
            group.run(die if solver[0] == 1 else total(solver))
        die(operations.append(group.operations))

    operations = []
    assert run_job(3, work, min_ranks=3) == []
    assert operations == [2, 2]


def test_calls_that_never_match_end_in_an_error():
    def work(group, solver):
        enter(group)
        try:
            group.run(lambda g: g.all_reduce(np.zeros(1 + solver[0])))
        finally:
            both.wait(PATIENCE_S)

    both = threading.Barrier(2)
    assert all("the calls do not match" in str(each) for each in run_job(2, work))


def test_the_first_ranks_do_not_start_without_the_first_state():
    def work(group, solver):
        group.admit(lambda g, source: g.barrier() if solver[0] else die())

    (error,) = run_job(2, work)
    assert "Every rank that had the job's weights has gone" in str(error)


@pytest.mark.parametrize("is_admitted", [True, False])
def test_a_joiner(is_admitted):
    port, started = free_port(), threading.Event()

    def work(group, solver):
        state = enter(group, 5 + solver[0])
        if solver[0] < 2:
            started.set()
            while not group.joiners_waiting:
                group.exchange([])
            if not is_admitted:
                return None
            enter(group, 42)
        return state, group.run(total(solver)), group.operations

    def join():
        assert started.wait(PATIENCE_S)
        return Rank(launch(2, 2, port), 2).run(work)

    with ThreadPoolExecutor() as threads:
        late = threads.submit(join)
        first = run_job(2, work, port=port)
    if is_admitted:
        assert first == [(5, 311, first[0][2])] * 2
        assert [each.result() for each in late.result()] == [(42, 311, first[0][2])] * 2
    else:
        assert first == [None, None]
        assert all("The job finished before" in str(each.exception()) for each in late.result())


def test_a_joiner_that_cannot_be_reached_is_refused():
    port, started = free_port(), threading.Event()

    def work(group, solver):
        if solver[0] == 2:  # It closes its port, and calls nobody.
            regroup = group._regroup

            def close_port(check_in):
                formation = regroup(check_in)
                group._connector.connect = lambda _: group._connector.close() or fail()
                return formation

            group._regroup = close_port
        enter(group)
        started.set()
        while not group.joiners_waiting:
            group.exchange([])
        return enter(group), group.run(total(solver))

    def fail():
        raise ClusterError("A firewall is in the way.")

    def join():
        assert started.wait(PATIENCE_S)
        return Rank(launch(2, 2, port), 1).run(work)

    with ThreadPoolExecutor() as threads:
        late = threads.submit(join)
        assert run_job(2, work, port=port) == [(None, 11)] * 2
    assert "cannot enter the job's group" in str(late.result()[0].exception())


def test_a_flat_tensor_is_averaged_in_buckets_as_it_becomes_ready(monkeypatch):
    blobs, averaged = [(16, 50), (64, 70), (80, 200), (208, 300)], threading.Barrier(3)
    monkeypatch.setattr(buckets, "_MIN_BUCKET_BYTES", 64)

    def work(group, solver):
        enter(group)
        rank, gradients = solver[0], torch.zeros(320)
        with contextlib.closing(buckets.FlatAverager(group, gradients, blobs)) as averager:
            for told in (blobs[::-1], blobs[:: 1 if rank else -1], blobs[rank::2]):
                gradients[:] = torch.arange(320) * (1 + 2 * rank)
                for start, end in told:
                    averager.ready(start, end)
                averager.finish()
                assert torch.equal(gradients, torch.arange(320.0) * 3)
            gradients[:] = rank
            averager.ready(208, 300)
            wait_until(lambda: averager._means[299] == 1)
            assert gradients[207] == rank and averager._means[207] == 207 * 3
            averaged.wait(PATIENCE_S)
            if rank == 2:  # One bucket holds the mean of three by now.
                die(communicator_of(group.current).abort("is killed"))
            return averager.finish(), gradients.unique().tolist()

    assert run_job(3, work) == [([(0, 0), (1, 0)], [0.5])] * 2
