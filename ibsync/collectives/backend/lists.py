"""torch's collectives on lists of tensors, whose sizes may differ, in terms of a group's."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ibsync.collectives.group import Group, Operation
from ibsync.errors import InputError


def all_gather(group: Group, outputs: Sequence[Tensor], given: Tensor) -> None:
    _unpack(group.all_gather(_pack([given], _room(group, outputs))[0]), outputs)


def reduce_scatter(group: Group, output: Tensor, given: Sequence[Tensor], op: Operation) -> None:
    _unpack(group.reduce_scatter(_pack(given, _room(group, given)), op), [output])


def all_to_all(group: Group, outputs: Sequence[Tensor], given: Sequence[Tensor]) -> None:
    room = group.all_reduce(np.array(max(_room(group, given), _room(group, outputs))), "max")
    _unpack(group.all_to_all(_pack(given, int(room))), outputs)


def gather(group: Group, outputs: Sequence[Tensor] | None, given: Tensor) -> None:
    """Only the root has `outputs`."""
    rows = group.all_gather(given.flatten())
    if outputs:
        _unpack(rows, outputs)


def scatter(group: Group, output: Tensor, given: Sequence[Tensor] | None, root: int) -> None:
    """Only the root has `given`."""
    rows = (
        _pack(given, _room(group, given)) if given else output.new_empty(group.size, output.numel())
    )
    _unpack(group.broadcast(rows, root)[group.rank, None], [output])


def _room(group: Group, tensors: Sequence[Tensor]) -> int:
    if len(tensors) != group.size:
        raise InputError(f"The list has {len(tensors)} tensors; it must have {group.size}.")
    return max(each.numel() for each in tensors)


def _pack(tensors: Sequence[Tensor], room: int) -> Tensor:
    rows = tensors[0].new_zeros(len(tensors), room)
    for row, tensor in zip(rows, tensors, strict=True):
        row[: tensor.numel()] = tensor.flatten()
    return rows


def _unpack(rows: Tensor, tensors: Sequence[Tensor]) -> None:
    for row, tensor in zip(rows, tensors, strict=True):
        tensor.copy_(row[: tensor.numel()].view(tensor.shape))
