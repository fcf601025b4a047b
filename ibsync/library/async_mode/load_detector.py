"""Decides whether a write between steps may be a load, or is a part of the update, as a clamp is.

A load replaces the job's values. Any other write is merged with the step, by the merge rule.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibsync.library.async_mode.weight_history import WeightHistory
from ibsync.sync.merge.context import Weights, WeightSample

LOAD_RATIO = 4  # A load is this many times a tensor's steps, and its regular writes.
# Running statistics, and all weights if there is no optimizer, learn by writes, whose size varies.
_LEARNING_RATIO = 16
_LEARNING_SHARE = 0.01  # Of the tensor's norm. Less is never taken for a load among such writes.
# Writes are regular once there have been so many within so many steps.
_REGULAR_WRITES, _REGULAR_STEPS = 3, 16
_REMEMBERED_MERGES = 4096  # An older checkpoint is far enough away to be known by its size.
_LEAST_RETURNED_VALUES = 4  # Fewer may come back to earlier values by chance.
_LEAST_ROUNDING = 2e-6  # What is left of a write that was undone, as a share of the tensor's norm.
_SLIGHT_SHARE = 0.01  # Of a value. A rounding to 16 bits changes less, and so does a decay.

_Mask = NDArray[np.bool_]


class Write(NamedTuple):
    """A tensor that has been written, and may have been loaded."""

    tensor: int
    least_change: float | None  # Only values that have moved further are loaded. None for all.
    is_declared: bool = False  # By a call of torch's, or a return to earlier weights.
    least_share: float = 0.0  # Of each value, which adds to `least_change`.


class _Declaration(NamedTuple):
    """The calls of `load_state_dict` since the last merge."""

    tensors: frozenset[int]
    before: WeightSample  # The first call.
    after: WeightSample  # The last.
    calls: int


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
        self._written_at = np.full_like(self._sizes, -np.inf)
        self._steps = 0
        self._declaration: _Declaration | None = None
        self._deferred: Sequence[Write] = ()
        self._earlier: OrderedDict[int, int] = OrderedDict()  # Steps, by their sample's hash.
        self._declared_at = deque([-np.inf] * _REGULAR_WRITES, _REGULAR_WRITES)

    def defer(self, writes: Sequence[Write]) -> bool:
        """Keep what `find` has just returned for the next call, if only that call can judge it.

        With no optimizer, a large first write is a load unless the second is of its size.
        """
        is_first = self._steps == 1 and self._learns_by_writes.all()
        if not (is_first and writes) or any(each.is_declared for each in writes):
            return False
        self._deferred = writes
        return True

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
        self,
        touched: Collection[int],
        reset: Collection[int],
        *,
        after_step: bool,
        unmerged_steps: int,
    ) -> list[Write]:
        """Call once before each merge.

        `touched` tensors may have writes that samples miss. `reset` ones are running statistics
        that have been measured anew.
        """
        self._steps += after_step
        written = self._history.written.read()
        self._earlier.setdefault(self._hash(self._history.after_merge), self._steps)
        if len(self._earlier) > _REMEMBERED_MERGES:
            self._earlier.popitem(last=False)
        if written is None and not (self._declaration or touched or self._deferred):
            return []
        with np.errstate(all="ignore"):
            deferred = self._take_deferred(written) if self._deferred else []
            declared = self._take_declared(reset)
            if reset:  # Unless the old ones have been put back.
                declared |= {*reset} & {*np.flatnonzero(self._history.norm_each(written)).tolist()}
            if declared:
                was_regular = self.loads_regularly
                if after_step:
                    self._declared_at.append(self._steps)
                declared = frozenset() if was_regular else declared
            writes = {tensor: Write(tensor, None, True) for tensor in declared}
            if not self._exact:
                judged = self._judge(written, touched, after_step, unmerged_steps)
                writes = {each.tensor: each for each in (*deferred, *judged)} | writes
                if written is not None and self._is_return(written):
                    writes = {
                        tensor: Write(tensor, None, True) for tensor in range(len(self._buffers))
                    }
        return list(writes.values())

    def _take_deferred(self, written: Weights | None) -> list[Write]:
        writes, self._deferred = self._deferred, ()
        history, tensors = self._history, [each.tensor for each in writes]
        first, second = self._sizes[-1, tensors], history.norm_each(written)[tensors]
        if np.linalg.norm(first) < _LEARNING_RATIO * np.linalg.norm(second):
            return []
        self._written_at[:] = -np.inf  # It says nothing of the steps' size.
        return [
            each
            if each.least_change is None
            else each._replace(least_change=LOAD_RATIO * history.largest(written, each.tensor))
            for each in writes
        ]

    def _hash(self, sample: WeightSample) -> int:
        return hash(sample()[: self._history.learnt_values].tobytes())

    def _is_return(self, written: Weights) -> bool:
        """Whether all the weights are back at values that this rank has had, as at a checkpoint."""
        count = self._history.learnt_values
        if np.count_nonzero(written[:count]) < _LEAST_RETURNED_VALUES:
            return False
        # A loop that only rejects its last step has made no load.
        return self._earlier.get(self._hash(self._history.after_write), np.inf) < self._steps - 1

    def _judge(
        self, written: Weights | None, touched: Collection[int], after_step: bool, unmerged: int
    ) -> list[Write]:
        history = self._history
        size = history.norm_each(written)
        is_touched = size > 0
        if touched:
            is_touched[list(touched)] = True
        recent = self._written_at >= self._steps - _REGULAR_STEPS
        is_regular, usual = recent[0], (self._sizes * recent).max(0)
        if after_step:
            self._remember(is_touched, size)
        is_new = is_touched & ~is_regular
        if not (is_new | (size > LOAD_RATIO * usual)).any():
            return []

        mostly, least_share = np.zeros_like(is_touched), 0.0
        noise = _LEAST_ROUNDING * history.norm_each(history.after_merge()) / np.sqrt(history.counts)
        if written is not None:
            if (slight := _find_slight(written, history.after_write())) is not None:
                written, least_share = written * ~slight, _SLIGHT_SHARE
                size = history.norm_each(written)
            changed = ~(np.abs(written) <= np.repeat(noise, history.counts))
            mostly = history.sum_each(changed.astype(np.float32)) > history.counts / 2
        least = self._least_loads(is_regular, recent[-1], mostly, usual, after_step)
        loaded = size > least
        whole = loaded & mostly
        weights = ~self._buffers
        if 2 * np.count_nonzero(whole & weights) > np.count_nonzero(weights):  # A checkpoint.
            loaded[:], whole = True, whole | self._buffers
        whole |= self._buffers & np.isin(self._modules, self._modules[whole & weights])
        loaded |= is_new & (size == 0) & np.isfinite(least)  # The sample has missed the write.

        def least_change(tensor: int) -> float:
            steps = (*history.recent_steps, history.stepped) if unmerged else ()
            step = max((history.largest(each.read(), tensor) for each in steps), default=0)
            regular = float(usual[tensor] * is_regular[tensor])
            return LOAD_RATIO * (unmerged * step + regular) + float(noise[tensor])

        return [
            Write(tensor, None if whole[tensor] else least_change(tensor), False, least_share)
            for tensor in np.flatnonzero(loaded | whole).tolist()
        ]

    def _least_loads(
        self, is_regular: _Mask, is_recent: _Mask, mostly: _Mask, usual: Weights, after_step: bool
    ) -> Weights:
        """For each tensor, the size above which a write may be a load."""
        history = self._history
        norm = history.norm_each(history.after_merge())
        # A projection, such as a clamp, may have to correct all that the last merge brought.
        merged = history.norm_each(history.last_merge.read())
        # The writes to a few values vary widely, so those to the other weights are a floor.
        alike = is_regular & ~self._buffers
        mean_square = np.square(usual[alike]).sum() / max(1, history.counts[alike].sum())
        expected = np.maximum(usual, np.sqrt(mean_square * history.counts))
        least = np.maximum(LOAD_RATIO * expected, merged) * is_regular
        if after_step and history.recent_steps:  # The smallest, as a rollback may undo the last.
            steps = np.min([history.norm_each(each.read()) for each in history.recent_steps], 0)
            least = np.maximum(least, LOAD_RATIO * steps)

        learning = np.maximum(_LEARNING_RATIO * usual, _LEARNING_SHARE * norm)
        is_known = is_regular | mostly & ~self._buffers & (self._steps > _REGULAR_WRITES)
        learning = np.where(is_known, learning if after_step else LOAD_RATIO * usual, np.inf)
        if self._steps - after_step == 0:  # No first step replaces half of the weights.
            has_scale = ~self._buffers & ~self._starts_at_zero & (norm > 0)
            learning = np.where(has_scale, norm / 2, learning)
        is_constant = self._buffers & ~is_recent & (self._steps > _REGULAR_WRITES)
        least = np.where(self._learns_by_writes & ~is_constant, learning, least)
        result: Weights = np.maximum(least, self._rounding * norm)
        return result

    def _remember(self, is_touched: _Mask, size: Weights) -> None:
        for table, newest in ((self._sizes, size), (self._written_at, self._steps)):
            np.copyto(table[:-1], table[1:], where=is_touched)
            np.copyto(table[-1], newest, where=is_touched)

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
