"""Keeps a Python layer, which knows nothing of batch numbers, in step with them.

Caffe calls such a layer once for every batch. Here a solver sees only some batches, or begins at
a late one. So a data layer is run through those in between. Any other layer gets fresh random
numbers, so that it does not repeat another solver's.
"""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator

import numpy as np

from ibsync.caffe.layers.base import Layer

log = logging.getLogger("ibsync")

_LOG_INTERVAL_S = 10.0


class LaunchConfig:
    """One layer's next batch, and its own state of `random` and `numpy.random`."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._next_batch = 0
        self._skips = not layer.param.bottom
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
        logged_s = time.monotonic()
        while self._skips and self._next_batch < batch:
            run_one()
            self._next_batch += 1
            if time.monotonic() >= logged_s + _LOG_INTERVAL_S:
                logged_s = time.monotonic()
                message = "%s has been run through %d of the %d batches before this solver's next"
                log.info(message, self._layer.spec.label, self._next_batch, batch)
        # A data layer cannot go back, as to a dead solver's batch, and gives its next instead.
        if not self._skips and batch != self._next_batch:
            self._reseed(batch)
            self._next_batch = batch
        self._next_batch += 1

    def _reseed(self, purpose: int | str) -> None:
        seed = self._layer.derive_seed("python", purpose)
        with self.own_random_state():
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def _swap_states(self) -> None:
        (python, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)
