"""A target that goes from one job to the next, or takes another rank's optimizer state."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from library.optimizers import DualAveraging, Interpolated, Masters, MastersInAList, SlowWeights
from library.problems import assert_same, copy_state, make_net, train

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.library.async_mode.solver import AsyncSolver
from ibsync.library.async_mode.torch_target import TorchTarget
from ibsync.library.model.takeover import Takeover
from ibsync.sync.merge.policy import MergeOptions


@pytest.fixture
def join():
    """Opens a target on a buffer that has no engine, and holds `source`'s weights."""
    contexts, targets = [], []

    def join(target, source, *, joined_late=False, hooks=True):
        buffer = _native.Buffer(target.floats, 368, 1)
        buffer.load(source.first_weights())
        buffer.alone, buffer.solvers = True, 2
        settings = Settings(max_staleness=0)
        contexts.append(context := target.open(buffer, settings, lambda: None, MergeOptions()))
        zeros = [False] * len(target.tensors)
        solver = AsyncSolver(
            *(target, context, lambda: None, lambda _: pytest.fail("A load")),
            starts_at_zero=zeros,
            joined_late=joined_late,
            exact=False,
            may_hold=True,
        )
        if hooks:
            target.hook(solver, SimpleNamespace(takeover=Takeover()))
            targets.append(target)
        return context

    yield join
    for each in targets + contexts:
        each.close()


def test_a_target_takes_the_next_jobs_weights_with_its_masters(device, join):
    net, other = make_net(0, device), make_net(1, device)
    target = TorchTarget(net, optimizer := Masters(net.parameters()))
    context = join(target, target)
    train(net, optimizer, 3)
    assert context.settled_steps == 3
    net[0].weight.data = net[0].weight.data.clone()
    assert np.array_equal(target.first_weights()[:128], net[0].weight.detach().cpu().flatten())
    join(target, TorchTarget(other, None), hooks=False)
    assert_same(copy_state(net), copy_state(other))
    for each in net.parameters():
        torch.testing.assert_close(optimizer.state[each]["wide"], each)


def test_a_resized_buffer_stays_its_ranks_own_in_the_next_job(join):
    nets = [make_net(seed) for seed in range(2)]
    for index, net in enumerate(nets):
        net.register_buffer("lowest", torch.tensor(torch.inf))
        net.register_buffer("count", torch.tensor(index + 1))
    first, second = (TorchTarget(net, None) for net in nets)
    join(first, first)
    nets[0].lowest = torch.ones(5)
    join(first, first, hooks=False)
    join(second, first)
    assert [(net.lowest.tolist(), net.count) for net in nets] == [([1] * 5, 1), (torch.inf, 1)]


@pytest.mark.parametrize("loads_a_checkpoint", [False, True])
@pytest.mark.parametrize(
    "kind", [Masters, MastersInAList, SlowWeights, Interpolated, DualAveraging]
)
def test_a_joiners_first_step_builds_on_the_jobs_weights(device, join, kind, loads_a_checkpoint):
    net, joiner = make_net(0, device), make_net(1, device)
    sender = TorchTarget(net, optimizer := kind(net.parameters()))
    sent_from = join(sender, sender)
    train(net, optimizer, 34)
    state, offsets = copy.deepcopy(optimizer.state_dict()), sender.export_copies()
    buffer = sent_from._buffer  # Other ranks go on.
    buffer.load(sent_from.shared(slice(0, sender.floats)) + np.float32(0.25))
    sender._observer.step()

    target = TorchTarget(joiner, own := kind(joiner.parameters()))
    context = join(target, sender, joined_late=True)
    if loads_a_checkpoint:
        joiner.load_state_dict(copy_state(make_net(9)))
    own.load_state_dict(state)
    own.count = optimizer.count
    target.realign_copies(offsets)
    train(joiner, own, 1)
    train(net, optimizer, 1)
    torch.testing.assert_close(copy_state(joiner), copy_state(net))
    whole = slice(0, sender.floats)
    np.testing.assert_allclose(context.shared(whole), sent_from.shared(whole), atol=1e-5)
