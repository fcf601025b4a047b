"""Leases the batches of an `IterableDataset` that is the same in all processes.

Lightning leaves it to a stream to split itself by the rank. One that does so is left as it is.
"""

import hashlib
import itertools
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, IterableDataset

from ibsync.integrations.lightning.base import BaseStrategy
from ibsync.integrations.streams import StreamFeed

log = logging.getLogger("ibsync")

_DEPTH = 6  # To which the objects in a batch are searched.


def is_stream(loader: object) -> bool:
    return isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)


def is_common(loader: Any, strategy: BaseStrategy, name: str) -> bool:
    """Whether it is a stream with the same first batch in all processes. The job decides once."""
    if not is_stream(loader) or strategy.world_size == 1:
        return False
    sync, key = strategy.running, f"whether {name} is common"
    if key not in strategy.notes:
        parts = [each for batch in itertools.islice(loader, 1) for each in _list_bytes(batch)]
        own = hashlib.sha256(b"".join(parts)).hexdigest()
        differs = sync.broadcast(own, key=key) != own or not parts
        strategy.notes[key] = is_same = not sync.mean(float(differs), key=key)
        if is_same:
            log.info("All processes have the same stream, so they share out its batches")
        else:
            log.info("The processes' streams differ, so each takes all that its own gives")
    return bool(strategy.notes[key])


def export_starts(strategy: BaseStrategy) -> dict[str, list[int]]:
    """For a checkpoint: where each stream's epochs begin."""
    return {name: each for name, each in strategy.notes.items() if isinstance(each, list)}


class LeasedStream:
    """A Trainer's loader. Lightning has planned an epoch of `batches` for each process."""

    def __init__(
        self, feed: StreamFeed, loader: DataLoader[Any], batches: float, strategy: BaseStrategy
    ) -> None:
        self._feed, self.is_sized = feed, sized_len(loader) is not None
        self._length = int(min(batches, sys.maxsize))
        feed.given, feed.limit = loader, None
        if math.isfinite(batches):
            feed.limit = self._length * (1 if self.is_sized else strategy.world_size)
        self._on_end: Callable[[int], None] | None = None
        self._strategy, self._epoch, self._has_begun = strategy, 0, False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._feed.given, name)

    def find_epoch(self, epoch: int) -> int:
        """The epoch to go on with. A joiner must not wait at the end of one that is over."""
        if self._strategy.is_late and not self._has_begun:
            self._feed.open(epoch)
            return self._feed.find_epoch(epoch)
        return epoch

    def begin(self, epoch: int, on_end: Callable[[int], None]) -> None:
        """Make the next pass that of an epoch. `on_end` is told its number of batches."""
        self._feed.open(epoch)
        self._epoch, self._on_end, self._has_begun = epoch, on_end, True

    def __len__(self) -> int:
        """With none, Lightning would fetch a batch ahead, which would count as trained on."""
        return self._length

    def __iter__(self) -> Iterator[Any]:
        on_end, self._on_end = self._on_end, None
        if on_end is None:  # A callback looks at the data.
            yield from self._feed.given
            return
        try:
            for count, (batch, is_last) in enumerate(self._feed.run(self._epoch), 1):
                if is_last:
                    on_end(count)
                yield batch
        finally:
            self._feed.pause()


def _list_bytes(value: Any, depth: int = _DEPTH) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield value.detach().to_dense().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic):
        yield repr(value).encode()
    elif depth:
        is_listed = isinstance(value, list | tuple | np.ndarray)
        named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for each in value if is_listed else named.values():
            yield from _list_bytes(each, depth - 1)
