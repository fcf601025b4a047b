"""The `DataLoader` that `IBSyncAccelerator.prepare` returns."""

import contextlib
import itertools
import logging
import sys
import traceback
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from accelerate.data_loader import prepare_data_loader
from accelerate.state import GradientState
from accelerate.utils import DataLoaderConfiguration, recursively_apply, send_to_device
from torch import device as Device
from torch.utils.data import DataLoader, IterableDataset

from ibsync import InputError
from ibsync.integrations.huggingface.feeds import IndexedFeed
from ibsync.integrations.huggingface.job import Job
from ibsync.integrations.streams import TRIAL_BATCHES, StreamFeed, await_progress

log = logging.getLogger("ibsync")

_MAX_STOPPED_PASSES = 100_000
# Keys of the job's notes.
_TRAINED = "loops that train"  # Pairs of a loader's number and a loop's.
_UNTRAINED = "loops that do not train"


class Loops:
    """What one accelerator's loaders know of the script's loops over them.

    `mode` returns None where no training is possible, or else whether a model is in training mode.
    """

    def __init__(
        self, job: Job, start: Callable[[], object], mode: Callable[[], bool | None]
    ) -> None:
        self.job, self.start, self.mode = job, start, mode
        self.loaders: list[SharedLoader] = []
        self.is_validating = False  # From a validation batch until the next training batch.
        self.open_trials = 0  # Passes that validate, unless the loop turns out to train.
        self.is_repeat = False  # In a stream's validation: this process's batch only fills a row.
        self._backwards = 0

    @property
    def training(self) -> "SharedLoader | None":
        """The loader by which the job's progress is counted."""
        return next((each for each in self.loaders if each.is_trained_on), None)

    @property
    def in_training_pass(self) -> bool:
        return any(each.open_passes for each in self.loaders)

    @property
    def is_between_epochs(self) -> bool:
        """Whether the last training pass has run out. This host may have had no batch in any."""
        loaders = self.loaders if self.training is None else [self.training]
        return any(each.end_of_dataloader and not each.broken_at for each in loaders)

    def count_training(self) -> float:
        """A number that rises when this process trains."""
        return self._backwards + self.job.running.stats()["steps"]

    def forget(self, loader: "SharedLoader") -> None:
        self.loaders = [each for each in self.loaders if each is not loader]

    def note_backward(self) -> None:
        self._backwards += 1
        may_train = self.in_training_pass or self.open_trials
        if self.is_validating and not may_train and self.job.processes > 1:
            raise InputError(
                "backward() has followed a batch of a DataLoader that was taken for validation, so "
                "all hosts would train on the same batches. Call model.train() before the loop, or "
                "prepare it with accelerator.prepare_data_loader(loader, training=True)."
            )
        for each in self.loaders:
            each.note_backward()


