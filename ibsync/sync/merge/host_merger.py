"""The merger of weights in host memory."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ibsync.engine import _native
from ibsync.sync.merge.policy import MergeOptions, Recipe
from ibsync.sync.merge.rate import MergeSample


class HostMerger:
    """Has the engine merge `weights` where they lie. It is a `Merger`."""

    def __init__(
        self, buffer: _native.Buffer, weights: _native.Segments, merge_options: MergeOptions
    ) -> None:
        self.weights = weights
        self._native = _native.Merger(buffer, sorted(merge_options.averaged))
        self.base = self._native.base  # The weights as the last merge left them.
        self._record, self._stride = self._native.record, _native.record_stride(buffer.floats)
        self._columns: slice | NDArray[np.intp] = slice(None)
        self._threads = merge_options.threads

    @property
    def ticket(self) -> int:
        return self._native.ticket

    def merge(self, recipe: Recipe) -> int | None:
        return self._native.merge(
            self.weights,
            recipe.rule,
            recipe.solvers,
            rate=recipe.rate,
            overlap=recipe.overlap,
            look_ahead=recipe.look_ahead,
            threads=self._threads,
            takes=recipe.takes,
        )

    def sample(self) -> MergeSample:
        return MergeSample(*self._record[:, self._columns])

    def limit_sample(self, spans: Iterable[tuple[int, int]]) -> None:
        """Leave out of the sample all that lies outside these spans."""
        edges = ([-(-edge // self._stride) for edge in span] for span in spans)
        self._columns = np.concatenate([np.arange(*each) for each in edges])

    def take(self) -> None:
        self._native.take(self.weights)

    def discard_lead(self, span: tuple[int, int]) -> None:
        self._native.discard_lead(span)

    def discard_change(self, span: tuple[int, int]) -> None:
        self._native.discard_change(self.weights, span)
