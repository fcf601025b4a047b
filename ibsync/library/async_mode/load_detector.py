"""Decides whether a write between steps may be a load, or is a part of the update, as a clamp is.

A load replaces the job's values. Any other write is merged with the step, by the merge rule.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibsync.library.async_mode.rollbacks import RollbackFinder
from ibsync.library.async_mode.weight_history import WeightHistory
from ibsync.sync.merge.context import Weights, WeightSample

LOAD_RATIO = 4  # Where writes recur, a load is this many times the steps and the regular writes.
# Running statistics, and all weights if there is no optimizer, learn by writes, whose size varies.
_LEARNING_RATIO = 16
_LEARNING_SHARE = 0.01  # Of the tensor's norm. Less is never taken for a load among such writes.
# Writes are regular once there have been so many within so many steps.
_REGULAR_WRITES, _REGULAR_STEPS = 3, 16
RECURRING_STEPS = 256  # A write recurs if it is the third within so many steps.
_LEAST_STEP_SHARE = 0.01  # A smaller write may be what is left of one that was undone.
_LEAST_ROUNDING = 2e-6  # What is left of a write that was undone, as a share of the tensor's norm.
_SLIGHT_SHARE = 0.01  # Of a value. A rounding to 16 bits changes less, and so does a decay.

_Mask = NDArray[np.bool_]


class WriteFinder(ABC):
    """Every write since the last merge, in a loop whose steps are an optimizer's."""

    @abstractmethod
    def look(self) -> None:
        """Call when user code has run, before a step or a merge."""

    @abstractmethod
    def skip_step(self) -> None:
        """Call after a step that no merge follows."""

    def hold_step(self) -> None:
        """Call in place of `reset` after a step that is left to a later merge."""
        self.reset()

    @abstractmethod
    def reset(self) -> None:
        """Call after each merge."""

    @abstractmethod
    def largest(self) -> Weights:
        """For each tensor, the most that had been added to one value at the last `look`."""

    @abstractmethod
    def change(self, tensor: int) -> Weights:
        """What had been added to each of a tensor's values by then."""


class Write(NamedTuple):
    """A tensor that has been written, and may have been loaded."""

    tensor: int
    least_change: float | None  # Only values that have moved further are loaded. None for all.
    is_declared: bool = False  # By a call of torch's, or a return to earlier weights.
    least_share: float = 0.0  # Of each value, which adds to `least_change`.
    unwritten: _Mask | None = None  # The values that stay, if an earlier step has found them.


class _Declaration(NamedTuple):
    """The calls of `load_state_dict` since the last merge."""

    tensors: frozenset[int]
    before: WeightSample  # The first call.
    after: WeightSample  # The last.
    calls: int


class _Recurrence:
    """The last two steps before which each of some kinds of write has come."""

    def __init__(self, kinds: int) -> None:
        self._seen_at = np.full((2, kinds), -np.inf)

    def find_new(self, has_come: _Mask, step: int) -> _Mask:
        """Note these writes, and return those that do not recur.

        One that has followed every step so far is taken to recur, unless there has been none.
        """
        earlier = np.count_nonzero(self._seen_at >= step - RECURRING_STEPS, 0)
        np.copyto(self._seen_at[0], self._seen_at[1], where=has_come)
        self._seen_at[1, has_come] = step
        is_new: _Mask = has_come & ((earlier < min(2, step - 2)) | (step == 1))
        return is_new


