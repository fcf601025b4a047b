"""Scripts that train in phases, each with a new scheduler or optimizer."""

import functools
import itertools
import json
import threading

import pytest
import torch
from library import wrapped
from library.late import run_with_joiners, wait_for_joiner
from library.optimizers import LookaheadWrapper, Masters
from library.problems import assert_same, copy_state, loss_of, make_net
from library.threads import run_ranks, start_ranks
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader

from harness.processes import PATIENCE_S, wait_until
from ibsync import IBSync, InputError

both_modes = pytest.mark.parametrize("mode", ["async", "sync"])
SAMPLES, BATCH, EPOCHS = 128, 8, 3  # The epochs are those of a phase.


class Stopped(Exception):
    """Ends a script after a checkpoint."""


def new_schedule(net, optimizer, steps):
    return optimizer, OneCycleLR(optimizer, 0.05, steps, cycle_momentum=False), True


def new_optimizer(net, _, steps):
    return (optimizer := Adam(net.parameters(), 0.01)), CosineAnnealingLR(optimizer, steps), True


def new_optimizer_by_epochs(net, *_):
    return (optimizer := Adam(net.parameters(), 0.01)), StepLR(optimizer, 1, 0.5), False


def run_script(join, begin_phase, *, follows=True, skips=False, phases=2, on_step=None, stop=None):
    """After a first phase of plain SGD. Return the weights, and the later phases' rates."""
    net, rates, scheduler, phase = make_net(), [], None, 0
    with join(net, optimizer := SGD(net.parameters(), 0.05, 0.5)) as sync:
        sampler = sync.sampler(SAMPLES)
        loader = DataLoader(range(SAMPLES), BATCH, sampler=sampler)
        for epoch in range(sampler.epoch if skips else 0, phases * EPOCHS):
            if epoch // EPOCHS > phase:
                phase = epoch // EPOCHS
                optimizer, scheduler, by_steps = begin_phase(net, optimizer, EPOCHS * len(loader))
                sync.follow(scheduler) if follows else None
            for step, rows in enumerate(loader):
                on_step(sync, epoch, step) if on_step else None
                optimizer.zero_grad()
                loss_of(net, rows).backward()
                optimizer.step()
                if scheduler:
                    rates.append(optimizer.param_groups[0]["lr"])
                    scheduler.step() if by_steps else None
                if (epoch, step) == stop:
                    sync.save()
                    raise Stopped
            scheduler.step() if scheduler and not by_steps else None
            if (epoch, None) == stop:
                sync.save()
                raise Stopped
    return copy_state(net), rates


@pytest.mark.parametrize("begin_phase", [new_schedule, new_optimizer])
def test_a_followed_schedule_begins_with_its_phase(begin_phase):
    def work(follows):
        return lambda _, join: run_script(join, begin_phase, follows=follows, phases=3)

    assert_same(run_ranks(2, work(True), mode="sync"), run_ranks(2, work(False), mode="sync"))
    assert_same(work(True)(0, IBSync), work(False)(0, IBSync))


def test_a_new_optimizers_schedule_does_not_overrun_on_a_fast_rank(monkeypatch):
    def begin_phase(net, _, steps):
        return new_schedule(net, SGD(net.parameters(), 0.1), steps)

    def work(index, join):
        def wait(sync, epoch, step):
            assert not index or epoch < EPOCHS or has_ended.wait(PATIENCE_S)

        return len(run_script(join, begin_phase, follows=False, on_step=wait)[1])

    has_ended, close = threading.Event(), IBSync.close
    monkeypatch.setattr(IBSync, "close", lambda sync: (has_ended.set(), close(sync)))
    assert run_ranks(2, work)[0] == EPOCHS * SAMPLES // BATCH // 2


@both_modes
@pytest.mark.parametrize("begin_phase", [new_schedule, new_optimizer, new_optimizer_by_epochs])
@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("stop", [(2, None), (3, None), (4, 5), (5, None), (7, 2)], ids=str)
@pytest.mark.filterwarnings("ignore:Detected call of")  # Of a scheduler, in an empty epoch.
def test_a_resumed_job_goes_on_as_an_unbroken_one(
    mode, begin_phase, follows, skips, stop, tmp_path
):
    if skips and stop == (5, None) and begin_phase is new_optimizer_by_epochs:
        stop = 6, None  # Nothing would tell a third phase from a longer second one.

    def run(path, **options):
        def join(*given):
            return IBSync(*given, mode=mode, checkpoint=path)

        return run_script(join, begin_phase, follows=follows, skips=skips, phases=3, **options)

    weights, rates = run(None)
    with pytest.raises(Stopped):
        run(tmp_path / "last.pt", stop=stop)
    resumed, later_rates = run(tmp_path / "last.pt")
    assert later_rates == pytest.approx(rates[-len(later_rates) :])
    torch.testing.assert_close(resumed, weights)


