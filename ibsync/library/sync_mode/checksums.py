"""Checksums of all of a model's parameters, which show a write by any route."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from ibsync.collectives.operands import span
from ibsync.engine import _native
from ibsync.library.model.runs import Run, cut_into_runs
from ibsync.sync.tensors import contexts


class Checksums:
    """Reads these tensors where they lie now. Its sums compare only with its own."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        words = {name: _words(each) for name, each in tensors.items() if each.numel()}
        self._on_host = {name: w for name, w in words.items() if contexts.is_in_host_memory(w)}
        self._addresses = [each.data_ptr() for each in self._on_host.values()]
        self._sizes_bytes = [each.nbytes for each in self._on_host.values()]
        self._on_device = [name for name in words if name not in self._on_host]
        self._runs = [
            (
                run,
                torch.tensor([len(each) for _, each in run], device=run[0][1].device).cumsum(0) - 1,
            )
            for run in cut_into_runs(words[name] for name in self._on_device)
        ]

    def take(self) -> Callable[[], dict[str, int]]:
        """Return the sums as they are now, by name. Only calling the result waits for a GPU."""
        on_host = _native.checksums(self._addresses, self._sizes_bytes, torch.get_num_threads())
        queued = [_add_up(run, ends) for run, ends in self._runs]

        def fetch() -> dict[str, int]:
            sums = dict(zip(self._on_host, on_host, strict=True))
            for (run, _), totals in zip(self._runs, queued, strict=True):
                first, second = np.pad(totals.cpu().numpy(), [(0, 0), (1, 0)])
                second = np.diff(second) - first[:-1] * [len(each) for _, each in run]
                for (number, _), *own in zip(run, np.diff(first), second, strict=True):
                    name = self._on_device[number]
                    sums[name] = hash((sums.get(name, 0), *own))
            return sums

        return fetch


def _add_up(run: Run, ends: Tensor) -> Tensor:
    """Fletcher's two running sums, at the end of each piece."""
    sums = torch.cat([piece for _, piece in run]).cumsum(0, dtype=torch.int64)
    return torch.stack([sums[ends], sums.cumsum_(0)[ends]])


def _words(tensor: Tensor) -> Tensor:
    """A tensor's memory, as integers."""
    flat = tensor.detach().as_strided([span(tensor)], [1])
    return flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
