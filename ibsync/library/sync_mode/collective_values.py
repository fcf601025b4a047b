"""Compares and sends nested values with tensors in them, as JSON and raw bytes, with no pickle."""

import hashlib
import json
from typing import Any

from torch import Tensor

from ibsync.collectives.group import Group, all_gather_json
from ibsync.library.model.serialization import bytes_of, decode, encode, find_unsendable

_HASHED_BYTES = 1 << 22  # At a time, since they are copied.


def broadcast(group: Group, value: object, root: int) -> Any:
    """Return the root's `value`. Other ranks get new tensors, on the CPU."""
    tensors: list[Tensor] = []
    tree = all_gather_json(group, encode(value, tensors) if group.rank == root else None)[root]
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
        for piece in bytes_of(tensor).split(_HASHED_BYTES):
            hashed.update(piece.to("cpu", copy=True).numpy().data)
    return hashed.hexdigest()


def can_send(value: object) -> bool:
    return not find_unsendable(value)
