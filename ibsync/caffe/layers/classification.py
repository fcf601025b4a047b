"""SoftmaxWithLoss and Accuracy: the layers that compare class scores with labels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ibsync.caffe.layers.base import Layer, LossLayer, Shape, format_shape, register

_LOG_OF_SMALLEST_FLOAT = math.log(torch.finfo(torch.float32).tiny)
# torch always ignores some label, so it is given one that no float32 label can equal.
_NO_LABEL = -(2**40) - 1


def _split_axes(layer: Layer, axis: int, bottoms: Sequence[Shape]) -> tuple[int, int, int]:
    """Return the sizes before, of and after the class axis."""
    scores, labels = bottoms
    axis = layer.axis(axis, scores)
    outer, inner = math.prod(scores[:axis]), math.prod(scores[axis + 1 :])
    if math.prod(labels) != outer * inner:
        raise layer.error(
            f"needs {outer * inner} labels for scores of {format_shape(scores)}, but its second "
            f"bottom is {format_shape(labels)}. Give the scores first, then one class number for "
            "each prediction."
        )
    return outer, scores[axis], inner


@register("SoftmaxWithLoss")
class SoftmaxWithLoss(LossLayer):
    top_count = (1, 2)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        self._sizes = _split_axes(self, self.param.softmax_param.axis, bottoms)
        return [(), bottoms[0]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        outer, classes, inner = self._sizes
        ignore = self.ignore_label
        labels = self.class_indices(bottoms[1], classes, ignore).reshape(-1)
        scores = bottoms[0].reshape(self._sizes).transpose(1, 2).reshape(-1, classes)
        logs = functional.log_softmax(scores, 1)
        losses = functional.nll_loss(
            logs, labels, ignore_index=_NO_LABEL if ignore is None else ignore, reduction="none"
        )
        # Caffe caps each loss at 87.3365, but not its gradient. Through `.data`, so does this.
        losses.data.clamp_(max=-_LOG_OF_SMALLEST_FLOAT)
        valid = labels.shape[0] if ignore is None else (labels != ignore).sum()
        tops = [losses.sum() / self.normalizer(outer, inner, valid)]
        if len(self.param.top) > 1:
            chances = logs.detach().exp().reshape(outer, inner, classes).transpose(1, 2)
            tops.append(chances.reshape(bottoms[0].shape))
        return tops


@register("Accuracy")
class Accuracy(Layer):
    bottom_count = (2, 2)
    top_count = (1, 2)

    def configure(self) -> None:
        self.settings = self.param.accuracy_param
        if not self.settings.top_k:
            raise self.error("has top_k 0. It must be at least 1.")

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        self._sizes = _split_axes(self, self.settings.axis, bottoms)
        if self.settings.top_k > self._sizes[1]:
            raise self.error(f"has top_k {self.settings.top_k}, but only {self._sizes[1]} classes.")
        return [(), (self._sizes[1],)]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        outer, classes, inner = self._sizes
        ignore = self.settings.ignore_label if self.settings.HasField("ignore_label") else None
        labels = self.class_indices(bottoms[1], classes, ignore).reshape(outer, 1, inner)
        counted = torch.ones_like(labels, dtype=torch.bool) if ignore is None else labels != ignore
        labels = labels * counted
        scores = bottoms[0].detach().reshape(self._sizes)
        own = scores.gather(1, labels)
        # Of equal scores, Caffe 1.0 ranks the higher class first.
        higher_class = torch.arange(classes, device=scores.device)[:, None] > labels
        ahead = torch.where(higher_class, scores >= own, scores > own).sum(1, keepdim=True)
        right = (ahead < self.settings.top_k) & counted & ~own.isnan()
        tops = [right.sum() / counted.sum().clamp(min=1)]
        if len(self.param.top) > 1:
            hits, totals = (labels[mask].bincount(minlength=classes) for mask in (right, counted))
            tops.append(hits / totals.clamp(min=1))
        return tops
