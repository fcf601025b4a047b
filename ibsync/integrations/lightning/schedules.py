"""Steps a Trainer's schedulers by the job's progress."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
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

    def __init__(self, trainer: Trainer) -> None:
        """Make it before a checkpoint is loaded into the schedulers."""
        self._trainer, self._module = trainer, trainer.lightning_module
        self._has_own_hook = is_overridden("lr_scheduler_step", self._module)
        self._sync: IBSync | None = None
        self._seen: dict[str, Any] = {}
        self._counts: dict[str, int] = {}
        # Each one's `last_epoch` less the steps that were due. Checkpoints and joiners get them.
        self.offsets: dict[str, int] = {}
        # A Trainer that fits again goes on counting, with new schedulers.
        starts = {"step": trainer.global_step, "epoch": trainer.current_epoch}
        for key, config in self._configs().items():
            self._note(key, config, 0 if trainer.ckpt_path else starts[config.interval])

    def follow(self, sync: IBSync) -> None:
        self._sync = sync
        for config in self._trainer.lr_scheduler_configs:
            if self._is_stepped_here(config):
                sync.follow(_Followed(config.scheduler.optimizer))
            elif isinstance(config.scheduler, LRScheduler | ReduceLROnPlateau):
                sync.follow(config.scheduler)

    def advance(self, interval: str, before: int, now: int) -> None:
        """Step the schedulers of an interval, whose count has gone from `before` to `now`."""
        for key, config in self._configs().items():
            scheduler: Any = config.scheduler
            if self._seen.get(key) is not scheduler:
                self._note(
                    key, config, before if config.interval == interval else self._count_of(config)
                )
            if config.interval != interval:
                continue
            done = self._counts.get(key, before // config.frequency)
            # A joiner's scheduler comes from another rank.
            if not self._has_own_hook and hasattr(scheduler, "last_epoch"):
                done = scheduler.last_epoch - self.offsets[key]
            self._counts[key] = due = now // config.frequency
            for _ in range(done, due):
                call._call_lightning_module_hook(
                    self._trainer, "lr_scheduler_step", scheduler, None
                )

    def _configs(self) -> dict[str, LRSchedulerConfig]:
        """A callback may swap them at any time, as `StochasticWeightAveraging` does."""
        return {
            f"{index} {type(config.scheduler).__name__}": config
            for index, config in enumerate(self._trainer.lr_scheduler_configs)
            if self._is_stepped_here(config)
        }

    def _is_stepped_here(self, config: LRSchedulerConfig) -> bool:
        return self._module.automatic_optimization and not config.reduce_on_plateau

    def _count_of(self, config: LRSchedulerConfig) -> int:
        trainer = self._trainer
        return trainer.global_step if config.interval == "step" else trainer.current_epoch

    def _note(self, key: str, config: LRSchedulerConfig, count: int) -> None:
        """Take on a scheduler from this count of its interval, unless its offset is inherited."""
        scheduler = config.scheduler
        if key in self._seen or key not in self.offsets:
            self.offsets[key] = getattr(scheduler, "last_epoch", 0) - count // config.frequency
        self._seen[key] = scheduler
        self._counts.pop(key, None)
        if self._sync:
            self._sync.follow(_Followed(scheduler.optimizer))
