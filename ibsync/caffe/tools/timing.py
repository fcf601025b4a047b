"""Times each layer's forward and backward pass, and logs that as `caffe time` does."""

import functools
import logging
import time
from collections import defaultdict

import torch
from torch import Tensor

from ibsync.caffe.net.graph import Node
from ibsync.caffe.net.net import Net
from ibsync.engine import _compute

log = logging.getLogger("ibsync")


class _Stopwatch:
    """Runs passes of a net, and charges each stretch of time to the layer that was at work."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self.forward_s: dict[Node | None, float] = defaultdict(float)
        self.backward_s: dict[Node | None, float] = defaultdict(float)
        self.fused: dict[str, str] = {}
        """For each layer that has no step of its own, the one that is charged for both."""

    def run(self, batch: int) -> float:
        """Return the loss."""
        self._hooked: set[object] = set()
        self._due = iter(self._net.nodes)
        self._running: Node | None = None
        self._last_s = time.perf_counter()
        with self._net.computing():
            loss, tops = self._net.forward(batch, after_step=self._after_forward)
            # Caffe also runs the backward pass of a net that has no loss.
            target = loss if loss.requires_grad else sum((x.sum() for x in tops.values()), loss)
            self.forward_s[None] += self._lap()
            self._net.backward(target)
            self._before_backward(None, ())
        return float(loss.detach())

    def _after_forward(self, node: Node, tops: list[Tensor]) -> None:
        if (first := next(self._due)) is not node:  # The two ran as one step.
            next(self._due)
            node, minor = (first, node) if first.layer.blobs else (node, first)
            self.fused[minor.layer.name] = node.layer.name
        self.forward_s[node] += self._lap()
        # Autograd runs its steps in the reverse order of their making, so layer after layer.
        for step in {top.grad_fn for top in tops}:
            if step is not None and step not in self._hooked:
                self._hooked.add(step)
                step.register_prehook(functools.partial(self._before_backward, node))

    def _before_backward(self, node: Node | None, _: object) -> None:
        self.backward_s[self._running] += self._lap()
        self._running = node

    def _lap(self) -> float:
        if self._net.context.device.type == "cuda":
            torch.cuda.synchronize(self._net.context.device)
        before, self._last_s = self._last_s, time.perf_counter()
        return self._last_s - before


def log_times(net: Net, iterations: int) -> None:
    """Run so many passes of a net, and log each layer's mean times."""
    _compute.keep_freed_memory()
    log.info("Performing Forward")
    log.info("Initial loss: %g", _Stopwatch(net).run(0))
    log.info("Performing Backward")
    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", iterations)
    watch, start_s = _Stopwatch(net), time.perf_counter()
    for iteration in range(1, iterations + 1):
        begun_s = time.perf_counter()
        watch.run(iteration)
        took_ms = 1000 * (time.perf_counter() - begun_s)
        log.info("Iteration: %d forward-backward time: %g ms.", iteration, took_ms)
    total_ms, scale = 1000 * (time.perf_counter() - start_s), 1000 / iterations
    log.info("Average time per layer: ")
    for node in net.nodes:
        log.info("%10s\tforward: %g ms.", node.layer.name, scale * watch.forward_s[node])
        log.info("%10s\tbackward: %g ms.", node.layer.name, scale * watch.backward_s[node])
    if watch.fused:
        pairs = ", ".join(f"{minor} in {major}" for minor, major in watch.fused.items())
        log.info("Counted in the neighbour that they run with: %s", pairs)
    log.info("Average Forward pass: %g ms.", scale * sum(watch.forward_s.values()))
    log.info("Average Backward pass: %g ms.", scale * sum(watch.backward_s.values()))
    log.info("Average Forward-Backward: %g ms.", total_ms / iterations)
    log.info("Total Time: %g ms.", total_ms)
    log.info("*** Benchmark ends ***")