def resume_at(stop, epochs, make, path):
    """Return the rates in an unbroken run, and in one that resumes after `stop`."""

    def run(path, end):
        rates, optimizer = [], SGD((net := make_net()).parameters(), 0.05)
        with IBSync(net, optimizer, checkpoint=path) as sync:
            loader = DataLoader(range(16), BATCH, sampler=(sampler := sync.sampler(16)))
            scheduler = None
            for _ in range(sampler.epoch, end):
                scheduler = make(sync, net, optimizer, scheduler)
                for rows in loader:
                    train_on(net, scheduler.optimizer, [rows], 1)
                    rates.append(scheduler.optimizer.param_groups[0]["lr"])
                    scheduler.step()
        return rates

    return run(None, epochs), run(path, stop) + run(path, epochs)


@pytest.mark.parametrize("stop", [2, 3])
def test_a_cosine_goes_on_past_its_end(stop, tmp_path):
    def make(sync, _, optimizer, scheduler):
        return scheduler or sync.follow(CosineAnnealingLR(optimizer, 4))

    unbroken, resumed = resume_at(stop, 4, make, tmp_path / "last.pt")
    assert resumed == pytest.approx(unbroken)


@pytest.mark.parametrize(("steps", "epochs"), [(240, 120), (7, 4)])
def test_a_schedule_has_not_ended_while_it_has_a_step_left(steps, epochs, tmp_path):
    def make(_, net, __, scheduler):
        return scheduler or CosineAnnealingLR(Adam(net.parameters(), 0.01), steps)

    unbroken, resumed = resume_at(epochs - 1, epochs, make, tmp_path / "last.pt")
    assert resumed == pytest.approx(unbroken)


@pytest.mark.parametrize("stop", [1, 2])
def test_each_epoch_may_have_a_cycle_of_its_own(stop, tmp_path):
    def make(_, __, optimizer, ___):
        return OneCycleLR(optimizer, 0.05, 2, pct_start=0.9)

    unbroken, resumed = resume_at(stop, 3, make, tmp_path / "last.pt")
    assert resumed == pytest.approx(unbroken)


def run_phases(join, make, lengths, stop=None):
    """Each phase has a loop of its own, and the script passes through all. Return the rates."""
    rates, optimizer = [], SGD((net := make_net()).parameters(), 0.05)
    with join(net, optimizer) as sync:
        loader = DataLoader(range(SAMPLES), BATCH, sampler=(sampler := sync.sampler(SAMPLES)))
        for phase, length in enumerate(lengths[:stop]):
            optimizer.param_groups[0]["lr"] = 0.05
            scheduler = make(sync, optimizer, length * len(loader))
            for _ in range(sampler.epoch, sum(lengths[: phase + 1])):
                for rows in loader:
                    train_on(net, optimizer, [rows], 1)
                    rates.append(optimizer.param_groups[0]["lr"])
                    scheduler.step()
    return rates


def test_a_phase_with_a_loop_of_its_own_begins_its_schedule_after_a_resume(tmp_path):
    def make(sync, optimizer, _):
        return sync.follow(StepLR(optimizer, 5))

    join = functools.partial(IBSync, checkpoint=tmp_path / "last.pt")
    resumed = run_phases(join, make, [2, 2], stop=1) + run_phases(join, make, [2, 2])
    assert resumed == pytest.approx(run_phases(IBSync, make, [2, 2]))


@pytest.mark.parametrize(
    "kind", [CosineAnnealingLR, lambda each, steps: OneCycleLR(each, 0.1, steps)]
)
def test_more_epochs_stretch_a_schedule_that_is_not_followed(kind, tmp_path):
    def make(_, optimizer, steps):
        return kind(optimizer, steps)

    join = functools.partial(IBSync, checkpoint=tmp_path / "last.pt")
    first, rest = run_phases(join, make, [2]), run_phases(join, make, [3])
    assert rest == pytest.approx(run_phases(IBSync, make, [3])[len(first) :])


