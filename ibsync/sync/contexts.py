"""Joins a solver's flat tensor, on the CPU or on a GPU, to its rank's buffer."""

from collections.abc import Callable, Sequence

import torch

from ibsync.engine import _native
from ibsync.sync.affinity import cores_near_gpu
from ibsync.sync.exchange import Context, Exchange
from ibsync.sync.settings import Settings

__all__ = ["Context", "cores_near_gpu", "open_exchange"]


def open_exchange(
    buffer: _native.Buffer,
    weights: torch.Tensor,
    settings: Settings,
    check: Callable[[], None],
    *,
    averaged: Sequence[tuple[int, int]] = (),
    joinable: bool = True,
) -> Context:
    """Overwrite `weights`, flat and of float32, with the job's. The rest is as for `Exchange`."""
    values = weights.detach().numpy()
    return Exchange(buffer, values, settings, check, averaged=averaged, joinable=joinable)
