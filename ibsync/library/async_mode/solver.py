"""The user's loop as a solver: what happens at each of its steps, on its own thread."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from ibsync.errors import ClusterError, DivergedError
from ibsync.library.async_mode.load_detector import LoadDetector, LoadedTensor
from ibsync.library.async_mode.overwrite_check import OverwriteCheck
from ibsync.library.async_mode.targets import Target
from ibsync.library.async_mode.weight_history import WeightHistory
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge.context import Context
from ibsync.sync.merge.policy import Assignment

log = logging.getLogger("ibsync")


class AsyncSolver:
    """Merges a target's weights, and hands over loads. It is the target's `StepObserver`.

    `check` raises if the job has failed. Inside `exclusive_load`, this rank may make a load; it is
    None if no other rank can ever join. With `exact`, the job adds up whatever the loop writes.
    """

    def __init__(
        self,
        target: Target,
        context: Context,
        check: Callable[[], None],
        exclusive_load: Callable[[Sequence[Load.Span]], AbstractContextManager[None]] | None,
        *,
        joined_late: bool,
        exact: bool,
    ) -> None:
        self._target, self._context, self._check = target, context, check
        self._exclusive_load = exclusive_load
        self._is_newcomer = joined_late  # Until its first step.
        self._exact = exact and not target.has_optimizer
        self._history: WeightHistory | None = None
        if exclusive_load:
            with target.in_use():
                self._history = history = WeightHistory(target.tensors, context.sample)
            self._detector = LoadDetector(
                history, has_optimizer=target.has_optimizer, exact=self._exact
            )
            self._overwrites = OverwriteCheck(history)
        target.hook(self)

    def before_step(self, *, has_closure: bool) -> None:
        with self._target.in_use():
            if self._history:
                self._history.mark_writes()
                if not has_closure:  # Which would compute the loss at the probe's weights.
                    self._target.begin_probe()

    def after_step(self, *, is_last: bool) -> None:
        with self._target.in_use():
            if self._history:
                self._target.after_step()
                self._history.mark_step()
            if is_last:
                self._merge(Context.step, after_step=True)

    @contextmanager
    def loading(self) -> Iterator[set[int]]:
        written: set[int] = set()
        if not self._history:
            yield written
            return
        before = self._history.take_sample()
        yield written
        if written:
            self._detector.declare(written, before, self._history.take_sample())

    def step(self) -> None:
        if self._target.has_optimizer:
            self.by_hand(lambda context: context.merge())
        else:
            self.by_hand(Context.step, after_step=True)

    def by_hand(self, merge: Callable[[Context], object], *, after_step: bool = False) -> None:
        """Merge at a call of the user's."""
        with self._target.in_use():
            if self._history:
                self._history.mark_writes()
            self._merge(merge, after_step=after_step)
        self._target.invalidate_graphs()

    def take_last(self) -> None:
        """Take the weights on which the ranks have agreed."""
        with self._target.in_use(), self._target.moving():
            self._context.take()
            self._target.take_unmerged_loads()
        self._target.invalidate_graphs()

    def _merge(self, merge: Callable[[Context], object], *, after_step: bool) -> None:
        history, target = self._history, self._target
        if history is None:
            self._check()
            merge(self._context)
            return
        try:
            self._check()
            if after_step:
                step = history.stepped if target.has_optimizer else history.written
                if (suspect := self._overwrites.after_step(step)) is not None:
                    target.plan_probe(suspect, history.largest(history.last_step.read(), suspect))
            self._take_up_loads(after_step)
            with target.moving():
                merge(self._context)
            target.take_unmerged_loads()
            history.mark_merge(after_step=after_step)
        except ClusterError:
            with target.moving():
                self._context.merge_offline()
            raise

    def _take_up_loads(self, after_step: bool) -> None:
        unmerged_steps = self._context.held_steps + after_step
        loaded = self._detector.find(after_step=after_step, unmerged_steps=unmerged_steps)
        unmerged = self._target.collect_unmerged_loads()
        if self._is_newcomer:
            self._is_newcomer = not after_step
            self._discard(loaded, unmerged)
        elif loaded or unmerged:
            self._load(loaded, unmerged)

    def _discard(self, loaded: Collection[LoadedTensor], unmerged: Collection[Assignment]) -> None:
        """A rank that was restarted loads its checkpoint, which is older than the job's weights."""
        if loaded or unmerged:
            log.warning(
                "This rank loaded weights just after it had joined a running job. They are "
                "discarded, and it goes on from the job's weights"
            )
            self._target.restore_unmerged()
        elif self._target.has_optimizer or self._exact:
            return
        else:
            log.info("This rank's first change is discarded, as it may hold an old checkpoint")
        with self._target.moving():
            self._context.take()

    def _load(self, loaded: Sequence[LoadedTensor], unmerged: Sequence[Assignment]) -> None:
        assert self._exclusive_load
        found = [(each.tensor, self._assignment(each)) for each in loaded]
        changed = {index: each for index, each in found if each}
        assignments = [*changed.values(), *unmerged]
        if not assignments:
            return
        spans = [
            Load.Span(start=each.start, end=each.span.stop, whole=each.whole)
            for each in changed.values()
        ]
        self._context.settle()
        with self._exclusive_load(spans):
            self._context.assign(assignments)
        names = [self._target.tensors[index].name for index in changed]
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            log.info(
                "The job has taken the values that this rank loaded into %r%s", names[0], others
            )

    def _assignment(self, loaded: LoadedTensor) -> Assignment | None:
        tensor = self._target.tensors[loaded.tensor]
        values = self._target.read(loaded.tensor)
        if not np.isfinite(values).all():
            raise DivergedError(
                f"A value of {tensor.name} is not finite; it was kept from the other solvers. "
                "Check what was written to it, or lower the learning rate."
            )
        if loaded.least_change is None:
            return Assignment(tensor.start, values, whole=True)
        baseline = self._context.baseline(tensor.span)
        stays = np.abs(values - baseline) <= loaded.least_change + tensor.epsilon * np.abs(baseline)
        values[stays] = np.nan
        return None if stays.all() else Assignment(tensor.start, values, whole=False)
