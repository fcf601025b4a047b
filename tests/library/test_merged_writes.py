"""Writes between steps in async mode that are no loads, and are merged with the steps."""

import logging

import pytest
import torch
from library.problems import INPUTS, copy_state, loss_of, make_net, train
from library.threads import run_ranks
from library.writes import barrier, by_copies, by_new_memory, by_state_dict, sgd
from torch import nn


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


def test_a_write_to_one_value_beside_one_that_is_undone_loads_that_value_alone():
    began, trained, learnt = barrier(2), barrier(2), {}

    def work(index, join):
        with join(net := make_net(), optimizer := sgd(net), merge="sum") as sync:
            began()
            train(net, optimizer, 20 * index)
            if index:
                sync.flush()
                learnt.update(copy_state(net))
            trained()
            if not index:
                shift_and_back(net)
                net[0].weight.data[0, 0] = learnt["0.weight"][0, 0] = 5
        return copy_state(net)

    torch.testing.assert_close(run_ranks(2, work), [learnt] * 2)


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


@pytest.mark.parametrize(("period", "loads"), [(1, 0), (20, 2)])
def test_a_small_write_is_merged_once_it_is_seen_to_recur(period, loads, caplog):
    caplog.set_level(logging.INFO, "ibsync")

    def work(index, join):
        weights = nn.Parameter(torch.zeros(40))
        with join(weights, optimizer := torch.optim.SGD([weights], 1), merge="sum"):
            weights.grad = -torch.ones(40)
            for step in range(101 * index):
                if step and not step % period:
                    weights.data += torch.linspace(0.1, 0.2, 40)
                optimizer.step()

    run_ranks(2, work)
    assert caplog.text.count("loaded") == loads


@pytest.mark.parametrize("inside_the_step", [False, True])
def test_the_corrections_of_many_ranks_that_clip_hard_die_down(inside_the_step):
    """The last steps only clip, since timing decides how much a merge adds after the last clip."""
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
            optimizer.param_groups[0]["lr"] = 0
            train(net, optimizer, 20, index, after_step=lambda: (clip(), together()))
        largest = max(each.abs().max().item() for each in net.parameters())
        clip()
        return largest, loss_of(net).item()

    largest, loss = max(run_ranks(6, work))
    assert largest < 0.02
    assert loss < loss_of(make_net())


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


@pytest.mark.parametrize("leave", [by_state_dict, by_copies])
def test_statistics_that_are_measured_for_a_test_and_put_back_are_no_load(leave, caplog):
    caplog.set_level(logging.INFO, "ibsync")

    def work(_, join):
        with join(net := make_net(norm=True), optimizer := sgd(net)):
            train(net, optimizer, 5)
            kept = copy_state(net)
            net.load_state_dict(copy_state(make_net(9, norm=True)))
            torch.optim.swa_utils.update_bn(INPUTS.split(64), net)
            leave(net, kept)

    run_ranks(2, work)
    assert "loaded" not in caplog.text
