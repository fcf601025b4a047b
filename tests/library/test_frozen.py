"""Large frozen parameters, which stay out of the flat buffer until they change."""

import logging
import threading

import numpy as np
import pytest
import torch
from library.late import Killed, run_with_deaths, run_with_joiners, wait_for_joiner
from library.problems import assert_same, copy_state, loss_of, make_net, train
from library.threads import run_ranks, start_ranks
from library.writes import barrier, by_copies, by_new_memory, by_state_dict, sgd
from torch import nn

from harness.processes import PATIENCE_S, wait_until
from ibsync import ClusterError, DivergedError
from ibsync.collectives.group import Group
from ibsync.errors import CutOffError
from ibsync.library.async_mode import frozen, frozen_sweep
from ibsync.sync.engines.engines import Engines
from ibsync.sync.job.job import Job
from ibsync.sync.tensors import contexts, device_merger

THAWED = "frozen so far"


@pytest.fixture(autouse=True)
def log_all(caplog):
    caplog.set_level(logging.INFO, "ibsync")


@pytest.fixture
def fetched(monkeypatch):
    """The pieces that any rank has been sent."""
    pieces, accept = [], frozen.FrozenTensors.accept

    def note(self, piece, content):
        pieces.append(piece)
        accept(self, piece, content)

    monkeypatch.setattr(frozen.FrozenTensors, "accept", note)
    return pieces


def make_model(seed=0, dtype=torch.float32, device="cpu"):
    """A small net, a frozen `table` of ten pieces, and a frozen `other` of one."""
    net, random = make_net(seed), torch.Generator().manual_seed(seed)
    for name, shape in (("table", (601, 1001)), ("other", (130, 131))):
        values = torch.randn(shape, generator=random).to(dtype)
        net[2].register_parameter(name, nn.Parameter(values, requires_grad=False))
        net[2].register_parameter(f"after_{name}", nn.Parameter(torch.zeros(1500)))
    return net.to(device)


def frozen_state(net):
    return {name: each for name, each in copy_state(net).items() if each.numel() > 10_000}


def resident_share(sync, net):
    """How much of the table's place in the flat buffer holds values."""
    target = sync._rank._target
    span = next(each.span for each in target.tensors if each.name == "2.table")
    return np.count_nonzero(sync._rank._context.shared(span)) / net[2].table.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_they_spread_from_rank_0_outside_the_buffer(device, dtype, caplog):
    def work(index, join):
        with join(net := make_model(index, dtype, device), optimizer := sgd(net)) as sync:
            first = frozen_state(net)
            train(net, optimizer, 20, index)
            sync.flush()
            assert resident_share(sync, net) == 0
        return first, copy_state(net)

    firsts, lasts = zip(*run_ranks(3, work), strict=True)
    assert_same(firsts, [frozen_state(make_model(0, dtype))] * 3)
    assert_same(lasts, [lasts[0] | firsts[0]] * 3)
    assert THAWED not in caplog.text


def test_only_the_pieces_that_differ_travel(fetched):
    def work(index, join):
        net = make_model()
        net[2].table[300, 7] += index
        with join(net, optimizer := sgd(net)) as sync:
            train(net, optimizer, 5, index)
        assert sync.stats()["ucast_sent_bytes"] < net[2].table.nbytes / 10
        return frozen_state(net)

    assert_same(run_ranks(2, work), [frozen_state(make_model())] * 2)
    assert [piece for _, piece in fetched] == [4]


def test_rank_0_may_write_them_as_soon_as_it_has_started():
    def work(index, join):
        with join(net := make_model(index), sgd(net)) as sync:
            if not index:
                net[2].table.data.zero_()
            sync.barrier()
        return net[2].table

    assert not any(each.any() for each in run_ranks(2, work))


def by_one_value(net, state):
    table = net[2].table.detach()
    (table.numpy() if table.is_cpu else table.data)[433, 5] = state["2.table"][433, 5].item()


