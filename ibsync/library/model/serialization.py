"""Encodes nested values with tensors in them as JSON and raw bytes, with no pickle."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "bytes": bytes, "Size": torch.Size}


def pack(value: object) -> bytes:
    """Return a value as bytes. Raises TypeError at anything that `encode` does not know."""
    tensors: list[Tensor] = []
    tree = json.dumps(encode(value, tensors)).encode()
    return b"".join(
        [tree, b"\n", *(bytes_of(each).to("cpu", copy=True).numpy().data for each in tensors)]
    )


def unpack(packed: bytes) -> Any:
    tensors: list[Tensor] = []
    offset = packed.index(b"\n") + 1
    value = decode(json.loads(packed[:offset]), tensors)
    for each in tensors:
        bytes_of(each).numpy()[:] = np.frombuffer(packed, np.uint8, each.nbytes, offset)
        offset += each.nbytes
    return value


def bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's own memory if it is contiguous, and else a copy."""
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8)


def encode(value: object, tensors: list[Tensor]) -> Any:
    """Return a tree for JSON, and append the tensors that it leaves out."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
        tensors.append(value)
        return ["tensor", encode(value.dtype, tensors), list(value.shape)]
    if isinstance(value, np.ndarray):
        return ["array", encode(torch.from_numpy(value.copy()), tensors)]
    if isinstance(value, np.number | np.bool_):
        return ["scalar", value.dtype.name, value.item()]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, dict):
        return ["dict", *(encode(pair, tensors) for pair in value.items())]
    if isinstance(value, list | tuple | bytes) and type(value) in _SEQUENCES.values():
        return [type(value).__name__, *(encode(each, tensors) for each in value)]
    raise TypeError(type(value).__name__)


def decode(tree: Any, tensors: list[Tensor]) -> Any:
    """Return the value with empty tensors in it, which are also appended, to be filled."""
    if not isinstance(tree, list):
        return tree
    kind, *parts = tree
    if kind == "tensor":
        tensors.append(torch.empty(parts[1], dtype=decode(parts[0], tensors), device="cpu"))
        return tensors[-1]
    if kind == "array":
        return decode(parts[0], tensors).numpy()
    if kind == "scalar":
        return np.dtype(parts[0]).type(parts[1])
    if kind == "dtype":
        return getattr(torch, parts[0])
    return (dict if kind == "dict" else _SEQUENCES[kind])(decode(each, tensors) for each in parts)
