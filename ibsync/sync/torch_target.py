"""A torch model as `IBSync` keeps it in step. Its tensors stay where they are, and as they are."""

import bisect
import contextlib
import dataclasses
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ibsync.engine import _native
from ibsync.errors import InputError
from ibsync.sync import inventory
from ibsync.sync.contexts import open_parts
from ibsync.sync.copied import CopiedTensors
from ibsync.sync.device_copy import Part
from ibsync.sync.exchange import Context, Weights
from ibsync.sync.inventory import Item, Role
from ibsync.sync.merging import Manner
from ibsync.sync.settings import Settings
from ibsync.sync.step_hooks import StepHooks

_ALIGNMENT = 16  # Each tensor starts on a cache line of the flat buffer.


class TorchTarget:
    def __init__(self, model: object, optimizer: object) -> None:
        self._optimizers = inventory.list_optimizers(optimizer)
        if isinstance(model, Iterator):
            model = list(model)
        self._cupy = sys.modules["cupy"] if _holds_cupy(model) else None
        tensors = model if isinstance(model, nn.Module) else inventory.name_tensors(model)
        items = inventory.take_inventory(tensors, self._optimizers)
        self._merged = [each for each in items if each.role != Role.COPIED and each.find().numel()]
        self._device = self._merged[0].find().device
        end = 0
        for item in self._merged:
            item.start = end + -end % _ALIGNMENT
            end = item.start + item.find().numel()
        first = next((each.start for each in self._merged if each.role == Role.AVERAGED), end)
        self._averaged = [(first, end)]
        self._copied = CopiedTensors([each for each in items if each.role == Role.COPIED], end)
        self._has_copied = self._copied.end > end
        self.floats = self._copied.end
        order = hashlib.sha256(repr([(each.name, each.role) for each in items]).encode())
        self.description = {item.name: item.form for item in items}
        self.description["the order of the tensors"] = order.hexdigest()[:12]
        self._hooks: StepHooks | None = None
        self._parts = self._find_parts()
        self._alone = False

    def first_weights(self) -> Weights:
        flat = torch.zeros(self.floats, dtype=torch.float32, device="cpu")
        with self._on_callers_stream():
            for start, values in self._parts:
                flat[start : start + len(values)] = values
        self._copied.write_to(flat.numpy())
        return flat.numpy()

    def open(
        self, buffer: _native.Buffer, settings: Settings, check: Callable[[], None], manner: Manner
    ) -> Context:
        self._alone = not manner.joinable
        if self._has_copied and not self._alone:
            flat = np.empty(self.floats, np.float32)
            buffer.read(flat)
            self._copied.read_from(flat)
            del flat
        manner = dataclasses.replace(
            manner,
            averaged=self._averaged,
            threads=torch.get_num_threads(),
            name_value=self._name_value,
        )
        with self._on_callers_stream():
            self._context = open_parts(buffer, self._parts, settings, check, manner)
        return self._context

    def hook(self, step: Callable[[], None]) -> bool:
        if self._optimizers:
            self._hooks = StepHooks(self._optimizers, step, self._merged, self._alone)
        return bool(self._optimizers)

    @contextlib.contextmanager
    def in_use(self, *, by_hand: bool) -> Iterator[None]:
        # The parts keep the old memory alive, so a new tensor cannot have an old address.
        for item, part in zip(self._merged, self._parts, strict=True):
            if (tensor := item.find()) is None or tensor.data_ptr() != part.values.data_ptr():
                self._parts = self._find_parts()
                self._context.rebind(self._parts)
                break
        with self._on_callers_stream():
            yield
        if by_hand and not self._alone:
            # A graph that has saved the old values must fail, and not give wrong gradients.
            for item in self._merged:
                if (tensor := item.find()).requires_grad:
                    torch.autograd.graph.increment_version(tensor)
            if self._hooks:
                self._hooks.excuse_writes()

    def export_rest(self) -> bytes:
        return self._copied.export_small()

    def import_rest(self, exported: bytes) -> None:
        self._copied.import_small(exported)

    def close(self) -> None:
        if self._hooks:
            self._hooks.remove()

    def _find_parts(self) -> list[Part]:
        return [Part(item.start, self._flatten(item)) for item in self._merged]

    def _flatten(self, item: Item) -> torch.Tensor:
        tensor = item.find()
        was = f"{item.form} on {self._device}"
        now = "gone" if tensor is None else f"{inventory.describe(tensor)} on {tensor.device}"
        if now != was or not inventory.is_dense(tensor):
            raise InputError(
                f"{item.name} was {was} when IBSync started, and is now "
                f"{now if now != was else 'not contiguous'}. Move, convert and prune the model "
                "before or after the with block. A cache should be a buffer with persistent=False."
            )
        flat: torch.Tensor = tensor.data.as_strided([tensor.numel()], [1])
        return flat

    def _name_value(self, index: int) -> str:
        item = self._merged[bisect.bisect([each.start for each in self._merged], index) - 1]
        return f"A value of {item.name}"

    def _on_callers_stream(self) -> contextlib.AbstractContextManager[Any]:
        """CuPy has a current stream of its own, which torch does not follow."""
        if not self._cupy:
            return contextlib.nullcontext()
        with self._cupy.cuda.Device(self._device.index):
            handle = self._cupy.cuda.get_current_stream().ptr
        if not handle:
            return torch.cuda.stream(torch.cuda.default_stream(self._device))
        return torch.cuda.stream(torch.cuda.ExternalStream(handle, self._device))


def _holds_cupy(model: object) -> bool:
    if isinstance(model, Mapping):
        model = list(model.values())
    listed = model if isinstance(model, list | tuple) else [model]
    listed = [each[1] if isinstance(each, tuple) and len(each) == 2 else each for each in listed]
    cupy = sys.modules.get("cupy")
    return cupy is not None and any(isinstance(each, cupy.ndarray) for each in listed)
