"""The training batches of a user's `DataLoader`, shared out by `IBSync.sampler`.

A loop must know its last batch, to end its accumulation there. The sampler counts each batch that
a `DataLoader` has yielded as used, so a feed looks ahead in the indices and not in the batches.
"""

import copy
import itertools
import random
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader

from ibsync import InputError, Sampler
from ibsync.integrations.huggingface.job import Job
from ibsync.integrations.streams import LookAhead, Progress, read_done, tell_epoch

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order"),
)
_SHUFFLING = data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler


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
        self._due = 0  # The samples of the epochs that this process has been through.

    def __len__(self) -> int:
        return -(-self._samples // (self._batch * self._job.processes))

    def open(self) -> None:
        """Make the sampler. All ranks must open their feeds in one order."""
        if self._sampler is not None:
            return
        shuffle = self.is_shuffled and self._is_plain
        self._sampler = self._job.running.sampler(self._samples, shuffle=shuffle, seed=self._seed)
        batches = BatchSampler(self._sampler, self._batch, self._drops_last)
        self._indices = LookAhead(batches, self._convert)
        self._loader = self._load(self._indices)

    def run(self, epoch: int, *, is_chosen: bool) -> Iterator[tuple[Any, bool]]:
        """Yield one pass's batches, each with whether it is the last."""
        assert self._sampler is not None
        if is_chosen:
            self._sampler.set_epoch(epoch)
        tell_epoch(self._given.dataset, epoch)
        self._order = None if self._is_plain else self._list(epoch)
        for count, batch in enumerate(self._loader, 1):
            yield batch, count == self._indices.total
        self._due = (epoch + 1) * self._samples

    def give_back(self, epoch: int) -> None:
        """The pass has had only its trial, and no step. Make the next that of its epoch."""
        assert self._sampler is not None
        self._sampler.set_epoch(epoch)
        self._due = 0

    def list_rest(self) -> DataLoader[Any]:
        """A loader of all but the first batches of this host's pass. It is collective."""
        seen = set(self._job.host.gather_lists([*itertools.chain(*self._indices.firsts)]))
        places = [each for each in range(self._samples) if each not in seen]
        dataset, batch = self._given.dataset, self._batch if self._makes_batches else None
        items = self._convert(places) if batch else [self._convert([each]) for each in places]
        if batch or self._given.batch_sampler is None:
            return DataLoader(data.Subset(dataset, items), batch, **self._options)
        return self._load(items)

    def progress(self, window: int) -> Progress:
        """`window` is the number of batches in a step."""
        epochs, rest = divmod(read_done(self._sampler), self._samples)
        batches, length = rest // (self._batch * self._job.processes), len(self)
        return Progress(
            epochs * -(-length // window) + batches // window, epochs + batches / length
        )

    @property
    def has_progress(self) -> bool:
        """Whether the job is known to have trained on any of it."""
        return read_done(self._sampler) > 0

    @property
    def done_in_epoch(self) -> int:
        """The job's batches of the epoch that it is in."""
        return -(-(read_done(self._sampler) % self._samples) // self._batch)

    @property
    def shortfall(self) -> int:
        """The batches that the job lacks of the last epoch that this process has been through."""
        done = read_done(self._sampler)
        return -(-(-done % self._samples) // self._batch) if done < self._due else 0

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

    @property
    def _options(self) -> dict[str, Any]:
        given = self._given
        return {name: getattr(given, name) for name in _LOADER_OPTIONS if hasattr(given, name)}

    def _load(self, batches: Any) -> DataLoader[Any]:
        if self._given.batch_sampler is None:
            return DataLoader(self._given.dataset, None, sampler=batches, **self._options)
        return DataLoader(self._given.dataset, batch_sampler=batches, **self._options)

    def _convert(self, places: list[int]) -> Any:
        order = self._order
        items = places if order is None else [order[each % len(order)] for each in places]
        return items if self._makes_batches else items[0]

    def _list(self, epoch: int) -> list[Any]:
        source, seed = copy.copy(self._source), (self._seed + epoch) % 2**32
        if isinstance(getattr(source, "generator", None), torch.Generator):
            source.generator = torch.Generator().manual_seed(seed)
        tell_epoch(source, epoch)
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
