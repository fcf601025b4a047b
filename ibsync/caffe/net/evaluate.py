"""Runs a net over several batches and averages its outputs, as Caffe's tests do."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ibsync.caffe.net.net import Net

log = logging.getLogger("ibsync")


class Output(NamedTuple):
    """One element of a top that no layer reads."""

    name: str
    value: float
    loss_weight: float


class TestResult(NamedTuple):
    """A test net's mean loss and outputs."""

    outputs: list[Output]
    loss: float


def list_outputs(net: Net, tops: dict[str, Tensor]) -> list[Output]:
    """Return each element of a net's outputs."""
    return [
        Output(name, value, top.loss_weight)
        for name, top in net.outputs.items()
        for value in tops[name].detach().reshape(-1).tolist()
    ]


def run_batches(
    net: Net, batches: range, before_batch: Callable[[], None] = lambda: None
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yield the loss and the outputs of each batch."""
    net.prefetch(batches)
    for batch in batches:
        before_batch()
        with torch.no_grad(), net.computing():
            result = net.forward(batch)
        yield result


def average(net: Net, results: Iterator[tuple[Tensor, dict[str, Tensor]]]) -> TestResult:
    """Return the means of the batches' losses and outputs."""
    sums: dict[str, Tensor] = {}
    count, total_loss = 0, 0.0
    for loss, tops in results:
        count += 1
        total_loss += float(loss)
        for name, value in tops.items():
            if name in sums and sums[name].shape != value.shape:
                raise net.outputs[name].layer.error(
                    f'gives "{name}" another shape in each batch, so a test cannot average it. '
                    "Pass it to a Silence layer."
                )
            sums[name] = value.double() + sums.get(name, 0)
    means = {name: total / count for name, total in sums.items()}
    return TestResult(list_outputs(net, means), total_loss / count)


def log_scores(net: Net, iterations: int) -> None:
    """Log each batch's outputs and then their means, as `caffe test` does."""

    def logged() -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        for batch, (loss, tops) in enumerate(run_batches(net, range(iterations))):
            for output in list_outputs(net, tops):
                log.info("Batch %d, %s = %g", batch, output.name, output.value)
            yield loss, tops

    log.info("Running for %d iterations.", iterations)
    result = average(net, logged())
    log.info("Loss: %g", result.loss)
    for name, value, weight in result.outputs:
        weighted = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
        log.info("%s = %g%s", name, value, weighted)
