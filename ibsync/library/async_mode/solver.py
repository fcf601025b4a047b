"""The user's loop as a solver: what happens at each of its steps, on its own thread."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ibsync.errors import ClusterError, DivergedError
from ibsync.library.async_mode.load_detector import (
    LOAD_RATIO,
    RECURRING_STEPS,
    LoadDetector,
    Write,
    WriteFinder,
)
from ibsync.library.async_mode.overwrite_check import OverwriteCheck
from ibsync.library.async_mode.projection import ProjectionMeter
from ibsync.library.async_mode.slow_weights import SlowWeightsCheck
from ibsync.library.async_mode.targets import Target
from ibsync.library.async_mode.weight_history import Movement, WeightHistory
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge.context import Context
from ibsync.sync.merge.policy import Assignment

if TYPE_CHECKING:
    from ibsync.library.async_mode.thawing import Thawer

log = logging.getLogger("ibsync")


class AsyncSolver:
    """Merges a target's weights, and hands over loads. It serves the target's `StepObserver`.

    `check` raises if the job has failed. Inside `exclusive_load`, this rank may make a load; it is
    None if no other rank can ever join. With `exact`, the job adds up whatever the loop writes.
    With `may_hold`, a first step may be left to the next merge. A `thawer` comes with a target
    whose frozen tensors are outside the buffer.
    """

    def __init__(
        self,
        target: Target,
        context: Context,
        check: Callable[[], None],
        exclusive_load: Callable[[Sequence[Load.Span]], AbstractContextManager[None]] | None,
        *,
        starts_at_zero: Sequence[bool],
        joined_late: bool,
        exact: bool,
        may_hold: bool,
        thawer: "Thawer | None" = None,
    ) -> None:
        self._target, self._context, self._check = target, context, check
        self._exclusive_load, self._thawer = exclusive_load, thawer
        self._is_newcomer = joined_late  # Until its first step.
        self._exact, self._may_hold = exact, may_hold
        self._writes: WriteFinder | None = None
        self._is_pulled = False  # The writes since the last merge are a wrapper's update.
        self.has_just_loaded = False  # By `load_state_dict`, with no step since.
        self._history: WeightHistory | None = None
        self._parameters = sum(not each.is_buffer for each in target.tensors)  # They come first.
        self._unpaced_until = 0  # A count of steps.
        self._before_others: Movement | None = None  # From the merge to another optimizer's step.
        if exclusive_load:
            with target.in_use():
                self._history = history = WeightHistory(target.tensors, context.sample)
                self._writes = target.watch_writes(history.mark_update)
            self._detector = LoadDetector(
                history,
                starts_at_zero,
                has_optimizer=target.has_optimizer,
                exact=exact and not target.has_optimizer,
            )
            self._overwrites = OverwriteCheck(history)
            self._slow_weights = SlowWeightsCheck(history)
            self._projection = ProjectionMeter(history, has_optimizer=target.has_optimizer)

    @property
    def projected_share(self) -> float:
        """The part of recent merges that the loop has taken back, as by a clamp."""
        return self._projection.share if self._history else 0.0

    @property
    def may_pace(self) -> bool:
        """Whether steps may share a merge. Writes that recur are judged beside one merge each."""
        if not self._history or self._context.steps < self._unpaced_until:
            return False
        if self._overwrites.is_watching or self._target.needs_every_merge:
            return False
        return bool(np.isfinite(self._history.latest()).all())  # Else the merge is to raise.

    def before_step(self, optimizer: object) -> None:
        with self._target.in_use():
            if self._history:
                self._mark_writes(self._history)
            self._target.before_step(optimizer)

    def after_step(self, *, is_last: bool) -> None:
        with self._target.in_use():
            if self._history:
                self._target.after_step()
                self._history.mark_step()
            if is_last:
                self._merge(Context.step, after_step=True)
            elif self._writes:
                self._writes.skip_step()

    def before_other_step(self, optimizer: object) -> None:
        if not self._history:
            return
        with self._target.in_use():
            self._target.include(optimizer)
            if self._before_others is None:
                self._before_others = Movement()
                self._before_others.add(self._history.latest, self._history.take_sample())

    def sample_weights(self) -> bytes:
        if not self._history:
            return b""
        with self._target.in_use():
            values = self._history.take_sample()()
        return values[: self._history.counts[: self._parameters].sum()].tobytes()

    def take_writes_for_steps(self) -> None:
        """Unless they began from loaded weights: then they are a part of that load."""
        if not self._history or self._may_have_loaded(self._history):
            return
        with self._target.in_use():
            self._history.mark_step()
            if self._writes:
                self._writes.hold_step()

    @contextmanager
    def loading(self) -> Iterator[set[int]]:
        written: set[int] = set()
        if not self._history:
            yield written
            return
        before = self._history.take_sample()
        yield written
        if written and self._is_newcomer:  # At once, so that its first step can be kept.
            self._discard_load()
            self._mark_merge(self._history, after_step=False)
        elif written:
            self._detector.declare(written, before, self._history.take_sample())

    def step(self) -> None:
        if self._target.has_optimizer:
            self.by_hand(lambda context: context.merge())
        else:
            self.by_hand(Context.step, after_step=True)

    def by_hand(
        self, merge: Callable[[Context], object], *, after_step: bool = False, is_last: bool = False
    ) -> None:
        """Merge at a call of the user's."""
        target = self._target
        with target.in_use(), target.between_updates(after_step=after_step, is_last=is_last):
            if self._history:
                self._mark_writes(self._history)
            self._merge(merge, after_step=after_step)
        target.invalidate_graphs()

    def finish(self) -> None:
        """Make the last merge."""
        self.by_hand(lambda context: context.merge(), is_last=True)

    def take_last(self) -> None:
        """Take the weights on which the ranks have agreed."""
        with self._target.in_use():
            if self._thawer:
                self._thawer.take_unwritten()
            with self._target.moving():
                self._context.take()
                self._target.take_unmerged_loads()
        self._target.invalidate_graphs()

    def merge_offline(self) -> None:
        """Leave sound weights, with all that this rank knows of, after the job has failed."""
        if self._thawer:
            self._thawer.check_written()
            self._thawer.take_unwritten()
        with self._target.moving():
            self._context.merge_offline()

    def _mark_writes(self, history: WeightHistory) -> None:
        history.mark_writes()
        if self._writes:
            self._writes.look()
        self._is_pulled |= self._target.has_pulled()

    def _may_have_loaded(self, history: WeightHistory) -> bool:
        """Before another optimizer's steps. Where writes recur, a load is larger than a step."""

        def measure(movement: Movement) -> float:
            return float(np.linalg.norm(history.norm_each(movement.read())[: self._parameters]))

        steps = history.recent_steps if self._context.steps < self._unpaced_until else ()
        least = LOAD_RATIO * max(map(measure, steps), default=0)
        return self._before_others is not None and measure(self._before_others) > least

    def _mark_merge(self, history: WeightHistory, *, after_step: bool) -> None:
        self._before_others = None
        history.mark_merge(after_step=after_step)
        if self._writes and self._context.held_steps:
            self._writes.hold_step()
        elif self._writes:
            self._writes.reset()

    def _merge(self, merge: Callable[[Context], object], *, after_step: bool) -> None:
        history, target = self._history, self._target
        if history is None:
            self._check()
            merge(self._context)
            return
        try:
            self._check()
            if after_step:
                self._check_step(history)
            if self._thawer:
                self._thawer.note_samples(history)
            writes = self._find_writes(after_step)
            may_hold = self._may_hold and after_step and not self._is_newcomer
            if may_hold and (undecided := self._detector.list_undecided()):
                self._detector.defer(self._fix_places(undecided))
                merge = Context.hold_step
            else:
                self._take_up_loads(writes, after_step)
            with target.moving():
                merge(self._context)
            target.take_unmerged_loads()
            self._mark_merge(history, after_step=after_step)
        except ClusterError:
            self.merge_offline()
            raise

    def _check_step(self, history: WeightHistory) -> None:
        """Look for updates that take back what the merges bring."""
        target = self._target
        step = history.stepped if target.has_optimizer else history.written
        suspect = self._overwrites.after_step(step, can_probe=target.has_optimizer)
        if suspect is not None:
            steps = history.recent_steps if target.has_optimizer else [step]
            sizes = (float(history.largest_each(each.read())[suspect]) for each in steps)
            target.plan_probe(suspect, min(sizes, default=0))
        if not target.has_copies:
            self._slow_weights.after_step()
        self._projection.update(step_clips=self._overwrites.step_clips)

    def _find_writes(self, after_step: bool) -> list[Write]:
        largest = self._writes.largest() if self._writes else None
        writes = self._detector.find(largest, self._target.collect_resets(), after_step=after_step)
        if writes or (largest is not None and largest[: self._parameters].any()):
            self._unpaced_until = self._context.steps + RECURRING_STEPS
        is_pulled, self._is_pulled = self._is_pulled, False
        return [each for each in writes if each.is_declared] if is_pulled else writes

    def _take_up_loads(self, writes: Sequence[Write], after_step: bool) -> None:
        is_declared = any(each.is_declared for each in writes)
        unmerged = self._target.collect_unmerged_loads(even_unchanged=is_declared)
        if self._detector.loads_regularly and not is_declared:
            unmerged = []
        self.has_just_loaded = not after_step and (self.has_just_loaded or is_declared)
        thawer = self._thawer
        frozen = [each for each in writes if thawer and each.tensor in thawer.tensors]
        loads = self._choose_loads([each for each in writes if each not in frozen])
        if thawer:
            is_load = bool(loads or unmerged or frozen)
            thawer.look(frozen, in_full=is_load or self._is_newcomer or not after_step)
        if self._is_newcomer:
            self._is_newcomer, self.has_just_loaded = not after_step, False
            if loads or unmerged or (thawer and thawer.has_writes):
                self._discard_load()
            elif self._may_hide_load(after_step):
                log.info("This rank's first change is discarded, as it may hold an old checkpoint")
                self._take()
            loads, unmerged = {}, []
        if loads or unmerged or (thawer and thawer.is_due):
            self._load(loads, unmerged)
        if thawer:
            thawer.take_thawed()

    def _choose_loads(self, writes: Sequence[Write]) -> dict[int, Assignment]:
        """Return, by tensor, what the job is to take."""
        loads = {}
        for write in writes:
            tensor, values = self._target.tensors[write.tensor], self._target.read(write.tensor)
            if not np.isfinite(values).all():
                raise DivergedError(
                    f"A value of {tensor.name} is not finite; it was kept from the other solvers. "
                    "Check what was written to it, or lower the learning rate."
                )
            if (stays := self._find_unwritten(write)) is not None:
                if stays.all():
                    continue
                values[stays] = np.nan
            loads[write.tensor] = Assignment(tensor.start, values, stays is None)
        return loads

    def _fix_places(self, writes: Sequence[Write]) -> Sequence[Write]:
        """Note which values have been written, before the next step hides that."""
        if not self._writes:
            return writes
        merged = (w for w in writes if not (self._thawer and w.tensor in self._thawer.tensors))
        return [each._replace(unwritten=self._find_unwritten(each)) for each in merged]

    def _find_unwritten(self, write: Write) -> NDArray[np.bool_] | None:
        """The values of the tensor that are no part of the load. None if all are."""
        if write.least_change is None or write.unwritten is not None:
            return write.unwritten
        number, tensor = write.tensor, self._target.tensors[write.tensor]
        baseline = self._context.baseline(tensor.span)
        slack = (tensor.epsilon + write.least_share) * np.abs(baseline)
        change = (
            self._writes.change(number) if self._writes else self._target.read(number) - baseline
        )
        return np.abs(change) <= write.least_change + slack

    def _may_hide_load(self, after_step: bool) -> bool:
        """Whether a joiner's change may hold an old checkpoint that no write has shown."""
        if not self._target.has_optimizer:
            return not self._exact
        return after_step and not (self._exact or self._target.has_aligned_copies)

    def _discard_load(self) -> None:
        """Drop what a joiner has loaded, since a restarted rank's checkpoint is old."""
        log.warning(
            "This rank loaded weights just after it had joined a running job. They are "
            "discarded, and it goes on from the job's weights"
        )
        self._target.restore_unmerged()
        self._take()

    def _take(self) -> None:
        with self._target.in_use():
            if self._thawer:
                self._thawer.discard_writes()
            with self._target.moving():
                self._context.take()

    def _load(self, loads: Mapping[int, Assignment], unmerged: Sequence[Assignment]) -> None:
        assert self._exclusive_load
        spans = [
            Load.Span(start=each.start, end=each.span.stop, whole=each.whole)
            for each in loads.values()
        ]
        self._projection.share = 0.0  # A load takes merges back too, but only once.
        self._context.settle()
        exclusive = self._thawer.loading if self._thawer else self._exclusive_load
        with exclusive(spans) as written:
            self._context.assign([*loads.values(), *unmerged])
        if names := [self._target.tensors[tensor].name for tensor in [*loads, *(written or ())]]:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            log.info("The job has taken what this rank loaded into %r%s", names[0], others)
