"""Finds the optimizer state that holds the weights, and moves it when a merge moves them.

Float32 masters, Lookahead's slow weights, an average and a schedule-free iterate are all such
state. Left behind, it would undo each merge. It is known by its values: it lies near the weights,
while momentum and other statistics of the gradients do not.
"""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

_SAMPLED_VALUES = 64  # Of each tensor.
_LEAST_VALUES = 32  # With fewer, only an exact copy is told from chance.
_NEAR = 0.25  # The squared distance from the weights, as a share of their variance.
_DEPTH = 5  # Of containers within an optimizer's attributes.

_Path = tuple[Any, ...]  # Keys and indices, from an optimizer's attributes down to a tensor.


class _Copy(NamedTuple):
    """A tensor, or a run of a flat one, that may hold a parameter's values."""

    parameter: Tensor
    optimizer: Optimizer
    path: _Path
    offset: int | None = None

    def find(self) -> Tensor | None:
        """Look it up anew, since a step or a checkpoint may have replaced it."""
        found: Any = self.optimizer
        for key in self.path:
            found = _children(found).get(key)
        if not isinstance(found, Tensor):
            return None
        if self.offset is not None:
            found = found.data[self.offset : self.offset + self.parameter.numel()]
        return _shaped_like(found, self.parameter)


_Kinds = dict[Hashable, list[_Copy]]  # Those of one kind are judged together.


class WeightCopies:
    """The optimizers' copies of the weights."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._kinds: _Kinds = {}
        self._copies: list[_Copy] = []  # Of those kinds, each tensor once.
        self._certain: set[Hashable] = set()  # Kinds of state that need not stay near the weights.
        self._first: dict[Tensor, Tensor] = {}  # Samples of the weights before the first step.
        self._steps = self._entries = 0
        self._search()

    def note_start(self) -> None:
        self._first = {p: _sample(p) for each in self._optimizers for p in _parameters(each)}

    def after_step(self) -> None:
        """Search again if the optimizers may have made new state."""
        self._steps += 1
        entries = sum(
            len(each.state) + sum(map(operator.length_hint, each.state.values()))
            for each in self._optimizers
        )
        if entries != self._entries or self._steps.bit_count() == 1:
            self._entries = entries
            self._search()

    def export_offsets(self) -> dict[str, tuple[Tensor, bool]]:
        """How far each copy lies from its parameter, and whether it surely is one."""
        offsets = {}
        for name, kind, copy in self._name_copies(self._kinds):
            if (found := copy.find()) is not None:
                offsets[name] = found - copy.parameter.data.to(found.device), kind in self._certain
        return offsets

    def import_offsets(self, offsets: Mapping[str, tuple[Tensor, bool]]) -> None:
        """Put the copies as far from these weights as another rank's lay from its own."""
        for name, kind, copy in self._name_copies(self._list_candidates()):
            if name in offsets and (found := copy.find()) is not None:
                offset, is_certain = offsets[name]
                found.copy_(offset.to(found.device) + copy.parameter.data.to(found.device))
                self._certain |= {kind} if is_certain else set()
        self._search()

    def following(self) -> contextlib.AbstractContextManager[None]:
        """Add to each copy what its parameter gains inside this block."""
        return self._following() if self._copies else contextlib.nullcontext()

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        pairs = [(found, c.parameter) for c in self._copies if (found := c.find()) is not None]
        for copy, parameter in pairs:
            copy.sub_(parameter.data.to(copy.device))
        try:
            yield
        finally:
            for copy, parameter in pairs:
                copy.add_(parameter.data.to(copy.device))

    def _list_candidates(self) -> _Kinds:
        kinds: _Kinds = defaultdict(list)
        for index, optimizer in enumerate(self._optimizers):
            for kind, copy in _candidates(optimizer):
                kinds[index, kind].append(copy)
        return kinds

    def _name_copies(self, kinds: _Kinds) -> Iterator[tuple[str, Hashable, _Copy]]:
        """Give each copy a name that is the same on all ranks."""
        parameters = (each for optimizer in self._optimizers for each in _parameters(optimizer))
        numbers = {each: number for number, each in enumerate(parameters)}
        for kind, copies in kinds.items():
            for copy in copies:
                if copy.parameter in numbers:
                    yield repr((kind, numbers[copy.parameter])), kind, copy

    def _search(self) -> None:
        self._kinds = {
            kind: copies
            for kind, copies in self._list_candidates().items()
            if kind in self._certain or self._holds_weights(kind, copies)
        }
        self._copies, seen = [], set()
        for copy in itertools.chain.from_iterable(self._kinds.values()):
            if (found := copy.find()) is not None and found.data_ptr() not in seen:
                seen.add(found.data_ptr())
                self._copies.append(copy)

    def _holds_weights(self, kind: Hashable, copies: Sequence[_Copy]) -> bool:
        rows, epsilon = [], 0.0
        for copy in copies:
            parameter, found = copy.parameter, copy.find()
            assert found is not None
            epsilon = max(epsilon, torch.finfo(found.dtype).eps, torch.finfo(parameter.dtype).eps)
            weights, gradient = _sample(parameter), parameter.grad
            has_gradient = gradient is not None and gradient.layout == torch.strided
            columns = [_sample(found).to(weights.device), weights, weights - weights.mean()]
            columns.append(self._first.get(parameter, weights))
            columns.append(
                _sample(gradient) if gradient is not None and has_gradient else 0 * weights
            )
            rows.append(torch.stack(columns))
        values, weights, centred, first, gradients = torch.cat(rows, 1).cpu().double()

        def square(each: Tensor) -> float:
            return float(each.square().sum())

        apart = min(square(values - weights), square(values - first) if first.any() else torch.inf)
        near = _NEAR * square(centred) if len(values) >= _LEAST_VALUES else 0.0
        holds = apart < max(near, epsilon**2 * square(weights))
        # Where the loss is mostly the weights' norm, the gradients are near the weights too.
        holds &= apart < _NEAR * square(values - gradients)
        # Weights that start at zero are a sum of steps, as momentum is. Time tells those apart.
        if holds and self._steps and square(weights - first) < _NEAR * square(first):
            self._certain.add(kind)
        return holds


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.numel()]


