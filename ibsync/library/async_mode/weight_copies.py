"""Finds the optimizer state that holds the weights, and moves it when a merge moves them.

Float32 masters, Lookahead's slow weights and a schedule-free iterate are all such state. Left
behind, it would undo each merge. It is known by its values: it lies near the weights,
while momentum and other statistics of the gradients do not.
"""

import contextlib
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, MutableMapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ibsync.library.async_mode.copy_candidates import (
    Copy,
    find_wrappers,
    list_candidates,
    list_parameters,
    sample,
)
from ibsync.library.async_mode.running_averages import RunningAverages

_LEAST_VALUES = 32  # With fewer, only an exact copy is told from chance.
_NEAR = 0.25  # The squared distance from the weights, as a share of their variance.
_PARALLEL = 0.99  # A cosine.
_AVERAGE_CHECK_STEPS = 16  # Two in so many are watched, for the optimizers' own state.

_Offsets = Mapping[str, tuple[Tensor, bool]]
_Kind = tuple[int, int, Hashable]  # An optimizer's number, a wrapper's depth, and a place in it.
_Kinds = dict[_Kind, list[Copy]]  # Those of one kind are judged together.


class WeightCopies:
    """The optimizers' copies of the weights."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        # Those that `IBSync` was not given, each with a number. A loop may make many.
        self._others: MutableMapping[Optimizer, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(len(optimizers))
        self._kinds: _Kinds = {}
        self._copies: list[Copy] = []  # Of those kinds, each tensor once.
        self._certain: set[Hashable] = set()  # Kinds of state that need not stay near the weights.
        self._first: dict[Tensor, Tensor] = {}  # Samples of the weights before the first step.
        # Of those that have begun a step.
        self._wrappers: MutableMapping[Optimizer, list[object]] = weakref.WeakKeyDictionary()
        # Another rank's offsets, for other optimizers that are yet to step.
        self._waiting: dict[str, tuple[Tensor, bool]] = {}
        self._slow: Copy | None = None  # One of a wrapper's copies, which stands for all.
        self._last_merged: Tensor | None = None  # Its sample and its parameter's.
        self._given = self._sample_all()  # Before the job's weights replace them.
        self._steps = self._entries = 0
        self._averages = RunningAverages()
        self._search()

    @property
    def has_any(self) -> bool:
        return bool(self._copies)

    def note_start(self) -> None:
        self._first = self._sample_all()

    def before_step(self, optimizer: Optimizer) -> None:
        """At an optimizer's first step, find its wrappers on the call stack."""
        if optimizer not in self._wrappers:
            self._wrappers[optimizer] = []
            self._adopt_wrappers(optimizer, find_wrappers(optimizer))

    def include(self, optimizer: Optimizer) -> None:
        """Search this optimizer too, for as long as the script keeps it."""
        if optimizer not in self._others:
            self._others[optimizer] = next(self._numbers)
            # These may be all that keeps an earlier one alive.
            self._kinds, self._copies, self._slow = {}, [], None
            for each in self._others:
                self._wrappers.pop(each, None)
            self.before_step(optimizer)
            self._apply_offsets(self._waiting, [optimizer])
            self._entries = -1
        self.before_step(optimizer)

    def after_step(self) -> None:
        """Search again if the optimizers may have made new state."""
        self._steps += 1
        entries = sum(
            len(each.state) + sum(map(operator.length_hint, each.state.values()))
            for each in self._number_optimizers()
        )
        for wrapper in itertools.chain.from_iterable(self._wrappers.values()):
            held = vars(wrapper).values()
            entries += sum(len(each) for each in held if isinstance(each, dict | list))
        if self._averages.after_step() or entries != self._entries or self._steps.bit_count() == 1:
            self._entries = entries
            self._search()

    def has_pulled(self) -> bool:
        """Whether a wrapper has pulled the weights towards its copy since the last merge."""
        if self._last_merged is None or (now := self._sample_slow()) is None:
            return False
        slow, weights = self._last_merged
        way, pull = slow - weights, now[1] - weights
        if not pull.any():
            return False
        return bool(
            torch.cosine_similarity(way, pull, 0, 0) > _PARALLEL and pull.norm() < way.norm()
        )

    def export_offsets(self) -> dict[str, tuple[Tensor, bool]]:
        """How far each copy lies from its parameter, and whether it surely is one."""
        offsets = {}
        for name, kind, copy in self._name_copies(self._kinds, self._number_optimizers()):
            if (found := copy.find()) is not None:
                offsets[name] = found - copy.parameter.data.to(found.device), kind in self._certain
        return offsets

    def import_offsets(self, offsets: _Offsets) -> None:
        """Put the copies as far from these weights as another rank's lay from its own."""
        for optimizer in self._optimizers:
            self._adopt_wrappers(optimizer, find_wrappers(optimizer))
        self._waiting = {} if self._others else dict(offsets)
        self._apply_offsets(offsets, self._optimizers)

    def _apply_offsets(self, offsets: _Offsets, optimizers: Collection[Optimizer]) -> None:
        for name, kind, copy in self._name_copies(self._list_candidates(), optimizers):
            if name in offsets and (found := copy.find()) is not None:
                offset, is_certain = offsets[name]
                found.copy_(offset.to(found.device) + copy.parameter.data.to(found.device))
                self._certain |= {kind} if is_certain else set()
                self._waiting.pop(name, None)
        self._search()

    def following(self) -> contextlib.AbstractContextManager[None]:
        """Add to each copy what its parameter gains inside this block."""
        return self._following() if self._copies else contextlib.nullcontext()

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        pairs = [(found, c.parameter) for c in self._copies if (found := c.find()) is not None]
        # An optimizer may have made a copy the parameter's own memory, as SAM does.
        pairs = [pair for pair in pairs if pair[0].data_ptr() != pair[1].data_ptr()]
        for copy, parameter in pairs:
            copy.sub_(parameter.data.to(copy.device))
        try:
            yield
        finally:
            for copy, parameter in pairs:
                copy.add_(parameter.data.to(copy.device))
            self._last_merged = self._sample_slow()
            if self._steps % _AVERAGE_CHECK_STEPS < 2:
                self._averages.before_step({k: v for k, v in self._kinds.items() if not k[1]})

    def _sample_slow(self) -> Tensor | None:
        """Samples of a wrapper's copy and of its parameter."""
        if self._slow is None or (found := self._slow.find()) is None:
            return None
        return torch.stack(
            [sample(found.to(self._slow.parameter.device)), sample(self._slow.parameter)]
        )

    def _adopt_wrappers(self, optimizer: Optimizer, wrappers: list[object]) -> None:
        if not wrappers or self._wrappers.get(optimizer):
            return
        self._wrappers[optimizer] = wrappers
        given, kinds = self._sample_all() | self._given, defaultdict(list)
        for depth, wrapper in enumerate(wrappers):
            for kind, copy in list_candidates(optimizer, wrapper, given):
                if (found := copy.find()) is not None:
                    kinds[depth, kind].append((found, copy.parameter))
        for pairs in kinds.values():
            are_given = all(torch.equal(sample(found).cpu(), given[p].cpu()) for found, p in pairs)
            if are_given and any(given[p].any() for _, p in pairs):
                for found, parameter in pairs:  # It was made before the job's weights came.
                    found.copy_(parameter.data)
        self._search()

    def _number_optimizers(self) -> dict[Optimizer, int]:
        return {each: index for index, each in enumerate(self._optimizers)} | dict(self._others)

    def _sample_all(self) -> dict[Tensor, Tensor]:
        return {p: sample(p) for each in self._number_optimizers() for p in list_parameters(each)}

    def _list_candidates(self) -> _Kinds:
        kinds: _Kinds = defaultdict(list)
        samples = self._sample_all()
        for optimizer, index in self._number_optimizers().items():
            for depth, holder in enumerate([optimizer, *self._wrappers.get(optimizer, ())]):
                for kind, copy in list_candidates(optimizer, holder, samples):
                    kinds[index, depth, kind].append(copy)
        return kinds

    def _name_copies(
        self, kinds: _Kinds, optimizers: Collection[Optimizer]
    ) -> Iterator[tuple[str, _Kind, Copy]]:
        """Give these optimizers' copies names that are the same on all ranks."""
        for optimizer, index in self._number_optimizers().items():
            numbers = {each: number for number, each in enumerate(list_parameters(optimizer))}
            # Another rank may have made other optimizers before this one.
            owner = type(optimizer).__name__ if optimizer in self._others else index
            for kind, copies in kinds.items() if optimizer in optimizers else ():
                for copy in copies if kind[0] == index else ():
                    place = numbers.get(copy.parameter), tuple(copy.parameter.shape)
                    yield repr((owner, kind[1:], place)), kind, copy

    def _search(self) -> None:
        self._kinds = {
            kind: copies
            for kind, copies in self._list_candidates().items()
            if kind in self._certain or self._holds_weights(kind, copies)
        }
        self._copies, seen = [], set()
        # An average beside another iterate may be what the weights are made from.
        with_iterates = {kind[0] for kind in self._kinds if kind not in self._averages.kinds}
        moved = (copies for kind, copies in self._kinds.items() if kind[0] in with_iterates)
        for copy in itertools.chain.from_iterable(moved):
            if (found := copy.find()) is not None and found.data_ptr() not in seen:
                seen.add(found.data_ptr())
                self._copies.append(copy)
        optimizers = list(self._number_optimizers())
        wrapped = [each for each in self._copies if each.holder not in optimizers]
        self._slow = max(
            wrapped,
            key=lambda each: each.parameter.numel() * each.parameter.requires_grad,
            default=None,
        )
        self._last_merged = None

    def _holds_weights(self, kind: Hashable, copies: Sequence[Copy]) -> bool:
        rows, epsilon = [], 0.0
        for copy in copies:
            parameter, found = copy.parameter, copy.find()
            assert found is not None
            epsilon = max(epsilon, torch.finfo(found.dtype).eps, torch.finfo(parameter.dtype).eps)
            weights, gradient = sample(parameter), parameter.grad
            has_gradient = gradient is not None and gradient.layout == torch.strided
            columns = [sample(found).to(weights.device)]
            for each in (weights, self._first.get(parameter, weights)):
                columns += [each, each - each.mean()]
            columns.append(
                sample(gradient) if gradient is not None and has_gradient else 0 * weights
            )
            rows.append(torch.stack(columns))
        values, weights, centred, first, first_centred, gradients = (
            torch.cat(rows, 1).cpu().double()
        )

        def square(each: Tensor) -> float:
            return float(each.square().sum())

        def lies_near(target: Tensor, spread: Tensor) -> bool:
            """By the target's own scale. Beside weights that have grown, all else is small."""
            near = _NEAR * square(spread) if len(values) >= _LEAST_VALUES else 0.0
            near = max(near, epsilon**2 * square(target))
            # Where the loss is mostly the weights' norm, the gradients are near the weights too.
            return square(values - target) < min(near, _NEAR * square(values - gradients))

        holds = lies_near(weights, centred) or lies_near(first, first_centred)
        # Weights that start at zero are a sum of steps, as momentum is. Time tells those apart.
        if holds and self._steps and square(weights - first) < _NEAR * square(first):
            self._certain.add(kind)
        return holds
