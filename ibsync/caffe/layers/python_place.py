"""Keeps a Python layer, which knows nothing of batch numbers, in step with them.

Caffe calls such a layer once for every batch. Here a solver sees only some batches, or begins at
a late one. So a data layer is run through those in between, for as long as that is cheap. Where
that is not done, the layer gets fresh random numbers, so that it does not repeat another solver's.
"""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator

import numpy as np

from ibsync.caffe.layers.base import Layer

log = logging.getLogger("ibsync")

# Passing over batches may take so long, and on top of that this share of the run's time.
SKIP_ALLOWANCE_S = 30.0
SKIP_SHARE = 0.05


class Place:
    """One layer's next batch, and its own state of `random` and `numpy.random`."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._next_batch = 0
        self._skips = not layer.param.bottom
        self._start_s, self._skipping_s, self._skipped = time.monotonic(), 0.0, 0
        self._states = random.getstate(), np.random.get_state()
        self._reseed("setup")

    @contextlib.contextmanager
    def own_random_state(self) -> Iterator[None]:
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def go_to(self, batch: int, run_one: Callable[[], None]) -> None:
        """Prepare for this batch. `run_one` makes the layer produce one that nobody uses."""
        while self._skips and self._next_batch < batch and self._can_afford(batch):
            began_s = time.monotonic()
            run_one()
            self._skipping_s += time.monotonic() - began_s
            self._skipped += 1
            self._next_batch += 1
        # A data layer cannot go back, as to a dead solver's batch, and gives its next instead.
        if not self._skips and batch != self._next_batch:
            self._reseed(batch)
            self._next_batch = batch
        self._next_batch += 1

    def _can_afford(self, batch: int) -> bool:
        allowed_s = SKIP_ALLOWANCE_S + SKIP_SHARE * (time.monotonic() - self._start_s)
        # The first few batches are too uneven to judge by.
        expected_s = self._skipping_s / max(self._skipped, 1) * (batch - self._next_batch)
        self._skips = self._skipping_s + expected_s * (self._skipped >= 10) < allowed_s
        if not self._skips:
            log.warning(
                "%s is too slow to be run through the batches before %d that this solver does not "
                "train on. It goes on from where it is, so it may repeat data unless it shuffles",
                *(self._layer.spec.label, batch),
            )
        return self._skips

    def _reseed(self, purpose: int | str) -> None:
        seed = self._layer.derive_seed("python", purpose)
        with self.own_random_state():
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def _swap_states(self) -> None:
        (python, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)
