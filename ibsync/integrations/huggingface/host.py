"""The collectives among one host's processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Host:
    """The processes that are one rank of the job. With only one, no call communicates."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self._device = group, device
        self.rank = dist.get_rank(self.group) if self.group else 0
        self.size = dist.get_world_size(self.group) if self.group else 1

    def close(self) -> None:
        """From now on each process is by itself."""
        self.group, self.rank, self.size = None, 0, 1

    def barrier(self) -> None:
        self.max(0)

    def max(self, number: int) -> int:
        if not self.group:
            return number
        value = torch.tensor(number, dtype=torch.int64, device=self._device)
        dist.all_reduce(value, dist.ReduceOp.MAX, self.group)
        return int(value)

    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.detach().clone()
        if self.group:
            total = total.to(self._device)
            dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def gather(self, tensor: Tensor) -> Tensor:
        if not self.group:
            return tensor
        own = torch.atleast_1d(tensor.detach()).to(self._device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, self.group)
        return torch.cat(parts).to(tensor.device)

    def gather_lists(self, items: Any) -> Any:
        if not self.group:
            return items
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, items, self.group)
        return [each for part in parts for each in part]

    def pad(self, tensor: Tensor, dim: int, value: float, *, at_start: bool) -> Tensor:
        """Make a dimension as long as it is in any process."""
        if not -tensor.ndim <= dim < tensor.ndim:
            return tensor
        shape = list(tensor.shape)
        shape[dim] = self.max(shape[dim]) - shape[dim]
        if not shape[dim]:
            return tensor
        padding = tensor.new_full(shape, value)
        return torch.cat([padding, tensor] if at_start else [tensor, padding], dim)
