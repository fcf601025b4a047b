"""Implements `IBSync` in sync mode."""

import asyncio
import sys
import time
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ibsync.collectives.group import Group, Operation, communicator_of, connect_group
from ibsync.collectives.operands import check_storage, view_as_numpy
from ibsync.collectives.transport.connector import Connector
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import GroupSettings, Settings
from ibsync.errors import DivergedError, InputError
from ibsync.library.model.array import describe_array, unsupported_model
from ibsync.library.rank import LoopObserver, Rank
from ibsync.library.sync_mode.fixed_path import AllReducePath


class _Trained(Protocol):
    steps: int

    @property
    def description(self) -> Mapping[str, str]: ...
    @property
    def waited_s(self) -> float: ...
    def start(self, group: Group) -> None: ...
    def step(self) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class SyncRank(Rank):
    """A rank in step with all the others. None can join later, and the death of one ends all."""

    def __init__(
        self,
        model: object,
        optimizer: object,
        launch: LaunchConfig,
        settings: Settings,
        observer: LoopObserver,
    ) -> None:
        if not isinstance(model, np.ndarray):
            if "torch" not in sys.modules:
                raise unsupported_model(model)
            model, optimizer = _as_module_or_array(model, optimizer)
        self._trained = _wrap(model, optimizer, settings)
        timeouts_s = settings.join_timeout, settings.peer_timeout
        self._group_settings = GroupSettings.for_training(settings.network, *timeouts_s)
        self._connector: Connector | None = None
        self._group: Group | None = None
        self._path = AllReducePath(self._open_connector, heartbeats=False)
        super().__init__(launch, settings, observer)

    @property
    def ranks(self) -> list[int]:
        return list(range(len(self._path.addresses)))

    @property
    def own_steps(self) -> int:
        return self._trained.steps

    @property
    def steps(self) -> int:
        """One step is a step of all ranks."""
        return self._job.resumed_steps + self.own_steps

    def _enter(self, steps: int) -> None:
        self._join(self._path, self._trained.description)
        self._job.resume(steps)
        assert self._connector
        self._group = connect_group(self._connector, self.rank, self._path.addresses)
        self._trained.start(self._group)
        self._observer.on_enter(None)
        self._observer.take_reports(dict.fromkeys(self.ranks, self._observer.report()))

    def ready(self) -> bool:
        return self._group is not None and communicator_of(self._group).is_healthy()

    def step(self) -> None:
        self._trained.step()

    def flush(self) -> None:
        """Every rank must call this at the same point."""
        self._trained.flush()

    def stats(self) -> dict[str, float]:
        return {"steps": self.own_steps, "staleness": 0.0, "waited_s": self._trained.waited_s}

    def close(self) -> None:
        assert self._group
        communicator_of(self._group).barrier("IBSync.close()")
        self._trained.flush()
        self._trained.close()
        self._group.close()
        self._path.begin_heartbeats()
        self._loop.run(self._job.converge())
        self._loop.run(self._job.conclude())

    def leave(self, reason: str) -> None:
        try:
            if self._group:
                communicator_of(self._group).abort(f"has left: {reason.rstrip('.')}")
            self._trained.close()
            if ours := self._group or self._connector:
                ours.close()
        finally:
            super().leave(reason)

    async def _open_connector(self, host: str, _rank: int) -> list[bytes]:
        self._connector = await asyncio.to_thread(Connector, host, self._group_settings)
        return [self._connector.address]


def _wrap(model: Any, optimizer: Any, settings: Settings) -> _Trained:
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from ibsync.library.model.inventory import list_optimizers
        from ibsync.library.sync_mode.model import SyncModel

        if settings.merge == "sum":
            raise InputError("Sync mode averages a model's gradients. Leave merge= out.")
        return SyncModel(model, list_optimizers(optimizer))
    if optimizer is not None:
        raise InputError("An optimizer goes with a torch.nn.Module. With an array, call step().")
    return _SyncArray(model, "sum" if settings.merge == "sum" else "mean")


class _SyncArray:
    """Combines the ranks' changes to an array or a tensor in each step."""

    def __init__(self, array: Any, operation: Operation) -> None:
        self._array = array
        description = describe_array(self._as_numpy())
        self._form = self._describe()
        self.description = {**description, "--merge": operation}
        self.steps, self.waited_s = 0, 0.0
        self._operation = operation

    def start(self, group: Group) -> None:
        self._group = group
        weights = self._find_weights()
        weights[...] = self._base = group.broadcast(weights.copy())
        self._next = np.empty_like(self._base)

    def step(self) -> None:
        self.flush()
        self.steps += 1

    def flush(self) -> None:
        weights = self._find_weights()
        with np.errstate(all="ignore"):
            change = np.subtract(weights, self._base, out=self._next)
            began = time.monotonic()
            self._group.all_reduce(change, self._operation)
            self.waited_s += time.monotonic() - began
            self._next += self._base
        if not np.isfinite(self._next).all():
            weights[...] = self._base
            raise DivergedError(
                f"Step {self.steps} gave values that are not finite, on some rank. The array is "
                "back at the last step's values on all. Lower the learning rate, or check the data."
            )
        self._base, self._next = self._next, self._base
        weights[...] = self._base

    def close(self) -> None:
        pass

    def _find_weights(self) -> NDArray[np.float32]:
        """Return a flat view of the memory that the array has now."""
        if (form := self._describe()) != self._form:
            raise InputError(
                f"The array was {self._form} when IBSync started, and is now {form}. Change it "
                "before making IBSync."
            )
        return np.asarray(self._as_numpy()).ravel(order="K")

    def _as_numpy(self) -> Any:
        if not ((torch := sys.modules.get("torch")) and isinstance(self._array, torch.Tensor)):
            return self._array
        check_storage(self._array, "The tensor")
        return view_as_numpy(self._array.detach())

    def _describe(self) -> str:
        array = self._array
        if isinstance(array, np.ndarray):
            return f"{array.shape} of {array.dtype}, strides {array.strides}"
        return f"{tuple(array.shape)} of {array.dtype} on {array.device}, strides {array.stride()}"


def _as_module_or_array(model: object, optimizer: object) -> tuple[object, object]:
    import torch

    from ibsync.library.model import inventory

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
