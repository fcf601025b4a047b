"""Leases the batches of an `IterableDataset` that is the same in all processes.

Lightning leaves it to a stream to split itself by the rank. One that does so is left as it is.
"""

import copy
import hashlib
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from ibsync.integrations.lightning import data
from ibsync.integrations.lightning.base import BaseStrategy
from ibsync.integrations.streams import StreamFeed, tell_epoch, with_fresh_workers

log = logging.getLogger("ibsync")

_DEPTH = 6  # To which the objects in a batch are searched.


def is_stream(loader: object) -> bool:
    return isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)


def is_common(loader: Any, strategy: BaseStrategy, name: str) -> bool:
    """Whether it is a stream with the same first batch in all processes. The job decides once.

    The batch is drawn with the process's own generators, which a script may seed by the rank.
    """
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


def is_leasable(loaders: Sequence[Any], strategy: BaseStrategy, name: str) -> bool:
    """Whether there is a stream among a Trainer's loaders, and all processes can read all alike."""
    streams = [each for each in loaders if not data.find_sampler(each)]
    names = (f"{name} {number}" for number in itertools.count())
    return bool(streams) and all(map(is_common, streams, itertools.repeat(strategy), names))


class WholeStream:
    """A Trainer's loaders as one stream, with the batches that a single process would have."""

    def __init__(self, combined: CombinedLoader, strategy: BaseStrategy) -> None:
        self.dataset, loaders = self, combined.flattened
        self._combined = whole = copy.copy(combined)
        whole.flattened = [with_fresh_workers(data.unshard(each, strategy)) for each in loaders]
        # Lightning has planned for each process to take the whole of a stream with a length.
        are_whole = [is_stream(each) and sized_len(each) is not None for each in loaders]
        whole.limits = [
            limit * (1 if is_whole else strategy.world_size)
            for limit, is_whole in zip(combined.limits or (), are_whole, strict=True)
        ]
        self.limit = sized_len(iter(whole))
        whole.reset()

    def set_epoch(self, epoch: int) -> None:
        for each in self._combined.flattened:
            tell_epoch(data.find_sampler(each) or each.dataset, epoch)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)


class LeasedStream:
    """What a Trainer fetches from. Lightning has planned an epoch of `batches` for each process."""

    def __init__(
        self, feed: StreamFeed, whole: WholeStream, batches: float, strategy: BaseStrategy
    ) -> None:
        self._feed, self._length = feed, int(min(batches, sys.maxsize))
        feed.given, feed.limit = whole, whole.limit
        # The part of a batch in each process that one of the planned batches stands for.
        self.scale = whole.limit / (batches * strategy.world_size) if whole.limit else 1.0
        self._on_end: Callable[[int], None] = lambda _: None
        self._strategy, self._epoch, self._has_begun = strategy, 0, False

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
        try:
            for count, (batch, is_last) in enumerate(self._feed.run(self._epoch), 1):
                if is_last:
                    self._on_end(count)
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
