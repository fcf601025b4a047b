"""The collectives among one host's processes."""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PATIENCE_S, _POLL_S = 1.0, 0.002  # For processes that have just ended the same step.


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

    def all_call(self, key: str) -> bool:
        """Whether all processes make this call, or only the first. `key` is new each time."""
        if not self.group:
            return True
        store = self.group.get_group_store()
        if self.rank:
            store.add(f"ibsync/{key}/callers", 1)
            return bool(store.get(f"ibsync/{key}"))
        deadline = time.monotonic() + _PATIENCE_S
        while (callers := 1 + store.add(f"ibsync/{key}/callers", 0)) < self.size:
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_S)
        store.set(f"ibsync/{key}", "all" if callers == self.size else "")
        return callers == self.size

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

    def gather_rows(self, tensor: Tensor, *, is_left_out: bool) -> Tensor:
        """`gather`, for tensors whose first dimensions may differ."""
        if not self.group:
            return tensor
        own = torch.atleast_1d(tensor)
        counts = self.gather(torch.tensor(0 if is_left_out else len(own))).tolist()
        padded = own.new_zeros(max(counts), *own.shape[1:])
        padded[: counts[self.rank]] = own[: counts[self.rank]].detach()
        parts = self.gather(padded).tensor_split(self.size)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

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
