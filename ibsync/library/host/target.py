"""A share of a wrapped model, as `IBSync` keeps it in step."""

import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ibsync.library.async_mode.torch_target import TorchTarget
from ibsync.library.async_mode.weight_copies import WeightCopies
from ibsync.library.host.share import ShareTensors, to_local
from ibsync.library.host.wrap import Wrap, check_optimizers
from ibsync.library.model import extra_state, serialization


class ShareTarget(TorchTarget):
    """One process's share. The model's description stands for all shares'."""

    _model: ShareTensors
    _may_freeze = False  # Each merge is followed by a gather of all slices.

    def __init__(self, wrap: Wrap, index: int, optimizer: object) -> None:
        self._wrap, self._index = wrap, index
        super().__init__(wrap.module, optimizer)
        self.description = wrap.describe()
        self.is_sharded = wrap.is_sharded
        self._trained = 0  # How many parameters the optimizers had when they were checked.
        self._check_optimizers()

    @property
    def needs_every_merge(self) -> bool:
        """The first process's merges tell which of the host's samples are done."""
        return True

    def before_step(self, optimizer: Optimizer) -> None:
        self._check_optimizers()
        super().before_step(optimizer)

    def invalidate_graphs(self) -> None:
        self.reshard()
        super().invalidate_graphs()

    def reshard(self) -> None:
        """Make the next forward pass gather the merged shards. All must call it."""
        self._wrap.reshard()

    def gather(self) -> None:
        """Take the slices that the other processes have merged. All must call it."""
        if self._copies:  # Or else no other host can ever join.
            with self.moving():
                self._model.gather()

    def export_unshared(self) -> bytes:
        """On the first process: the buffers, and all else that is in no other's share."""
        extra_states = extra_state.export(self._model.modules())
        return serialization.pack([self._model.list_unshared(), extra_states])

    def import_unshared(self, exported: bytes | bytearray) -> None:
        tensors, extra_states = serialization.unpack(exported)
        own = self._model.list_unshared()
        for name, values in tensors.items():
            self._model.overwrite(name, values, own.get(name))
        extra_state.load(self._model.modules(), extra_states)

    def _list_parameters(self) -> Iterable[Tensor]:
        return self._model.parameters.values()

    def _find_tensors(self, model: nn.Module | Mapping[str, Tensor]) -> ShareTensors:
        return ShareTensors(self._wrap, self._index)

    def _find_copies(self) -> WeightCopies:
        if self._wrap.is_sharded:
            return _ShardCopies(self._optimizers)
        return super()._find_copies()

    def _check_optimizers(self) -> None:
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        if (count := sum(map(len, groups))) != self._trained:
            check_optimizers(self._optimizers, self._model.parameters.values())
            self._trained = count


class _ShardCopies(WeightCopies):
    """The copies of the weights in optimizers whose tensors are DTensors.

    It looks for them in stand-ins of the optimizers, which hold this process's shards.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._stand_ins = weakref.WeakKeyDictionary(
            {each: Optimizer.__new__(Optimizer) for each in optimizers}
        )
        self._shards: dict[Tensor, Tensor] = {}  # By parameter. They stay the same objects.
        self._update_stand_ins()
        super().__init__(list(self._stand_ins.values()))

    def before_step(self, optimizer: Optimizer) -> None:
        """Wrappers of an optimizer are not searched."""

    def include(self, optimizer: Optimizer) -> None:
        if optimizer not in self._stand_ins:
            self._stand_ins[optimizer] = Optimizer.__new__(Optimizer)
            self._update_stand_ins()
            super().include(self._stand_ins[optimizer])

    def after_step(self) -> None:
        self._update_stand_ins()
        super().after_step()

    def import_offsets(self, offsets: Mapping[str, tuple[Tensor, bool]]) -> None:
        self._update_stand_ins()
        super().import_offsets(offsets)

    @torch.no_grad()
    def _update_stand_ins(self) -> None:
        for optimizer, stand_in in self._stand_ins.items():
            groups = [each["params"] for each in optimizer.param_groups]
            stand_in.param_groups = [{"params": list(map(self._shard_of, each))} for each in groups]
            stand_in.state = {  # type: ignore[assignment]
                self._shards[parameter]: {key: to_local(each) for key, each in state.items()}
                for parameter, state in optimizer.state.items()
                if parameter in self._shards and isinstance(state, Mapping)
            }

    def _shard_of(self, parameter: Tensor) -> Tensor:
        local = to_local(parameter)
        if (shard := self._shards.get(parameter)) is None:
            shard = self._shards[parameter] = local.data
        elif shard.data_ptr() != local.data_ptr():
            shard.data = local
        return shard
