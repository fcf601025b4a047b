"""Sync mode for a torch model: when `backward` returns, each gradient is the mean over ranks."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ibsync.collectives.group import Group
from ibsync.errors import DivergedError, InputError
from ibsync.sync.lockstep import Buckets, split_into_buckets


class LockstepModel:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self.steps = 0
        self._model, self._optimizer = model, optimizer
        named = dict(model.named_parameters())
        known = {id(parameter) for parameter in named.values()}
        for index, settings in enumerate(optimizer.param_groups if optimizer else []):
            for place, parameter in enumerate(settings["params"]):
                if id(parameter) not in known:
                    named[f"param_groups[{index}][{place}]"] = parameter
        self._named = named
        if any(map(nn.parameter.is_lazy, [*named.values(), *model.buffers()])):
            raise InputError("The model has lazy layers. Run it once before giving it to IBSync.")
        self.description = {
            name: f"{tuple(tensor.shape)} of {tensor.dtype}, strides {_strides(tensor)}"
            for name, tensor in [*named.items(), *model.named_buffers()]
        }
        self._hooks: list[RemovableHandle] = []
        self._gradients: _Gradients | None = None
        self._waited_before_s = 0.0

    @property
    def waited_s(self) -> float:
        return self._waited_before_s + (self._gradients.waited_s if self._gradients else 0.0)

    def start(self, group: Group) -> None:
        self._group = group
        for tensor in [*self._named.values(), *self._model.buffers()]:
            group.broadcast(tensor)
        self._follow_trained()
        if self._optimizer:
            self._hooks.append(self._optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(self._optimizer.register_step_post_hook(self._after_step))

    def step(self) -> None:
        """The gradients have been averaged already, so a loop with no optimizer only counts."""
        self.steps += self._optimizer is None

    def flush(self) -> None:
        """Make the buffers agree, such as BatchNorm's statistics, which each rank keeps alone."""
        for buffer in self._model.buffers():
            if not buffer.is_floating_point():
                self._group.broadcast(buffer)
                continue
            low, high, mean = (
                self._group.all_reduce(buffer.detach().clone(), op) for op in ("min", "max", "mean")
            )
            buffer.detach().copy_(torch.where(low == high, low, mean))  # Constants keep their bits.

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._gradients:
            self._gradients.close()

    def _follow_trained(self) -> "_Gradients":
        """Layers may be frozen and thawed as training goes on."""
        trained = {name: each for name, each in self._named.items() if each.requires_grad}
        if self._gradients is None or self._gradients.names != list(trained):
            if self._gradients:
                self._waited_before_s = self.waited_s
                self._gradients.close()
            self._gradients = _Gradients(self._group, trained, self._average_thawed)
        return self._gradients

    def _average_thawed(self) -> None:
        """A layer that was frozen has no hooks, so the backward pass has left it out."""
        assert self._gradients
        hooked = set(self._gradients.names)
        if any(each.requires_grad and name not in hooked for name, each in self._named.items()):
            self._follow_trained().finish()

    def _before_step(self, optimizer: Any, arguments: Sequence[Any], keywords: Any) -> None:
        gradients = self._follow_trained()
        if any(arguments[1:]) or keywords.get("closure"):
            return  # The backward pass is yet to come.
        if not gradients.averaged:  # They were set by hand.
            gradients.finish()
        # A fused optimizer is told by its GradScaler to skip such a step.
        if getattr(optimizer, "found_inf", None) is None and (name := gradients.find_non_finite()):
            raise DivergedError(
                f"The gradient of {name} is not finite at step {self.steps}, on some rank. The "
                "weights are as they were. Lower the learning rate, or check the data."
            )

    def _after_step(self, *_: object) -> None:
        self.steps += 1
        assert self._gradients
        self._gradients.averaged = False


