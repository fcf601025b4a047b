"""Averages a wrapped model's gradients: inside the host by its group, and across hosts by shares.

FSDP2 hands over each shard's gradient while the backward pass still runs. DDP's gradients are final
only at its end. Each process then takes a slice of them to the other hosts.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ibsync.errors import CutOffError
from ibsync.library.host.processes import Host
from ibsync.library.host.share import all_gather, to_local
from ibsync.library.host.wrap import Wrap, is_shard
from ibsync.library.sync_mode.gradients import Gradients, Layout, Selection
from ibsync.sync.allreduce.elastic import ElasticGroup

_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class HostGradients(Gradients):
    """Averages in each backward pass in which DDP or FSDP2 does, so not under `no_sync`."""

    def __init__(
        self, wrap: Wrap, host: Host, parameters: Mapping[str, Tensor], *arguments: Any
    ) -> None:
        self._wrap, self._host, self._parameters = wrap, host, parameters
        self._ids, self._replicators = set(map(id, parameters.values())), wrap.find_replicators()
        self._is_due = self._has_repeats = self._is_cut_off = False  # In this pass.
        self._prepared: set[nn.Module] = set()  # The DDPs whose next backward pass averages.
        self._syncing: set[nn.Module] = set()  # Their last pass with gradients was not `no_sync`.
        self._reached: set[nn.Module] = set()  # By this backward pass.
        super().__init__(*arguments)
        watch = torch.compiler.disable(self._watch_outputs)
        self._forward_hooks = [each.register_forward_hook(watch) for each in wrap.roots]

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        return self._parameters

    @staticmethod
    def local(tensor: Tensor) -> Tensor:
        with torch.no_grad():
            return to_local(tensor)

    def average(self, selection: Selection) -> None:
        """The processes may have assigned different gradients, and all need the same buckets."""
        names, weigh = selection
        wanted = self._host.meet("a step", list(names), lambda all_of: set().union(*all_of))
        super().average(([name for name in self._parameters if name in wanted], weigh))

    def close(self) -> None:
        while self._forward_hooks:
            self._forward_hooks.pop().remove()
        self._ids = set()  # A graph may still hold a hook.
        super().close()

    def _hook(self, parameters: Iterable[Tensor]) -> None:
        super()._hook(each for each in parameters if id(each) in self._ids)

    def _make_layout(self, named: Mapping[str, Tensor]) -> Layout:
        return _HostLayout(self._group, named, self.local, self._wrap.group)

    def _watch_outputs(self, module: nn.Module, inputs: object, outputs: object) -> None:
        """Find the outermost pass. A reentrant checkpoint's gradients come in a nested one."""
        if isinstance(module, nn.parallel.DistributedDataParallel) and torch.is_grad_enabled():
            self._syncing.discard(module)
            if module.require_backward_grad_sync:
                self._syncing.add(module)
                self._prepared.add(module)
        for each in _find_tensors(outputs):
            if each.grad_fn is not None:
                each.register_hook(self._note_pass)

    def _note_pass(self, _: Tensor) -> None:
        if self._ids and self._callback() is None:
            self._is_due = self._has_repeats = False
            self._defer_cut_off(self.drop_failed_pass)
            end = functools.partial(self._end_pass)
            self._callback = weakref.ref(end)
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(end))  # So that it follows the callbacks of DDP and FSDP2.

    def _before_gradient(self, key: int, _: Tensor) -> None:
        pass

    def _after_gradient(self, parameter: Tensor) -> None:
        self._note_pass(parameter)
        self.mark_used([parameter])
        if not is_shard(parameter):
            if (replicator := self._replicators.get(id(parameter))) is not None:
                self._reached.add(replicator)
            self._is_due |= replicator is None or self._averages(replicator)
            return
        self._defer_cut_off(self._begin_pass)
        if self._open and id(parameter) in self._open.taken:  # Its module has run twice.
            self._has_repeats = True
        elif self._open:
            self._open.add(parameter)

    def _averages(self, replicator: nn.parallel.DistributedDataParallel) -> bool:
        """DDP's own flag tells only of its last forward pass, which may have had no gradients."""
        is_noted = replicator in self._prepared or replicator in self._syncing
        return is_noted or replicator.require_forward_param_sync

    def _begin_pass(self) -> None:
        if self._open is None and (selection := self._select()):
            self._begin(selection)

    def _defer_cut_off(self, work: Callable[[], None]) -> None:
        """A rejoin saves and writes weights, which FSDP2 does not allow inside a backward pass."""
        try:
            if not self._is_cut_off:
                work()
        except CutOffError:
            self._is_cut_off = True

    def _end_pass(self) -> None:
        self._callback = lambda: None
        self._prepared -= self._reached
        self._reached.clear()
        if self._is_due:
            self._defer_cut_off(self._begin_pass)
        if self._open and self._has_repeats:  # What is on its way lacks the later parts.
            self._defer_cut_off(self._open.reduce)
        self._defer_cut_off(self.finish)
        if self._is_cut_off:
            self._is_cut_off = False
            self._on_cut_off()


class _HostLayout(Layout):
    """The buckets of shards come first. Those of replicated parameters are cut into slices.

    A slice is the mean over the host's processes, also where DDP has not made theirs equal.
    """

    def __init__(
        self,
        group: ElasticGroup,
        named: Mapping[str, Tensor],
        local: Callable[[Tensor], Tensor],
        processes: dist.ProcessGroup,
    ) -> None:
        self._processes = processes
        self._sliced: list[tuple[Tensor, Tensor]] = []  # Each bucket, and this process's slice.
        super().__init__(group, dict(sorted(named.items(), key=lambda i: is_shard(i[1]))), local)

    def reduce(self) -> None:
        super().reduce()
        for bucket, own in self._sliced:
            all_gather(bucket, own, self._processes)

    def _find_kind(self, parameter: Tensor) -> tuple[object, ...]:
        return is_shard(parameter), parameter.dtype, self._local(parameter).device

    def _allocate(self, like: Tensor, size: int, kind: tuple[object, ...]) -> tuple[Tensor, Tensor]:
        if kind[0]:
            return super()._allocate(like, size, kind)
        own = like.new_empty(-(-size // self._processes.size()))
        self._sliced.append((like.new_empty(len(own) * self._processes.size()), own))
        return self._sliced[-1]

    def _take_rest(self) -> None:
        super()._take_rest()
        for bucket, own in self._sliced:
            _reduce_scatter(own, bucket.div_(self._processes.size()), group=self._processes)


def _find_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _find_tensors(each)
    elif dataclasses.is_dataclass(value):
        yield from _find_tensors([getattr(value, each.name) for each in dataclasses.fields(value)])
