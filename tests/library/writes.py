"""Ways to write a model's weights, and other helpers for the tests of loads."""

import threading

import torch

from harness.processes import PATIENCE_S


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
