"""Loads in async mode: writes between steps that replace the job's values."""

import logging

import numpy as np
import pytest
import torch
from library.problems import INPUTS, assert_same, copy_state, make_net, train
from library.threads import run_ranks
from library.writes import barrier, by_copies, by_new_memory, by_state_dict, sgd
from torch import nn

from harness.processes import wait_until


@pytest.mark.parametrize(
    ("load", "loaders", "options"),
    [
        (by_state_dict, [0, 1, 2], {}),
        (by_copies, [0, 1, 2], {"merge": "sum"}),
        (by_new_memory, [0, 1, 2], {"merge": "mean"}),
        (by_state_dict, [2], {"wire": "bf16"}),
        (by_copies, [0], {"rails": 2, "multicast": "off"}),
    ],
)
def test_a_load_at_the_end_is_the_result(device, load, loaders, options):
    best, together = make_net(9, norm=True), barrier(3)
    train(best, sgd(best), 7)
    best = copy_state(best)

    def work(index, join):
        net = make_net(index, device, norm=True)
        with join(net, optimizer := sgd(net), **options):
            train(net, optimizer, 20, index)
            together()
            if index in loaders:
                load(net, best)
        return copy_state(net)

    for state in run_ranks(3, work):
        assert_same(state, best)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ranks_that_each_load_their_own_best_end_with_one_of_them(device, dtype):
    together = barrier(3)

    def work(index, join):
        tensors = nn.ParameterList(torch.zeros(200_000, device=device) for _ in range(2)).to(dtype)
        with join(tensors, torch.optim.SGD(tensors.parameters(), 1)):
            together()
            tensors.load_state_dict({key: torch.full([200_000], index + 1.0) for key in "01"})
        return tuple(torch.cat(list(tensors)).unique().tolist())

    assert set(run_ranks(3, work)) in [{(1,)}, {(2,)}, {(3,)}]


@pytest.mark.parametrize("load", [by_state_dict, by_copies])
def test_a_partial_load_leaves_the_other_tensors_their_steps(device, load):
    together = barrier(3)

    def work(index, join):
        net = nn.Linear(4, 4, device=device)
        by_copies(net, {"weight": torch.zeros(4, 4), "bias": torch.zeros(4)})
        with join(net, optimizer := torch.optim.SGD(net.parameters(), 1), merge="sum"):
            for _ in range(5):
                net.weight.grad, net.bias.grad = (-torch.ones_like(p) for p in net.parameters())
                optimizer.step()
            together()
            if index == 0:
                load(net, {"bias": torch.full([4], 0.1)})
        return net.weight.unique().tolist(), net.bias.unique().tolist()

    assert run_ranks(3, work) == [([15], [np.float32(0.1)])] * 3


@pytest.mark.parametrize("rows", [2, 8])
def test_a_write_is_a_load_however_far_the_others_have_come(device, rows):
    stopped, trained = barrier(2), barrier(2)

    def work(index, join):
        table = nn.Parameter(torch.zeros(8, 4, device=device))
        with join(table, optimizer := torch.optim.SGD([table], 1), merge="sum") as sync:
            table.grad = -torch.ones_like(table)
            if not index:
                optimizer.step()
                sync.flush()
            stopped()
            for _ in range(20 * index):
                optimizer.step()
            if index:
                sync.flush()
            trained()
            if not index:
                table.data[:rows] = 0.5
        return table[:, 0].tolist()

    assert run_ranks(2, work) == [[0.5] * rows + [21] * (8 - rows)] * 2


def test_a_load_of_some_rows_leaves_the_others_their_steps(device):
    stepped, flushed = barrier(2), barrier(2)

    def work(index, join):
        table = nn.Parameter(torch.zeros(100, 8, device=device))
        with join(table, optimizer := torch.optim.SGD([table], 1), merge="sum") as sync:
            stepped()
            for _ in range(3 * index):
                table.grad = -torch.ones_like(table)
                optimizer.step()
            if index:
                sync.flush()
            flushed()
            if not index:
                table.data[:10] = 50
        return table[:10].unique().tolist(), table[10:].unique().tolist()

    assert run_ranks(2, work) == [([50], [3])] * 2


