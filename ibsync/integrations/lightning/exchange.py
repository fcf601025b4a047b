"""Gathers and broadcasts tensors of any size, by `IBSync.broadcast`."""

import itertools
import math

import torch
from torch import Tensor

from ibsync import IBSync

_PART_BYTES = 3 << 20  # One broadcast takes at most 4 MiB.


def gather(sync: IBSync, own: list[Tensor], key: str) -> list[Tensor]:
    """Return the tensors of all ranks that take part, in the order of the ranks."""
    by_rank: dict[int, list[Tensor]] = {}
    for turn in itertools.count():
        sent = broadcast(sync, None if sync.rank in by_rank else own, f"{key}, turn {turn}")
        if sent is None:
            break
        by_rank[sent[0]] = sent[1]
    return [each for rank in sorted(by_rank) for each in by_rank[rank]]


def find_place(sync: IBSync, key: str) -> tuple[int, int]:
    """Return this rank's index among the ranks that take part, and their number."""
    own = sync.rank
    present = sorted({own, *map(int, gather(sync, [torch.tensor(own)], key))})
    return present.index(own), len(present)


def broadcast(sync: IBSync, own: list[Tensor] | None, key: str) -> tuple[int, list[Tensor]] | None:
    """Return the number and the tensors of the first rank that has any, or None.

    The list is empty if that rank has died while it sent them.
    """
    header, packed = None, torch.empty(0, dtype=torch.uint8)
    if own is not None:
        flat = (each.detach().cpu().contiguous().reshape(-1).view(torch.uint8) for each in own)
        packed = torch.cat([packed, *flat])
        forms = [(each.dtype, each.shape) for each in own]
        header = sync.rank, forms, packed[:_PART_BYTES]
    if (header := sync.broadcast(header, key=key)) is None:
        return None
    sender, forms, first = header
    sizes, parts = [dtype.itemsize * math.prod(shape) for dtype, shape in forms], [first]
    for start in range(_PART_BYTES, sum(sizes), _PART_BYTES):
        part = packed[start : start + _PART_BYTES] if sender == sync.rank else None
        if (part := sync.broadcast(part, key=(key, start))) is None:
            return sender, []
        parts.append(part)
    tensors = [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in forms]
    for tensor, content in zip(tensors, torch.cat(parts).split(sizes or [0]), strict=False):
        tensor.view(-1).view(torch.uint8).copy_(content)
    return sender, tensors
