"""Averages a model's gradients over the ranks, in each backward pass."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ibsync.errors import CutOffError, InputError
from ibsync.library.sync_mode.tensors import ModelScanner, dense_strides, has_repeats
from ibsync.sync.allreduce.buckets import Buckets, split_into_buckets
from ibsync.sync.allreduce.elastic import ElasticGroup

# The names of the parameters to average, and this rank's weight in the mean of the present group.
Selection = tuple[Sequence[str], Callable[[], float]]

_MAX_LAYOUTS = 2  # A GAN takes turns between two. Each costs the memory of its gradients.

_active: set["Gradients"] = set()


class Gradients:
    """Hooks every parameter, also a frozen one, and averages those that `select` names.

    `select` is called when the first gradient of a backward pass arrives, and returns None if the
    pass is not to count. `on_cut_off` is called for a `CutOffError` inside a pass.
    """

    def __init__(
        self,
        tensors: ModelScanner,
        select: Callable[[], Selection | None],
        on_cut_off: Callable[[], None],
        on_wait: Callable[[float], None],
    ) -> None:
        self._tensors, self._select = tensors, select
        self._on_cut_off, self._on_wait = on_cut_off, on_wait
        self._group: ElasticGroup
        self._hooks: dict[int, tuple[Tensor, list[RemovableHandle]]] = {}  # By id, as below.
        self._averaged: dict[int, weakref.ref[Tensor]] = {}  # Since the parameter's last step.
        self._suspects: set[int] = set()  # Their bucket's sum was not finite.
        self._layouts: dict[object, Layout] = {}  # The one used last comes last.
        self._generation = 0
        self._open: Layout | None = None
        self._callback: Callable[[], object] = lambda: None  # A weak reference to autograd's.
        self.update_hooks()
        _active.add(self)

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """By name, as the optimizers hold them."""
        return self._tensors.parameters

    @staticmethod
    def local(tensor: Tensor) -> Tensor:
        """The values of a parameter or a gradient that this process holds."""
        return tensor

    def set_group(self, group: ElasticGroup) -> None:
        self._group, self._open = group, None
        self._close_layouts()

    def update_hooks(self) -> None:
        """Follow the last scan of the model."""
        if self._generation != self._tensors.generation:
            self._generation = self._tensors.generation
            parameters = self.parameters.values()
            self._unhook(self._hooks.keys() - set(map(id, parameters)))
            self._hook(parameters)

    def average(self, selection: Selection) -> None:
        """Average gradients outside a backward pass."""
        self._begin(selection)
        self.finish()

    def finish(self) -> None:
        """End the averaging that is under way, if any, and put the means into the gradients."""
        layout, self._open = self._open, None
        if layout is None:
            return
        began = time.monotonic()
        layout.reduce()
        self._on_wait(time.monotonic() - began)
        layout.store()
        self._suspects = self._suspects - layout.index_of.keys() | layout.find_suspects()
        for key, parameter in zip(layout.index_of, layout.parameters, strict=True):
            if parameter.grad is not None:
                self._averaged[key] = weakref.ref(parameter.grad)

    def drop_failed_pass(self) -> None:
        """If a backward pass has raised, end its calls, and leave the gradients as they are."""
        if self._open and self._callback() is None:
            layout, self._open = self._open, None
            layout.reduce()

    def find_unaveraged(self, parameters: Iterable[Tensor]) -> set[int]:
        """Return the ids of those whose gradient no backward pass has averaged: it was assigned."""
        return {
            id(each)
            for each in parameters
            if each.grad is not None
            and (id(each) not in self._averaged or self._averaged[id(each)]() is not each.grad)
        }

    def find_non_finite(self, parameters: Iterable[Tensor]) -> Tensor | None:
        suspects = (each for each in parameters if id(each) in self._suspects)
        gradients = ((p, self.local(p.grad)) for p in suspects if p.grad is not None)
        return next((p for p, gradient in gradients if not gradient.isfinite().all()), None)

    def mark_used(self, parameters: Iterable[Tensor]) -> None:
        """Note that a step has used these parameters' gradients."""
        for each in parameters:
            self._averaged.pop(id(each), None)

    def close(self) -> None:
        _active.discard(self)
        self._unhook(list(self._hooks))
        self._close_layouts()

    def _close_layouts(self) -> None:
        while self._layouts:
            self._layouts.popitem()[1].close()

    def _hook(self, parameters: Iterable[Tensor]) -> None:
        for each in parameters:
            if id(each) in self._hooks or nn.parameter.is_lazy(each) or each.is_inference():
                continue
            if each.is_floating_point() or each.is_complex():
                # torch hooks only a tensor that requires a gradient, and the hooks then stay.
                trainable, each.requires_grad = each.requires_grad, True
                before = each.register_hook(functools.partial(self._before_gradient, id(each)))
                after = each.register_post_accumulate_grad_hook(self._after_gradient)
                each.requires_grad = trainable
                self._hooks[id(each)] = each, [before, after]

    def _unhook(self, keys: Iterable[int]) -> None:
        for key in keys:
            for handle in self._hooks.pop(key)[1]:
                handle.remove()

    def _before_gradient(self, key: int, _: Tensor) -> None:
        if self._open:
            self._in_pass(self.drop_failed_pass)
        if self._open and key in self._open.taken:  # A nested pass adds to what is on its way.
            self._in_pass(self.finish)

    def _after_gradient(self, parameter: Tensor) -> None:
        if self._open is None:
            self._in_pass(self._begin_pass)
        if self._open:
            self._open.add(parameter)

    def _begin_pass(self) -> None:
        if selection := self._select():
            self._begin(selection)
            callback = functools.partial(self._in_pass, self.finish)
            self._callback = weakref.ref(callback)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _in_pass(self, work: Callable[[], None]) -> None:
        try:
            work()
        except CutOffError:
            self._on_cut_off()

    def _begin(self, selection: Selection) -> None:
        names, weigh = selection
        named = {name: self.parameters[name] for name in names}
        key = self._tensors.forms_crc, *((id(each), each.device) for each in named.values())
        layout = self._layouts.pop(key, None)
        if len(self._layouts) == _MAX_LAYOUTS:
            self._layouts.pop(next(iter(self._layouts))).close()
        self._open = self._layouts[key] = layout or self._make_layout(named)
        self._open.begin(weigh)

    def _make_layout(self, named: Mapping[str, Tensor]) -> "Layout":
        return Layout(self._group, named, self.local)


