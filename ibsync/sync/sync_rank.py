"""Implements `IBSync` in sync mode."""

import sys
from collections.abc import Callable

import numpy as np

from ibsync.cluster.place import Place
from ibsync.errors import InputError
from ibsync.sync.lockstep_rank import LockstepRank
from ibsync.sync.settings import Settings
from ibsync.sync.targets import refusal


class SyncRank(LockstepRank):
    on_sample: Callable[[], None]  # Never called, as there are no engines to watch.

    def __init__(self, model: object, optimizer: object, place: Place, settings: Settings) -> None:
        if not isinstance(model, np.ndarray):
            if "torch" not in sys.modules:
                raise refusal(model)
            model, optimizer = _as_module_or_array(model, optimizer)
        super().__init__(model, optimizer, place, settings)

    _resumed_steps = 0

    @property
    def steps(self) -> int:
        return self._resumed_steps + super().steps

    def resume(self, steps: int) -> None:
        self._resumed_steps = steps

    @property
    def ranks(self) -> list[int]:
        return list(range(self.size))

    @property
    def is_leader(self) -> bool:
        return self.rank == 0


def _as_module_or_array(model: object, optimizer: object) -> tuple[object, object]:
    import torch

    from ibsync.sync import inventory

    optimizers = inventory.list_optimizers(optimizer)
    if isinstance(model, torch.nn.Module):
        module, tensors = model, []
    else:
        module, tensors = torch.nn.Module(), list(inventory.name_tensors(model).values())
        module._parameters.update({str(index): each for index, each in enumerate(tensors)})  # type: ignore[misc]
    inventory.check_kinds(module)
    if not all(each.is_leaf for each in tensors):
        raise InputError(
            "A tensor that was computed from others gets no gradient. Give IBSync the tensors "
            "that it was computed from."
        )
    if module is model or optimizers or any(each.requires_grad for each in tensors):
        return module, optimizers
    if len(tensors) == 1 and tensors[0].is_cpu and tensors[0].dtype == torch.float32:
        return tensors[0], optimizer
    raise InputError(
        "Sync mode averages the gradients of tensors that require them, or the changes of one "
        "float32 tensor or array on the CPU. For other tensors use Group.all_reduce, or async mode."
    )
