"""Implements `IBSync` in sync mode."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import GroupSettings, Settings
from ibsync.errors import CutOffError, InputError
from ibsync.library.model.array import unsupported_model
from ibsync.library.rank import LoopObserver, Rank
from ibsync.library.sync_mode.array import SyncArray
from ibsync.library.sync_mode.meetings import Meetings, Point, Trained
from ibsync.sync.allreduce.elastic import ElasticGroup
from ibsync.sync.allreduce.path import AllReducePath
from ibsync.sync.job.job import Job


class SyncRank(Rank):
    """A rank in step with all the others. They go on without one that dies, and take joiners in."""

    _path_kind: type[AllReducePath] = AllReducePath
    _make_group: Callable[..., ElasticGroup] = ElasticGroup
    _make_meetings: Callable[..., Meetings] = Meetings

    def __init__(
        self,
        model: object,
        optimizer: object,
        launch: LaunchConfig,
        settings: Settings,
        observer: LoopObserver,
    ) -> None:
        self._trained = self._make_trained(model, optimizer, settings)
        timeouts_s = settings.join_timeout, settings.peer_timeout
        self._group_settings = GroupSettings.for_training(settings.network, *timeouts_s)
        self._group: ElasticGroup | None = None
        self._meetings: Meetings | None = None
        self._brought_steps = 0  # Those of its weights, until it has a job's.
        self._earlier_steps = 0  # Its own, in earlier jobs.
        self._joiners_waiting = False
        super().__init__(launch, settings, observer)

    @property
    def own_steps(self) -> int:
        return meetings.own_steps if (meetings := self._meetings) else 0

    @property
    def steps(self) -> int:
        """One step is a step of all ranks."""
        if (meetings := self._meetings) and meetings.has_entered:
            return self._job.resumed_steps + meetings.steps
        return self._brought_steps

    @property
    def meetings(self) -> int:
        return group.operations if (group := self._group) else 0

    def ready(self) -> bool:
        return super().ready() and self._group is not None and self._group.error is None

    def step(self) -> None:
        self._trained.step()

    def flush(self) -> None:
        """Every rank must call this at the same point."""
        self._flush(Point.FLUSH)

    def before_save(self) -> None:
        self._trained.discard_load()

    def stats(self) -> dict[str, float]:
        steps = self._earlier_steps + self.own_steps
        return {"steps": steps, "staleness": 0.0, "waited_s": self._trained.waited_s}

    def close(self) -> None:
        self._flush(Point.CLOSE)
        assert self._group
        self._trained.close()
        self._group.finish()
        self._end_job()

    def leave(self, reason: str) -> None:
        try:
            if self._group:
                self._group.close()
            self._trained.close()
        finally:
            super().leave(reason)

    def _enter(self, steps: int) -> None:
        is_late = self._group is not None
        self._earlier_steps += self.own_steps
        self._brought_steps, self._meetings = steps, None
        path = self._path_kind(
            1,
            self._settings,
            lambda: self._group.interrupt() if self._group else None,
            self._note_joiners,
            heartbeats=False,
            find_silent_rank=lambda: self._group.find_silent_rank() if self._group else None,
        )
        self._join(path, self._trained.description)
        job = self._job
        self._group = group = self._make_group(
            path.place,
            self._group_settings,
            f"rank {job.rank} on {path.place.host}",
            lambda check_in: self._regroup(job, path, check_in),
            lambda: self._joiners_waiting,
            has_state=job.rank == 0 and not job.joined_late,
        )
        is_late |= job.joined_late
        meetings = self._make_meetings(
            job, group, self._trained, self._observer, self._rejoin, is_late=is_late
        )
        self._meetings = meetings
        self._trained.attach(meetings)
        try:
            meetings.enter(steps)
        except CutOffError:
            self._rejoin()

    def _make_trained(self, model: object, optimizer: object, settings: Settings) -> Trained:
        if not isinstance(model, np.ndarray):
            if "torch" not in sys.modules:
                raise unsupported_model(model)
            model, optimizer = _as_module_or_array(model, optimizer)
        return _wrap(model, optimizer, settings)

    def _regroup(self, job: Job, path: AllReducePath, check_in: bytes) -> bytes:
        return self._loop.run(job.guard(path.regroup(0, check_in)))

    def _end_job(self) -> None:
        self._converge()
        self._conclude(self._observer.on_finish)

    def _converge(self) -> None:
        self._loop.run(self._job.converge())

    def _conclude(self, on_finish: Callable[[], None]) -> None:
        async def finish() -> bytes:
            await asyncio.to_thread(on_finish)
            return b""

        self._loop.run(self._job.conclude(finish))

    def _rejoin(self) -> None:
        if self._group:
            self._group.close(self._job.error)
        super()._rejoin()

    def _note_joiners(self, waiting: bool) -> None:
        self._joiners_waiting = waiting

    def _flush(self, point: Point) -> None:
        self._retry(lambda: self._trained.flush(point))


def refuse_sum(settings: Settings) -> None:
    if settings.merge == "sum":
        raise InputError("Sync mode averages a model's gradients. Leave merge= out.")


def _wrap(model: Any, optimizer: Any, settings: Settings) -> Trained:
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from ibsync.library.model.inventory import list_optimizers
        from ibsync.library.sync_mode.model import SyncModel

        refuse_sum(settings)
        return SyncModel(model, list_optimizers(optimizer))
    if optimizer is not None:
        raise InputError("An optimizer goes with a torch.nn.Module. With an array, call step().")
    return SyncArray(model, "sum" if settings.merge == "sum" else "mean")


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
