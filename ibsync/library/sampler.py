"""Gives each rank its share of a data set. Needs no torch."""

import operator
from collections.abc import Callable, Iterator, Sized

import numpy as np

from ibsync.errors import InputError


class Sampler:
    """This rank's indices for one epoch after another. `IBSync.sampler` makes it.

    Each pass over it is the next epoch, or the rest of one that was broken off or restored. All
    ranks shuffle alike, and those that the job has when a pass starts take turns at the indices.
    """

    def __init__(
        self,
        data: Sized | int,
        find_share: Callable[[], tuple[int, int]],
        *,
        shuffle: bool,
        seed: int,
        even: bool,
    ) -> None:
        try:
            self._count = len(data) if isinstance(data, Sized) else operator.index(data)
        except TypeError:
            raise InputError(
                f"A sampler needs a data set with a length, or a number, not a "
                f"{type(data).__name__}. Split a stream by sync.rank and sync.size."
            ) from None
        if self._count <= 0:
            raise InputError(f"The sampler was given {self._count} samples. It needs at least one.")
        _check_whole("seed", seed)
        self._find_share, self._shuffle, self._seed, self._even = find_share, shuffle, seed, even
        self._epoch = 0
        self._done = 0  # Of the epoch's indices, if all ranks have come as far as this one.

    @property
    def epoch(self) -> int:
        """The one that is under way, or comes next. The first is 0."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, as for `DistributedSampler`. It is optional."""
        _check_whole("epoch", epoch)
        if epoch != self._epoch:
            self._epoch, self._done = int(epoch), 0

    def __len__(self) -> int:
        """The size of this rank's share of a whole epoch."""
        return len(self._places(0))

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self._seed, self._epoch])
        order = random.permutation(self._count) if self._shuffle else range(self._count)
        places = self._places(self._done)
        for place in places[:-1]:
            self._done += places.step
            yield int(order[place % self._count])
        # The epoch ends with its last index, since a loop that counts never asks for one more.
        self._epoch, self._done = self._epoch + 1, 0
        if places:
            yield int(order[places[-1] % self._count])

    def _places(self, start: int) -> range:
        index, ranks = self._find_share()
        padding = (start - self._count) % ranks if self._even and start < self._count else 0
        return range(start + index, self._count + padding, ranks)

    def _save(self) -> dict[str, int]:
        return {"samples": self._count, "epoch": self._epoch, "done": self._done}

    def _restore(self, state: dict[str, int]) -> None:
        if state["samples"] != self._count:
            raise InputError(
                f"The state is of a sampler of {state['samples']} samples, but this one has "
                f"{self._count}. For other data, load it with its 'samplers' set to []."
            )
        self._epoch, self._done = state["epoch"], state["done"]


def _check_whole(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or value < 0:
        raise InputError(f"The {name} is {value!r}; it must be a whole number, 0 or more.")
