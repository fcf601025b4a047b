"""torch's collectives on lists of tensors, whose sizes may differ, in terms of a group's."""

import zlib
from collections.abc import Sequence

import numpy as np
from torch import Tensor, empty_like

from ibsync.collectives.group import Group, Operation, check_root, communicator_of
from ibsync.errors import ClusterError, InputError


def all_gather(group: Group, outputs: Sequence[Tensor], given: Tensor) -> None:
    """Fill each of `outputs` with that rank's tensor."""
    padded_size = _common_size(group, "all_gather", outputs, given)
    _unpack(group.all_gather(_pack([given], padded_size)[0]), outputs)


def reduce_scatter(group: Group, output: Tensor, given: Sequence[Tensor], op: Operation) -> None:
    """Reduce all ranks' lists, and fill `output` with this rank's entry."""
    padded_size = _common_size(group, "reduce_scatter", given, output)
    _unpack(group.reduce_scatter(_pack(given, padded_size), op), [output])


def all_to_all(group: Group, outputs: Sequence[Tensor], given: Sequence[Tensor]) -> None:
    """Send each rank its entry of `given`, and fill `outputs` with what they send."""
    awaited, sent = _counts(group, outputs), _counts(group, given)
    largest = max(sent)
    coming = group.all_to_all(np.array([(count, largest) for count in sent]))
    for peer, count in enumerate(coming[:, 0]):
        if count != awaited[peer]:
            what = (
                f"expects {awaited[peer]} elements from rank {peer} in all_to_all, which sends it "
                f"{count}. Make the split sizes agree"
            )
            communicator_of(group).abort(what)
            raise ClusterError(f"The group has failed: rank {group.rank} {what}.")
    _unpack(group.all_to_all(_pack(given, int(coming[:, 1].max()))), outputs)


def reduce(group: Group, tensor: Tensor, op: Operation, root: int) -> None:
    """Reduce all ranks' tensors into the root's."""
    communicator_of(group).barrier(f"reduce(root {check_root(group, root)})")
    group.all_reduce(tensor, op, out=tensor if root == group.rank else empty_like(tensor))


def gather(group: Group, outputs: Sequence[Tensor] | None, given: Tensor, root: int) -> None:
    """Fill `outputs`, which only the root has, with each rank's tensor."""
    if outputs:
        _require_like(_counts(group, outputs), given)
    communicator_of(group).barrier(f"gather(root {check_root(group, root)})")
    rows = group.all_gather(given.flatten())
    if outputs:
        _unpack(rows, outputs)


def scatter(group: Group, output: Tensor, given: Sequence[Tensor] | None, root: int) -> None:
    """Fill `output` with this rank's entry of `given`, which only the root has."""
    if given:
        _require_like(_counts(group, given), output)
    communicator_of(group).barrier(f"scatter(root {check_root(group, root)})")
    rows = _pack(given, output.numel()) if given else output.new_empty(group.size, output.numel())
    _unpack(group.broadcast(rows, root)[group.rank, None], [output])


def _common_size(group: Group, call: str, tensors: Sequence[Tensor], own: Tensor) -> int:
    """The largest size in a list that all ranks have. Padding to it must hide no disagreement."""
    counts = _counts(group, tensors)
    _require_like([counts[group.rank]], own)
    if len(set(counts)) > 1:
        communicator_of(group).barrier(
            f"{call}(uneven sizes #{zlib.crc32(repr(counts).encode()):08x})"
        )
    return max(counts)


def _require_like(counts: Sequence[int], own: Tensor) -> None:
    for count in counts:
        if count != own.numel():
            raise InputError(
                f"This rank's tensor has {own.numel()} elements, but one in the list that must "
                f"match it has {count}. Give them the same size."
            )


def _counts(group: Group, tensors: Sequence[Tensor]) -> list[int]:
    if len(tensors) != group.size:
        raise InputError(f"The list has {len(tensors)} tensors; it must have {group.size}.")
    return [each.numel() for each in tensors]


def _pack(tensors: Sequence[Tensor], padded_size: int) -> Tensor:
    rows = tensors[0].new_zeros(len(tensors), padded_size)
    for row, tensor in zip(rows, tensors, strict=True):
        row[: tensor.numel()] = tensor.flatten()
    return rows


def _unpack(rows: Tensor, tensors: Sequence[Tensor]) -> None:
    for row, tensor in zip(rows, tensors, strict=True):
        tensor.copy_(row[: tensor.numel()].view(tensor.shape))