class LoadDetector:
    """Finds the tensors that may have been loaded since the last merge.

    With `exact`, only `load_state_dict` makes a load, since any write may be an update.
    `starts_at_zero` says which tensors were all zeros in the job's first weights. This rank's own
    first weights cannot tell, since they may hold other ranks' first steps.
    """

    def __init__(
        self,
        history: WeightHistory,
        starts_at_zero: Sequence[bool],
        *,
        has_optimizer: bool,
        exact: bool,
    ) -> None:
        self._history, self._exact = history, exact
        self._starts_at_zero = np.array(starts_at_zero)
        tensors = history.tensors
        self._buffers = np.array([each.is_buffer for each in tensors])
        self._learns_by_writes = self._buffers | (not has_optimizer)
        self._rounding = np.array([max(each.epsilon, _LEAST_ROUNDING) for each in tensors])
        self._modules = np.array([each.name.rpartition(".")[0] for each in tensors])
        # The sizes of each tensor's last writes, and the steps at which they came.
        self._sizes = np.zeros((_REGULAR_WRITES, len(tensors)))
        self._peaks = np.zeros_like(self._sizes)  # The most that each added to one value.
        self._written_at = np.full_like(self._sizes, -np.inf)
        # Writes to any weight, and those to most of a tensor's values, which a clamp seldom is.
        self._any_writes, self._dense_writes = _Recurrence(1), _Recurrence(len(tensors))
        self._steps = 0
        self._declaration: _Declaration | None = None
        self._deferred: Sequence[Write] = ()
        self._undecided: Sequence[Write] = ()
        self._rollbacks = RollbackFinder(history, RECURRING_STEPS)
        self._declared_at = deque([-np.inf] * _REGULAR_WRITES, _REGULAR_WRITES)

    def list_undecided(self) -> Sequence[Write]:
        """The writes that the last `find` has seen, and that only the next can judge.

        With no optimizer, a large first write is a load unless the second is of its size. With one,
        so is a small write after the first step.
        """
        return self._undecided

    def defer(self, writes: Sequence[Write]) -> None:
        """Have the next `find` judge these undecided writes. No merge may come before it."""
        self._deferred = writes

    @property
    def loads_regularly(self) -> bool:
        """Whether `load_state_dict` is a part of the update, as of a target network's."""
        return self._declared_at[0] >= self._steps - _REGULAR_STEPS

    def declare(self, tensors: Collection[int], before: WeightSample, after: WeightSample) -> None:
        """`load_state_dict` has written these tensors."""
        last = self._declaration or _Declaration(frozenset(), before, after, 0)
        self._declaration = _Declaration(
            last.tensors | {*tensors}, last.before, after, last.calls + 1
        )

    def find(
        self, largest: Weights | None, reset: Collection[int], *, after_step: bool
    ) -> list[Write]:
        """Call once before each merge.

        `largest` is a `WriteFinder`'s, if there is one. `reset` tensors are running statistics that
        have been measured anew.
        """
        self._steps += after_step
        written = self._history.written.read()
        self._undecided = ()
        self._rollbacks.remember(self._history.after_merge, self._steps)
        largest = self._history.largest_each(written) if largest is None else largest
        if written is None and not (self._declaration or largest.any() or self._deferred):
            return []
        with np.errstate(all="ignore"):
            deferred = self._take_deferred(written, largest) if self._deferred else []
            declared = self._take_declared(reset)
            if reset:  # Unless the old ones have been put back.
                declared |= {*reset} & {*np.flatnonzero(self._history.norm_each(written)).tolist()}
            if declared:
                was_regular = self.loads_regularly
                if after_step:
                    self._declared_at.append(self._steps)
                declared = frozenset() if was_regular else declared
            declared_writes = [Write(tensor, None, True) for tensor in declared]
            if self._exact:
                return declared_writes
            returned = [] if written is None else self._find_returned(written)
            masks = self._find_masks(largest)
            judged = [*self._judge_and_remember(written, largest, after_step), *masks]
        sure = [*declared_writes, *returned]
        if sure or deferred:
            self._undecided = ()
        return list({each.tensor: each for each in (*deferred, *judged, *sure)}.values())

    def _take_deferred(self, written: Weights | None, largest: Weights) -> list[Write]:
        writes, self._deferred = self._deferred, ()
        history, tensors = self._history, [each.tensor for each in writes]
        if not self._learns_by_writes.all():
            first, second = self._peaks[-1], largest
            return [w for w in writes if first[w.tensor] > _LEARNING_RATIO * second[w.tensor]]
        first, second = self._sizes[-1, tensors], history.norm_each(written)[tensors]
        least_change = LOAD_RATIO * history.largest_each(written)
        if np.linalg.norm(first) < _LEARNING_RATIO * np.linalg.norm(second):
            return []
        self._written_at[:] = -np.inf  # It says nothing of the steps' size.
        return [
            each
            if each.least_change is None
            else each._replace(least_change=float(least_change[each.tensor]))
            for each in writes
        ]

    def _find_returned(self, written: Weights) -> list[Write]:
        """The tensors that are back at values which this rank has had, as at a checkpoint."""
        if self._rollbacks.is_whole(written, self._steps):
            return [Write(tensor, None, True) for tensor in range(len(self._buffers))]
        is_regular = self._written_at[0] >= self._steps - _REGULAR_STEPS
        returned = self._rollbacks.find_tensors(written, self._steps, ~is_regular)
        return [Write(tensor, None) for tensor in np.flatnonzero(returned).tolist()]

    def _judge_and_remember(
        self, written: Weights | None, largest: Weights, after_step: bool
    ) -> list[Write]:
        is_written = largest != 0
        if not after_step:
            none = np.zeros_like(is_written)
            return self._judge(written, largest, none, none, after_step)
        is_first, is_first_dense = self._find_first(is_written, written)
        writes = self._judge(written, largest, is_first, is_first_dense, after_step)
        if self._steps == 1 and self._learns_by_writes.all():
            self._undecided = writes
        elif self._steps == 2 and not writes:
            trained = is_written & ~self._learns_by_writes
            self._undecided = self._judge(written, largest, trained, trained, after_step)
        self._remember(is_written, self._history.norm_each(written), largest)
        return writes

    def _judge(
        self,
        written: Weights | None,
        largest: Weights,
        is_first: _Mask,
        is_first_dense: _Mask,
        after_step: bool,
    ) -> list[Write]:
        """A write to many values is judged on the sample, and one to a few by the `largest`."""
        history = self._history
        size = history.norm_each(written)
        recent = self._written_at >= self._steps - _REGULAR_STEPS
        is_regular, usual = recent[0], (self._sizes * recent).max(0)
        peak = self._peaks.max(0) * is_regular
        is_constant = self._buffers & ~recent[-1] & (self._steps > _REGULAR_WRITES)
        learns = self._learns_by_writes & ~is_constant
        if not ((largest > LOAD_RATIO * peak) | (size > LOAD_RATIO * usual) | is_first_dense).any():
            return []

        mostly, least_share = np.zeros_like(is_first), 0.0
        noise = _LEAST_ROUNDING * history.norm_each(history.after_merge()) / np.sqrt(history.counts)
        if written is not None:
            clamped = self._find_clamped(written) & np.repeat(is_regular & ~learns, history.counts)
            peak = np.maximum(peak, history.largest_each(written * clamped))
            written = written * ~clamped
            if (slight := _find_slight(written, history.after_write())) is not None:
                written, least_share = written * ~slight, _SLIGHT_SHARE
            size = history.norm_each(written)
            changed = ~(np.abs(written) <= np.repeat(noise, history.counts))
            mostly = history.sum_each(changed.astype(np.float32)) > history.counts / 2
        is_first = is_first | is_first_dense & mostly
        least = self._least_loads(is_regular, is_first, learns, mostly, usual, after_step)
        loaded = size > least
        whole = loaded & mostly
        weights = ~self._buffers
        if 2 * np.count_nonzero(whole & weights) > np.count_nonzero(weights):  # A checkpoint.
            loaded[:], whole = True, whole | self._buffers
        whole |= self._buffers & np.isin(self._modules, self._modules[whole & weights])
        if after_step:
            steps = (history.largest_each(each.read()) for each in history.recent_steps)
            largest_step = np.max([history.largest_each(history.stepped.read()), *steps], 0)
            largest_step[is_first] *= _LEAST_STEP_SHARE / LOAD_RATIO
            peak = np.where(loaded, peak, np.maximum(peak, largest_step))
        floor = np.where(learns, usual, self._common_write(is_regular, usual)) * is_regular
        least_change = LOAD_RATIO * np.maximum(peak, floor) + noise
        rounding = self._rounding * history.largest_each(history.after_merge())
        loaded |= ~learns & (largest > np.maximum(least_change, rounding))
        return [
            Write(
                tensor, None if whole[tensor] else float(least_change[tensor]), False, least_share
            )
            for tensor in np.flatnonzero(loaded | whole).tolist()
        ]

    def _find_masks(self, largest: Weights) -> list[Write]:
        """The writes to buffers of zeros and ones, unless each step draws them anew."""
        history = self._history
        flipped = (
            self._buffers & (largest == 1) & (self._written_at[0] < self._steps - _REGULAR_WRITES)
        )
        if not flipped.any():
            return []
        others = ~np.isin(history.after_merge(), (0, 1)) | ~np.isin(history.after_write(), (0, 1))
        flipped &= history.sum_each(others.astype(np.float32)) == 0
        if self._steps <= _REGULAR_WRITES:  # A counter begins so too.
            flipped &= history.largest_each(history.after_merge()) > 0
        return [Write(tensor, 0.5) for tensor in np.flatnonzero(flipped).tolist()]

    def _find_first(self, is_written: _Mask, written: Weights | None) -> tuple[_Mask, _Mask]:
        """The weights whose writes do not recur: in the whole model, and as one to most values."""
        history, is_written = self._history, is_written & ~self._learns_by_writes
        if not is_written.any():
            return is_written, is_written
        changed = 0 if written is None else history.sum_each((written != 0).astype(np.float32))
        is_dense = is_written & (changed > history.counts / 2)
        is_first = is_written & self._any_writes.find_new(np.array([True]), self._steps)
        return is_first, self._dense_writes.find_new(is_dense, self._steps)

    def _find_clamped(self, written: Weights) -> _Mask:
        """The values that a write has moved back to a bound or to zero, as a clamp or a mask does.

        It may have to take back all that steps and merges have brought since the last.
        """
        history = self._history
        after = history.after_write()
        brought = after - written - history.before_last_step()
        at_bound = (after == 0) | history.is_at_bound(after)
        slack = _LEAST_ROUNDING * np.abs(after) + _SLIGHT_SHARE * np.abs(brought)
        clamped: _Mask = at_bound & (np.abs(2 * written + brought) <= np.abs(brought) + slack)
        return clamped

    def _common_write(self, is_regular: _Mask, usual: Weights) -> float:
        """The usual write to one weight of the model. Those to a small tensor vary widely."""
        alike = is_regular & ~self._buffers
        return float(
            np.linalg.norm(usual[alike]) / max(1, self._history.counts[alike].sum()) ** 0.5
        )

    def _least_loads(
        self,
        is_regular: _Mask,
        is_first: _Mask,
        learns: _Mask,
        mostly: _Mask,
        usual: Weights,
        after_step: bool,
    ) -> Weights:
        """For each tensor, the size above which a write may be a load."""
        history = self._history
        norm = history.norm_each(history.after_merge())
        common = self._common_write(is_regular, usual) * np.sqrt(history.counts)
        least = LOAD_RATIO * np.maximum(usual, common) * is_regular
        if after_step and history.recent_steps:  # The smallest, as a rollback may undo the last.
            steps = np.min([history.norm_each(each.read()) for each in history.recent_steps], 0)
            least = np.maximum(least, LOAD_RATIO * steps)
            least = np.where(is_first, _LEAST_STEP_SHARE * steps, least)

        learning = np.maximum(_LEARNING_RATIO * usual, _LEARNING_SHARE * norm)
        is_known = is_regular | mostly & ~self._buffers & (self._steps > _REGULAR_WRITES)
        learning = np.where(is_known, learning if after_step else LOAD_RATIO * usual, np.inf)
        if self._steps - after_step == 0:  # No first step replaces half of the weights.
            has_scale = ~self._buffers & ~self._starts_at_zero & (norm > 0)
            learning = np.where(has_scale, norm / 2, learning)
        least = np.where(learns, learning, least)
        result: Weights = np.maximum(least, self._rounding * norm)
        return result

    def _remember(self, is_written: _Mask, size: Weights, largest: Weights) -> None:
        now = np.full_like(size, self._steps, float)
        for table, newest in ((self._sizes, size), (self._peaks, largest), (self._written_at, now)):
            np.copyto(table[:-1], table[1:], where=is_written)
            np.copyto(table[-1], newest, where=is_written)

    def _take_declared(self, reset: Collection[int]) -> frozenset[int]:
        """The tensors that `load_state_dict` has written, unless that is undone."""
        declaration, self._declaration = self._declaration, None
        if declaration is None:
            return frozenset()
        history = self._history
        before, loaded, now = declaration.before(), declaration.after(), history.after_write()
        inside = np.repeat(
            np.isin(range(len(history.counts)), [*declaration.tensors.difference(reset)]),
            history.counts,
        )

        def distance(one: Weights, other: Weights) -> float:
            return float(np.linalg.norm((one - other)[inside].astype(np.float64)))

        # One call that changes nothing here still replaces what the other ranks have done since.
        could_undo = declaration.calls > 1 or distance(loaded, before) > 0
        is_undone = could_undo and distance(now, loaded) >= distance(now, before)
        # A call that only puts back what other code had swapped out is no load either.
        puts_back = distance(loaded, history.after_merge()) < distance(loaded, before) / LOAD_RATIO
        return frozenset() if is_undone or puts_back else declaration.tensors


def _find_slight(written: Weights, after: Weights) -> _Mask | None:
    """The values that a write has only rounded to 16 bits or decayed, if that is most of them.

    Such a write brings no values of its own, however small the steps are beside it.
    """
    before, changed = after - written, written != 0
    if not changed.any():
        return None
    bits = before.view(np.uint32)
    as_bfloat16 = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    slight: _Mask = (after == as_bfloat16) | (after == before.astype(np.float16))
    if -_SLIGHT_SHARE <= (decay := np.median(written[changed] / before[changed])) < 0:
        slight |= np.abs(written - decay * before) <= _LEAST_ROUNDING * np.abs(before)
    return slight if np.mean(slight[changed]) > 0.5 else None
