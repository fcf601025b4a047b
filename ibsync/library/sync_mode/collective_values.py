"""Compares and sends nested values with tensors in them, as JSON and raw bytes, with no pickle."""

import hashlib
import json
from typing import Any

import numpy as np
from torch import Tensor

from ibsync.collectives.group import Group
from ibsync.library.model.serialization import bytes_of, decode, encode


def gather(group: Group, value: object) -> list[Any]:
    """Return every rank's `value`, which JSON must be able to hold."""
    text = json.dumps(value).encode()
    size_bytes = int(group.all_reduce(np.array([len(text)]), "max")[0])
    rows = group.all_gather(np.frombuffer(text.ljust(size_bytes), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def broadcast(group: Group, value: object, root: int) -> Any:
    """Return the root's `value`. Other ranks get new tensors, on the CPU."""
    tensors: list[Tensor] = []
    tree = gather(group, encode(value, tensors) if group.rank == root else None)[root]
    if group.rank != root:
        value = decode(tree, tensors)
    for tensor in tensors:
        group.broadcast(bytes_of(tensor), root)
    return value


def digest(value: object) -> str | None:
    """Return the SHA-256 of a value, or None if `broadcast` cannot send it."""
    tensors: list[Tensor] = []
    try:
        hashed = hashlib.sha256(json.dumps(encode(value, tensors)).encode())
    except TypeError:
        return None
    for tensor in tensors:
        hashed.update(bytes_of(tensor).to("cpu", copy=True).numpy().data)
    return hashed.hexdigest()
