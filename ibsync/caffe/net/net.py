"""Connects layers, and runs them forward and backward.

net = Net(load_net("net.prototxt", train=True)).build()
result = net.forward(batch=0, inputs={"data": images})
net.backward(result.loss)  # Fills net.gradients, of which each blob.gradient is a view.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ibsync.caffe.formats.netspec import NetSpec
from ibsync.caffe.layers import create_layer
from ibsync.caffe.layers.base import Context, MissingFileError
from ibsync.caffe.net import graph
from ibsync.caffe.net.graph import Node, Top
from ibsync.caffe.net.parameters import Parameters
from ibsync.caffe.ops import memory
from ibsync.caffe.ops.blob import Blob, Shape, add_gradients, format_shape
from ibsync.engine import _compute
from ibsync.text import printable

log = logging.getLogger("ibsync")

MAX_AXES = 32


class Pass(NamedTuple):
    """The result of a forward pass."""

    loss: Tensor
    """The weighted sum of all losses."""
    tops: dict[str, Tensor]
    """The net's outputs, and the tops that were asked for."""


class Net:
    """A net's layers, flat weights and flat gradients.

    Making one checks all settings and reads no data. `build` makes it ready to run.
    """

    def __init__(
        self,
        spec: NetSpec,
        *,
        seed: int = 0,
        device: str | torch.device = "cpu",
        shapes_only: bool = False,
        stand_in: Shape | None = None,
        native: bool = True,
        runs_ahead: bool = False,
        mixed_precision: bool = False,
        debug_info: bool = False,
        on_progress: Callable[[], None] | None = None,
    ) -> None:
        self.spec = spec
        self.context = Context(
            torch.device(device),
            seed,
            spec.path.parent,
            shapes_only,
            on_progress,
            stand_in=stand_in,
            native=native and not mixed_precision and torch.device(device).type == "cpu",
            runs_ahead=runs_ahead,
            mixed_precision=mixed_precision,
        )
        self.layers = [create_layer(layer, self.context) for layer in spec.layers]
        self.nodes = graph.connect(self.layers)
        self.tops = {top.name: top for node in self.nodes for top in node.tops if top.name}
        """The last top of each name."""
        self.outputs = graph.find_outputs(self.nodes)
        self.debug_info = spec.debug_info or debug_info
        self.weights = self.gradients = torch.empty(0)

    def infer_shapes(self) -> None:
        """Set the layers up. With `shapes_only`, those that depend on a missing file are left."""
        ready = []
        for node in self.nodes:
            layer = node.layer
            shapes = [bottom.shape for bottom in node.bottoms if bottom.shape is not None]
            if len(shapes) < len(node.bottoms):
                continue
            try:
                layer.setup(shapes)
                top_shapes = node.reshape(shapes)
            except MissingFileError as error:
                if not self.context.shapes_only:
                    raise
                self.context.missing.append(error)
                continue
            ready.append(layer)
            for top, shape in zip(node.tops, top_shapes, strict=False):
                if len(shape) > MAX_AXES or min(shape, default=1) < 0 or math.prod(shape) >> 62:
                    raise layer.error(f"would make a top of shape {format_shape(shape[:40])}.")
                top.shape = tuple(shape)
        self.parameters = Parameters(ready)

    def memory_bytes(self, weight_copies: int) -> int:
        """Estimate the memory for the tops, and for so many arrays the size of the weights."""
        weights = sum(blob.size for blob in self.parameters.blobs)
        tops = sum(math.prod(top.shape or ()) for top in self.tops.values())
        return 4 * (weight_copies * weights + tops)

    def build(self, *, trained: "Net | None" = None, weight_copies: int = 2) -> "Net":
        """Open the data and fill the blobs. Layers named as in `trained` use its blobs."""
        try:
            self.infer_shapes()
            self.require_memory(weight_copies)
            with memory.explaining_exhaustion(self.spec.path):
                if self.context.native:
                    _compute.prefer_huge_pages(2 * self.memory_bytes(weight_copies))
                layers = trained.layers if trained else ()
                self.weights = self.parameters.allocate(self.context.device, layers)
                if trained is None and weight_copies > 1:
                    self._allocate_gradients()
        except BaseException:
            self.close()
            raise
        return self

    def require_memory(self, weight_copies: int) -> None:
        parts = [(blob.size, blob.name, blob.shape) for blob in self.parameters.blobs]
        for top in self.tops.values():
            shape = top.shape or ()
            parts.append((math.prod(shape), f'top "{top.name}" of layer "{top.layer.name}"', shape))
        _, name, shape = max(parts, default=(0, "", ()))
        largest = f"{name} ({format_shape(shape)})"
        memory.require(
            self.memory_bytes(weight_copies), self.context.device, self.spec.path, largest
        )

    def _allocate_gradients(self) -> None:
        self.gradients = torch.zeros_like(self.weights)
        for blob in self.parameters.blobs:
            blob.gradient = blob.view(self.gradients)
            blob.data.requires_grad_(blob.lr_mult != 0)
        for blob, owner in self.parameters.owner.items():
            if blob.shape != owner.shape:
                blob.data = owner.data.view(blob.shape)  # Now a view that autograd follows.

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Flush denormals and explain a lack of memory, during a pass or an update."""
        # The history of a dead unit decays into denormals, which the CPU handles 100 times slower.
        torch.set_flush_denormal(True)
        try:
            with memory.explaining_exhaustion(self.spec.path):
                yield
        finally:
            torch.set_flush_denormal(False)

    def forward(
        self,
        batch: int = 0,
        inputs: Mapping[str, Tensor] | None = None,
        keep: Collection[str] = (),
        after_step: Callable[[Node, list[Tensor]], None] | None = None,
    ) -> Pass:
        """Run one batch. `inputs` replace the tops of layers without bottoms, by name.

        `after_step` is called after each layer or fused pair, with the last node and its tops.
        """
        self.context.batch = batch
        self.context.uploads.clear()
        wanted = self.outputs | {name: self.tops[name] for name in keep}
        kept = set(wanted.values())
        values: dict[Top, Tensor] = {}
        losses = []
        done: Node | None = None
        for node in self.nodes:
            if node is done:
                continue
            bottoms = [values[bottom] for bottom in node.bottoms]
            for bottom in node.bottoms:
                if bottom.readers[-1] is node and bottom not in kept:
                    values.pop(bottom, None)
            given = {} if node.bottoms or inputs is None else inputs
            # A top that someone looks at must exist, and keep its values.
            watched = self.debug_info or not kept.isdisjoint(node.bottoms + node.tops)
            node.layer.may_overwrite = node.may_overwrite and not watched
            if given and all(top.name in given for top in node.tops):
                results = [given[top.name] for top in node.tops]
            elif not watched and (fused := node.run_fused(bottoms)) is not None:
                node = done = node.tops[0].readers[0]
                results = [fused]
            else:
                results = node.run(bottoms)
            if after_step:
                after_step(node, results)
            for top, result in zip(node.tops, results, strict=False):
                value = values[top] = given.get(top.name, result)
                if top.loss_weight:
                    wide = self.context.widened(value)
                    total = wide.sum() if wide.dim() else wide
                    losses.append(total if top.loss_weight == 1 else total * top.loss_weight)
                if self.debug_info:
                    size = float(value.detach().abs().mean())
                    message = "    [Forward] Layer %s, top blob %s data: %g"
                    log.info(message, printable(node.layer.name), printable(top.name), size)
        loss = sum(losses[1:], losses[0]) if losses else self.weights.new_zeros(())
        return Pass(loss, {name: self.context.widened(values[top]) for name, top in wanted.items()})

    def backward(
        self,
        loss: Tensor,
        *,
        accumulate: bool = False,
        on_ready: Callable[[int, int], None] | None = None,
    ) -> None:
        """Set `gradients` to those of `loss`, or add to them. `on_ready` hears of final ranges."""

        def receive(blob: Blob, gradient: Tensor | None) -> None:
            if gradient is not None:  # Some layers write theirs in place.
                blob.add_gradient(gradient)
            if on_ready and not blob.gradient_is_stale:
                on_ready(blob.offset, blob.offset + blob.size)

        blobs = [blob for blob in self.parameters.blobs if blob.lr_mult]
        for blob in blobs:
            blob.gradient_is_stale = not accumulate
        if blobs and loss.requires_grad:
            with contextlib.ExitStack() as hooks:
                for blob in blobs if on_ready else ():
                    hooks.enter_context(blob.data.register_hook(functools.partial(receive, blob)))
                found = torch.autograd.grad(loss, [blob.data for blob in blobs], allow_unused=True)
            if not on_ready:
                add_gradients(zip(blobs, found, strict=True))
        for blob in blobs:
            if blob.gradient_is_stale and blob.gradient is not None:
                blob.gradient.zero_()
            if self.debug_info and blob.gradient is not None:
                log.info("    [Backward] %s diff: %g", blob.name, float(blob.gradient.abs().mean()))

    @property
    def batch_size(self) -> int:
        """The first axis of the first top, which is how Caffe counts samples."""
        shapes = (top.shape for node in self.nodes for top in node.tops)
        return next((shape[0] for shape in shapes if shape), 1)

    def prefetch(self, batches: Sequence[int]) -> None:
        for node in self.nodes:
            if not node.bottoms:
                node.layer.prefetch(batches)

    def close(self) -> None:
        for layer in self.layers:
            layer.close()
