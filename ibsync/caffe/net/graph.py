"""Connects layers into a graph of nodes and tops."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ibsync.caffe.layers.base import Layer
from ibsync.caffe.net import fusion
from ibsync.caffe.ops.blob import Shape


@dataclass(eq=False)
class Top:
    """One result of one layer. A layer that works in place makes a new top of the same name."""

    name: str
    layer: Layer
    loss_weight: float
    shape: Shape | None = None
    readers: list["Node"] = field(default_factory=list, repr=False)

    @property
    def is_private(self) -> bool:
        """Whether one layer alone needs these values, and passes their gradient back."""
        return (
            len(self.readers) == 1
            and not self.loss_weight
            and all(self.readers[0].layer.param.propagate_down)
        )


@dataclass(eq=False)
class Node:
    """A layer, with the tops that it reads and writes."""

    layer: Layer
    bottoms: list[Top]
    tops: list[Top]
    may_overwrite: bool = False
    fused: fusion.Fused | None = None
    """This layer and the next as one step."""
    _top_shapes: list[Shape] = field(default_factory=list)

    def reshape(self, bottoms: list[Shape]) -> list[Shape]:
        if bottoms != self.layer.bottom_shapes:
            self._top_shapes = self.layer.reshape(bottoms)
            self.layer.bottom_shapes = bottoms
        return self._top_shapes

    def run(self, bottoms: list[Tensor]) -> list[Tensor]:
        for index, propagate in enumerate(self.layer.param.propagate_down):
            if not propagate:
                bottoms[index] = bottoms[index].detach()
        if self.layer.context.mixed_precision and not self.layer.takes_bfloat16:
            bottoms = [bottom.float() for bottom in bottoms]
        self.reshape([tuple(bottom.shape) for bottom in bottoms])
        return self.layer.forward(bottoms)

    def run_fused(self, bottoms: list[Tensor]) -> Tensor | None:
        """Return the next layer's top, or None if the two must run one by one."""
        if self.fused is None:
            return None
        self.tops[0].readers[0].reshape(self.reshape([tuple(bottoms[0].shape)])[:1])
        return self.fused(bottoms[0])


def connect(layers: Sequence[Layer]) -> list[Node]:
    """Return a node for each layer, in order."""
    nodes = []
    latest: dict[str, Top] = {}
    for layer in layers:
        names = list(layer.param.top) or [""] * layer.is_loss
        weights = list(layer.param.loss_weight) or [float(layer.is_loss)] + [0.0] * len(names)
        tops = [Top(name, layer, weight) for name, weight in zip(names, weights, strict=False)]
        node = Node(layer, [latest[name] for name in layer.param.bottom], tops)
        layer.producers = [bottom.layer for bottom in node.bottoms]
        for bottom in node.bottoms:
            bottom.readers.append(node)
        latest.update((top.name, top) for top in tops)
        nodes.append(node)
    for node in nodes:
        if node.bottoms:
            first = node.bottoms[0]
            node.may_overwrite = first.layer.top_is_scratch and first.is_private
    for node, following in itertools.pairwise(nodes):
        if (
            len(node.bottoms) == len(node.tops) == len(following.tops) == 1
            and following.bottoms == node.tops
            and node.tops[0].is_private
            and all(node.layer.param.propagate_down)
        ):
            node.fused = fusion.fuse(node.layer, following.layer)
    return nodes


def find_outputs(nodes: Sequence[Node]) -> dict[str, Top]:
    """Return what Caffe logs: the tops that nothing reads, sorted by name."""
    outputs = {}
    for node in nodes:
        for index, top in enumerate(node.tops):
            if top.name and not top.readers:
                outputs[top.name] = top
            elif top.readers and top.loss_weight and node.layer.param.loss_weight:
                # Caffe takes such a loss from a Split layer that it inserts, and logs it so.
                outputs[f"{top.name}_{node.layer.name}_{index}_split_0"] = top
    return dict(sorted(outputs.items()))
