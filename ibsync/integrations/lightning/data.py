"""Puts `IBSync.sampler` in the place of a loader's `DistributedSampler`."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities.data import _update_dataloader
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, DistributedSampler

from ibsync import Sampler
from ibsync.integrations.lightning.base import BaseStrategy, own_seed


def find_sampler(loader: object) -> Any:
    """Return the loader's `DistributedSampler`, unless it has none or one with its own rules."""
    if not isinstance(loader, DataLoader):
        return None
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return sampler if type(sampler) in (DistributedSampler, DistributedSamplerWrapper) else None


def make_sampler(strategy: BaseStrategy, static: Any, samples: int) -> Sampler:
    """Return a sampler of the job with the order that `static` asks for."""
    seed = _choose_seed(strategy, static)
    return strategy.running.sampler(samples, shuffle=static.shuffle, seed=seed)


def unshard(loader: Any, strategy: BaseStrategy) -> Any:
    """Return a loader of all the data, in an order that is the same in all processes."""
    if not (static := find_sampler(loader)):
        return loader
    is_wrapper = isinstance(static, DistributedSamplerWrapper)
    source = static.dataset._sampler if is_wrapper else static.dataset
    sampler = type(static)(source, 1, 0, static.shuffle, _choose_seed(strategy, static))
    seed_order(whole := _update_dataloader(loader, sampler), strategy)
    return whole


def seed_order(loader: object, strategy: BaseStrategy) -> None:
    """Have all ranks list the user's own sampler alike, though their generators drift apart."""
    if not isinstance(static := find_sampler(loader), DistributedSamplerWrapper):
        return
    wrapped: Any = static.dataset

    def reset() -> None:
        source, seed = wrapped._sampler, (strategy.seed + static.epoch) % 2**32
        if isinstance(generator := getattr(source, "generator", None), torch.Generator):
            source = copy.copy(source)
            source.generator = torch.Generator(generator.device).manual_seed(seed)
        with isolate_rng(include_cuda=False):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            wrapped._sampler_list = list(source)

    wrapped.reset = reset


def resolve(static: Any, places: Iterable[int], epoch: Callable[[], int]) -> Iterator[int]:
    """Turn places into indices. A wrapper's places are those in the user's own sampler."""
    if not isinstance(static, DistributedSamplerWrapper):
        yield from places
        return
    wrapped: Any = static.dataset
    for count, place in enumerate(places):
        if not count:  # No sooner, as reading a sampler's epoch skips those that are empty.
            static.set_epoch(epoch())
            wrapped.reset()
        yield wrapped[place]


class LeasedSampler:
    """A Trainer's sampler, which reads a batch ahead so that the last batch is known as it comes.

    With `samples` below the data set's size, each epoch is another random part of the set.
    """

    def __init__(self, loader: DataLoader[Any], sampler: Sampler, samples: int) -> None:
        self.shared, self.static, self._samples = sampler, find_sampler(loader), samples
        self._batch = batch_size_of(loader)
        self._drops_last = bool(getattr(loader.batch_sampler, "drop_last", False))
        self._on_end: Callable[[int], None] | None = None
        self._epoch = 0

    def find_epoch(self, epoch: int) -> int:
        """The epoch to go on with."""
        return max(epoch, self.shared.epoch)

    def begin(self, epoch: int, on_end: Callable[[int], None]) -> None:
        """Make the next pass that of an epoch. `on_end` is told its number of batches."""
        self.shared.set_epoch(epoch)
        self._epoch, self._on_end = epoch, on_end

    def __len__(self) -> int:
        return len(self.static)

    def __iter__(self) -> Iterator[int]:
        on_end, self._on_end = self._on_end, None
        if on_end is None:  # A callback looks at the data.
            yield from self.static
            return
        places: Iterator[int] = iter(self.shared)
        if self._samples < (size := len(self.static.dataset)) and self.static.shuffle:
            order = np.random.default_rng([self.static.seed, self._epoch]).permutation(size)
            places = map(order.item, places)
        indices = resolve(self.static, places, lambda: self._epoch)
        ahead = deque(itertools.islice(indices, self._batch))
        count = len(ahead)
        for index in indices:
            ahead.append(index)
            count += 1
            yield ahead.popleft()
        on_end(count // self._batch if self._drops_last else -(-count // self._batch))
        yield from ahead


def batch_size_of(loader: DataLoader[Any]) -> int:
    return getattr(loader.batch_sampler, "batch_size", 1)


def _choose_seed(strategy: BaseStrategy, static: Any) -> int:
    return strategy.seed if static.seed == own_seed() else int(static.seed)
