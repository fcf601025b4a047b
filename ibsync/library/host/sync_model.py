"""Sync mode for a wrapped model: each process keeps its part in step with those of its index."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ibsync.errors import DivergedError, InputError
from ibsync.library.host.processes import Host
from ibsync.library.host.sharded_state import ShardCodec
from ibsync.library.host.sync_gradients import HostGradients
from ibsync.library.host.wrap import Wrap, check_optimizers, is_shard
from ibsync.library.model import extra_state, serialization
from ibsync.library.sync_mode import joining
from ibsync.library.sync_mode.gradients import Gradients
from ibsync.library.sync_mode.meetings import Place, Point
from ibsync.library.sync_mode.model import Status, SyncModel
from ibsync.library.sync_mode.shared_state import Values
from ibsync.library.sync_mode.tensors import ModelScanner, crc, overwrite


class HostModel(SyncModel):
    """A wrapped model and its optimizers, as one process holds them."""

    _tensors: "_ShareScanner"

    def __init__(self, wrap: Wrap, host: Host, optimizers: Sequence[Optimizer]) -> None:
        self._wrapped, self._host = wrap, host
        super().__init__(wrap.module, optimizers)
        self.description = wrap.describe() | {"the optimizers": str(len(optimizers))}
        evened = wrap.find_replicators()  # DDP has given all processes the first one's.
        for each in self._tensors.originals.values():
            if not is_shard(each) and id(each) not in evened:
                first = each.detach().to(wrap.device).contiguous()
                dist.broadcast(first, dist.get_global_rank(wrap.group, 0), wrap.group)
                overwrite(each, first)

    def take_state(self, state: joining.State | None) -> None:
        super().take_state(state)
        self._wrapped.reshard()

    def flush(self, point: Point) -> None:
        """The buffers and the extra state are then the first process's."""
        super().flush(point)
        host, tensors = self._host, self._tensors
        self._wrapped.reshard()
        extra_states = extra_state.export(tensors.modules)
        own = serialization.pack([tensors.buffers, extra_states]) if host.is_first else b""
        first = host.share("flush()", own)
        if not host.is_first:
            buffers, extra_states = serialization.unpack(first)
            Values({}, buffers, extra_states, {}).write(tensors)
            self._reset_writes()

    def _make_scanner(self, model: nn.Module) -> ModelScanner:
        return _ShareScanner(self._wrapped, self._optimizers)

    def _list_parameters(self) -> Iterable[Tensor]:
        return self._tensors.originals.values()

    def _make_gradients(self) -> Gradients:
        callbacks = self._before_backward, self._rejoin, self._count_wait
        tensors = self._tensors
        return HostGradients(self._wrapped, self._host, tensors.originals, tensors, *callbacks)

    def _check_finite(self, optimizer: Optimizer) -> None:
        """Each process sees only its own shards."""
        text = ""
        try:
            super()._check_finite(optimizer)
        except DivergedError as error:
            text = str(error)
        if text := self._host.meet("a step", text, max) if self._wrapped.is_sharded else text:
            raise DivergedError(text)


class _ShareScanner(ModelScanner):
    """Has plain tensors for the shards. The modules may hold FSDP2's whole weights at any time."""

    def __init__(self, wrap: Wrap, optimizers: Sequence[Optimizer]) -> None:
        self.originals: dict[str, Tensor] = dict(wrap.module.named_parameters())
        self._stepped = optimizers
        self._shards = {name: each for name, each in self.originals.items() if is_shard(each)}
        self._views = {name: HostGradients.local(each).data for name, each in self._shards.items()}
        self._versions = {name: each._version for name, each in self._shards.items()}
        codec = ShardCodec(wrap)
        super().__init__(wrap.module, [cast(Optimizer, _Shares(o, codec)) for o in optimizers])

    def scan(self) -> None:
        for name, shard in self._shards.items():
            view, local = self._views[name], HostGradients.local(shard)
            if view.data_ptr() != local.data_ptr():  # As at FSDP2's first forward pass.
                view.data = local
            if shard._version != self._versions[name]:
                self._versions[name] = shard._version
                torch.autograd.graph.increment_version(view)
            view.requires_grad = shard.requires_grad
        super().scan()

    def _find_names(self) -> None:
        check_optimizers(self._stepped, self.originals.values())
        super()._find_names()
        self.parameters = self.originals | self._views


class _Shares:
    """An optimizer whose state has plain tensors for its shards."""

    def __init__(self, optimizer: Optimizer, codec: ShardCodec) -> None:
        self._optimizer, self._codec = optimizer, codec

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    def state_dict(self) -> Any:
        return self._codec.encode(self._optimizer.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self._optimizer.load_state_dict(self._codec.decode(state))


def combine_statuses(rows: list[list[Any]]) -> list[float]:
    """Return what a host tells the other hosts at a meeting, from what its processes would."""
    size = len(Place._fields)
    place = [max(column) for column in zip(*rows, strict=True)][:size]
    if any(row[0] != place[0] for row in rows):
        raise InputError(
            "The processes of this host are at different points of their loops. All must make the "
            "same backward passes, steps and flushes, as with DDP."
        )
    own = [Status(*row[size:]) for row in rows]
    losses = [each.loss for each in own if each.has_loss]
    wanted = [each.wanted_crc for each in own]
    status = Status(*map(max, zip(*own, strict=True)))._replace(
        forms_crc=crc([each.forms_crc for each in own]),
        wanted_crc=1 + crc(wanted) if any(wanted) else 0,
        replaced=sum(max(0, each.replaced) for each in own) if any(wanted) else -1,
        writes_crc=crc([each.writes_crc for each in own]),
        loss=sum(losses) / max(1, len(losses)),
    )
    return [*place, *status]
