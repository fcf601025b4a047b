"""Shares out the batches of an `IterableDataset`, for all frameworks."""

import contextlib
import copy
import itertools
import logging
import random
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from ibsync import IBSync, InputError, Sampler

log = logging.getLogger("ibsync")

TRIAL_BATCHES = 2  # Of a pass, after which a loop that has not trained is taken to validate.
_STREAM_BATCHES = 1 << 40  # More than any job takes.
_KEPT_BATCHES = 128  # Of other ranks, in case they are dealt out again.
_FIRST_STEP_S, _POLL_S = 3.0, 0.01  # For another host's first step, after an empty trial.


class Notes(dict[str, Any]):
    """Plain values that go into checkpoints and to the ranks that join."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.update(state)


class StreamJob(Protocol):
    """What a stream needs of its job."""

    notes: Notes
    seed: int  # Of the data's order. It is the same in all processes.

    @property
    def running(self) -> IBSync: ...

    @property
    def processes(self) -> int: ...

    def is_true_for_any(self, flag: bool, key: str) -> bool:
        """Whether it is in any of the processes that take each step together with this one."""


class Progress(NamedTuple):
    """Where DDP would be after the samples that the job has done."""

    steps: int
    epochs: float


class LookAhead:
    """A batch sampler that has always taken the batch after the one that it yields."""

    def __init__(self, batches: BatchSampler, convert: Callable[[list[int]], Any]) -> None:
        self.firsts: list[list[int]] = []  # The batches of this pass's trial.
        self.following: list[int] | None = None
        self.total: int | None = None  # Of this pass, once its last batch has been taken.
        self._batches, self._convert = batches, convert

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        self.total, batches = None, iter(self._batches)
        current, count = next(batches, None), 1
        self.firsts = []
        while current is not None:
            if count <= TRIAL_BATCHES:
                self.firsts.append(current)
            self.following = following = next(batches, None)
            self.total = count if following is None else None
            yield self._convert(current)
            current, count = following, count + 1


class PrivateGenerators:
    """Seeded states of the global generators of `random`, NumPy and torch's CPU."""

    def __init__(self, *seeds: int) -> None:
        words = np.random.SeedSequence([each % 2**64 for each in seeds]).generate_state(3).tolist()
        self._python = random.Random(words[0]).getstate()
        self._numpy = np.random.MT19937(words[1])
        self._torch = torch.Generator().manual_seed(words[2]).get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the block draw from these states, and leave the caller's as they were."""
        numpy: Any = np.random
        python_state, torch_state = random.getstate(), torch.get_rng_state()
        bits, numpy_state = numpy.get_bit_generator(), numpy.get_state(legacy=False)
        random.setstate(self._python)
        numpy.set_bit_generator(self._numpy)  # Far quicker than `set_state`.
        torch.set_rng_state(self._torch)
        try:
            yield
        finally:
            self._python, self._torch = random.getstate(), torch.get_rng_state()
            random.setstate(python_state)
            numpy.set_bit_generator(bits)
            if numpy_state["has_gauss"]:  # A change of the bit generator drops that spare value.
                numpy.set_state(numpy_state)
            torch.set_rng_state(torch_state)


