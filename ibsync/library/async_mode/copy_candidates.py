"""Lists the tensors in an optimizer that may be copies of its parameters.

They are looked for in the optimizer, in the objects that it holds, and in wrappers whose `step`
calls its own. An object that holds a module is left out, as it may keep a checkpoint.
"""

import traceback
import types
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_SAMPLED_VALUES = 64  # Of each tensor.
_DEPTH = 5  # Of containers within an optimizer's attributes.

_Path = tuple[Any, ...]  # Keys and indices, from an optimizer's attributes down to a tensor.


class Copy(NamedTuple):
    """A tensor, or a run of a flat one, that may hold a parameter's values."""

    parameter: Tensor
    holder: object  # The optimizer, or a wrapper of it.
    path: _Path
    offset: int | None = None

    def find(self) -> Tensor | None:
        """Look it up anew, since a step or a checkpoint may have replaced it."""
        found: Any = self.holder
        for key in self.path:
            found = _child(found, key)
        if not isinstance(found, Tensor):
            return None
        if self.offset is not None:
            found = found.data[self.offset : self.offset + self.parameter.numel()]
        return _shaped_like(found, self.parameter)


def list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.numel()]


def find_wrappers(optimizer: Optimizer) -> list[object]:
    """The objects whose `step` has led to this call, and that hold the optimizer or each other."""
    chain: list[object] = [optimizer]
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "step" and frame.f_code.co_argcount:
            caller = frame.f_locals.get(frame.f_code.co_varnames[0])
            if _is_helper(caller) and any(each is chain[-1] for each in vars(caller).values()):
                chain.append(caller)
    return chain[1:]


def list_candidates(
    optimizer: Optimizer, holder: object, samples: Mapping[Tensor, Tensor]
) -> Iterator[tuple[Hashable, Copy]]:
    """Pair a holder's tensors with parameters. Those of one kind differ only in an index.

    Where only the values can tell which belong together, the parameters' `samples` do.
    """
    parameters = list_parameters(optimizer)
    own = {each.untyped_storage().data_ptr() for each in parameters}
    by_id = {id(each): each for each in parameters}
    unpaired: dict[Hashable, list[tuple[_Path, Tensor]]] = defaultdict(list)
    for path, tensor in _walk(vars(holder), (), optimizer, enters_helpers=True):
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
            yield kind, Copy(owner, holder, path)
    for attribute, found in unpaired.items():
        for copy in _pair(optimizer, holder, found, samples):
            yield attribute, copy


def _pair(
    optimizer: Optimizer,
    holder: object,
    found: Sequence[tuple[_Path, Tensor]],
    samples: Mapping[Tensor, Tensor],
) -> Iterator[Copy]:
    """Give each tensor the nearest parameter of its shape. A flat one may hold a whole group."""
    free = list_parameters(optimizer)
    groups = [list(free), *(group["params"] for group in optimizer.param_groups)]
    for path, tensor in found:
        fitting = [
            (each, view) for each in free if (view := _shaped_like(tensor, each)) is not None
        ]
        if fitting:
            values = sample(fitting[0][1])
            gaps = [(samples[each] - values.to(each.device)).norm() for each, _ in fitting]
            nearest = fitting[int(torch.stack(gaps).argmin())][0]
            free = [each for each in free if each is not nearest]
            yield Copy(nearest, holder, path)
        elif tensor.dim() == 1:
            for index, group in enumerate(groups):
                if len(tensor) == sum(each.numel() for each in group):
                    offset = 0
                    for each in groups.pop(index):
                        if _shaped_like(tensor[: each.numel()], each) is not None:
                            yield Copy(each, holder, path, offset)
                        offset += each.numel()
                    break


def _walk(
    container: Any, path: _Path, optimizer: Optimizer, *, enters_helpers: bool
) -> Iterator[tuple[_Path, Tensor]]:
    for key, child in list(
        container.items() if isinstance(container, Mapping) else enumerate(container)
    ):
        place = *path, key
        if isinstance(child, Tensor):
            plain = type(child).__torch_dispatch__ is Tensor.__torch_dispatch__
            if plain and child.layout == torch.strided and child.numel():
                yield place, child
        elif len(path) >= _DEPTH or child is optimizer:
            continue
        elif isinstance(child, Mapping | list | tuple):
            yield from _walk(child, place, optimizer, enters_helpers=enters_helpers)
        elif isinstance(child, Optimizer):
            yield from _walk(vars(child), place, optimizer, enters_helpers=enters_helpers)
        elif enters_helpers and _is_helper(child):
            yield from _walk(vars(child), place, optimizer, enters_helpers=False)


def _is_helper(value: object) -> bool:
    if isinstance(value, type | types.ModuleType | nn.Module) or not hasattr(value, "__dict__"):
        return False
    return not any(isinstance(each, nn.Module) for each in list(vars(value).values()))


def _child(holder: object, key: Any) -> object:
    if isinstance(holder, list | tuple):
        return holder[key] if isinstance(key, int) and key < len(holder) else None
    return (holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})).get(key)


def _shaped_like(tensor: Tensor, parameter: Tensor) -> Tensor | None:
    """A view in the parameter's shape, if the tensor could hold its values."""
    if not (tensor.is_complex() if parameter.is_complex() else tensor.is_floating_point()):
        return None
    if tensor.shape == parameter.shape:
        return tensor.data
    if tensor.shape == (parameter.numel(),) and tensor.is_contiguous():
        return tensor.data.view(parameter.shape)
    return None


def sample(tensor: Tensor) -> Tensor:
    """Evenly spaced values, in an order that does not depend on the tensor's strides."""
    count = tensor.numel()
    places = torch.arange(0, count, -(-count // _SAMPLED_VALUES) | 1, device=tensor.device)
    values = tensor.data.take(places)
    return torch.view_as_real(values).flatten().float() if values.is_complex() else values.float()
