"""Decides whether a write between steps is a load, or a part of the update such as a clamp.

A load replaces the job's values. Any other write is merged with the step, by the merge rule.
A write to a tensor is a load if `load_state_dict` made it, or if it is several times as large as
the tensor's last step and as the writes that the loop makes to it regularly.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibsync.library.async_mode.weight_history import WeightHistory
from ibsync.sync.merge.context import Weights, WeightSample

_LOAD_RATIO = 4
# Running statistics, and all weights if there is no optimizer, learn by writes, whose size varies.
_LEARNING_RATIO = 16
_LEARNING_SHARE = 0.01  # Of the tensor's norm. Less is never taken for a load among such writes.
_REGULAR_STEPS = 32  # Writes are regular once there have been two within so many steps.
_LEAST_ROUNDING = 2e-6  # What is left of a write that was undone, as a share of the tensor's norm.

_Mask = NDArray[np.bool_]


class LoadedTensor(NamedTuple):
    tensor: int
    least_change: float | None  # Only values that have moved further are loaded. None for all.


class LoadDetector:
    """With `exact`, only `load_state_dict` makes a load, since any write may be an update."""

    def __init__(self, history: WeightHistory, *, has_optimizer: bool, exact: bool) -> None:
        self._history, self._exact = history, exact
        tensors = history.tensors
        self._buffers = np.array([each.is_buffer for each in tensors])
        self._learns_by_writes = self._buffers | (not has_optimizer)
        self._rounding = np.array([max(each.epsilon, _LEAST_ROUNDING) for each in tensors])
        self._modules = np.array([each.name.rpartition(".")[0] for each in tensors])
        self._sizes = np.zeros((2, len(tensors)))  # Of each tensor's last two writes,
        self._written_at = np.full((2, len(tensors)), -np.inf)  # and the steps at which they came.
        self._steps = 0
        self._declared = np.zeros(len(tensors), bool)
        self._declared_samples: tuple[WeightSample, WeightSample] | None = None

    def declare(self, tensors: Collection[int], before: WeightSample, after: WeightSample) -> None:
        """`load_state_dict` has written these tensors."""
        self._declared[list(tensors)] = True
        first = self._declared_samples[0] if self._declared_samples else before
        self._declared_samples = first, after

    def find(self, *, after_step: bool, unmerged_steps: int) -> list[LoadedTensor]:
        """Call once before each merge."""
        self._steps += after_step
        written = self._history.written.read()
        if written is None and self._declared_samples is None:
            return []
        with np.errstate(all="ignore"):
            declared = self._take_declared()
            if written is None or self._exact:
                return [LoadedTensor(int(index), None) for index in np.flatnonzero(declared)]
            return self._judge(written, declared, after_step, unmerged_steps)

    def _judge(
        self, written: Weights, declared: _Mask, after_step: bool, unmerged_steps: int
    ) -> list[LoadedTensor]:
        history = self._history
        size = history.norm_each(written)
        usual = self._sizes.max(0) * (self._written_at[0] >= self._steps - _REGULAR_STEPS)
        if after_step:
            wrote = size > 0
            self._sizes = np.where(wrote, [self._sizes[1], size], self._sizes)
            now = np.full(len(size), self._steps)
            self._written_at = np.where(wrote, [self._written_at[1], now], self._written_at)
        if not (declared.any() or (size > _LOAD_RATIO * usual).any()):
            return []

        norm = history.norm_each(history.after_merge())
        step = history.norm_each(history.last_step.read())
        # With no step to follow, as at the end, even a small write is meant to stay as it is.
        least = _LOAD_RATIO * np.maximum(usual, step if after_step else step / 256)
        # A projection, such as a clamp, may have to correct all that the last merge brought.
        least = np.maximum(least, history.norm_each(history.last_merge.read()) * (usual > 0))
        among_learning = np.where(usual > 0, usual, np.inf)
        among_learning *= _LEARNING_RATIO if after_step else _LOAD_RATIO
        among_learning = np.maximum(among_learning, _LEARNING_SHARE * norm * after_step)
        least = np.where(self._learns_by_writes, among_learning, least)
        loaded = size > np.maximum(least, self._rounding * norm)

        mostly = history.sum_each((written != 0).astype(np.float32)) > history.counts / 2
        whole = loaded & mostly
        weights = ~self._buffers
        if 2 * np.count_nonzero(whole & weights) > np.count_nonzero(weights):  # A checkpoint.
            loaded = np.ones_like(loaded)
            whole |= mostly | self._buffers
        whole |= declared | self._buffers & np.isin(self._modules, self._modules[whole & weights])

        def least_change(index: int) -> float:
            steps = (history.largest(m.read(), index) for m in (history.last_step, history.stepped))
            return _LOAD_RATIO * (unmerged_steps * max(steps) + float(usual[index]))

        return [
            LoadedTensor(index, None if whole[index] else least_change(index))
            for index in np.flatnonzero(loaded | whole).tolist()
        ]

    def _take_declared(self) -> _Mask:
        """The tensors that `load_state_dict` has written, unless that has been undone."""
        declared, self._declared = self._declared, np.zeros_like(self._declared)
        samples, self._declared_samples = self._declared_samples, None
        if samples is None:
            return declared
        history = self._history
        before, loaded = (each() for each in samples)
        now, inside = history.after_write(), np.repeat(declared, history.counts)

        def distance(one: Weights, other: Weights) -> float:
            return float(np.linalg.norm((one - other)[inside].astype(np.float64)))

        is_undone = distance(now, loaded) >= distance(now, before)
        # A load that only puts back what other code had swapped out is none either.
        puts_back = distance(loaded, history.after_merge()) < distance(loaded, before) / _LOAD_RATIO
        return declared & (not is_undone and not puts_back)