@pytest.mark.parametrize("loaders", [[0, 1, 2], [1]])
@pytest.mark.parametrize("load", [by_state_dict, by_copies])
def test_a_rollback_takes_effect_at_the_next_step(device, load, loaders):
    saved, together = copy_state(make_net(9)), barrier(3)

    def work(index, join):
        net = make_net(device=device)
        with join(net, optimizer := torch.optim.SGD(net.parameters(), 0.05)):
            train(net, optimizer, 30, index)
            together()
            optimizer.param_groups[0]["lr"] = 0
            if index in loaders:
                load(net, saved)
                train(net, optimizer, 1)
                assert_same(copy_state(net), saved)
            together()
            train(net, optimizer, 2)
        return copy_state(net)

    for state in run_ranks(3, work, max_staleness=0):
        assert_same(state, saved)


def test_a_load_of_the_weights_that_a_rank_has_undoes_what_others_did_since(device):
    saved, trained = barrier(2), barrier(2)

    def work(index, join):
        with join(net := make_net(device=device), optimizer := sgd(net)) as sync:
            train(net, optimizer, 10, index)
            best = copy_state(net)
            saved()
            if index:
                train(net, optimizer, 30, scale=-3)
                sync.flush()
            trained()
            if not index:
                net.load_state_dict(best)
        return best, copy_state(net)

    (best, last), (_, others) = run_ranks(2, work)
    assert_same([last, others], [best, best])


def test_a_restore_by_copies_holds_however_far_the_others_have_drifted(device):
    stopped, drifted = barrier(2), barrier(2)

    def work(index, join):
        with join(net := make_net(device=device), optimizer := sgd(net), ramp_steps=0) as sync:
            train(net, optimizer, 40 * (not index))
            best = copy_state(net)
            train(net, optimizer, 3 * (not index))
            stopped()
            if index:
                train(net, optimizer, 60, scale=-3)
                sync.flush()
            drifted()
            if not index:
                by_copies(net, best)
        return best, copy_state(net)

    (best, last), (_, others) = run_ranks(2, work)
    assert_same([last, others], [best, best])


def test_an_average_that_lies_close_to_the_weights_is_loaded(device):
    near = {k: v + 1e-4 * v.flip(0) for k, v in copy_state(make_net()).items()}

    def work(index, join):
        with join(net := make_net(device=device), sgd(net)):
            if index:
                by_copies(net, near)
        return copy_state(net)

    assert_same(run_ranks(2, work), [near, near])


@pytest.mark.parametrize("loaders", [[0], [0, 1, 2]], ids=str)
@pytest.mark.parametrize(
    ("values", "has_regular_writes"),
    [(slice(None), False), (slice(None), True), (slice(8, 11), False)],
)
def test_a_write_that_is_smaller_than_a_step_and_does_not_recur_is_a_load(
    device, loaders, values, has_regular_writes
):
    together, wanted = barrier(3), torch.linspace(10.1, 10.2, 40)

    def work(index, join):
        weights = nn.Parameter(torch.zeros(40, device=device))
        with join(weights, optimizer := torch.optim.SGD([weights], 1), merge="sum") as sync:

            def step(size):
                weights.grad = torch.full_like(weights, -size)
                optimizer.step()

            for write in (0, 0.5, -0.5, 0.5, -0.5):
                weights.data[0] += write * has_regular_writes
                step(2 / 3)
            sync.flush()
            together()
            wait_until(lambda: sync.flush() or weights[4:].min() > 9.9)
            together()
            if index in loaders:
                weights.data[values] = wanted[values].to(device)
            else:  # What the load must replace.
                step(1)
                sync.flush()
            together()
            step(0)
        return weights[values].detach()

    assert_same(run_ranks(3, work), [wanted[values]] * 3)


def test_a_rollback_by_copies_undoes_a_single_large_step(device):
    saved, together = copy_state(make_net()), barrier(3)

    def work(index, join):
        net = make_net(device=device)
        with join(net, optimizer := torch.optim.SGD(net.parameters(), 0.05), ramp_steps=0) as sync:
            train(net, optimizer, 10, index)
            together()  # Or a slow rank's steps would all be large.
            train(net, optimizer, 1, index, scale=300)
            sync.flush()
            together()
            by_copies(net, saved)
            optimizer.param_groups[0]["lr"] = 0
            train(net, optimizer, 1)
        return copy_state(net)

    for state in run_ranks(3, work):
        assert_same(state, saved)