class _Gradients:
    """Each gradient is moved into its bucket as it comes, and stays there as a view.

    A bucket ends with a mark for each parameter, which is 0 if no rank has a gradient for it.
    """

    def __init__(
        self, group: Group, named: dict[str, nn.Parameter], after_backward: Callable[[], None]
    ) -> None:
        self._tell_owner = after_backward
        self.names = list(named)
        self.averaged = False
        self._parameters = parameters = list(named.values())[::-1]
        self._views: list[Tensor] = []
        self._marks: list[Tensor] = []
        self._all_marks: list[Tensor] = []  # Of each bucket.
        self._bucket_of: list[int] = []
        self._tensors: list[Tensor] = []
        parts = []
        for _, alike in itertools.groupby(parameters, lambda each: (each.dtype, each.device)):
            run = list(alike)
            for span in split_into_buckets([each.numel() * each.element_size() for each in run]):
                self._add_bucket(run[span.start : span.stop])
                parts.append(len(span))
        self._buckets = Buckets(group, self._tensors, parts)
        self._ready: set[int] = set()
        self._unmarked: list[int] = []
        self._hooks = []
        for index, parameter in enumerate(parameters):
            before, after = (functools.partial(hook, index) for hook in (self._coming, self._came))
            self._hooks.append(parameter.register_hook(before))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(after))

    @property
    def waited_s(self) -> float:
        return self._buckets.waited_s

    def _add_bucket(self, parameters: Sequence[Tensor]) -> None:
        count = sum(each.numel() for each in parameters)
        bucket = parameters[0].detach().new_ones(count + len(parameters))
        start = 0
        for place, parameter in enumerate(parameters):
            self._views.append(bucket.as_strided(parameter.shape, _strides(parameter), start))
            self._marks.append(bucket[count + place])
            self._bucket_of.append(len(self._tensors))
            start += parameter.numel()
        self._tensors.append(bucket)
        self._all_marks.append(bucket[count:])

    def _coming(self, index: int, _: Tensor) -> None:
        if index in self._ready:  # A nested backward pass adds to what may be on its way already.
            self.finish()

    def _came(self, index: int, _: Tensor) -> None:
        if not self._ready:
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
        self.averaged = False
        self._take(index)
        self._ready.add(index)
        self._buckets.part_ready(self._bucket_of[index])

    def _after_backward(self) -> None:
        if self._ready:
            self.finish()
            self._tell_owner()

    def _take(self, index: int) -> None:
        parameter, view = self._parameters[index], self._views[index]
        gradient = parameter.grad
        if gradient is None:
            view.zero_()
            self._marks[index].zero_()
            self._unmarked.append(index)
        elif gradient.layout != torch.strided:
            raise InputError(
                f"{self.names[-1 - index]} has a sparse gradient, which sync mode cannot average. "
                "Make its layer with sparse=False."
            )
        elif gradient is not view:
            parameter.grad = view.copy_(gradient.detach())

    def finish(self) -> None:
        ready, self._ready = self._ready, set()
        for index in range(len(self._parameters)):
            if index not in ready:
                self._take(index)
        self._buckets.finish()
        while self._unmarked:
            index = self._unmarked.pop()
            if self._marks[index].item():
                self._parameters[index].grad = self._views[index]
        for marks in self._all_marks:
            marks.fill_(1)
        self.averaged = True

    def find_non_finite(self) -> str | None:
        wide = [torch.promote_types(each.dtype, torch.float32) for each in self._tensors]
        if all(each.sum(dtype=to).isfinite() for each, to in zip(self._tensors, wide, strict=True)):
            return None
        pairs = zip(self.names, self._parameters[::-1], strict=True)
        return next(
            (
                name
                for name, each in pairs
                if each.grad is not None and not each.grad.isfinite().all()
            ),
            None,
        )

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._buckets.close()


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's own, if it has no gaps or overlaps, as torch wants its gradient's to be."""
    return torch.empty_like(tensor, device="meta").stride()
