"""`Sampler` and `Shards`, which give a rank its part of each epoch."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from ibsync.errors import InputError
from ibsync.library.data.cursor import EPOCH_LIMIT, Cursor, SamplerHost

_T = TypeVar("_T")


class Sampler:
    """This rank's indices for one epoch after another. `IBSync.sampler` makes it.

    Each pass over it is the next epoch, or the rest of one that was broken off or restored. Over
    all ranks each index comes once in an epoch, and counts once a step has followed its batch.
    """

    def __init__(self, cursor: Cursor, host: SamplerHost) -> None:
        self._cursor, self._host = cursor, host

    @property
    def epoch(self) -> int:
        """The one that is under way, or comes next. The first is 0."""
        self._host.skip_past_epochs()
        return self._cursor.loop_epoch

    @property
    def samples_done(self) -> int:
        """How many all ranks have trained on, in all epochs. Others' are known a moment late."""
        return self._cursor.job_total

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, as for `DistributedSampler`. It is optional."""
        check_whole("epoch", epoch, min(EPOCH_LIMIT, 2**62 // self._cursor.samples))
        self._cursor.set_epoch(int(epoch))

    def set_stream_epoch(self, epoch: int) -> None:
        """Name the epoch that the loop begins, if it numbers a stream's batches through all epochs.

        Calls such as `mean` then wait for no rank that has gone on to a later epoch.
        """
        check_whole("epoch", epoch, EPOCH_LIMIT)
        self._cursor.stream_epochs = int(epoch), int(epoch) + 1

    def __len__(self) -> int:
        """An equal share of an epoch among the ranks that started the job. It never changes."""
        return self._cursor.length

    def __iter__(self) -> Iterator[int]:
        return self._cursor.iterate()

    def __reduce__(self) -> str:
        raise InputError(
            "A sampler of IBSync cannot be saved, or sent to a DataLoader's workers. Give it as "
            "sampler=, or loop over shards outside the DataLoader. To save, use state_dict()."
        )


class Shards(Generic[_T]):
    """This rank's items for one epoch after another. `IBSync.shards` makes it."""

    def __init__(self, sampler: Sampler, items: Sequence[_T]) -> None:
        self._sampler, self._items = sampler, items

    @property
    def epoch(self) -> int:
        """The one that is under way, or comes next. The first is 0."""
        return self._sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[_T]:
        return (self._items[index] for index in self._sampler)


def check_whole(name: str, value: object, limit: int) -> None:
    if not isinstance(value, int | np.integer) or not 0 <= value < limit:
        raise InputError(f"The {name} is {value!r}; it must be a whole number, 0 to {limit - 1}.")