class Layout:
    """The buckets for one set of parameters. Gradients are copied in, and their means back.

    A bucket ends with a mark for each parameter, which is 0 if no rank has a gradient for it.
    """

    def __init__(
        self, group: ElasticGroup, named: Mapping[str, Tensor], local: Callable[[Tensor], Tensor]
    ) -> None:
        self._weight, self._local = 1.0, local
        self.parameters = list(named.values())[::-1]  # As their gradients tend to come.
        self.index_of = {id(each): index for index, each in enumerate(self.parameters)}
        self.taken: set[int] = set()
        self._names = list(named)[::-1]
        self._views: list[Tensor] = []
        self._marks: list[Tensor] = []
        self._all_marks: list[Tensor] = []  # Of each bucket.
        self._bucket_of: list[int] = []
        self._tensors: list[Tensor] = []
        self._reduced: list[Tensor] = []  # What this process averages of each.
        parts = []
        for kind, alike in itertools.groupby(self.parameters, self._find_kind):
            run = list(map(local, alike))
            for span in split_into_buckets([each.numel() * each.element_size() for each in run]):
                self._add_bucket(run[span.start : span.stop], kind)
                parts.append(len(span))
        self._buckets = Buckets(group, self._reduced, parts)

    def begin(self, weigh: Callable[[], float]) -> None:
        self._weigh, self._weight = weigh, weigh()

    def add(self, parameter: Tensor) -> None:
        """Take a gradient that is final, and start its bucket if it was the last."""
        if (index := self.index_of.get(id(parameter))) is not None:
            self._take(index)
            self._buckets.part_ready(self._bucket_of[index])

    def reduce(self) -> None:
        """Take the other gradients, and return when the buckets hold the means."""
        self._take_rest()
        self._buckets.finish(self._refill)

    def store(self) -> None:
        for parameter, view, mark in zip(self.parameters, self._views, self._marks, strict=True):
            gradient = parameter.grad
            if gradient is not None and not has_repeats(local := self._local(gradient)):
                local.data.copy_(view)
            elif mark.item():
                parameter.grad = torch.empty_like(parameter, requires_grad=False)
                self._local(parameter.grad).copy_(view)

    def find_suspects(self) -> set[int]:
        """Return the ids of the parameters in buckets whose sum is not finite."""
        wide = [torch.promote_types(each.dtype, torch.float32) for each in self._tensors]
        sums = [each.sum(dtype=to) for each, to in zip(self._tensors, wide, strict=True)]
        finite = [bool(each.isfinite()) for each in sums]
        return {key for key, index in self.index_of.items() if not finite[self._bucket_of[index]]}

    def close(self) -> None:
        self._buckets.close()

    def _find_kind(self, parameter: Tensor) -> tuple[object, ...]:
        """Parameters of one kind can share a bucket."""
        return parameter.dtype, parameter.device

    def _allocate(self, like: Tensor, size: int, kind: tuple[object, ...]) -> tuple[Tensor, Tensor]:
        """Return a bucket of at least this size, and what this process averages of it."""
        bucket = like.new_empty(size)
        return bucket, bucket

    def _add_bucket(self, parameters: Sequence[Tensor], kind: tuple[object, ...]) -> None:
        count = sum(each.numel() for each in parameters)
        bucket, reduced = self._allocate(parameters[0].detach(), count + len(parameters), kind)
        start = 0
        for place, parameter in enumerate(parameters):
            self._views.append(bucket.as_strided(parameter.shape, dense_strides(parameter), start))
            self._marks.append(bucket[count + place])
            self._bucket_of.append(len(self._tensors))
            start += parameter.numel()
        self._tensors.append(bucket)
        self._reduced.append(reduced)
        self._all_marks.append(bucket[count:])

    def _refill(self) -> None:
        """The parameters' own gradients stay as they are until `store`."""
        self._weight = self._weigh()
        self._take_rest()

    def _take_rest(self) -> None:
        for key, index in self.index_of.items():
            if key not in self.taken:
                self._take(index)
        self.taken.clear()

    def _take(self, index: int) -> None:
        if not self.taken:
            for marks in self._all_marks:
                marks.fill_(1)
        parameter, view = self.parameters[index], self._views[index]
        self.taken.add(id(parameter))
        gradient = None if parameter.grad is None else self._local(parameter.grad)
        if gradient is None:
            view.zero_()
            self._marks[index].zero_()
        elif gradient.layout != torch.strided:
            raise InputError(
                f"{self._names[index]} has a sparse gradient, which sync mode cannot average. "
                "Make its layer with sparse=False."
            )
        elif gradient.shape != view.shape:
            raise InputError(
                f"{self._names[index]} has changed since its gradient was computed. Change a "
                "parameter before the forward pass, and set its .grad to None."
            )
        elif not self._weight:
            view.zero_()
        elif self._weight == 1:
            view.copy_(gradient.data)
        else:
            view.copy_(gradient.data).mul_(self._weight)


def _hook_addition(holder: nn.Module, _name: str, added: Tensor | nn.Module | None) -> None:
    """Hook what joins a model at once: its next backward pass may reach no older parameter."""
    for gradients in list(_active):
        if added is not None and id(holder) in map(id, gradients._tensors.modules.values()):
            gradients._hook(added.parameters() if isinstance(added, nn.Module) else [added])


nn.modules.module.register_module_parameter_registration_hook(_hook_addition)
nn.modules.module.register_module_module_registration_hook(_hook_addition)