@pytest.mark.parametrize(
    ("write", "loader"), [(by_state_dict, 0), (by_copies, 2), (by_new_memory, 0), (by_one_value, 2)]
)
def test_a_write_on_one_rank_reaches_all_while_they_train(device, write, loader):
    write(expected := make_model(), copy_state(make_model(9)))

    def work(index, join):
        with join(net := make_model(device=device), optimizer := sgd(net)):
            train(net, optimizer, 5, index)
            if index == loader:
                write(net, copy_state(make_model(9)))
                train(net, optimizer, 3)

            def has_come():
                train(net, optimizer, 1, index)
                return torch.equal(net[2].table.cpu(), expected[2].table)

            wait_until(has_come)
        return copy_state(net)

    states = run_ranks(3, work)
    assert_same(states, [states[0] | frozen_state(expected)] * 3)


def test_the_last_merge_reads_every_value(device, monkeypatch):
    for kind in (frozen_sweep.HostSweep, frozen_sweep.DeviceSweep):
        monkeypatch.setattr(kind, "read_share", lambda _: None)

    def work(index, join):
        with join(net := make_model(device=device), optimizer := sgd(net)):
            net[2].table.data[433, 5] += index
            train(net, optimizer, 3, index)
        return net[2].table

    (expected := make_model()[2].table)[433, 5] += 1
    assert_same(run_ranks(2, work), [expected] * 2)


def test_ranks_that_write_different_rows_at_once_keep_all_of_them():
    together = barrier(3)

    def work(index, join):
        with join(net := make_model(), optimizer := sgd(net)):
            net[2].table[100 * index] = index
            together()
            train(net, optimizer, 3, index)
        return net[2].table

    (expected := make_model()[2].table)[:300:100] = torch.arange(3.0)[:, None]
    assert_same(run_ranks(3, work), [expected] * 3)


def test_checkpoints_that_ranks_load_at_once_do_not_mix():
    checkpoints, together = [copy_state(make_model(seed)) for seed in (0, 8, 9)], barrier(3)

    def work(index, join):
        with join(net := make_model(), optimizer := sgd(net)):
            train(net, optimizer, 3, index)
            net.load_state_dict(checkpoints[index])
            together()
        return copy_state(net)

    states = run_ranks(3, work)
    [last] = [each for each in checkpoints if torch.equal(each["0.bias"], states[0]["0.bias"])]
    assert_same(states, [last] * 3)


def test_a_load_of_the_same_values_and_a_write_that_is_undone_leave_them_frozen(caplog):
    def work(index, join):
        with join(net := make_model(), optimizer := sgd(net)) as sync:
            train(net, optimizer, 5, index)
            net[2].table.neg_().neg_()
            net[2].other.data = net[2].other.data.clone()
            train(net, optimizer, 1, index)
            net.load_state_dict(copy_state(make_model()))
            sync.flush()
            return resident_share(sync, net)

    assert run_ranks(2, work) == [0, 0]
    assert "loaded" in caplog.text and THAWED not in caplog.text