class SharedLoader(DataLoader[Any]):
    """Yields this process's share of the job's batches to train on, or of its host's to validate.

    `training` says which. If that is None, each pass is judged by the loader and the models.
    """

    remainder = -1  # For Accelerate's `GradientState`, as is `end_of_dataloader`.

    def __init__(
        self,
        given: DataLoader[Any],
        loops: Loops,
        config: DataLoaderConfiguration,
        device: Device | None,
        training: bool | None,
    ) -> None:
        self._given, self._loops, self._config, self._device = given, loops, config, device
        self.training, self.is_trained_on, self.end_of_dataloader = training, False, False
        self.epoch = self.open_passes = 0
        self.batches = self.earlier_batches = 0  # With a backward(): all, and before this pass.
        self.broken_at: int | None = None  # `batches`, when the loop began to break off each pass.
        self._covered = 0  # A pass goes on until the epochs below this are over.
        self._fetched = 0  # In this pass, since the last backward().
        self._expects_training_mode = False
        self._is_epoch_chosen, self._stopped_passes = True, 0
        self._was_training: bool | None = None
        self._training_loops: set[int] = set()  # As `_name_loop` gives them.
        self._was_tried = False  # The last pass was on trial, and had all the batches.
        self._left: list[Any] | None = None  # This host's last batches of the epoch, after a trial.
        self._wholes: dict[int, Any] = {}  # By the size of the host.
        self._number = number = len(loops.loaders)
        self.feed: IndexedFeed | StreamFeed
        if isinstance(given.dataset, IterableDataset):
            self.feed = StreamFeed(given, loops.job, f"stream {number}", number)
        else:
            self.feed = IndexedFeed(given, loops.job, loops.job.seed)
        if training is not False:
            loops.loaders.append(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._given, name)

    def __len__(self) -> int:
        is_training = self._was_training if self.training is None else self.training
        if self.training is None and self._expects_training_mode and self._loops.mode():
            is_training = not self._was_tried
        if is_training is None:
            shuffled = [each for each in self._loops.loaders if each.feed.is_shuffled]
            is_training = any(each is self for each in shuffled or self._loops.loaders[:1])
        if is_training:
            return len(self.feed)
        is_stream = isinstance(self.feed, StreamFeed)
        return -(-len(self._given) // self._loops.job.host.size) if is_stream else len(self._whole)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._was_training = self._is_training()
        if not self._was_training:
            return self._validate(self._whole)
        loop = _name_loop()
        return self._train() if self.training or loop in self._training_loops else self._try(loop)

    def set_epoch(self, epoch: int) -> None:
        if epoch + 1 != self._covered:  # Or else the script only names the pass that is aligned.
            self.epoch, self._is_epoch_chosen, self._covered = epoch, True, 0

    def align(self, epoch: int, job_epoch: int) -> None:
        """Make the next pass end with the epoch that a resumed script takes it for.

        It covers the job's epochs up to that one. If the job is past it, the pass is empty.
        """
        self.epoch, self._is_epoch_chosen = min(job_epoch, epoch), True
        self._covered = epoch + 1 if self.epoch < epoch else 0

    def note_backward(self) -> None:
        self.is_trained_on |= self.open_passes > 0
        self.batches, self._fetched = self.batches + self._fetched, 0
        if self._was_training is False and self._loops.is_validating and not self._was_tried:
            self._expects_training_mode = False  # The script sets the mode inside its loop.

    @property
    def total_batch_size(self) -> int:
        return (self._given.batch_size or 1) * self._loops.job.processes

    @property
    def _whole(self) -> Any:
        """The host's processes share all the batches, as Accelerate's own would."""
        host = self._loops.job.host
        if isinstance(self.feed, StreamFeed):
            return self._deal_stream(self.feed.read() if host.size > 1 else self._given)
        if host.size not in self._wholes:  # It falls to 1 at the end of the training.
            self._wholes[host.size] = self._prepare(self._given)
        return self._wholes[host.size]

    def _prepare(self, loader: DataLoader[Any]) -> Any:
        host = self._loops.job.host
        return prepare_data_loader(
            loader,
            self._device,
            host.size,
            host.rank,
            put_on_device=self._device is not None,
            dispatch_batches=False,
            even_batches=self._config.even_batches,
            use_seedable_sampler=host.size > 1,
            data_seed=self._config.data_seed or 0,
            non_blocking=self._config.non_blocking,
        )

    def _deal_stream(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The host's processes take turns at batches of one size, so that they can gather."""
        loops, host = self._loops, self._loops.job.host
        try:
            for _, alike in itertools.groupby(batches, _count_rows):
                while row := list(itertools.islice(alike, host.size)):
                    loops.is_repeat = host.rank >= len(row)
                    yield self._place(row[host.rank % len(row)])
        finally:
            loops.is_repeat = False

    def _place(self, batch: Any) -> Any:
        if self._device is None:
            return batch
        return send_to_device(batch, self._device, self._config.non_blocking)

    def _is_training(self) -> bool:
        if self.training is not None:
            return self.training
        if (in_training_mode := self._loops.mode()) is None:
            return False
        if self._expects_training_mode and not in_training_mode:
            return False
        if self.is_trained_on:
            return True
        if self._loops.training is not None:
            return in_training_mode and self.feed.is_shuffled
        return in_training_mode or self.feed.is_shuffled

    def _validate(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        for batch in batches:
            self._loops.is_validating = True
            yield batch

    def _try(self, loop: int) -> Iterator[Any]:
        """A pass by a loop that is not known to train. If it trains on none of its first batches,
        it gets all the others, and the epoch is left to the next pass."""
        loops, notes = self._loops, self._loops.job.notes
        loops.start()
        before, whole = loops.count_training(), self._whole
        is_nested = self.is_trained_on and self.open_passes > 0
        if not (is_nested or self._is_known_to_validate(loop) or loops.job.running.stopped):
            place, was_left = (self.epoch, self.end_of_dataloader), self._left is not None
            with contextlib.closing(self._train()) as batches:
                first: list[Any] = []
                for batch in batches:
                    loops.is_validating = bool(first)
                    first.append(batch)
                    loops.is_repeat = isinstance(self.feed, StreamFeed) and self.feed.is_early
                    try:
                        yield batch
                    finally:
                        loops.is_repeat = False
                    # A resumed loop may skip as many batches as it has had, but those are gone.
                    if len(first) == 1 and [self._number, loop] in notes.get(_TRAINED, ()):
                        for _ in range(self.feed.done_in_epoch):
                            if loops.count_training() > before:
                                break
                            yield batch
                    is_last = self.end_of_dataloader or len(first) == TRIAL_BATCHES
                    if is_last or loops.count_training() > before:
                        break
                is_unknown = not (first or self._training_loops)
                if loops.count_training() > before or (is_unknown and self._others_train()):
                    self._note_training(loop, is_seen=bool(first))
                    loops.is_validating = False
                    yield from batches
                    return
            is_over, (self.epoch, self.end_of_dataloader) = self.end_of_dataloader, place
            if was_left or not self._give_back(is_over=is_over):
                self._left = first
            whole = self._list_rest() if first else whole
        self._was_training, self._was_tried = is_nested, not is_nested
        loops.open_trials += 1
        try:
            with contextlib.closing(self._validate(whole)) as batches:
                for batch in batches:
                    yield batch
                    if loops.count_training() > before:
                        break
                else:
                    notes[_UNTRAINED] = sorted({*notes.get(_UNTRAINED, ()), loop})
                    return
        finally:
            loops.open_trials -= 1
        self._note_training(loop)
        self._was_training = True
        yield from self._train()

    def _others_train(self) -> bool:
        job = self._loops.job
        return job.in_lockstep or await_progress(job, lambda: self.feed.has_progress)

    def _is_known_to_validate(self, loop: int) -> bool:
        """By what the job has seen, also before this process has resumed or joined it."""
        notes = self._loops.job.notes
        if [self._number, loop] in notes.get(_TRAINED, ()):
            return False
        trained = {number for number, _ in notes.get(_TRAINED, ())}
        is_second = bool(trained) and self._number not in trained and not self.feed.is_shuffled
        return is_second or loop in notes.get(_UNTRAINED, ())

    def _note_training(self, loop: int, *, is_seen: bool = True) -> None:
        self._training_loops.add(loop)
        notes, pair = self._loops.job.notes, [self._number, loop]
        if is_seen and pair not in notes.get(_TRAINED, ()):
            notes[_TRAINED] = [*notes.get(_TRAINED, ()), pair]

    def _give_back(self, *, is_over: bool) -> bool:
        """Return False if the pass has ended. Only all hosts together could begin it again."""
        job = self._loops.job
        if isinstance(self.feed, StreamFeed):
            self.feed.give_back()
        elif is_over and job.hosts > 1:
            return False
        else:
            self.feed.give_back(self.epoch)
        return True

    def _list_rest(self) -> Iterable[Any]:
        """The whole set, without what the host's processes have had as their first batches."""
        if isinstance(self.feed, IndexedFeed):
            rest = self.feed.list_rest()
            return self._prepare(rest) if len(rest) else ()
        own = self.feed.firsts[: -1 if self.feed.is_early else None]
        return self._deal_stream(self.feed.read_rest(self._loops.job.host.gather_lists(own)))

    def _train(self) -> Generator[Any, None, None]:
        before = self.batches
        try:
            yield from self._train_epoch()
            while self.epoch < self._covered and not self._loops.job.running.stopped:
                yield from self._train_epoch()
        except GeneratorExit:
            if self.broken_at is None and self.batches > before:
                self.broken_at = self.batches
            raise
        self._covered = 0
        if self.batches > before:
            self.broken_at = None

    def _train_epoch(self) -> Generator[Any, None, None]:
        loops, gradients = self._loops, GradientState()
        loops.start()
        if loops.job.running.stopped:
            self._refuse_endless_loop()
            return
        self.feed.open()
        batches = self.feed.run(self.epoch, is_chosen=self._is_epoch_chosen)
        if self._left is not None:
            batches = zip(self._left, [False] * (len(self._left) - 1) + [True], strict=False)
        self._left, self._was_tried = None, False
        self._is_epoch_chosen = self.end_of_dataloader = loops.is_validating = False
        self._expects_training_mode |= bool(loops.mode())
        self.earlier_batches, self._fetched = self.batches, 0
        gradients._add_dataloader(self)
        self.open_passes += 1
        try:
            for batch, self.end_of_dataloader in batches:
                loops.is_validating = False
                self._fetched += 1
                self.epoch += self.end_of_dataloader
                yield self._place(batch)
            self.epoch += not self.end_of_dataloader
            self.end_of_dataloader = True
        finally:
            self.open_passes -= 1
            gradients._remove_dataloader(self)
        if self._fetched > 1 and self.batches == self.earlier_batches and loops.job.hosts > 1:
            log.warning(
                "A pass with no accelerator.backward() has had only this host's share of its "
                "DataLoader. To validate on all of it, call model.eval() before the loop"
            )

    def _refuse_endless_loop(self) -> None:
        self._stopped_passes += 1
        if self._stopped_passes > _MAX_STOPPED_PASSES:
            raise InputError(
                "The job has stopped, and the loop goes on over an empty DataLoader. End it when "
                "accelerator.check_trigger() is true."
            )


def _count_rows(batch: Any) -> list[Any]:
    """The first dimension of each of its tensors."""
    rows: list[Any] = []
    recursively_apply(lambda each: rows.append(each.shape[:1]), batch)
    return rows


def _name_loop() -> int:
    """A number for the script's lines that are asking for a pass. It is the same on all hosts."""
    frames = traceback.walk_stack(sys._getframe(2))
    lines = [(Path(frame.f_code.co_filename).name, line) for frame, line in frames]
    return zlib.crc32(repr(lines).encode())
