"""Makes a step of the user's optimizer end in a merge."""

from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from ibsync.errors import InputError
from ibsync.sync.inventory import Item

_SAMPLED_VALUES = 256  # Of each tensor.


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
        self._first = _FirstWeights(trained) if trained else None
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._handles = [each.register_step_pre_hook(before) for each in optimizers]
        self._handles.append(optimizers[-1].register_step_post_hook(after))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def excuse_writes(self) -> None:
        """The tensors' versions have been raised by a merge, not by the user."""
        if self._first:
            self._first = _FirstWeights(self._first.tensors)

    def _before_step(self, *_: object) -> None:
        self._due = True
        if self._first:
            if self._first.are_overwritten():
                raise InputError(
                    "All the weights were overwritten between IBSync() and the first step, which "
                    "each rank would hand over as something learnt. Load a checkpoint, or "
                    "initialise the model, before making IBSync."
                )
            self._first = None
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


class _FirstWeights:
    """Tells a late load from a method such as SAM, which moves all the weights and then back."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors
        self._versions = [each._version for each in tensors]
        self._values = self._sample()

    def are_overwritten(self) -> bool:
        if any(
            each._version == was for each, was in zip(self.tensors, self._versions, strict=True)
        ):
            return False
        rounding = max(1e-4, *(torch.finfo(each.dtype).eps for each in self.tensors))
        return bool((self._sample() - self._values).norm() > rounding * self._values.norm())

    def _sample(self) -> torch.Tensor:
        runs = [
            each.data.as_strided([min(each.numel(), _SAMPLED_VALUES)], [1]) for each in self.tensors
        ]
        return torch.cat([each.float() for each in runs])