@pytest.mark.parametrize("pause", [None, -1, 0, EPOCHS - 1, EPOCHS + 1])
def test_a_fast_and_a_slow_rank_save_a_followed_cycle_as_ended(pause, tmp_path, monkeypatch):
    """From the epoch `pause` on, the leader waits until the other has been through all epochs."""

    def work(index, join):
        def begin(*given):
            wait(sync := join(*given, checkpoint=tmp_path / "last.pt"), -1, 0)
            return sync

        def wait(sync, epoch, step):
            if pause is not None and phases == 2 and not index and epoch >= pause:
                assert has_ended.wait(PATIENCE_S)

        return run_script(begin, new_schedule, skips=True, phases=phases, on_step=wait)[1]

    has_ended, close = threading.Event(), IBSync.close
    monkeypatch.setattr(IBSync, "close", lambda sync: (has_ended.set(), close(sync)))
    phases = 2
    run_ranks(2, work)
    phases = 3
    assert max(max(each, default=0) for each in run_ranks(2, work)) > 0.025


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_rank_that_comes_late_to_a_phase_follows_from_the_phases_start(has_stepped):
    def work(index, join):
        def train(epochs):
            for _ in range(epochs):
                for rows in loader:
                    train_on(net, optimizer, [rows], 1)
                    if scheduler:
                        scheduler.step()
                        counts.append(scheduler.last_epoch)

        counts, scheduler = [], None
        with join(net := make_net(), optimizer := SGD(net.parameters(), 0.01)) as sync:
            loader = DataLoader(range(SAMPLES), BATCH, sampler=(sampler := sync.sampler(SAMPLES)))
            if index == has_stepped:
                train(1)
                sync.flush()
                is_second.set()
            else:
                assert is_second.wait(PATIENCE_S)
                train(1)
            if index:
                assert is_ahead.wait(PATIENCE_S)
                wait_until(lambda: sampler.samples_done >= 3 * SAMPLES)
            scheduler = sync.follow(StepLR(optimizer, 100))
            train(2)
            if not index:
                sync.flush()
                is_ahead.set()
                assert has_ended.wait(PATIENCE_S)
            train(1)
            has_ended.set()
        return counts

    is_second, is_ahead, has_ended = (threading.Event() for _ in range(3))
    each_epoch = SAMPLES // BATCH // 2
    assert 2 * each_epoch <= run_ranks(2, work)[1][-1] <= 3 * each_epoch


def test_a_phase_begins_where_passes_that_were_cut_short_have_ended():
    optimizer, counts = SGD((net := make_net()).parameters(), 0.01), []
    with IBSync(net, optimizer) as sync:
        loader = DataLoader(range(SAMPLES), BATCH, sampler=(sampler := sync.sampler(SAMPLES)))
        train_on(net, optimizer, itertools.islice(loader, 5), 1)
        sampler.set_epoch(1)
        scheduler = sync.follow(StepLR(optimizer, 100))
        for rows in itertools.islice(loader, 5):
            train_on(net, optimizer, [rows], 1)
            scheduler.step()
            counts.append(scheduler.last_epoch)
    assert counts == [1, 2, 3, 4, 5]


@both_modes
@pytest.mark.parametrize("skips", [False, True])
def test_a_joiner_gets_the_second_phases_optimizer_and_schedule(mode, skips):
    may_join, has_a_batch, counts = threading.Event(), threading.Event(), []

    def work(index, join):
        def begin_phase(*arguments):
            made.extend(new_optimizer(*arguments))
            return made

        def on_step(sync, epoch, step):
            if index:
                has_a_batch.set()
            elif (epoch, step) == (EPOCHS + 1, 2):
                may_join.set()
                wait_for_joiner(sync, has_a_batch)

        made = []
        weights, rates = run_script(join, begin_phase, skips=skips, on_step=on_step)
        counts.append(next(iter(made[0].state.values()))["step"] - len(rates))
        return weights, rates

    (weights, _), (joined, rates) = run_with_joiners(1, 1, work, may_join, mode=mode)
    assert_same(weights, joined)
    assert max(counts) >= SAMPLES // BATCH  # The steps of Adam's that the joiner was given.
    assert 0.005 < rates[0] < 0.0075 and rates == sorted(rates, reverse=True)


def train_on(net, optimizer, loader, epochs):
    for _ in range(epochs):
        for rows in loader:
            optimizer.zero_grad()
            loss_of(net, rows).backward()
            optimizer.step()


def second_phase(make_optimizer, epochs):
    def work(_, join):
        with join(net := make_net(), first := SGD(net.parameters(), 0.001)) as sync:
            loader = DataLoader(range(512), BATCH, sampler=sync.sampler(512))
            train_on(net, first, loader, 1)
            train_on(net, make_optimizer(list(net.parameters())), loader, epochs)
        return loss_of(net).item(), sync.stats()["steps"]

    return work


