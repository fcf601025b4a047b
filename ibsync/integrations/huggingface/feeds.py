"""The training batches of a user's `DataLoader`, shared out by `IBSync.sampler`.

A loop must know its last batch, to end its accumulation there. The sampler counts each batch that
a `DataLoader` has yielded as used, so these feeds look ahead in the indices and not in the batches.
"""

import copy
import itertools
import logging
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader

from ibsync import InputError, Sampler
from ibsync.integrations.huggingface.job import Job

log = logging.getLogger("ibsync")

_STREAM_BATCHES = 1 << 40  # More than any job takes.
_KEPT_BATCHES = 128  # Of other ranks, in case they are dealt out again.
_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order"),
)
_SHUFFLING = data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler


class Progress(NamedTuple):
    """Where DDP would be after the samples that the job has done."""

    steps: int
    epochs: float


class _LookAhead:
    """A batch sampler that has always taken the batch after the one that it yields."""

    def __init__(self, batches: BatchSampler, convert: Callable[[list[int]], Any]) -> None:
        self.following: list[int] | None = None
        self.total: int | None = None  # Of this pass, once its last batch has been taken.
        self._batches, self._convert = batches, convert

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        self.total, batches = None, iter(self._batches)
        current, count = next(batches, None), 1
        while current is not None:
            self.following = following = next(batches, None)
            self.total = count if following is None else None
            yield self._convert(current)
            current, count = following, count + 1


class IndexedFeed:
    """Feeds a data set that has indices.

    A sampler other than the plain ones is listed with the same seed on all ranks, and the places
    in that list are shared out.
    """

    def __init__(self, loader: DataLoader[Any], job: Job, seed: int) -> None:
        self._given, self._job, self._seed = loader, job, seed
        batcher: Any = loader.batch_sampler
        self._makes_batches = type(batcher) is BatchSampler
        source: Any = loader.sampler if batcher is None else batcher
        self._batch: int = source.batch_size if self._makes_batches else 1
        source = source.sampler if self._makes_batches else source
        if isinstance(source, data.DistributedSampler):
            kind = data.RandomSampler if source.shuffle else data.SequentialSampler
            source = kind(source.dataset)  # type: ignore[arg-type]
        self._source = source
        self._drops_last = self._makes_batches and batcher.drop_last
        self.is_shuffled = isinstance(getattr(source, "sampler", source), _SHUFFLING)
        self._sampler: Sampler | None = None
        self._order: list[Any] | None = None

    def __len__(self) -> int:
        return -(-self._samples // (self._batch * self._job.processes))

    def open(self) -> None:
        """Make the sampler. All ranks must open their feeds in one order."""
        if self._sampler is not None:
            return
        shuffle = self.is_shuffled and self._is_plain
        self._sampler = self._job.running.sampler(self._samples, shuffle=shuffle, seed=self._seed)
        batches = BatchSampler(self._sampler, self._batch, self._drops_last)
        self._indices = _LookAhead(batches, self._convert)
        given = self._given
        options = {name: getattr(given, name) for name in _LOADER_OPTIONS if hasattr(given, name)}
        if given.batch_sampler is None:
            options |= {"sampler": self._indices, "batch_size": None}
        else:
            options["batch_sampler"] = self._indices
        self._loader = DataLoader(given.dataset, **options)

    def run(self, epoch: int, *, is_chosen: bool) -> Iterator[tuple[Any, bool]]:
        """Yield one pass's batches, each with whether it is the last."""
        assert self._sampler is not None
        if is_chosen:
            self._sampler.set_epoch(epoch)
        _set_epoch(self._given.dataset, epoch)
        self._order = None if self._is_plain else self._list(epoch)
        for count, batch in enumerate(self._loader, 1):
            yield batch, count == self._indices.total

    def progress(self, window: int) -> Progress:
        """`window` is the number of batches in a step."""
        epochs, rest = divmod(_read_done(self._sampler), self._samples)
        batches, length = rest // (self._batch * self._job.processes), len(self)
        return Progress(
            epochs * -(-length // window) + batches // window, epochs + batches / length
        )

    @property
    def _samples(self) -> int:
        if not isinstance(self._source, Sized):
            raise InputError(
                f"The DataLoader's {type(self._source).__name__} has no length, so its samples "
                "cannot be shared out. Give it a __len__, or use an IterableDataset."
            )
        count = len(self._source)
        return count - count % (self._batch * self._job.processes) if self._drops_last else count

    @property
    def _is_plain(self) -> bool:
        """Whether an epoch has each index below `_samples` once."""
        source = self._source
        is_permuted = type(source) is data.RandomSampler and not source.replacement
        is_whole = is_permuted or type(source) is data.SequentialSampler
        return is_whole and self._samples == len(source.data_source)

    def _convert(self, places: list[int]) -> Any:
        order = self._order
        items = places if order is None else [order[each % len(order)] for each in places]
        return items if self._makes_batches else items[0]

    def _list(self, epoch: int) -> list[Any]:
        source, seed = copy.copy(self._source), (self._seed + epoch) % 2**32
        if isinstance(getattr(source, "generator", None), torch.Generator):
            source.generator = torch.Generator().manual_seed(seed)
        _set_epoch(source, epoch)
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            return list(source)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])


