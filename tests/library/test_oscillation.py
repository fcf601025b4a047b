"""The adaptive rule on a deep net that grows stiff as it learns. Each run is repeatable."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.sync.merge.context import HostContext
from ibsync.sync.merge.oscillation import OscillationDetector
from ibsync.sync.merge.policy import MergeOptions
from ibsync.sync.merge.rate import MergeSample, RateController

SOLVERS, ROUNDS, FEATURES = 32, 50, 100


def train_in_rounds(seed):
    """All solvers hear of a round's changes when it has ended. Return each round's loss."""
    torch.manual_seed(seed)
    layers = [nn.Linear(inputs, 48) for inputs in (FEATURES, 48, 48)]
    first = nn.Sequential(*layers, nn.ReLU(), nn.Linear(48, 10))
    for each in first.parameters():
        if each.ndim > 1:
            nn.init.kaiming_uniform_(each, nonlinearity="linear")
    shapes = torch.rand(10, FEATURES)  # Like pixels, they have a large mean.
    shared = nn.utils.parameters_to_vector(first.parameters()).detach().numpy()
    solvers, losses = [], []
    for _ in range(SOLVERS):
        buffer, weights = _native.Buffer(len(shared), 1024, 1), shared.copy()
        buffer.load(shared)
        buffer.alone, buffer.solvers = True, SOLVERS
        net = copy.deepcopy(first)
        nn.utils.vector_to_parameters(torch.from_numpy(weights), net.parameters())
        options = MergeOptions(ramp_steps=None, look_ahead=2)
        context = HostContext(buffer, weights, Settings(), lambda: None, options)
        solvers.append(
            (net, torch.optim.SGD(net.parameters(), 0.02, 0.9), context, buffer, weights)
        )
    for _ in range(ROUNDS):
        start, total = shared.copy(), 0
        for net, optimizer, context, buffer, weights in solvers:
            _native.add_delta(buffer, start - weights, 0)
            context.take()
            classes = torch.randint(10, [64])
            inputs = 0.3 * shapes[classes] + 0.7 * torch.rand(64, FEATURES)
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(net(inputs), classes)).backward()
            optimizer.step()
            context.step()
            shared += weights - start
            total += loss.item() / SOLVERS
        losses.append(total)
    return losses


@pytest.mark.parametrize("seed", range(3))
def test_a_net_that_grows_stiff_does_not_collapse(seed):
    """A guess has a loss of 2.3."""
    assert np.median(train_in_rounds(seed)[-10:]) < 1.2


def part_after(*merges):
    detector = OscillationDetector()
    for each in [(0.95, 1, 1)] * 10 + list(merges):
        detector.update(*each)
    return detector.part


@pytest.mark.parametrize("merge", [(0.3, 1, 1), (0.95, 3, 1), (0.3, 3, 0.1)])
def test_a_noisy_batch_a_warm_up_and_a_swing_of_its_own_keep_the_limit(merge):
    assert part_after(merge) == 1


def test_a_growth_that_noisy_batches_often_bring_keeps_the_limit():
    assert part_after(*[(0.95, 1, 1), (0.95, 1.3, 1)] * 30, (0.3, 1.4, 1)) == 1


def test_a_swing_lowers_the_limit_by_its_growth_and_not_for_ever():
    assert part_after((0.3, 2.5, 1)) < 0.3 < 0.7 < part_after((0.3, 1.3, 1)) < 1
    assert part_after(*[(0, 4, 1)] * 3, *[(0.95, 1, 1)] * 120) == 1


@pytest.mark.parametrize(("step", "factor"), [(0.0001, 2), (0.05, 1), (1, 1)])
def test_a_bold_rate_does_not_rise_before_the_others_changes_have_come(step, factor):
    controller, base = RateController(1 / 64), np.ones(64, np.float32)
    controller.update(MergeSample(base, step * base, 0 * base, step / 64 * base), 1 / 64, 64, 1)
    assert controller.rate == pytest.approx(factor / 64, 0.1)
