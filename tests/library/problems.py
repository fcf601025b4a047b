"""A small regression problem, for tests of whole training loops."""

import torch
from torch import nn

_random = torch.Generator().manual_seed(5)
INPUTS = torch.randn(512, 8, generator=_random)
TARGETS = torch.tanh(INPUTS @ torch.randn(8, 1, generator=_random))


def make_net(seed=0, device="cpu", norm=False):
    """It does not use torch's global generator, which ranks that are threads share."""
    middle = [nn.BatchNorm1d(16)] if norm else []
    net = nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 1))
    random = torch.Generator().manual_seed(seed)
    for layer in (net[0], net[-1]):
        for each in layer.parameters():
            each.data.uniform_(-0.3, 0.3, generator=random)
    return net.to(device)


def loss_of(net, rows=slice(None), scale=1):
    weight = next(net.parameters())
    outputs = net(INPUTS[rows].to(weight.device, weight.dtype))
    return (outputs - scale * TARGETS[rows].to(weight.device)).abs().float().square().mean()


def train(net, optimizer, steps, rank=0, scale=1, after_step=lambda: None):
    for step in range(steps):
        first = 16 * (step + 11 * rank) % 512
        optimizer.zero_grad()
        loss_of(net, slice(first, first + 16), scale).backward()
        optimizer.step()
        after_step()


def copy_state(net):
    return {name: each.clone() for name, each in net.state_dict().items()}


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, check_device=False)
