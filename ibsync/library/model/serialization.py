"""Encodes nested values with tensors in them as JSON and raw bytes, with no pickle.

It imports torch only for values that hold torch's.
"""

import importlib
import json
import sys
from collections import Counter, defaultdict, deque
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

_SEQUENCES = {each.__name__: each for each in (list, tuple, bytes, set)}
_DEFAULTS = {each.__name__: each for each in (int, float, bool, str, list, dict, set)}
_PLAIN_KINDS = "biufcSU"  # Of numpy's dtypes.
_SPECIAL_METHODS = {"__new__", "__del__", "__slots__", "__setstate__", "__reduce__"}


def pack(value: object) -> bytes:
    """Return a value as bytes. Raises TypeError at anything that `encode` does not know."""
    leaves: list[Any] = []
    tree = json.dumps(encode(value, leaves)).encode()
    return b"".join([tree, b"\n", *(_memory_of(each).data for each in leaves)])


def unpack(packed: bytes | bytearray) -> Any:
    leaves: list[Any] = []
    offset = packed.index(b"\n") + 1
    value = decode(json.loads(packed[:offset]), leaves)
    for each in map(_memory_of, leaves):
        each[:] = np.frombuffer(packed, np.uint8, len(each), offset)
        offset += len(each)
    return value


def find_unsendable(value: object) -> str:
    """The type of something in a value that `encode` does not know, or "" if there is none."""
    try:
        encode(value, [])
    except TypeError as error:
        return str(error)
    return ""


def is_plain_class(kind: type, *, slots: bool = False) -> bool:
    """Whether its objects are only their attributes, so that making one runs none of its code."""
    special = _SPECIAL_METHODS - {"__slots__"} if slots else _SPECIAL_METHODS
    if slots and getattr(getattr(kind, "__setstate__", None), "__module__", "") == "dataclasses":
        special -= {"__setstate__"}
    return all(special.isdisjoint(vars(each)) for each in kind.__mro__[:-1])


def bytes_of(tensor: "Tensor | NDArray[Any]") -> "Tensor":
    """The tensor's own memory if it is contiguous, and else a copy."""
    import torch

    if isinstance(tensor, np.ndarray):
        return torch.from_numpy(_memory_of(tensor))
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8)


def encode(value: Any, leaves: list[Any]) -> Any:
    """Return a tree for JSON, and append the tensors and arrays that it leaves out."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in _PLAIN_KINDS:
        leaves.append(value.copy())
        return ["array", value.dtype.str, list(value.shape)]
    if isinstance(value, np.integer | np.floating | np.bool_):
        return ["scalar", value.dtype.name, value.item()]
    if isinstance(value, defaultdict) and (factory := value.default_factory):
        if factory not in _DEFAULTS.values():
            raise TypeError("defaultdict with a function of its own")
        return ["defaultdict", factory.__name__, encode(dict(value), leaves)]
    if isinstance(value, dict):
        kind = "Counter" if isinstance(value, Counter) else "dict"
        return [kind, *(encode(pair, leaves) for pair in value.items())]
    if type(value) is deque:
        return ["deque", value.maxlen, *(encode(each, leaves) for each in value)]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, *(encode(each, leaves) for each in value)]
    if torch := sys.modules.get("torch"):
        if torch.is_tensor(value) and value.layout == torch.strided and not value.is_quantized:
            leaves.append(value)
            return ["tensor", encode(value.dtype, leaves), list(value.shape)]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value).removeprefix("torch.")]
        if isinstance(value, torch.Size):
            return ["Size", *value]
    raise TypeError(type(value).__name__)


def decode(tree: Any, leaves: list[Any]) -> Any:
    """Return the value with empty tensors and arrays, which are also appended, to be filled."""
    if not isinstance(tree, list):
        return tree
    kind, *parts = tree
    if kind in ("array", "scalar") and np.dtype(parts[0]).kind not in _PLAIN_KINDS:
        raise TypeError(parts[0])
    if kind == "array":
        leaves.append(np.empty(parts[1], parts[0]))
        return leaves[-1]
    if kind == "scalar":
        return np.dtype(parts[0]).type(parts[1])
    if kind == "deque":
        return deque((decode(each, leaves) for each in parts[1:]), parts[0])
    if kind == "defaultdict":
        return defaultdict(_DEFAULTS[parts[0]], decode(parts[1], leaves))
    if kind == "Counter":
        return Counter(dict(decode(each, leaves) for each in parts))
    if kind == "dict" or kind in _SEQUENCES:
        return _SEQUENCES.get(kind, dict)(decode(each, leaves) for each in parts)
    torch = importlib.import_module("torch")
    if kind == "tensor":
        leaves.append(torch.empty(parts[1], dtype=decode(parts[0], leaves), device="cpu"))
        return leaves[-1]
    return getattr(torch, parts[0]) if kind == "dtype" else torch.Size(parts)


def _memory_of(leaf: Any) -> NDArray[np.uint8]:
    """The bytes of a leaf, which are its own if it is contiguous and on the CPU."""
    if isinstance(leaf, np.ndarray):
        return leaf.reshape(-1).view(np.uint8)
    # Unlike `numpy()`, this leaves the tensor free to be resized.
    return np.from_dlpack(bytes_of(leaf).cpu()).view(np.uint8)
