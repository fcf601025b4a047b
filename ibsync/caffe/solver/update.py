"""Caffe's six update rules over the flat weights: by native kernels, or else by torch."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ibsync.caffe.caffe_pb2 import SolverParameter
from ibsync.caffe.ops import threads
from ibsync.caffe.ops.blob import Blob
from ibsync.engine import _compute
from ibsync.engine.cuda import launcher
from ibsync.engine.cuda.kernels import FusedUpdate


class Segment(NamedTuple):
    """A range of the flat weights whose blobs are all learnt alike."""

    start: int
    stop: int
    lr_mult: float
    decay_mult: float


class Step(NamedTuple):
    """The numbers of one update, before each segment's multipliers."""

    rate: float
    gradient_scale: float
    l1_decay: float
    l2_decay: float
    momentum: float
    square_decay: float
    delta: float


def history_rows(solver_type: str) -> int:
    """Return how many arrays of the weights' size this rule keeps."""
    return 2 if solver_type in ("AdaDelta", "Adam") else 1


class Updater:
    """An update rule and its history."""

    def __init__(
        self, param: SolverParameter, blobs: Sequence[Blob], weights: Tensor, gradients: Tensor
    ) -> None:
        self._param, self._weights, self._gradients = param, weights, gradients
        self.history = weights.new_zeros(history_rows(param.type), len(weights))
        """Each row is laid out like the weights."""
        self._segments: list[Segment] = []
        for blob in blobs:
            segment = Segment(blob.offset, blob.offset + blob.size, blob.lr_mult, blob.decay_mult)
            if self._segments and self._segments[-1][1:] == (blob.offset, *segment[2:]):
                segment = segment._replace(start=self._segments.pop().start)
            self._segments.append(segment)
        launch = launcher.find(weights.device)
        self._fused = FusedUpdate(launch, self._segments, weights.device) if launch else None

    def apply(
        self,
        iteration: int,
        rate: float,
        *,
        native: bool,
        agree: Callable[[float], float] | None = None,
    ) -> bool | Tensor:
        """Update weights and history. Return whether the weights are finite, without waiting.

        `agree` replaces the clipping factor with the one that all solvers use.
        """
        param = self._param
        rule = param.type
        if rule == "Adam":
            count = iteration + 1
            rate *= math.sqrt(1 - param.momentum2**count) / (1 - param.momentum**count)
        is_l1 = param.regularization_type == "L1"
        clipping = agree(self._clipping()) if agree else self._clipping()
        step = Step(
            rate=rate,
            gradient_scale=clipping / param.iter_size,
            l1_decay=param.weight_decay * is_l1,
            l2_decay=param.weight_decay * (not is_l1),
            momentum=param.momentum,
            square_decay=param.momentum2 if rule == "Adam" else param.rms_decay,
            delta=param.delta,
        )
        if self._fused:
            return self._fused.run(rule, step, self._weights, self._gradients, self.history)
        apply = update_natively if native else update_with_torch
        return apply(rule, step, self._segments, self._weights, self._gradients, self.history)

    def _clipping(self) -> float:
        limit = self._param.clip_gradients
        if limit < 0:
            return 1.0
        norm = math.sqrt(torch.dot(self._gradients, self._gradients))
        if math.isinf(norm):  # Exploding gradients are what clipping is for.
            norm = float(torch.linalg.vector_norm(self._gradients, dtype=torch.float64))
        return limit / norm if norm > limit else 1.0


def update_natively(
    rule: str,
    step: Step,
    segments: Sequence[Segment],
    weights: Tensor,
    gradients: Tensor,
    history: Tensor,
) -> bool:
    """Apply one update with the CPU kernels. Return whether the weights are finite."""
    update = _compute.Update(getattr(_compute.Rule, rule), *step)
    arrays = weights.numpy(), gradients.numpy(), history.numpy()

    def work(low: int, high: int) -> bool:
        within = [
            (max(start, low), min(stop, high), lr_mult, decay_mult)
            for start, stop, lr_mult, decay_mult in segments
            if start < high and low < stop
        ]
        return _compute.update(update, within, *arrays)

    return all(threads.split(work, len(weights), len(weights)))


def update_with_torch(
    rule: str,
    step: Step,
    segments: Sequence[Segment],
    weights: Tensor,
    gradients: Tensor,
    history: Tensor,
) -> Tensor:
    """Apply one update with torch's functions. Return whether the weights are finite."""
    momentum, decay, delta = step.momentum, step.square_decay, step.delta
    for start, stop, lr_mult, decay_mult in segments:
        if not lr_mult:
            continue
        values, first, second = weights[start:stop], history[0, start:stop], history[-1, start:stop]
        rate = min(step.rate * lr_mult, torch.finfo(torch.float32).max)
        gradient = gradients[start:stop] * step.gradient_scale
        if step.l2_decay * decay_mult:
            gradient.add_(values, alpha=step.l2_decay * decay_mult)
        if step.l1_decay * decay_mult:
            gradient.add_(values.sign(), alpha=step.l1_decay * decay_mult)
        if rule == "SGD":
            values.sub_(first.mul_(momentum).add_(gradient, alpha=rate))
        elif rule == "Nesterov":
            first.mul_(momentum).add_(gradient, alpha=rate)
            values.sub_(gradient.mul_(rate).add_(first, alpha=momentum))
        elif rule in ("AdaGrad", "RMSProp"):
            if rule == "RMSProp":
                first.lerp_(gradient.square(), 1 - decay)
            else:
                first.addcmul_(gradient, gradient)
            values.addcdiv_(gradient, first.sqrt().add_(delta), value=-rate)
        elif rule == "AdaDelta":
            first.lerp_(gradient.square(), 1 - momentum)
            gradient.mul_((second + delta).div_(first + delta).sqrt_())
            second.lerp_(gradient.square(), 1 - momentum)
            values.sub_(gradient, alpha=rate)
        else:
            first.lerp_(gradient, 1 - momentum)
            second.lerp_(gradient.square(), 1 - decay)
            values.addcdiv_(first, second.sqrt().add_(delta), value=-rate)
    return weights.isfinite().all()
