"""Finds rollbacks: writes that return weights to values which this rank has had before."""

from collections import OrderedDict, deque

import numpy as np
from numpy.typing import NDArray

from ibsync.library.async_mode.weight_history import WeightHistory
from ibsync.sync.merge.context import Weights, WeightSample

_REMEMBERED_MERGES = 4096  # An older checkpoint is far enough away to be known by its size.
_LEAST_RETURNED_VALUES = 4  # Fewer may come back to earlier values by chance.

_Mask = NDArray[np.bool_]


class RollbackFinder:
    """Keeps hashes of the sampled weights: of all together, and of each tensor for `tensor_steps`.

    A loop that only rejects its last step has made no rollback.
    """

    def __init__(self, history: WeightHistory, tensor_steps: int) -> None:
        self._history = history
        self._models: OrderedDict[int, int] = OrderedDict()  # Steps, by their sample's hash.
        # One after each merge, and one after each write.
        self._tensors: deque[tuple[int, NDArray[np.uint64]]] = deque(maxlen=2 * tensor_steps)
        self._factors = np.random.default_rng(0).integers(
            1 << 64, size=history.counts.sum(), dtype=np.uint64
        )

    def remember(self, sample: WeightSample, step: int) -> None:
        """The weights had these values when this step began."""
        self._models.setdefault(self._hash_model(sample), step)
        if len(self._models) > _REMEMBERED_MERGES:
            self._models.popitem(last=False)
        self._tensors.append((step, self._hash_tensors(sample)))

    def is_whole(self, written: Weights, step: int) -> bool:
        """Whether what has been `written` before this step has rolled back all the weights."""
        history = self._history
        if np.count_nonzero(written[: history.learnt_values]) < _LEAST_RETURNED_VALUES:
            return False
        return self._models.get(self._hash_model(history.after_write), step) < step - 1

    def find_tensors(self, written: Weights, step: int, among: _Mask) -> _Mask:
        """The tensors in which it has rolled back most values. It remembers the written ones."""
        history = self._history
        changed = history.sum_each((written != 0).astype(np.float32))
        found: _Mask = among & (changed >= np.maximum(_LEAST_RETURNED_VALUES, history.counts / 2))
        if found.any():
            now = self._hash_tensors(history.after_write)
            earlier = [hashes for at, hashes in self._tensors if at < step - 1]
            found &= (np.reshape(earlier, (-1, len(now))) == now).any(0)
            self._tensors.append((step, now))
        return found

    def _hash_model(self, sample: WeightSample) -> int:
        return hash(sample()[: self._history.learnt_values].tobytes())

    def _hash_tensors(self, sample: WeightSample) -> NDArray[np.uint64]:
        return self._history.sum_each(sample().view(np.uint32) * self._factors)
