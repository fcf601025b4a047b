"""A GPU's flat float32 copy of its solver's weights, and the one kernel that trades with them."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ibsync.engine.cuda import launcher
from ibsync.engine.cuda.kernels import FusedExchange
from ibsync.sync.merge.context import Weights, sample_stride
from ibsync.sync.tensors.packing import Packing

_RUN_FLOATS = 1 << 23  # Bounds the temporaries of the torch operations.


class Part(NamedTuple):
    """A tensor's values, and their place in the flat buffer."""

    start: int  # In the flat buffer.
    values: Tensor  # Flat and contiguous: float32, bfloat16 or float16.


class DeviceCopy:
    """Two flat copies of the weights on their device.

    `sent` is what the weights were at the last trade, and `arrived` what the last merge made of
    it, which is the base of the next.

    For 16-bit weights `sent` is the master, of which they were the rounding. All the work is
    queued on the current stream, and none is waited for. Neither copy has the `frozen` parts.
    """

    def __init__(self, parts: Sequence[Part], frozen: Collection[int] = ()) -> None:
        self.packing = Packing([slice(start, start + len(each)) for start, each in parts], frozen)
        self.sent = parts[0].values.new_zeros(self.packing.floats, dtype=torch.float32)
        self.arrived = torch.zeros_like(self.sent)
        self._launch = launcher.find(self.sent.device)
        self.rebind(parts)

    def rebind(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._packed = [  # With their places in the copies.
            Part(self.packing.pack(start, start).start, values)
            for number, (start, values) in enumerate(parts)
            if number not in self.packing.frozen
        ]
        self._sampled: dict[int, list[Tensor]] = {}  # Views of the parts, by their most values.
        self._fused = FusedExchange(self._launch, self._packed) if self._launch else None

    def thaw(self, numbers: Collection[int], read: Callable[[slice], Weights]) -> None:
        """Make room for these frozen parts, and give them what `read` finds in the buffer."""
        old = self.packing
        self.packing = Packing(old.spans, old.frozen.difference(numbers))
        self.sent = self.packing.widen(self.sent, old)
        self.arrived = self.packing.widen(self.arrived, old)
        self.rebind(self._parts)
        for start, values in map(self._parts.__getitem__, numbers):
            for offset in range(0, len(values), _RUN_FLOATS):
                run = values[offset : offset + _RUN_FLOATS]
                span = slice(start + offset, start + offset + len(run))
                packed = self.packing.pack(span.start, span.stop)
                self.sent[packed] = torch.from_numpy(read(span))
                self.arrived[packed] = self.sent[packed]
                with torch.inference_mode():  # The weights may have been made in it.
                    run.copy_(self.sent[packed])

    def sample(self, most: int) -> Tensor:
        """At most so many evenly spaced values of each part, as float32."""
        if most not in self._sampled:
            self._sampled[most] = [
                each[:: sample_stride(len(each), most)] for _, each in self._parts
            ]
        return torch.cat(self._sampled[most]).float()

    def assign(self, span: slice, values: Tensor) -> None:
        """Have the next trade leave alone the weights that hold these values. NaN marks others."""
        values, span = values.to(self.sent.device), self.packing.pack(span.start, span.stop)
        for copy in (self.sent[span], self.arrived[span]):
            torch.where(values.isnan(), copy, values, out=copy)

    def trade(self, *, has_arrived: bool, keep_change: bool = True) -> None:
        """weights = sent = arrived + (weights - sent). With nothing arrived, sent = weights."""
        arrived = self.arrived if has_arrived else self.sent
        if self._fused:
            self._fused.run(self.sent, arrived, keep_change)
            return
        for start, values in self._packed:
            for offset in range(0, len(values), _RUN_FLOATS):
                run = values[offset : offset + _RUN_FLOATS]
                span = slice(start + offset, start + offset + len(run))
                _trade(run, self.sent[span], arrived[span], keep_change)


def _trade(weights: Tensor, sent: Tensor, arrived: Tensor, keep_change: bool) -> None:
    """The same bits as engine/cuda/exchange.cu gives."""
    if not keep_change:
        sent.copy_(arrived)
    elif weights.dtype == torch.float32:
        torch.where(arrived == sent, weights, (weights - sent).add_(arrived), out=sent)
    else:
        torch.add(weights.float().sub_(sent.to(weights.dtype)), arrived, out=sent)
    weights.copy_(sent)
