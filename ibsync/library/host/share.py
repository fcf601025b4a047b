"""A process's share of a wrapped model's weights, which it alone takes to the other hosts.

Of a sharded parameter that is its shard. The replicated parameters are laid end to end and cut into
equal slices, which the host gathers after each merge. Buffers are the first process's.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ibsync.library.async_mode.model_tensors import ModelTensors
from ibsync.library.host.wrap import Wrap, is_shard
from ibsync.library.model import inventory

_PADDING = "(the padding of an empty share)"
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class ShareTensors(ModelTensors):
    """The share's tensors, which are views of the model's."""

    def __init__(self, wrap: Wrap, index: int) -> None:
        self._wrap, self._index = wrap, index
        self.parameters = {  # Those that are tied, once.
            inventory.plain_prefix(name).rstrip("."): each
            for name, each in wrap.module.named_parameters()
        }
        self._sliced = [
            name
            for name, each in self.parameters.items()
            if not is_shard(each) and (each.requires_grad or inventory.can_merge(each))
        ]
        for name in self._sliced:
            inventory.check_learnt(name, self.parameters[name])
        self._addresses: list[tuple[int, torch.dtype]] = []
        self._make_views()
        super().__init__(wrap.module, ())
        for item in self.items:
            item.part_of = self.parameters.get(item.name)

    def refresh(self) -> bool:
        if self._make_views():  # FSDP2 may move a shard, as at its first forward pass.
            self._holdings = []
        return super().refresh()

    def gather(self) -> None:
        """Give each process the others' slices. All must call it."""
        sizes = [sum(map(len, pieces)) for pieces in self._slices]
        if len(sizes) == 1 or not any(sizes):
            return
        longest = max(sizes) + -max(sizes) % 16
        rows = torch.empty(len(sizes), longest, dtype=torch.uint8, device=self._wrap.device)
        own = torch.empty_like(rows[0])
        if pieces := self._slices[self._index]:
            torch.cat(pieces, out=own[: sizes[self._index]])
        all_gather(rows.view(-1), own, self._wrap.group)
        for index, pieces in enumerate(self._slices):
            if pieces and index != self._index:
                gathered = rows[index, : sizes[index]].split(list(map(len, pieces)))
                torch._foreach_copy_(pieces, gathered)

    def list_unshared(self) -> dict[str, Tensor]:
        """The tensors that only the first process keeps in step with the other hosts."""
        state = inventory.walk_state(self._wrap.module)
        buffers = {name: each for name, each, is_buffer in state if is_buffer}
        whole = self.parameters.keys() - self._sliced
        return buffers | {n: self.parameters[n] for n in whole if not is_shard(self.parameters[n])}

    def _walk(self, module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
        for name, view in self.views.items():
            yield name, view, False
        if self._index == 0:
            yield from (each for each in inventory.walk_state(module) if each[2])

    def _make_views(self) -> bool:
        """Return whether a parameter has moved since the last call."""
        with torch.no_grad():
            local = {name: to_local(each) for name, each in self.parameters.items()}
        addresses = [(each.data_ptr(), each.dtype) for each in local.values()]
        if addresses == self._addresses:
            return False
        flats = {name: inventory.flatten(local[name]) for name in self._sliced}
        slices = _cut(flats, self._wrap.group.size())
        self._slices = [[piece.view(torch.uint8) for piece in each.values()] for each in slices]
        views = {
            name: each.data
            for name, each in local.items()
            if is_shard(self.parameters[name]) or (self._index == 0 and name not in flats)
        } | slices[self._index]
        for name, view in views.items():
            view.requires_grad_(self.parameters[name].requires_grad)
        if not any(each.numel() and each.is_floating_point() for each in views.values()):
            views[_PADDING] = torch.zeros(1, device=next(iter(local.values())).device)
        self.views, self._addresses = views, addresses
        return True


def to_local(tensor: Tensor) -> Tensor:
    """A DTensor's shard, or else the tensor."""
    local: Tensor = tensor.to_local() if is_shard(tensor) else tensor  # type: ignore[attr-defined]
    return local


def _cut(flats: dict[str, Tensor], count: int) -> Sequence[dict[str, Tensor]]:
    """Return `count` slices of equal length, each as its pieces of the flat tensors."""
    total = sum(map(len, flats.values()))
    slices: list[dict[str, Tensor]] = [{} for _ in range(count)]
    start = 0
    for name, flat in flats.items():
        for index, pieces in enumerate(slices):
            begin, end = (max(0, total * edge // count - start) for edge in (index, index + 1))
            if len(piece := flat[begin:end]):
                pieces[name] = piece.detach()
        start += len(flat)
    return slices
