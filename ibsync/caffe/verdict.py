"""Whether a step went well, on its way from the device to the host."""

import torch
from torch import Tensor


class Verdict:
    def __init__(self, iteration: int, loss: Tensor, finite: bool | Tensor) -> None:
        self.iteration = iteration
        flag = finite if isinstance(finite, Tensor) else torch.full_like(loss, finite)
        pair = torch.stack([loss.reshape(()), flag.reshape(()).to(loss.dtype)])
        self._pair = torch.empty(2, dtype=loss.dtype, pin_memory=loss.is_cuda)
        self._pair.copy_(pair, non_blocking=True)
        self._copied = (
            torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
        )

    def read(self) -> tuple[float, bool]:
        """Wait for that step alone, and return its loss and whether the weights were finite."""
        if self._copied:
            self._copied.synchronize()
        loss, finite = self._pair.numpy()
        return float(loss), bool(finite)