def _candidates(optimizer: Optimizer) -> Iterator[tuple[Hashable, _Copy]]:
    """Pair the optimizer's tensors with parameters. Those of one kind differ only in an index."""
    parameters = _parameters(optimizer)
    own = {each.untyped_storage().data_ptr() for each in parameters}
    by_id = {id(each): each for each in parameters}
    unpaired: dict[Hashable, list[tuple[_Path, Tensor]]] = defaultdict(list)
    for path, tensor in _walk(optimizer, ()):
        if tensor.untyped_storage().data_ptr() in own:
            continue
        keys = [id(key) if isinstance(key, Tensor) else key for key in path]
        owner = next((by_id[key] for key in keys if key in by_id), None)
        kind = tuple(key for key in path if isinstance(key, str))
        if owner is None:
            # A dict of tensors by the parameters' names is one kind, as a list is.
            unpaired[kind[:-1] if len(kind) > 1 and kind[-1] is path[-1] else kind].append(
                (path, tensor)
            )
        elif isinstance(path[-1], int) and path[-1] not in by_id:
            continue  # A list for each parameter is a history of steps, as L-BFGS has.
        elif _shaped_like(tensor, owner) is not None:
            yield kind, _Copy(owner, optimizer, path)
    for attribute, found in unpaired.items():
        for copy in _pair(optimizer, found):
            yield attribute, copy


def _pair(optimizer: Optimizer, found: Sequence[tuple[_Path, Tensor]]) -> Iterator[_Copy]:
    """Give each tensor the nearest parameter of its shape. A flat one may hold a whole group."""
    free = _parameters(optimizer)
    groups = [list(free), *(group["params"] for group in optimizer.param_groups)]
    for path, tensor in found:
        fitting = [
            (each, view) for each in free if (view := _shaped_like(tensor, each)) is not None
        ]
        if fitting:
            sample = _sample(fitting[0][1])
            gaps = [(_sample(each) - sample.to(each.device)).norm() for each, _ in fitting]
            nearest = fitting[int(torch.stack(gaps).argmin())][0]
            free = [each for each in free if each is not nearest]
            yield _Copy(nearest, optimizer, path)
        elif tensor.dim() == 1:
            for index, group in enumerate(groups):
                if len(tensor) == sum(each.numel() for each in group):
                    offset = 0
                    for each in groups.pop(index):
                        if _shaped_like(tensor[: each.numel()], each) is not None:
                            yield _Copy(each, optimizer, path, offset)
                        offset += each.numel()
                    break


def _walk(holder: object, path: _Path) -> Iterator[tuple[_Path, Tensor]]:
    for key, child in list(_children(holder).items()):
        if isinstance(child, Tensor):
            plain = type(child).__torch_dispatch__ is Tensor.__torch_dispatch__
            if plain and child.layout == torch.strided and child.numel():
                yield (*path, key), child
        elif len(path) < _DEPTH:
            yield from _walk(child, (*path, key))


def _children(holder: object) -> Mapping[Any, Any]:
    if isinstance(holder, Mapping):
        return holder
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    return vars(holder) if isinstance(holder, Optimizer) else {}


def _shaped_like(tensor: Tensor, parameter: Tensor) -> Tensor | None:
    """A view in the parameter's shape, if the tensor could hold its values."""
    if not (tensor.is_complex() if parameter.is_complex() else tensor.is_floating_point()):
        return None
    if tensor.shape == parameter.shape:
        return tensor.data
    if tensor.shape == (parameter.numel(),) and tensor.is_contiguous():
        return tensor.data.view(parameter.shape)
    return None


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced values, in an order that does not depend on the tensor's strides."""
    count = tensor.numel()
    places = torch.arange(0, count, -(-count // _SAMPLED_VALUES) | 1, device=tensor.device)
    values = tensor.data.take(places)
    return torch.view_as_real(values).flatten().float() if values.is_complex() else values.float()
