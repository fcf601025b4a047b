"""Steps a Trainer's schedulers by the job's progress."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ibsync import IBSync


class _Followed(LRScheduler):
    """Changes nothing. Following it tells IBSync that a fast rank's pass needs no cap."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.last_epoch = optimizer, 0

    def step(self, epoch: int | None = None) -> None:
        pass


class Schedules:
    """Lightning says when each scheduler is due, so each is stepped to just where DDP's would be.

    Those that the module steps by itself, and `ReduceLROnPlateau`, are left to `IBSync.follow`.
    """

    def __init__(self, trainer: Trainer, sync: IBSync) -> None:
        self._trainer, self._configs = trainer, []
        module = trainer.lightning_module
        for config in trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            if module.automatic_optimization and not config.reduce_on_plateau:
                self._configs.append(config)
                sync.follow(_Followed(scheduler.optimizer))
            elif isinstance(scheduler, LRScheduler | ReduceLROnPlateau):
                sync.follow(scheduler)
        self._has_own_hook = is_overridden("lr_scheduler_step", module)
        # A Trainer that fits again goes on counting, with new schedulers.
        self._origins = {"step": trainer.global_step, "epoch": trainer.current_epoch}
        if trainer.ckpt_path:
            self._origins = dict.fromkeys(self._origins, 0)
        self._counts: dict[int, int] = {}

    def advance(self, interval: str, before: int, now: int) -> None:
        """Step the schedulers of an interval, whose count has gone from `before` to `now`."""
        origin = self._origins[interval]
        for index, config in enumerate(self._configs):
            if config.interval != interval:
                continue
            done = self._counts.get(index, (before - origin) // config.frequency)
            scheduler: Any = config.scheduler
            if not self._has_own_hook:  # A joiner's scheduler comes from another rank.
                done = getattr(scheduler, "last_epoch", done)
            self._counts[index] = due = (now - origin) // config.frequency
            for _ in range(done, due):
                call._call_lightning_module_hook(
                    self._trainer, "lr_scheduler_step", scheduler, None
                )