class StreamFeed:
    """Feeds an `IterableDataset`. Each process reads all of it, and keeps the batches it is leased.

    The batches are numbered through all epochs, since the stream's length is not known at first.
    `number` tells it from the job's other streams, in whatever order a rank opens them.
    """

    is_shuffled = False

    def __init__(self, loader: Any, job: StreamJob, name: str, number: int = 0) -> None:
        self.given, self._job, self._name = loader, job, name
        self._number = number
        self._size = _STREAM_BATCHES + number  # The job knows a sampler by that.
        self._due = 0  # The batches of the epochs that this process has been through.
        self.limit: int | None = None  # Of an epoch's batches.
        self.firsts: list[int] = []  # The places in their epoch of the last trial's batches.
        self.is_early = False  # The last batch is of a later epoch, and fills this one's last step.
        self._trial_epoch = 0
        self.first_epoch = 0  # Those before were over when this process took the job's place.
        self._dry_epoch: int | None = None  # The stream had no batch in it.
        self._sampler: Sampler | None = None
        self._starts = [0]  # The number of each epoch's first batch, as far as is known.
        self._stream: Iterator[Any] | None = None
        self._epoch = self._next = 0  # Of the stream's next batch.
        self._kept: dict[int, Any] = {}
        self._held: tuple[int, Any] | None = None  # This process's next batch, and its number.
        self._numbers: Iterator[int] | None = None
        self._is_taken = False  # From `_numbers`: the held batch's number.

    def __len__(self) -> int:
        return -(-len(self.given) // self._job.processes)

    def open(self, epoch: int = 0) -> None:
        """A job that has no place in the stream begins with `epoch`."""
        if self._sampler is None:
            self._sampler = self._job.running.sampler(self._size, shuffle=False)
            self._starts = list(self._job.notes.get(self._name, [0] * (epoch + 1)))
            self.first_epoch = bisect_right(self._starts, self._sampler.samples_done) - 1

    def run(self, epoch: int, *, is_chosen: bool = True) -> Iterator[tuple[Any, bool]]:
        assert self._sampler is not None
        self._sampler.set_stream_epoch(epoch)
        if epoch < self.first_epoch:
            return
        self._begin()
        if self._dry_epoch is not None and epoch >= self._dry_epoch:
            raise InputError(
                f"The training stream has no batch in epoch {self._dry_epoch}. Its __iter__ must "
                "begin again at each call."
            )
        is_over, self.firsts, self._trial_epoch = self._note_if_over(epoch), [], epoch
        while not is_over:
            assert self._held and self._numbers
            number, batch = self._held
            self.is_early = bisect_right(self._starts, number) > epoch + 1
            if len(self.firsts) < TRIAL_BATCHES:
                self.firsts.append(number - self._starts[bisect_right(self._starts, number) - 1])
            if not self._is_taken:
                next(self._numbers)
            self._is_taken, following = False, self._indices.following
            self._hold(following[0] if following else None)
            is_over = self._note_if_over(epoch)
            yield batch, is_over

    def read(self, epoch: int | None = None) -> Iterator[Any]:
        """Yield all the batches of an epoch, or of a validation, alike in all processes.

        The ranks' own generators drift apart with their steps, so the stream gets private ones.
        """
        generators = PrivateGenerators(self._job.seed, self._number, -1 if epoch is None else epoch)
        with generators.in_use():
            if epoch is not None:
                tell_epoch(self.given.dataset, epoch)
            batches = itertools.islice(with_fresh_workers(self.given), self.limit)
        while True:
            with generators.in_use():
                taken = list(itertools.islice(batches, 1))
            if not taken:
                return
            yield taken.pop()

    def read_rest(self, places: Collection[int]) -> Iterator[Any]:
        """Yield the batches of the last trial's epoch, without those at `places`."""
        batches = enumerate(self.read(self._trial_epoch))
        return (batch for place, batch in batches if place not in places)

    def find_epoch(self, epoch: int) -> int:
        """Lease a batch, and return the first epoch from this one on in which there is one."""
        self._begin()
        while self._is_over(epoch) and not self._job.is_true_for_any(not self._held, self._name):
            epoch += 1
        return epoch

    def pause(self) -> None:
        """End the sampler's pass. What no step has followed is dealt out again."""
        if self._held:
            self._kept[self._held[0]] = self._held[1]
        self._held = self._numbers = None

    def give_back(self) -> None:
        """The pass has had only its trial, and no step."""
        assert self._sampler is not None
        self.pause()
        self._sampler.set_epoch(0)
        self._due = 0

    @property
    def has_progress(self) -> bool:
        """Whether the job is known to have trained on any of it."""
        return read_done(self._sampler) > 0

    @property
    def done_in_epoch(self) -> int:
        """The job's batches of the epoch that it is in."""
        done = read_done(self._sampler)
        return done - self._starts[bisect_right(self._starts, done) - 1]

    @property
    def shortfall(self) -> int:
        """The batches that the job lacks of the epochs that this process has been through."""
        return max(0, self._due - read_done(self._sampler))

    def progress(self, window: int) -> Progress:
        done, each_step = read_done(self._sampler), window * self._job.processes
        starts = self._starts[: bisect_right(self._starts, done)]
        steps = sum(-((start - end) // each_step) for start, end in itertools.pairwise(starts))
        rest, known = done - starts[-1], self._starts[1:2]
        fraction = min(1.0, rest / known[0]) if known else 0.0
        return Progress(steps + rest // each_step, len(starts) - 1 + fraction)

    def _begin(self) -> None:
        assert self._sampler is not None
        if self._numbers is None:
            self._indices = LookAhead(BatchSampler(self._sampler, 1, False), lambda each: each[0])
            numbers = range(self._size)
            options: Any = {"sampler": self._indices, "generator": torch.Generator()}
            self._numbers = iter(DataLoader(numbers, None, **options))  # type: ignore[arg-type]
            self._is_taken = True
            self._hold(next(self._numbers, None))

    def _note_if_over(self, epoch: int) -> bool:
        if (is_over := self._is_over(epoch)) and self._held:
            self._due = self._starts[: epoch + 2][-1]
        return is_over

    def _is_over(self, epoch: int) -> bool:
        """Processes that step together fill an epoch's last step with batches of the next."""
        held, name, for_any = self._held, self._name, self._job.is_true_for_any
        is_over = held is None or bisect_right(self._starts, held[0]) > epoch + 1
        return for_any(is_over, name) and (
            for_any(held is None, f"the end of {name}")
            or not for_any(not is_over, f"the rest of {name}")
        )

    def _hold(self, number: int | None) -> None:
        if number is None:
            self._held = None
            return
        if number not in self._kept and (self._stream is None or number < self._next):
            self._open_stream(bisect_right(self._starts, number) - 1)
        while number not in self._kept and self._epoch != self._dry_epoch:
            self._read()
        self._held = (number, self._kept.pop(number)) if number in self._kept else None

    def _open_stream(self, epoch: int) -> None:
        if self._stream is not None and epoch <= self._epoch:
            log.info("Reading the stream again from its start, for a batch that another rank left")
        self._stream = self.read(epoch)
        self._epoch, self._next = epoch, self._starts[epoch]

    def _read(self) -> None:
        assert self._stream is not None
        for batch in itertools.islice(self._stream, 1):
            self._kept[self._next] = batch
            self._next += 1
            if len(self._kept) > _KEPT_BATCHES:
                del self._kept[next(iter(self._kept))]
            return
        if self._next == self._starts[self._epoch]:
            self._dry_epoch = self._epoch
            return
        self._starts[self._epoch + 1 : self._epoch + 2] = [self._next]
        self._job.notes[self._name] = list(self._starts)
        self._open_stream(self._epoch + 1)


def await_progress(job: StreamJob, has_progress: Callable[[], bool]) -> bool:
    """Whether the hosts that have left this one no batch train on theirs. Only for async mode.

    All of a host's processes make the call.
    """
    deadline = time.monotonic() + _FIRST_STEP_S
    while not job.is_true_for_any(has_progress() or job.running.stopped, "the job's progress"):
        if job.is_true_for_any(time.monotonic() > deadline, "the wait for progress"):
            return False
        time.sleep(_POLL_S)
        if job.processes > job.running.size:  # A host hears of progress only in such calls.
            job.running.flush()
    return True


def with_fresh_workers(loader: Any) -> Any:
    """Return the loader with workers that each pass starts, and seeds from torch's generator.

    Persistent workers, and a `generator` of the loader's, would carry earlier passes' draws.
    """
    if isinstance(loader, DataLoader) and (loader.persistent_workers or loader.generator):
        loader = copy.copy(loader)
        vars(loader).update(persistent_workers=False, generator=None)
    return loader


def log_shortfall(batches: int) -> None:
    """For a job that has closed after its last epoch."""
    if batches:
        log.warning(
            "The job has ended %d batches short of its epochs. That comes of a rank that died or "
            "left its loop at the very end",
            batches,
        )


def read_done(sampler: Sampler | None) -> int:
    return 0 if sampler is None else sampler.samples_done


def tell_epoch(holder: Any, epoch: int) -> None:
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)
