"""Compares and sends nested values with tensors in them, as JSON and raw bytes, with no pickle."""

import hashlib
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ibsync.collectives.group import Group

_SEQUENCES = {"list": list, "tuple": tuple, "bytes": bytes, "Size": torch.Size}


def gather(group: Group, value: object) -> list[Any]:
    """Return every rank's `value`, which JSON must be able to hold."""
    text = json.dumps(value).encode()
    size_bytes = int(group.all_reduce(np.array([len(text)]), "max")[0])
    rows = group.all_gather(np.frombuffer(text.ljust(size_bytes), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def broadcast(group: Group, value: object, root: int) -> Any:
    """Return the root's `value`. Other ranks get new tensors, on the CPU."""
    tensors: list[Tensor] = []
    tree = gather(group, _encode(value, tensors) if group.rank == root else None)[root]
    if group.rank != root:
        value = _decode(tree, tensors)
    for tensor in tensors:
        group.broadcast(_bytes_of(tensor), root)
    return value


def digest(value: object) -> str | None:
    """Return the SHA-256 of a value, or None if `broadcast` cannot send it."""
    tensors: list[Tensor] = []
    try:
        hashed = hashlib.sha256(json.dumps(_encode(value, tensors)).encode())
    except TypeError:
        return None
    for tensor in tensors:
        hashed.update(_bytes_of(tensor).to("cpu", copy=True).numpy().data)
    return hashed.hexdigest()


def _bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's own memory if it is contiguous, and else a copy."""
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8)


def _encode(value: object, tensors: list[Tensor]) -> Any:
    """Return a tree for JSON, and append the tensors that it leaves out."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
        tensors.append(value)
        return ["tensor", _encode(value.dtype, tensors), list(value.shape)]
    if isinstance(value, np.ndarray):
        return ["array", _encode(torch.from_numpy(value.copy()), tensors)]
    if isinstance(value, np.number | np.bool_):
        return ["scalar", value.dtype.name, value.item()]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, dict):
        return ["dict", *(_encode(pair, tensors) for pair in value.items())]
    if isinstance(value, list | tuple | bytes) and type(value) in _SEQUENCES.values():
        return [type(value).__name__, *(_encode(each, tensors) for each in value)]
    raise TypeError(type(value).__name__)


def _decode(tree: Any, tensors: list[Tensor]) -> Any:
    """Return the value with empty tensors in it, which are also appended, to be filled."""
    if not isinstance(tree, list):
        return tree
    kind, *parts = tree
    if kind == "tensor":
        tensors.append(torch.empty(parts[1], dtype=_decode(parts[0], tensors), device="cpu"))
        return tensors[-1]
    if kind == "array":
        return _decode(parts[0], tensors).numpy()
    if kind == "scalar":
        return np.dtype(parts[0]).type(parts[1])
    if kind == "dtype":
        return getattr(torch, parts[0])
    return (dict if kind == "dict" else _SEQUENCES[kind])(_decode(each, tensors) for each in parts)
