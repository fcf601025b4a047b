"""Optimizers that keep the weights in state of their own."""

import torch
from torch.optim import Optimizer


class Base(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.weights = self.param_groups[0]["params"]
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for index, weight in enumerate(self.weights):
            self.update(index, weight, -0.05 * weight.grad.float(), self.state[weight])


class Masters(Base):
    def update(self, _, weight, change, state):
        state["wide"] = state.get("wide", weight.float()) + change
        weight.copy_(state["wide"])


class MastersInAList(Base):
    """Made at once, from weights that rank 0's will replace."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.wide = [each.detach().float().clone() for each in self.weights]

    def update(self, index, weight, change, _):
        weight.copy_(self.wide[index].add_(change))


class FlatMasters(Base):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.flat = torch.cat([each.detach().float().flatten() for each in self.weights])

    def update(self, index, weight, change, _):
        part = self.flat.split([each.numel() for each in self.weights])[index]
        weight.copy_(part.view_as(weight).add_(change))


class SlowWeights(Base):
    def update(self, _, weight, change, state):
        slow = state.setdefault("slow", weight.clone())
        weight.add_(change)
        if self.count % 5 == 0:
            weight.copy_(slow.lerp_(weight, 0.5))


class Interpolated(Base):
    """As a schedule-free optimizer: the weights lie between an iterate and its average."""

    def update(self, _, weight, change, state):
        iterate = state.setdefault("z", weight.clone())
        weight.lerp_(iterate, 1 / self.count).add_(change, alpha=1 - 0.9 * (1 - 1 / self.count))
        iterate.add_(change)


class DualAveraging(Base):
    def update(self, _, weight, change, state):
        total = state.setdefault("total", torch.zeros_like(weight)).add_(change)
        weight.copy_(state.setdefault("origin", weight.clone()) + total)


class MastersAroundTheParentsStep(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.05)
        torch.optim.SGD([torch.ones(1)])  # From now on the parent's step runs the hooks too.

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        for each in weights:
            each.copy_(self.state[each].setdefault("kept", each.clone()))
        super().step()
        for each in weights:
            self.state[each]["kept"].copy_(each)


class HiddenMasters(Base):
    def update(self, _, weight, change, state):
        state["hidden"] = state.get("hidden", weight.cpu().numpy()) + change.cpu().numpy()
        weight.copy_(torch.from_numpy(state["hidden"]))


class HiddenMastersWithAClosure(HiddenMasters):
    def step(self, closure):
        closure()
        super().step()


class Lookahead:
    """Pulls the weights halfway back at each `period`th call. It is no `Optimizer`."""

    def __init__(self, weights, period=5, *, is_lazy=False):
        self.weights, self.period, self.count = list(weights), period, 0
        self.slow = [] if is_lazy else [each.detach().clone() for each in self.weights]

    @torch.no_grad()
    def pull(self):
        self.count += 1
        if self.count % self.period == 0:
            self.slow = self.slow or [each.clone() for each in self.weights]
            for weight, slow in zip(self.weights, self.slow, strict=True):
                weight.copy_(slow.lerp_(weight, 0.5))


class LookaheadWrapper(Lookahead):
    def __init__(self, optimizer, period=5, *, is_lazy=False):
        super().__init__(optimizer.param_groups[0]["params"], period, is_lazy=is_lazy)
        self.optimizer, self.zero_grad = optimizer, optimizer.zero_grad

    def step(self):
        self.optimizer.step()
        self.pull()


class WithALookahead(Base):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.lookahead = Lookahead(self.weights)

    def update(self, index, weight, change, _):
        weight.add_(change)
        if index == len(self.weights) - 1:
            self.lookahead.pull()
