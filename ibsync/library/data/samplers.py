"""All the samplers of one rank, and their places as they are saved and sent."""

import logging
import math
import operator
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from ibsync.errors import InputError
from ibsync.library.coordination.leases import LedgerKey
from ibsync.library.data.cursor import Cursor, SamplerHost
from ibsync.library.data.plan import PlannedShare
from ibsync.library.data.sampler import check_whole
from ibsync.library.data.shares import Share

log = logging.getLogger("ibsync")

Place = Mapping[str, Any]  # From `Cursor.save`.
_Key = tuple[int, int]  # A sampler's size, and its number among those of that size.


class SamplerSet:
    """A rank's cursors, in the order of their making.

    `make_share` is given a ledger's key, the order in words, and whether it is of shards.
    """

    def __init__(
        self, host: SamplerHost, make_share: Callable[[LedgerKey, str, bool], Share]
    ) -> None:
        self.cursors: list[Cursor] = []
        self._host, self._make_share = host, make_share
        self._unused: dict[_Key, Place] = {}  # For samplers yet to be made.
        self._must_fit = self._skips = False
        self._reports: tuple[Mapping[int, Any], bool] | None = None

    @property
    def training(self) -> Cursor | None:
        """The cursor of the training data. A loop may make a new one for each epoch."""
        if not (trained_on := [each for each in self.cursors if each.is_trained_on]):
            return self.cursors[0] if self.cursors else None
        samples = max(trained_on, key=lambda each: (each.steps, each.samples)).samples
        return next(each for each in reversed(trained_on) if each.samples == samples)

    @property
    def in_use(self) -> Cursor | None:
        """The newest cursor whose loop the caller is inside."""
        return next((each for each in reversed(self.cursors) if each.in_pass), None)

    @property
    def is_behind(self) -> bool:
        """Whether the loop is in an epoch that was over when this rank took the job's place."""
        cursor = self.training
        return cursor is not None and cursor.last_epoch in range(cursor.first_epoch)

    def position(self, *, counts_present: bool) -> int:
        """How far the loop has come, in passes over its training data. Safe on any thread."""
        samples = training.samples if (training := self.training) else 0
        alike = (each for each in self.cursors if each.samples == samples)
        return max((each.position(counts_present=counts_present) for each in alike), default=0)

    def add(self, data: Sized | int, shuffle: bool, seed: int, *, are_shards: bool) -> Cursor:
        try:
            count = len(data) if isinstance(data, Sized) else operator.index(data)
        except TypeError:
            raise InputError(
                f"A sampler needs a data set with a length, or a number, not a "
                f"{type(data).__name__}. For a stream, give sync.shards() the list of its parts."
            ) from None
        if count <= 0:
            raise InputError(f"The sampler was given {count} samples. It needs at least one.")
        check_whole("seed", seed, 2**128)
        key = count, sum(each.samples == count for each in self.cursors)
        if self._must_fit and self._unused and key not in self._unused:
            raise _misfit(next(iter(self._unused))[0], count)
        order = f"seed={seed}" if shuffle else "shuffle=False"
        cursor = Cursor(
            key,
            int(seed) if shuffle else None,
            self._host,
            lambda ledger: self._make_share(ledger, order, are_shards),
            are_shards=are_shards,
        )
        if place := self._unused.pop(key, None):
            cursor.restore(place)
            if self._reports:
                _replan(cursor, *self._reports)
        if self._skips:
            cursor.skip_past_epochs()
        self.cursors.append(cursor)
        return cursor

    def skip_past_epochs(self) -> None:
        self._skips = True
        for each in self.cursors:
            each.skip_past_epochs()

    def save(self, steps: float = math.inf) -> list[Place]:
        return [*(each.save(steps) for each in self.cursors), *self._unused.values()]

    def restore(self, places: Sequence[Place], *, must_fit: bool) -> None:
        """Take the job's places. Loops that count epochs from 0 get empty passes up to there."""
        self._unused, self._must_fit, self._reports = _by_key(places), must_fit, None
        for each in self.cursors:
            if place := self._unused.pop(each.key, None):
                each.restore(place)

    def roll_back(self, places: Sequence[Place]) -> None:
        """Go to a checkpoint's places at once."""
        unused = _by_key(places)
        for cursor, place in zip(self.cursors, places, strict=False):
            if cursor.key not in unused:
                raise _misfit(place["samples"], cursor.samples)
        for each in self.cursors:
            if each.key in unused:
                each.roll_back(unused.pop(each.key))
        self._unused = {key: {**place, "restarts": 0} for key, place in unused.items()}
        self._must_fit = self._skips = True

    def report(self) -> dict[str, Any]:
        """In sync mode, what this rank's loaders have fetched."""
        return {
            str(each.key): each.share.report()
            for each in self.cursors
            if isinstance(each.share, PlannedShare) and each.is_fetching
        }

    def take_reports(self, reports: Mapping[int, Mapping[str, Any]], *, stopped: bool) -> None:
        self._reports = reports, stopped
        for each in self.cursors:
            _replan(each, reports, stopped)

    def log_shortfall(self) -> None:
        """Say how many samples the job's finished epochs still lack."""
        sized = (each for each in self.cursors if not each.stream_epochs)
        whole = [each for each in sized if each.is_trained_on and each.epoch > each.last_epoch]
        if missing := sum(each.share.known().shortfall() for each in whole):
            usual = self._host.world_size * max(each.consumer.batch for each in whole)
            log.log(
                logging.INFO if missing < usual else logging.WARNING,
                "The job has ended %d samples short of its epochs. That comes of drop_last, of a "
                "rank that died at the very end, or of a scheduler without sync.follow()",
                missing,
            )


def _replan(cursor: Cursor, reports: Mapping[int, Mapping[str, Any]], stopped: bool) -> None:
    if isinstance(cursor.share, PlannedShare):
        own = {rank: each.get(str(cursor.key)) for rank, each in reports.items()}
        cursor.share.replan(own, stopped=stopped)


def _by_key(places: Sequence[Place]) -> dict[_Key, Place]:
    counts: dict[int, int] = {}
    keyed = {}
    for each in places:
        counts[each["samples"]] = ordinal = counts.get(each["samples"], -1) + 1
        keyed[each["samples"], ordinal] = each
    return keyed


def _misfit(saved: int, own: int) -> InputError:
    return InputError(
        f"The state is of a sampler of {saved} samples, but this one has {own}. For other data, "
        "load it with its 'samplers' set to []."
    )
