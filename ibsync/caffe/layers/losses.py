"""The losses other than SoftmaxWithLoss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ibsync.caffe import caffe_pb2
from ibsync.caffe.formats import blobproto
from ibsync.caffe.layers.base import LossLayer, Shape, format_shape, register

# Caffe takes the logarithm of no smaller probability.
_LEAST_PROBABILITY = 1e-20


class PairedLoss(LossLayer):
    """Compares its first two bottoms value by value."""

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        tops = super().reshape(bottoms)
        if math.prod(bottoms[0]) != math.prod(bottoms[1]):
            raise self.error(
                f"compares {format_shape(bottoms[0])} with {format_shape(bottoms[1])}. Both must "
                "have as many values for each sample."
            )
        return tops


class PerSampleLoss(LossLayer):
    """Takes one label for each sample, and all of a sample's values as its classes."""

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        tops = super().reshape(bottoms)
        if not bottoms[0] or math.prod(bottoms[1][1:]) != 1:
            raise self.error(f"needs one label for each sample, not {format_shape(bottoms[1])}.")
        return tops

    def rows_and_labels(self, bottoms: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        classes = math.prod(bottoms[0].shape[1:])
        labels = self.class_indices(bottoms[1], classes)
        return bottoms[0].reshape(-1, classes), labels.reshape(-1, 1)


def _batch_size(x: Tensor) -> int:
    """Never 0, so that a batch which a Filter has emptied has loss 0."""
    return max(math.prod(x.shape[:1]), 1)


@register("EuclideanLoss")
class EuclideanLoss(PairedLoss):
    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, target = bottoms
        squares = functional.mse_loss(x, target.reshape(x.shape), reduction="sum")
        return [squares / (2 * _batch_size(x))]


@register("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(PairedLoss):
    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, target = bottoms[0], bottoms[1].detach().reshape(bottoms[0].shape)
        counted = None
        if self.ignore_label is not None:
            counted = (target.long() != self.ignore_label).to(x.dtype)
        if self.context.tracing:  # In ONNX, torch's function overflows on large logits.
            losses = (x + x.abs()) / 2 - x * target + (-x.abs()).exp().log1p()
            total = (losses if counted is None else losses * counted).sum()
        else:
            total = functional.binary_cross_entropy_with_logits(x, target, counted, reduction="sum")
        valid = x.numel() if counted is None else counted.sum()
        inner, default = math.prod(x.shape[1:]), caffe_pb2.LossParameter.BATCH_SIZE
        return [total / self.normalizer(_batch_size(x), inner, valid, default)]


@register("ContrastiveLoss")
class ContrastiveLoss(PairedLoss):
    """Pulls a pair together if the third bottom is not 0, and otherwise apart to `margin`."""

    bottom_count = (3, 3)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        pairs, flags = bottoms[0], bottoms[2]
        if not pairs or math.prod(pairs[2:]) != 1 or math.prod(flags) != pairs[0]:
            raise self.error(
                "needs two bottoms of batch x features and a flag for each pair, not "
                f"{', '.join(map(format_shape, bottoms))}."
            )
        return super().reshape(bottoms)

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        (a, b, flags), settings = bottoms, self.param.contrastive_loss_param
        squared = (
            (a - b.reshape(a.shape)).square().reshape(a.shape[0], math.prod(a.shape[1:])).sum(1)
        )
        if settings.legacy_version:
            apart = (settings.margin - squared).relu()
        else:
            distance = squared.detach().sqrt()
            shortfall = (settings.margin - distance).relu()
            # Caffe's 1e-4 keeps the gradient finite for a pair that coincides.
            apart = _with_slope(shortfall.square(), squared, -shortfall / (distance + 1e-4))
        similar = flags.detach().reshape(-1).abs() >= 1
        return [torch.where(similar, squared, apart).sum() / (2 * _batch_size(a))]


@register("HingeLoss")
class HingeLoss(PerSampleLoss):
    """The hinge loss of one class against all others."""

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        scores, labels = self.rows_and_labels(bottoms)
        violations = (1 + scores * torch.ones_like(scores).scatter_(1, labels, -1)).relu()
        if self.param.hinge_loss_param.norm == caffe_pb2.HingeLossParameter.L2:
            violations = violations.square()
        return [violations.sum() / _batch_size(scores)]


@register("MultinomialLogisticLoss")
class MultinomialLogisticLoss(PerSampleLoss):
    """The logistic loss of probabilities, not of scores."""

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        probabilities, labels = self.rows_and_labels(bottoms)
        chosen = probabilities.gather(1, labels)
        floored = _with_slope(chosen.detach().clamp(min=_LEAST_PROBABILITY), chosen, 1)
        return [-floored.log().sum() / _batch_size(chosen)]


@register("InfogainLoss")
class InfogainLoss(LossLayer):
    """A softmax, whose logarithms are weighted by the label's row of a matrix."""

    bottom_count = (2, 3)
    top_count = (1, 2)

    def configure(self) -> None:
        self.settings = self.param.infogain_loss_param
        if len(self.param.bottom) == 2 and not self.settings.source:
            raise self.error("needs its matrix: as a third bottom, or in a file named by source.")

    def setup(self, bottoms: Sequence[Shape]) -> None:
        self._matrix: Tensor | None = None
        if len(bottoms) == 2:
            path = self.find_file(self.settings.source, "source")
            self._matrix = torch.from_numpy(blobproto.read(path))

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        tops, scores = super().reshape(bottoms), bottoms[0]
        self._axis = axis = self.axis(self.settings.axis, scores)
        self._outer, self._inner = math.prod(scores[:axis]), math.prod(scores[axis + 1 :])
        if math.prod(bottoms[1]) != self._outer * self._inner:
            raise self.error(
                f"needs {self._outer * self._inner} labels for scores of {format_shape(scores)} "
                f"with classes on axis {axis}, but has {format_shape(bottoms[1])}."
            )
        matrix = bottoms[2] if self._matrix is None else self._matrix.shape
        if math.prod(matrix) != scores[axis] ** 2:
            origin = self.param.bottom[2] if self._matrix is None else self.settings.source
            raise self.error(
                f"has {scores[axis]} classes, so it needs a matrix of {scores[axis]} x "
                f'{scores[axis]}, but "{origin}" is {format_shape(matrix)}.'
            )
        return [*tops, scores]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        scores, ignore = bottoms[0], self.ignore_label
        classes = scores.shape[self._axis]
        matrix = bottoms[2].detach() if self._matrix is None else self._matrix.to(scores)
        labels = self.class_indices(bottoms[1], classes, ignore).reshape(self._outer, self._inner)
        counted = torch.ones_like(labels, dtype=torch.bool) if ignore is None else labels != ignore
        gains = matrix.reshape(classes, classes)[labels * counted] * counted.unsqueeze(2)

        logs = scores.reshape(self._outer, classes, self._inner).log_softmax(1)
        floored = _with_slope(logs.detach().clamp(min=math.log(_LEAST_PROBABILITY)), logs, 1)
        total = -(gains.transpose(1, 2) * floored).sum()
        loss = total / self.normalizer(self._outer, self._inner, counted.sum())
        return [loss, logs.detach().exp().reshape(scores.shape)]


def _with_slope(value: Tensor, x: Tensor, slope: Tensor | float) -> Tensor:
    """Return `value`, with `slope` as its derivative by `x`. Neither may need a gradient."""
    return value + (x - x.detach()) * slope
