"""The torch workloads, each with the settings that suit one process."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

from workloads import nets


def cosine(progress: float) -> float:
    """A warm-up of a twentieth of the run, and then half a cosine."""
    return min(0.01 + 20 * progress, 0.5 + 0.5 * math.cos(math.pi * progress))


def one_cycle(progress: float) -> float:
    """The rate of torch's OneCycleLR."""
    if progress < 0.3:
        return 0.04 + 0.96 * math.sin(math.pi / 2 * progress / 0.3) ** 2
    return math.cos(math.pi / 2 * (progress - 0.3) / 0.7) ** 2


def linear(progress: float) -> float:
    return 1 - progress


@dataclass(frozen=True)
class Workload:
    """A net, its data and its optimizer. `steps` counts the batches of the whole job."""

    net: Callable[[], nn.Module]
    data: Callable[[str], nets.Examples]
    optimizer: Callable[[Iterable[Tensor], float], optim.Optimizer]
    rate: float
    schedule: Callable[[float], float]
    batch: int
    steps: int = 4096
    test_examples: int = 4000

    def make_net(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.net()

    def order(self, seed: int) -> Tensor:
        """The examples of each batch. None comes again before all have come."""
        count, generator = len(self.data("train")[0]), torch.Generator().manual_seed(seed)
        needed = self.steps * self.batch
        passes = [torch.randperm(count, generator=generator) for _ in range(-(-needed // count))]
        return torch.cat(passes)[:needed].view(self.steps, self.batch)

    def loss(self, net: nn.Module, examples: Tensor) -> Tensor:
        inputs, classes = (each[examples] for each in self.data("train"))
        return functional.cross_entropy(net(inputs).flatten(0, -2), classes.flatten())

    def train(
        self, net: nn.Module, optimizer: optim.Optimizer, examples: Tensor, batches: int
    ) -> float:
        """Take a step, after so many batches of the job, and return its loss."""
        optimizer.param_groups[0]["lr"] = self.rate * self.schedule(batches / self.steps)
        optimizer.zero_grad()
        (loss := self.loss(net, examples)).backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def test(self, net: nn.Module) -> tuple[float, float]:
        """The loss, and the accuracy in percent."""
        inputs, classes = (each[: self.test_examples] for each in self.data("test"))
        scores = torch.cat([net.eval()(each).flatten(0, -2) for each in inputs.split(250)])
        loss = functional.cross_entropy(scores, classes.flatten()).item()
        hits = scores.argmax(1) == classes.flatten()
        return loss if math.isfinite(loss) else math.inf, 100 * hits.float().mean().item()


_IMAGES = functools.partial(nets.images, side=14)
_SGD = functools.partial(optim.SGD, momentum=0.9, weight_decay=5e-4, fused=True)
_NESTEROV = functools.partial(_SGD, nesterov=True)
_ADAMW = functools.partial(optim.AdamW, betas=(0.9, 0.99), fused=True)

_RESNET = Workload(nets.resnet, _IMAGES, _NESTEROV, 0.02, cosine, 16)
_TRANSFORMER = Workload(nets.Transformer, nets.characters, _ADAMW, 0.005, cosine, 8)
_PERCEPTRON = Workload(nets.perceptron, _IMAGES, _SGD, 0.02, cosine, 32)

WORKLOADS = {
    "resnet": _RESNET,
    "resnet-cautious": replace(_RESNET, rate=0.001),
    "resnet-bold": replace(_RESNET, rate=0.16),
    "transformer": _TRANSFORMER,
    "transformer-cautious": replace(_TRANSFORMER, rate=0.0005),
    "transformer-bold": replace(_TRANSFORMER, rate=0.02),
    "perceptron": _PERCEPTRON,
    "one-cycle": replace(_PERCEPTRON, rate=0.3, schedule=one_cycle, batch=128, steps=1536),
    "long": replace(_PERCEPTRON, rate=0.01, steps=40960),
    "fine-tuning": Workload(nets.pretrained_resnet, _IMAGES, _ADAMW, 1e-4, linear, 8, 2048),
    "embeddings": Workload(nets.embeddings, nets.words, optim.Adagrad, 0.2, linear, 32),
}
