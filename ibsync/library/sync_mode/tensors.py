"""Finds the tensors that a model and its optimizers have now, for sync mode."""

import json
import operator
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ibsync.collectives.operands import check_storage, span
from ibsync.errors import InputError


class ModelScanner:
    """The parameters, buffers and modules by name, as the last `scan` found them.

    User code may add, replace, resize or convert a tensor at any time, so scan before each use.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        self.modules: dict[str, nn.Module] = {}  # By the prefix of their tensors' names.
        self.parameters: dict[str, Tensor] = {}  # Tied ones once, and the optimizers' own too.
        self.buffers: dict[str, Tensor] = {}
        self.forms: dict[str, str] = {}  # Of the parameters.
        self.forms_crc = 0
        self.generation = 0  # Rises when a parameter comes or goes, or gets other memory.
        self._model = model
        self._members: list[object] = []  # As `_list_members` gave them for the names above.
        self._signatures: list[tuple[object, ...]] = []
        self._were_the_models: set[int] = set()  # The ids of the optimizers' parameters that were.
        self._without_replaced = False
        self._find_names()
        self.scan()

    def scan(self) -> None:
        members = self._list_members()
        if len(members) != len(self._members) or any(map(operator.is_not, members, self._members)):
            self._find_names()
        if (signatures := locate(self.parameters)) != self._signatures:
            self.forms = {name: describe(name, each) for name, each in self.parameters.items()}
            self.forms_crc = crc(self.forms)
            self._signatures = signatures
            self.generation += 1

    @contextmanager
    def without_replaced(self) -> Iterator[None]:
        """Leave out parameters that only an optimizer still holds, as after `assign=True`."""
        self._without_replaced, self._members = True, []
        try:
            yield
        finally:
            self._without_replaced, self._members = False, []

    def is_persistent(self, name: str) -> bool:
        """Whether this buffer belongs in `state_dict()`."""
        module, key = self._holder(name)
        return module is not None and key not in module._non_persistent_buffers_set

    def set_buffer(self, name: str, value: Tensor | None) -> None:
        """Write to the buffer, or put `value` in its place if their forms differ."""
        module, key = self._holder(name)
        old = self.buffers.get(name)
        if module is None or value is old:
            return
        if value is not None and old is not None and _can_hold(old, value):
            overwrite(old, value)
        else:
            like = old if old is not None else next(iter(self.parameters.values()), value)
            module._buffers[key] = None if value is None else value.to(like.device)  # type: ignore[union-attr]

    def _holder(self, name: str) -> tuple[nn.Module | None, str]:
        path, dot, key = name.rpartition(".")
        return self.modules.get(path + dot), key

    def _list_members(self) -> list[object]:
        """Return all that the known modules and the optimizers hold, which is quick."""
        members: list[object] = []
        for module in self.modules.values():
            for holder in (module._modules, module._parameters, module._buffers):
                if holder:
                    members += holder.keys()
                    members += holder.values()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                members += group["params"]
        return members

    def _find_names(self) -> None:
        self.modules = {f"{path}." if path else "": m for path, m in self._model.named_modules()}
        first: dict[int, tuple[str, Tensor]] = {}
        buffers = []
        for prefix, module in self.modules.items():
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    first.setdefault(id(parameter), (prefix + key, parameter))
            buffers += [(prefix + key, b) for key, b in module._buffers.items() if b is not None]
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        optimized = {
            id(parameter): (f"param_groups[{index}][{place}]", parameter)
            for index, group in enumerate(groups)
            for place, parameter in enumerate(group["params"])
        }
        self._were_the_models = (self._were_the_models | first.keys()) & optimized.keys()
        for identity, named in optimized.items():
            if not (self._without_replaced and identity in self._were_the_models):
                first.setdefault(identity, named)
        self.parameters, self.buffers = (
            {name: each for name, each in pairs if not nn.parameter.is_lazy(each)}
            for pairs in (first.values(), buffers)
        )
        # A lazy tensor gets its values in place, so the names must be found again until it has.
        has_lazy = len(self.parameters) + len(self.buffers) < len(first) + len(buffers)
        self._members = [] if has_lazy else self._list_members()


def locate(named: Mapping[str, Tensor]) -> list[tuple[object, ...]]:
    """Return a value that changes when one of these tensors is replaced, moved or reshaped."""
    try:
        return [
            (name, id(each), each.data_ptr(), each.shape, each.stride(), each.dtype)
            for name, each in named.items()
        ]
    except RuntimeError:  # `describe` names the cause.
        return [()]


def describe(name: str, tensor: Tensor) -> str:
    """Return a tensor's shape, dtype and layout. Raises if its values cannot be read."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise InputError(
            f"{name} is sparse, quantized or nested, and sync mode needs plain tensors. Convert "
            "it, or keep it in an attribute that is neither a parameter nor a buffer."
        )
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise InputError(
            f"{name} is sharded, wrapped or on the meta device. Sync mode needs plain tensors, "
            "and all of the model on each rank."
        )
    check_storage(tensor, name)
    return f"{tuple(tensor.shape)} of {tensor.dtype}, strides {dense_strides(tensor)}"


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides of a copy with no gaps or overlaps, which torch gives a gradient too."""
    return torch.empty_like(tensor, device="meta").stride()


def has_repeats(tensor: Tensor) -> bool:
    """Whether elements share their memory, as after `expand`, so that it cannot be written."""
    return 0 in tensor.stride() and span(tensor) < tensor.numel()


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Copy without raising the tensor's version, which a graph that is still alive would mind."""
    if has_repeats(tensor):
        tensor.data = value.to(tensor.device)
    elif value is not tensor:
        with torch.inference_mode():
            tensor.data.copy_(value)


def crc(value: object) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _can_hold(tensor: Tensor, value: Tensor) -> bool:
    return (tensor.shape, tensor.dtype) == (value.shape, value.dtype)
