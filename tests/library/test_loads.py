"""Writes between steps in async mode: loads replace the job's values, and other writes merge."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from library.problems import assert_same, copy_state, loss_of, make_net, train
from library.threads import run_ranks, start_ranks
from torch import nn

from harness import free_port
from harness.processes import PATIENCE_S, wait_until
from ibsync import DivergedError, IBSync
from ibsync.sync.merge.context import Context


def by_state_dict(net, state):
    net.load_state_dict(state, strict=False)


def by_copies(net, state):
    for name, each in net.state_dict(keep_vars=True).items():
        if name in state:
            each.data.copy_(state[name])


def by_new_memory(net, state):
    for name, each in net.state_dict(keep_vars=True).items():
        each.data = state[name].to(each.device, copy=True)


def barrier(ranks):
    return threading.Barrier(ranks, timeout=PATIENCE_S).wait


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.02, momentum=0.9)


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


def test_an_array_that_has_stood_still_is_loaded():
    together = barrier(3)

    def work(_, join):
        with join(array := np.ones(500, np.float32)) as sync:
            for step in range(25):
                array += 0.01 * (step < 5)
                sync.step()
            together()
            array[...] = 3
        return set(array)

    assert run_ranks(3, work) == [{3}] * 3


@pytest.mark.parametrize(("ranks", "loader"), [(2, 0), (2, 1), (3, 0), (3, 2)])
def test_a_load_that_its_rank_does_not_finish_is_taken_back(ranks, loader, monkeypatch):
    assign = Context.assign

    def assign_half(context, assignments):
        assign(context, assignments[:1])
        raise KeyboardInterrupt

    monkeypatch.setattr(Context, "assign", assign_half)

    def work(_, join):
        with join(net := make_net(), sgd(net)) as sync:
            if sync.rank == loader:
                net.load_state_dict(copy_state(make_net(9)))
        return copy_state(net)

    states = [each.result() for each in start_ranks(ranks, work) if not each.exception()]
    assert_same(states, [copy_state(make_net())] * (ranks - 1))


def test_a_rollback_by_copies_undoes_a_single_large_step(device):
    saved, together = copy_state(make_net()), barrier(3)

    def work(index, join):
        net = make_net(device=device)
        with join(net, optimizer := torch.optim.SGD(net.parameters(), 0.05), ramp_steps=0) as sync:
            train(net, optimizer, 10, index)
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


def test_resized_buffers_and_new_tensors_that_one_rank_loads_at_the_end(device):
    best, together = copy_state(make_net(9)) | {"scales": torch.arange(5.0)}, barrier(2)

    def work(index, join):
        net = make_net(device=device)
        net.register_buffer("scales", torch.ones(1, device=device))
        with join(net, optimizer := sgd(net)):
            net.scales.resize_(5).fill_(index)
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


@pytest.mark.parametrize("kind", ["module", "array"])
def test_a_loop_with_no_optimizer_loads_too(kind):
    together = barrier(3)

    def work(index, join):
        net = nn.Linear(40, 1, bias=False)
        values = net.weight.detach().numpy()
        with join(net if kind == "module" else values) as sync:
            for _ in range(10):
                values += 0.001 * (index + 1)
                sync.step()
            together()
            if kind == "module":
                net.load_state_dict({"weight": torch.full([1, 40], 0.5)})
            else:
                values[...] = 0.5
        return set(values.flat)

    assert run_ranks(3, work) == [{0.5}] * 3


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


def swap_by(enter, leave):
    def swap(net):
        kept = copy_state(net)
        enter(net, copy_state(make_net(9)))
        leave(net, kept)

    return swap


def shift_and_back(net):
    for each in net.parameters():
        each.data.add_(0.3).sub_(0.3)


@pytest.mark.parametrize("then_step", [False, True])
@pytest.mark.parametrize(
    "visit",
    [
        swap_by(by_state_dict, by_state_dict),
        swap_by(by_state_dict, by_copies),
        swap_by(by_copies, by_state_dict),
        swap_by(by_new_memory, by_new_memory),
        shift_and_back,
        lambda net: net.double().float(),
        lambda net: net.bfloat16().float(),
        lambda net: net.half().float(),
        lambda net: [each.data.mul_(0.999) for each in net.parameters()],
    ],
)
def test_a_write_that_is_undone_or_small_rolls_nobody_back(visit, then_step):
    """While the leader tests other weights, the other rank does all the work."""
    began, trained = barrier(2), barrier(2)

    def work(index, join):
        net = make_net()

        def clamp():
            net[0].weight.data.clamp_(-0.28, 0.28)

        with join(net, optimizer := sgd(net), ramp_steps=0) as sync:
            train(net, optimizer, 4, after_step=clamp)
            began()
            if index:
                train(net, optimizer, 100)
                sync.flush()
            trained()
            if not index:
                visit(net)
                train(net, optimizer, then_step)
        return loss_of(net).item()

    assert loss_of(make_net()) > 0.5 and max(run_ranks(2, work)) < 0.15


@pytest.mark.parametrize("write", ["clamp", "normalise", "decay", "teacher", "target"])
def test_regular_writes_are_merged_with_the_steps(device, write, caplog):
    caplog.set_level(logging.INFO, "ibsync")
    together = barrier(2)

    def make():
        net, teacher = make_net(device=device), make_net(device=device).requires_grad_(False)
        weight = net[0].weight.data
        writes = {
            "clamp": lambda: weight.clamp_(-0.2, 0.2),
            "normalise": lambda: weight.div_(weight.norm(dim=1, keepdim=True)),
            "decay": lambda: weight.mul_(0.999),
            "target": lambda: teacher.load_state_dict(
                {k: v.lerp(net.state_dict()[k], 0.05) for k, v in teacher.state_dict().items()}
            ),
            "teacher": lambda: teacher[0].weight.lerp_(weight, 0.05),
        }
        return net, teacher, writes[write]

    def work(index, join):
        net, teacher, after_step = make()
        both, optimizer = nn.ModuleList([net, teacher]), sgd(net)
        with join(both, optimizer, ramp_steps=20, max_staleness=0):
            for steps in (10, 70):  # The first writes are not regular yet.
                together()
                caplog.clear()
                together()
                train(net, optimizer, steps, index, after_step=lambda: (after_step(), together()))
        return loss_of(net).item()

    alone, _, after_step = make()
    train(alone, sgd(alone), 80, after_step=after_step)
    assert max(run_ranks(2, work)) < 1.2 * loss_of(alone) + 0.01
    assert "loaded" not in caplog.text


@pytest.mark.parametrize("inside_the_step", [False, True])
def test_many_ranks_that_clip_hard_do_not_overshoot(inside_the_step):
    together = barrier(6)

    def work(index, join):
        optimizer = torch.optim.RMSprop((net := make_net()).parameters(), 5e-3)

        def clip(*_):
            for each in net.parameters():
                each.data.clamp_(-0.01, 0.01)

        if inside_the_step:
            optimizer.register_step_post_hook(clip)
        with join(net, optimizer, ramp_steps=10):
            train(net, optimizer, 60, index, after_step=lambda: (clip(), together()))
        return loss_of(net).item()

    assert max(run_ranks(6, work)) < loss_of(make_net())


def test_steps_of_an_earlier_optimizer_that_end_the_loop_are_no_load(device):
    together = barrier(2)

    def work(_, join):
        pair = [nn.Parameter(torch.zeros(5, device=device)) for _ in range(2)]
        optimizers = [torch.optim.SGD([each], 1) for each in pair]
        with join(pair, optimizers, merge="sum"):
            pair[0].grad = -torch.ones_like(pair[0])
            optimizers[0].step()
            together()
        return pair[0].tolist()

    assert run_ranks(2, work) == [[2] * 5] * 2


def test_a_load_that_is_not_finite_reaches_nobody():
    def work(index, join):
        with join(net := make_net(), sgd(net)):
            if index:
                net.load_state_dict({"2.bias": torch.tensor([torch.nan])}, strict=False)
                net.load_state_dict({"0.bias": torch.ones(16)}, strict=False)
        return copy_state(net)

    healthy, diverged = start_ranks(2, work)
    assert_same(healthy.result(), copy_state(make_net()))
    with pytest.raises(DivergedError, match=r"2\.bias"):
        diverged.result()


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("load", [by_state_dict, by_copies])
def test_a_rank_that_rejoins_from_its_checkpoint_rolls_nobody_back(
    device, load, has_optimizer, caplog
):
    caplog.set_level(logging.INFO, "ibsync")
    address = {"port": free_port(), "interface": "lo", "transport": "udp", "peer_timeout": 60}
    net = make_net(device=device, norm=True)
    old = copy_state(net)

    def rejoin():
        net = make_net(1, device, norm=True)
        optimizer = torch.optim.SGD(net.parameters(), 0) if has_optimizer else None
        with IBSync(net, optimizer, server="127.0.0.1", **address) as sync:
            load(net, old)
            sync.load_state_dict({"version": 1, "steps": 1020, "samplers": []})
            (optimizer or sync).step()
            steps.append(sync.steps)
        return copy_state(net), sync.steps

    steps = []
    with ThreadPoolExecutor(1) as threads:
        with IBSync(net, optimizer := sgd(net), clients=0, **address) as sync:
            sync.load_state_dict({"version": 1, "steps": 1000, "samplers": []})
            train(net, optimizer, 50)
            sync.flush()
            learnt, rejoined = copy_state(net), threads.submit(rejoin)
            wait_until(lambda: steps or rejoined.done())
        state, total = rejoined.result()
    assert_same(state, copy_state(net))
    torch.testing.assert_close(state, learnt)
    assert steps == [1051] and total == sync.steps == 1051 and "discarded" in caplog.text


def test_load_state_dict_is_torchs_own_again_afterwards():
    own = nn.Module.load_state_dict
    run_ranks(2, lambda _, join: join(make_net()).close())
    assert nn.Module.load_state_dict is own