class StreamFeed:
    """Feeds an `IterableDataset`. Each process reads all of it, and keeps the batches it is leased.

    The batches are numbered through all epochs, since the stream's length is not known at first.
    """

    is_shuffled = False

    def __init__(self, loader: DataLoader[Any], job: Job, name: str) -> None:
        self._given, self._job, self._name = loader, job, name
        self._sampler: Sampler | None = None
        self._starts = [0]  # The number of each epoch's first batch, as far as is known.
        self._stream: Iterator[Any] | None = None
        self._epoch = self._next = 0  # Of the stream's next batch.
        self._kept: dict[int, Any] = {}
        self._held: tuple[int, Any] | None = None  # This process's next batch, and its number.
        self._numbers: Iterator[int] | None = None

    def __len__(self) -> int:
        return -(-len(self._given) // self._job.processes)

    def open(self) -> None:
        if self._sampler is None:
            self._sampler = self._job.running.sampler(_STREAM_BATCHES, shuffle=False)
            self._starts = list(self._job.notes.get(self._name, [0]))

    def run(self, epoch: int, *, is_chosen: bool) -> Iterator[tuple[Any, bool]]:
        assert self._sampler is not None
        if self._numbers is None:
            self._indices = _LookAhead(BatchSampler(self._sampler, 1, False), lambda each: each[0])
            numbers = range(_STREAM_BATCHES)
            options: Any = {"sampler": self._indices, "generator": torch.Generator()}
            self._numbers = iter(DataLoader(numbers, None, **options))  # type: ignore[arg-type]
            self._is_taken = True
            self._hold(next(self._numbers, None))
        is_over = self._is_over(epoch)
        while not is_over:
            assert self._held
            batch = self._held[1]
            if not self._is_taken:
                next(self._numbers)
            self._is_taken, following = False, self._indices.following
            self._hold(following[0] if following else None)
            is_over = self._is_over(epoch)
            yield batch, is_over

    def progress(self, window: int) -> Progress:
        done, each_step = _read_done(self._sampler), window * self._job.processes
        starts = self._starts[: bisect_right(self._starts, done)]
        steps = sum(-((start - end) // each_step) for start, end in itertools.pairwise(starts))
        rest, known = done - starts[-1], self._starts[1:2]
        fraction = min(1.0, rest / known[0]) if known else 0.0
        return Progress(steps + rest // each_step, len(starts) - 1 + fraction)

    def _is_over(self, epoch: int) -> bool:
        """Processes that step together end an epoch together, and keep their batch for the next."""
        job, held = self._job, self._held
        is_over = job.host.max(held is None or bisect_right(self._starts, held[0]) > epoch + 1)
        if job.in_lockstep:
            return job.running.mean(float(is_over), key=self._name) > 0
        return bool(is_over)

    def _hold(self, number: int | None) -> None:
        if number is None:
            self._held = None
            return
        if number not in self._kept and (self._stream is None or number < self._next):
            self._open_stream(bisect_right(self._starts, number) - 1)
        while number not in self._kept:
            self._read()
        self._held = number, self._kept.pop(number)

    def _open_stream(self, epoch: int) -> None:
        if self._stream is not None and epoch <= self._epoch:
            log.info("Reading the stream again from its start, for a batch that another rank left")
        _set_epoch(self._given.dataset, epoch)
        self._stream, self._epoch, self._next = iter(self._given), epoch, self._starts[epoch]

    def _read(self) -> None:
        assert self._stream is not None
        for batch in itertools.islice(self._stream, 1):
            self._kept[self._next] = batch
            self._next += 1
            if len(self._kept) > _KEPT_BATCHES:
                del self._kept[next(iter(self._kept))]
            return
        if self._next == self._starts[self._epoch]:
            raise InputError(
                f"The training stream has no batch in epoch {self._epoch}. Its __iter__ must "
                "begin again at each call."
            )
        self._starts[self._epoch + 1 : self._epoch + 2] = [self._next]
        self._job.notes[self._name] = list(self._starts)
        self._open_stream(self._epoch + 1)


def _read_done(sampler: Sampler | None) -> int:
    return 0 if sampler is None else sampler.samples_done


def _set_epoch(holder: Any, epoch: int) -> None:
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)