@pytest.mark.parametrize("hooked", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_step_on_a_tensor_that_ranks_unfreeze_counts(device, dtype, hooked):
    together = barrier(2)

    def work(index, join):
        table = (net := make_model(0, dtype, device))[2].table.mul_(4).round_()
        optimizer = torch.optim.SGD(net.parameters(), 1)
        with join(net, optimizer if hooked else None, merge="mean") as sync:
            first = table.clone()
            for _ in range(3):
                together()
                table.requires_grad_().grad = torch.zeros_like(table)
                table.grad[:, index] = -2 * (1 + index)
                optimizer.step()
                sync.step()
            together()
        return table.detach() - first

    (expected := torch.zeros(601, 1001, dtype=dtype))[:, :2] = torch.tensor([3, 6])
    assert_same(run_ranks(2, work), [expected] * 2)


def test_the_tensors_between_them_are_merged_across_a_thaw(device, monkeypatch):
    monkeypatch.setattr(device_merger, "PIECE_FLOATS", 2048)

    def work(index, join):
        (net := make_model())[2].register_buffer("statistic", torch.zeros(3000))
        layer = net.to(device)[2]
        optimizer = torch.optim.SGD(net.parameters(), 1)
        with join(net, optimizer, ramp_steps=0) as sync:
            for step in range(8 * index):  # With a look-ahead, which the end takes back.
                layer.other.requires_grad_(step > 3)
                for each in (layer.after_table, layer.after_other, *[layer.other] * (step > 3)):
                    each.grad = torch.full_like(each, -1)
                layer.statistic += 1
                optimizer.step()
            together()
            assert resident_share(sync, net) == 0
            if not isinstance(context := sync._rank._context, contexts.HostTensorContext):
                assert len(context._copy.sent) < 25_000
        return copy_state(layer)

    together, expected = barrier(2), copy_state(make_model()[2])
    for name, gain in (("after_table", 8), ("after_other", 8), ("other", 4)):
        expected[name] += gain
    expected["statistic"] = torch.full((3000,), 4.0)
    torch.testing.assert_close(run_ranks(2, work), [expected] * 2, check_device=False)


@pytest.mark.parametrize("reason", ["trainable", "on a device"])
@pytest.mark.parametrize("odd", [0, 1])
def test_ranks_need_not_agree_on_what_is_frozen(odd, reason, monkeypatch):
    own = threading.local()
    monkeypatch.setattr(contexts, "is_in_host_memory", lambda _: not getattr(own, "staged", False))

    def work(index, join):
        net, own.staged = make_model(index), index == odd and reason == "on a device"
        net[2].table.requires_grad_(index == odd and reason == "trainable")
        with join(net, optimizer := sgd(net)):
            first = frozen_state(net)
            train(net, optimizer, 5, index)
        return first, frozen_state(net)

    assert_same(run_ranks(2, work), [(frozen_state(make_model()),) * 2] * 2)


def test_a_teacher_that_every_rank_updates_follows_its_student(device, monkeypatch, caplog):
    monkeypatch.setattr(frozen, "LEAST_VALUES", 1)
    together = barrier(3)

    def work(index, join):
        net, teacher = make_net(index, device), make_net(index + 5, device).requires_grad_(False)

        def update():
            for each, source in zip(teacher.parameters(), net.parameters(), strict=True):
                each.data.lerp_(source.data, 0.1)
            together()

        with join(nn.ModuleList([net, teacher]), optimizer := sgd(net)):
            train(net, optimizer, 10, index, after_step=update)
            assert THAWED in caplog.text
            together()
            caplog.clear()
            train(net, optimizer, 90, index, after_step=update)
            together()
            assert "loaded" not in caplog.text
            together()
        return copy_state(teacher), loss_of(teacher).item(), loss_of(net).item()

    states, taught, learnt = zip(*run_ranks(3, work, max_staleness=0), strict=True)
    assert_same(states, [states[0]] * 3)
    assert taught[0] < 1.5 * learnt[0] < loss_of(make_net(5)).item() / 4


def test_a_rounding_of_a_tensor_that_another_rank_has_thawed_rolls_nobody_back(device):
    together = barrier(2)

    def work(index, join):
        with join(net := make_model(device=device), optimizer := sgd(net)) as sync:
            train(net, optimizer, 5, index)
            together()
            if index:
                net[2].table.data = net[2].table.data.bfloat16().float()
                wait_until(lambda: sync._rank._path.thawed)
            else:
                net[2].table.fill_(3)
            train(net, optimizer, 1, index)
        return net[2].table.unique().tolist()

    assert run_ranks(2, work) == [[3], [3]]


def undo_roughly(table):
    table += (offset := torch.randn_like(table) / 1000)
    table -= offset


@pytest.mark.parametrize(
    ("write", "kept"),
    [
        (undo_roughly, 1),
        (lambda table: table[0].zero_(), 0.99),
        (lambda table: table[:, 5].zero_(), 0),
    ],
)
def test_a_write_and_a_step_keep_the_others_training_outside_the_written_blocks(write, kept):
    together, first = barrier(2), make_model()[2].table

    def work(index, join):
        table = (net := make_model())[2].table
        with join(net, optimizer := torch.optim.SGD(net.parameters(), 1e-3)) as sync:
            for _ in range(8):
                train(net, optimizer, 1)
            sync.flush()
            together()
            if not index:
                together()
                write(table.data)
            optimizer.zero_grad()
            table.requires_grad_().grad = torch.ones_like(table)
            for _ in range(1 + 49 * index):
                optimizer.step()
            if index:
                sync.flush()
                together()
        return table.detach()

    table, _ = run_ranks(2, work)
    assert (table < first - 0.01).float().mean() >= kept
    assert kept or table[:, 5].abs().max() < 0.01


def test_a_write_that_is_not_finite_reaches_no_checkpoint_in_an_outage(tmp_path):
    together = barrier(2)

    def work(index, join):
        net = make_model()
        with join(net, optimizer := sgd(net), checkpoint=tmp_path / f"{index}.pt") as sync:
            train(net, optimizer, 3)
            together()
            if index:
                net[2].table.data[300, 7] = torch.nan
                sync._rank._job.error = CutOffError("It is cut off.")
                train(net, optimizer, 1)

    assert isinstance(start_ranks(2, work)[1].exception(), DivergedError)
    assert not list(tmp_path.glob("1.*"))


def test_a_sum_stays_exact():
    def work(index, join):
        (net := make_model())[2].table.zero_()
        with join(net, merge="sum") as sync:
            for _ in range(3):
                net[2].table += 1 + index
                sync.step()
        return net[2].table.unique().tolist()

    assert run_ranks(2, work) == [[9], [9]]


def test_a_write_that_is_not_finite_reaches_nobody():
    def work(index, join):
        with join(net := make_model(), sgd(net)):
            if index:
                net[2].table.data[433, 5] = torch.inf
        return copy_state(net)

    healthy, diverged = start_ranks(2, work)
    assert_same(healthy.result(), copy_state(make_model()))
    with pytest.raises(DivergedError, match=r"2\.table"):
        diverged.result()


@pytest.mark.parametrize("loader", [0, 2])
def test_a_load_that_its_rank_does_not_finish_is_taken_back_and_another_follows(
    loader, monkeypatch
):
    end_load = Job.end_load

    async def die_once(job, thawed=0):
        if job.rank == loader:
            raise DivergedError("It dies.")
        await end_load(job, thawed)

    monkeypatch.setattr(Job, "end_load", die_once)

    def work(_, join):
        with join(net := make_model(), sgd(net)) as sync:
            if sync.rank == loader:
                net.load_state_dict(copy_state(make_model(9)))
                with pytest.raises(DivergedError):
                    sync.flush()
                raise Killed
            wait_until(lambda: sync.size == 2)
            net[2].table[7] = 7
        return copy_state(net)

    (expected := make_model())[2].table[7] = 7
    assert_same([each for each in run_with_deaths(3, work) if each], [copy_state(expected)] * 2)


@pytest.mark.parametrize("load", [None, by_state_dict, by_copies, by_one_value])
def test_a_joiner_gets_the_jobs_and_cannot_bring_its_own(device, load, caplog):
    may_join, has_stepped = threading.Event(), threading.Event()

    def work(index, join):
        with join(net := make_model(index, device=device), optimizer := sgd(net)) as sync:
            if index:
                if load:
                    load(net, copy_state(make_model(9)))
                train(net, optimizer, 1)
                has_stepped.set()
            else:
                net[2].other.fill_(2)
                train(net, optimizer, 5)
                may_join.set()
                assert has_stepped.wait(PATIENCE_S)
            assert resident_share(sync, net) == 0
            return frozen_state(net)

    (expected := make_model())[2].other.fill_(2)
    assert_same(run_with_joiners(1, 1, work, may_join), [frozen_state(expected)] * 2)
    assert ("discarded" in caplog.text) == bool(load)


def test_a_joiner_finds_no_blanks_in_a_tensor_that_a_lone_rank_has_thawed(monkeypatch):
    may_join, together, begin_epoch = threading.Event(), barrier(2), Engines.begin_epoch

    def take_no_deltas(engines, view):
        engines.retire()
        begin_epoch(engines, view)

    monkeypatch.setattr(Engines, "begin_epoch", take_no_deltas)
    seen = []

    def work(index, join):
        with join(net := make_model(index), sgd(net)) as sync:
            if not index:
                net[2].table.fill_(2)
                sync.flush()
                may_join.set()
            together()
            seen.append(net[2].table.unique().tolist())
            raise Killed

    run_with_joiners(1, 1, work, may_join)
    assert seen == [[2], [2]]


def test_a_joiner_that_is_left_alone_without_them_does_not_start(monkeypatch):
    may_join, has_asked = threading.Event(), threading.Event()
    monkeypatch.setattr(frozen.FrozenTensors, "export", lambda *_: has_asked.set() or b"")

    def work(index, join):
        if index:
            with pytest.raises(ClusterError, match="lost its frozen weights"):
                join(net := make_model(index), sgd(net))
            return
        with join(net := make_model(), sgd(net)):
            may_join.set()
            assert has_asked.wait(PATIENCE_S)
            raise Killed

    run_with_joiners(1, 1, work, may_join)


@pytest.mark.parametrize("is_undone", [True, False])
def test_a_joiner_takes_no_values_that_the_leader_has_swapped_in(is_undone, monkeypatch):
    may_join, has_joined, refused = threading.Event(), threading.Event(), []
    export = frozen.FrozenTensors.export

    def note(self, piece):
        refused.append(not (content := export(self, piece)))
        return content

    monkeypatch.setattr(frozen.FrozenTensors, "export", note)

    def work(index, join):
        with join(net := make_model(index), optimizer := sgd(net)):
            if not index:
                net[2].table.data.neg_()
                may_join.set()
                wait_until(lambda: any(refused))
                net[2].table.data.mul_(-1 if is_undone else 1)
                train(net, optimizer, 1)
                assert has_joined.wait(PATIENCE_S)
            has_joined.set()
            return net[2].table.clone()

    expected = make_model()[2].table * (1 if is_undone else -1)
    assert_same(run_with_joiners(1, 1, work, may_join), [expected] * 2)


def test_a_rank_that_was_cut_off_takes_the_jobs_again(device):
    together = barrier(3)

    def work(index, join):
        with join(net := make_model(device=device), optimizer := sgd(net)) as sync:
            train(net, optimizer, 3, index)
            together()
            if index == 2:
                net[2].table.data[5] = 5
                sync._rank.job.error = CutOffError("It is cut off.")
            elif index == 0:
                net[2].other.fill_(2)
            train(net, optimizer, 3, index)
            together()
        return frozen_state(net), sync.rank

    states, ranks = zip(*run_ranks(3, work), strict=True)
    (expected := make_model())[2].other.fill_(2)
    assert_same(states, [frozen_state(expected)] * 3)
    assert max(ranks) == 3


def test_masters_of_frozen_weights_follow_them():
    def work(index, join):
        net = make_model(index)
        optimizer = sgd(net)
        optimizer.masters = [each.detach().clone() for each in net.parameters()]
        with join(net, optimizer):
            if not index:
                net[2].other.add_(1)
                optimizer.masters[-2].add_(1)
        torch.testing.assert_close(optimizer.masters, list(net.parameters()))

    run_ranks(2, work)


@pytest.mark.parametrize("seed", [0, 1])
def test_sync_mode_sends_only_those_that_differ(seed, monkeypatch):
    sent, broadcast = [], Group.broadcast

    def note(group, values, *arguments, **keywords):
        sent.append(values.nbytes)
        return broadcast(group, values, *arguments, **keywords)

    monkeypatch.setattr(Group, "broadcast", note)

    def work(index, join):
        with join(net := make_model(seed * (index == 1)), optimizer := sgd(net)):
            first = copy_state(net)
            train(net, optimizer, 2, index)
        return first

    assert_same(run_ranks(3, work, mode="sync"), [copy_state(make_model())] * 3)
    assert (max(sent) == make_model()[2].table.nbytes) == bool(seed)


def test_sync_mode_discards_a_joiners_load_into_those_that_it_was_not_sent():
    may_join, has_stepped = threading.Event(), threading.Event()

    def work(index, join):
        with join(net := make_model(), optimizer := sgd(net)) as sync:
            if index:
                net.load_state_dict(copy_state(make_model(9)))
                train(net, optimizer, 1)
            else:
                may_join.set()
                wait_for_joiner(sync, has_stepped)
                train(net, optimizer, 2)
        return frozen_state(net)

    states = run_with_joiners(1, 1, work, may_join, mode="sync")
    assert_same(states, [frozen_state(make_model())] * 2)
