"""Makes a step of the user's optimizer end in a merge."""

from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from ibsync.errors import InputError
from ibsync.sync.inventory import Item


class StepHooks:
    """Of several optimizers only the last merges: until then a graph may still need the weights."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        step: Callable[[], None],
        items: Sequence[Item],
        alone: bool,
    ) -> None:
        self._optimizers, self._step, self._items = optimizers, step, items
        self._groups = self._count_groups()
        self._due = False
        trained = [item.find() for item in items if item.find().requires_grad and not alone]
        self._first_versions = [(each, each._version) for each in trained]
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._handles = [each.register_step_pre_hook(before) for each in optimizers]
        self._handles.append(optimizers[-1].register_step_post_hook(after))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def excuse_writes(self) -> None:
        """The tensors' versions have been raised by a merge, not by the user."""
        self._first_versions = [(each, each._version) for each, _ in self._first_versions]

    def _before_step(self, *_: object) -> None:
        self._due = True
        if versions := self._first_versions:
            if all(each._version != version for each, version in versions):
                raise InputError(
                    "All the weights were overwritten between IBSync() and the first step, which "
                    "each rank would hand over as something learnt. Load a checkpoint, or "
                    "initialise the model, before making IBSync."
                )
            self._first_versions = []
        if self._count_groups() != self._groups:
            self._check_new_groups()

    def _after_step(self, *_: object) -> None:
        if self._due:  # A subclass that calls its parent's step may run the hooks twice.
            self._due = False
            self._step()

    def _count_groups(self) -> int:
        return sum(len(optimizer.param_groups) for optimizer in self._optimizers)

    def _check_new_groups(self) -> None:
        known = {item.find().untyped_storage().data_ptr() for item in self._items}
        for group in (each for optimizer in self._optimizers for each in optimizer.param_groups):
            for parameter in group["params"]:
                if parameter.numel() and parameter.untyped_storage().data_ptr() not in known:
                    raise InputError(
                        f"A parameter of shape {tuple(parameter.shape)} was added to the "
                        "optimizer, but was not in the model when IBSync started. Put it in the "
                        "model from the start, frozen if need be."
                    )
        self._groups = self._count_groups()