@pytest.mark.parametrize("then_steps", [0, 5])
def test_writes_to_a_mask_and_to_rows_that_no_sample_has(device, then_steps):
    together = barrier(3)

    def work(index, join):
        net = make_net(device=device)
        net.register_buffer("prior", torch.zeros(64, device=device))
        net.table = nn.Parameter(torch.zeros(30_000, 8, device=device))
        with join(net, optimizer := sgd(net)):
            train(net, optimizer, 10, index)
            together()
            if not index:
                net.prior.fill_(1)
                with torch.no_grad():
                    net.table[5] = 1
            train(net, optimizer, then_steps, index)
        return net.prior.sum().item(), net.table[5].sum().item(), net.table.sum().item()

    assert run_ranks(3, work) == [(64, 8, 8)] * 3


@pytest.mark.parametrize("size", [5, 4_500_000])  # The second is more than a message may have.
def test_resized_buffers_and_new_tensors_that_one_rank_loads_at_the_end(device, size):
    best, together = copy_state(make_net(9)) | {"scales": torch.arange(float(size))}, barrier(2)

    def work(index, join):
        net = make_net(device=device)
        net.register_buffer("scales", torch.ones(1, device=device))
        with join(net, optimizer := sgd(net)):
            net.scales.resize_(size).fill_(index)
            train(net, optimizer, 5, index)
            together()
            if index:
                net.load_state_dict(
                    {k: v.to(device, copy=True) for k, v in best.items()}, assign=True
                )
        return copy_state(net)

    assert_same(run_ranks(2, work), [best, best])


def test_a_checkpoint_may_be_loaded_after_the_start(device):
    saved = copy_state(make_net(9))

    def work(index, join):
        net = make_net(index, device)
        with join(net, optimizer := torch.optim.SGD(net.parameters(), 0)):
            net.load_state_dict(saved)
            train(net, optimizer, 2)
        return copy_state(net)

    for state in run_ranks(2, work):
        assert_same(state, saved)


def test_tensors_that_are_not_merged_are_loaded_while_the_others_train(device):
    def work(index, join):
        net = make_net(device=device)
        net.register_buffer("mask", torch.zeros(5000, dtype=torch.int64, device=device))
        with join(net, optimizer := sgd(net)):
            if index:
                net.load_state_dict({"mask": torch.arange(5000)}, strict=False)
            wait_until(lambda: train(net, optimizer, 1) or net.mask[-1] == 4999)
        return net.mask

    for mask in run_ranks(2, work):
        assert_same(mask, torch.arange(5000))


def test_torchs_classes_are_its_own_again_afterwards():
    def list_members():
        return nn.Module.load_state_dict, nn.BatchNorm2d.reset_running_stats, nn.Parameter.data

    own = list_members()
    run_ranks(2, lambda _, join: join(net := make_net(), sgd(net)).close())
    assert list_members() == own


def write_through_data(net, _):
    net.table.data[5] = 1


def write_through_a_kept_view(_, kept):
    kept[2] = 1


def write_through_numpy(net, _):
    if not net.table.is_cpu:
        pytest.skip("numpy cannot write to a GPU")
    net.table.detach().numpy()[5] = 1


def write_through_a_plain_tensor(net, _):
    net.state_dict()["table"].data[5] = 1