@both_modes
def test_a_short_second_phase_is_counted_from_its_first_step(mode):
    results = run_ranks(2, second_phase(lambda each: SGD(each, 0.01), 1), mode=mode)
    assert sum(steps for _, steps in results) >= 2 * 512 // BATCH


@pytest.mark.parametrize("make", [Masters, lambda each: LookaheadWrapper(SGD(each, 0.05))])
def test_a_second_phases_copies_of_the_weights_are_followed(make):
    (alone, _), work = second_phase(make, 3)(0, IBSync), second_phase(make, 6)
    assert all(loss < 1.5 * alone for loss, _ in run_ranks(2, work))


def test_masters_outside_the_model_are_refused_in_a_second_phase_too():
    class Mixed:
        def __init__(self, weights):
            self.weights, self.masters = weights, [each.detach().clone() for each in weights]
            self.inner, self.zero_grad = SGD(self.masters, 0.01), SGD(weights).zero_grad

        def step(self):
            for weight, master in zip(self.weights, self.masters, strict=True):
                master.grad = weight.grad
            self.inner.step()
            for weight, master in zip(self.weights, self.masters, strict=True):
                weight.data.copy_(master)

    for future in start_ranks(2, second_phase(Mixed, 4)):
        with pytest.raises(InputError, match="SGD that holds none of the model's parameters"):
            future.result()


def test_another_model_may_be_trained_meanwhile():
    def work(_, join):
        with join(net := make_net(), SGD(net.parameters(), 0.01)):
            probe = make_net(1)
            train_on(probe, SGD(probe.parameters(), 0.01), [slice(16)], 70)
        return copy_state(net)

    assert_same(run_ranks(2, work), [copy_state(make_net())] * 2)


def test_all_ranks_follow_from_the_jobs_start_after_a_resume_from_the_scripts_own_file():
    def work(_, join):
        optimizer = SGD((net := make_net()).parameters(), 0.05)
        with join(net, optimizer, mode="sync", resume=saved) as sync:
            loader = DataLoader(range(SAMPLES), BATCH, sampler=(sampler := sync.sampler(SAMPLES)))
            scheduler = sync.follow(CosineAnnealingLR(optimizer, 2 * len(loader)))
            assert sampler.epoch == bool(saved)
            for rows in loader:
                train_on(net, optimizer, [rows], 1)
                scheduler.step()
        return sync.state_dict(), scheduler.last_epoch

    saved = None
    saved = run_ranks(2, work)[0][0]
    assert [count for _, count in run_ranks(2, work)] == [SAMPLES // BATCH] * 2


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_scripts_own_file_tells_where_the_second_phase_began(is_loaded):
    def run(saved, end):
        optimizer = SGD((net := make_net()).parameters(), 0.05)
        with IBSync(net, optimizer, resume=None if is_loaded else saved) as sync:
            sync.load_state_dict(saved) if saved and is_loaded else None
            loader = DataLoader(range(SAMPLES), BATCH, sampler=(sampler := sync.sampler(SAMPLES)))
            train_on(net, optimizer, loader, 2 - sampler.epoch)
            scheduler = sync.follow(CosineAnnealingLR(optimizer, 100))
            for _ in range(sampler.epoch, end):
                for rows in loader:
                    train_on(net, optimizer, [rows], 1)
                    scheduler.step()
        return json.loads(json.dumps(sync.state_dict())), scheduler.last_epoch

    assert run(run(None, 3)[0], 4)[1] == run(None, 4)[1] == 2 * SAMPLES // BATCH


def train_host(kind, mode, path, epochs):
    net, scheduler = wrapped.wrap(bare := wrapped.Net(0), kind), None
    with IBSync(net, optimizer := SGD(net.parameters(), 0.01), mode=mode, checkpoint=path) as sync:
        loader = DataLoader(range(16), 2, sampler=(sampler := sync.sampler(16)))
        for epoch in range(sampler.epoch, epochs):
            if epoch and not scheduler:
                optimizer = Adam(bare.last.parameters())
                scheduler = sync.follow(StepLR(optimizer, 5))
            for rows in loader:
                wrapped.take_step(net, optimizer, rows)
                scheduler.step() if scheduler else None
    return [int(each["step"]) for each in optimizer.state.values()], scheduler.last_epoch


@both_modes
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_all_processes_of_a_host_resume_a_second_phase(kind, mode, tmp_path):
    for epochs, steps in ((2, 4), (3, 8)):
        host = wrapped.Processes(2, train_host, kind, mode, tmp_path / "last.pt", epochs)
        assert host.results() == [([steps] * 2, steps)] * 2