@pytest.mark.parametrize(
    "write",
    [
        write_through_data,
        write_through_a_kept_view,
        write_through_numpy,
        write_through_a_plain_tensor,
    ],
)
def test_a_write_through_data_to_values_that_no_sample_has(device, write):
    def work(index, join):
        net = make_net(device=device)
        net.table = nn.Parameter(torch.zeros(30_000, 8, device=device))
        net.register_buffer("mask", torch.zeros(240_000, device=device))
        with join(net, optimizer := sgd(net)):
            net.table.data = net.table.data.clone()
            kept = net.table.data[3:9]
            train(net, optimizer, 10, index, after_step=lambda: net.table.data.norm())
            if index:
                write(net, kept)
                net.mask.data[7] = 1
            train(net, optimizer, 5, index)
        return net.table[5].sum().item(), net.table.sum().item(), net.mask.sum().item()

    assert run_ranks(3, work) == [(8, 8, 1)] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_small_write_to_some_values_is_told_from_steps_that_are_not_merged(
    device, dtype, optimizers
):
    """The write is as large as one step, and comes when a GPU or a first optimizer holds three."""
    stopped, trained = barrier(2), barrier(2)

    def work(index, join):
        pair = [nn.Parameter(torch.zeros(70_000, device=device, dtype=dtype)) for _ in range(2)]
        pair[0].grad = -torch.ones_like(pair[0])
        groups = [pair] if optimizers == 1 else [pair[:1], pair[1:]]
        listed = [torch.optim.SGD(each, 1) for each in groups]
        with join(pair, listed, merge="sum") as sync:
            for turn, wait in enumerate((stopped, trained)):
                for _ in range([3, 20][index] * (turn == index)):
                    listed[0].step()
                if turn and index:
                    sync.flush()
                wait()
            if not index:
                pair[0].data[69_001:69_003] += 1
        return pair[0][69_000:69_004].tolist()

    assert run_ranks(2, work) == [[23, 4, 4, 23]] * 2


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_write_before_an_earlier_optimizers_step_is_loaded_with_that_step(device, is_trained):
    stopped, trained = barrier(2), barrier(2)

    def work(index, join):
        pair = [nn.Parameter(torch.zeros(70_000, device=device)) for _ in range(2)]
        listed = [torch.optim.SGD([each], 1) for each in pair]
        with join(pair, listed, merge="sum") as sync:
            stopped()
            if index:
                pair[0].grad = -torch.ones_like(pair[0])
                listed[0].step()
                sync.flush()
            trained()
            if not index:
                pair[0].requires_grad_(is_trained).data[69_001] = 50
                pair[0].grad = torch.full_like(pair[0], -2) if is_trained else None
                for each in (listed[0], *listed):
                    each.step()
        return pair[0][69_000:69_002].tolist()

    assert run_ranks(2, work) == [[5, 54] if is_trained else [1, 50]] * 2


@pytest.mark.parametrize("rows", [slice(None), slice(5, 6)])
def test_a_load_into_a_clamped_tensor_may_be_smaller_than_the_last_merge(device, rows):
    stopped, trained, wanted = barrier(2), barrier(2), []

    def work(index, join):
        table = nn.Parameter(torch.linspace(-1, 1, 80_000, device=device).view(-1, 8))
        with join(table, optimizer := torch.optim.SGD([table], 1), merge="sum") as sync:

            def step(size):
                table.grad = torch.full_like(table, -size)
                table.data[0, 0] = 0
                optimizer.step()

            for _ in range(5 * (not index)):
                step(2**-10)
            sync.flush()
            stopped()
            if index:
                table.grad = -torch.ones_like(table)
                optimizer.step()
                sync.flush()
            trained()
            if not index:
                wait_until(lambda: sync.flush() or table[1:].min() > -0.5)
            stopped()
            if index:  # What the load must replace.
                optimizer.step()
                sync.flush()
            trained()
            if not index:
                table.data[rows] -= 0.25
                wanted.append(table[rows].clone())
        return table[rows]

    assert_same(run_ranks(2, work), wanted * 2)


def test_a_clamp_that_takes_back_a_large_merge_is_no_load(device, caplog):
    caplog.set_level(logging.INFO, "ibsync")
    stopped, trained = barrier(2), barrier(2)

    def work(index, join):
        table = nn.Parameter(torch.linspace(0.9, 1, 80_000, device=device))
        with join(table, optimizer := torch.optim.SGD([table], 1), merge="sum") as sync:
            table.grad = torch.full_like(table, -1 if index else -(2**-10))
            for _ in range(5 * (not index)):
                table.data.clamp_(-1, 1)
                optimizer.step()
            sync.flush()
            stopped()
            if index:
                optimizer.step()
                sync.flush()
            trained()
            if not index:
                wait_until(lambda: sync.flush() or table.min() > 1.5)
                table.data.clamp_(-1, 1)
                optimizer.step()

    run_ranks(2, work)
    assert "loaded" not in caplog.text


@pytest.mark.parametrize("loads_an_average", [False, True])
@pytest.mark.parametrize("steps", [2, 40])
def test_statistics_that_one_rank_measures_anew_replace_the_jobs(device, steps, loads_an_average):
    trained = barrier(3)

    def work(index, join):
        net = make_net(device=device, norm=True)
        with join(net, optimizer := sgd(net)) as sync:
            train(net, optimizer, steps, index)
            trained()
            if index == 1:
                if loads_an_average:
                    net.load_state_dict({k: v - v / 64 for k, v in net.named_parameters()}, False)
                torch.optim.swa_utils.update_bn(INPUTS.split(64), net, device)
                measured.extend(each.clone() for each in net.buffers())
                sync.flush()
        return list(net.buffers())

    measured = []
    assert_same(run_ranks(3, work), [measured] * 3)
