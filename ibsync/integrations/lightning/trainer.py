"""`IBSyncStrategy`, as a Trainer uses it."""

import signal
from typing import Any

import torch
from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.fabric.strategies.strategy import Strategy
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities.model_helpers import is_overridden

from ibsync import IBSync, InputError
from ibsync.integrations.lightning import outputs
from ibsync.integrations.lightning.base import BaseStrategy
from ibsync.integrations.lightning.fabric import FabricStrategy
from ibsync.integrations.lightning.loops import FitLoop, JoinerState


class IBSyncStrategy(BaseStrategy, DDPStrategy):
    """Trains with `IBSync` between hosts, and with DDP among the processes of one host.

    Give it to a `Trainer` or to `Fabric` as `strategy=`. It takes the keywords of `IBSync` and of
    `DistributedDataParallel`. The job lasts for one `fit`, after which all ranks have one model.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._loop: FitLoop | None = None
        self._has_logs = False
        self._sigterm_handler: Any = None

    @property
    def sync(self) -> IBSync:
        """The job's `IBSync`, from `on_fit_start` to `on_train_end`."""
        return self.running

    def _become_fabric_strategy(self, precision: Any) -> None:
        plugins = "accelerator", "parallel_devices", "cluster_environment"
        options = {name: getattr(self, name) for name in plugins}
        options |= {**self.options, **self._ddp_kwargs, "checkpoint_io": self._checkpoint_io}
        this: Any = self
        vars(this).clear()
        this.__class__ = FabricStrategy
        this.__init__(**options)
        this.precision = precision

    # The two frameworks give methods of one name different arguments, and only Fabric sets this.
    precision = property(fset=_become_fabric_strategy)
    _precision = None

    @property
    def will_train(self) -> bool:
        module = self.lightning_module
        return module is not None and module.trainer.state.fn == "fit"

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """Outside `fit` there is no job, so each host evaluates all the data."""
        if not self.will_train:
            return self.shard(0, 1)
        assert self.lightning_module
        place = self._loop and self._loop.epoch_loop.place
        if place and self.lightning_module.trainer.validating:
            return self.shard(*place)
        return self.shard(self.global_rank // self.host_size, self.world_size // self.host_size)

    def setup_distributed(self) -> None:
        if self.will_train:
            self.job, self._loop, self._has_logs = None, None, False
        self.set_world_ranks()
        self.find_host()

    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        assert self.accelerator and module
        self.accelerator.setup(trainer)
        if self.will_train and self._layer_sync and self.host:
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        self.attach_metrics(module)
        if self.will_train:
            self.model = self.wrap(module)
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if self.will_train:
            _optimizers_to_device(self.optimizers, self.root_device)
            self._start_fit(trainer)

    def barrier(self, name: str | None = None) -> None:
        module = self.lightning_module
        if name == "pre_setup" and module and self.will_train:
            sources = module, module.trainer.datamodule  # type: ignore[attr-defined]
            if any(each and is_overridden("prepare_data", each) for each in sources):
                self.launch_barrier()
        elif name == "Trainer.save_checkpoint":  # Ranks may differ on whether to save.
            self.host_barrier()
        else:
            super().barrier(name)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Callbacks decide for their host. The ranks agree at the end of each meeting."""
        meeting, self.meeting = self.meeting, None
        votes = self.all_gather(torch.tensor(int(decision), device=self.root_device))
        self.meeting = meeting
        return bool(votes.all() if all else votes.any())

    def update_rank_zero(self) -> None:
        super().update_rank_zero()
        if self._loop and self.is_global_zero and not self._has_logs:
            self._has_logs = True
            if self._loop.epoch_loop.has_stepped or self._loop.inherited:
                outputs.take_over_logs(self._loop.trainer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """After `fit` no host can wait for the leader's file, so each writes the same one."""
        is_after_fit = self.job is not None and not self.is_running
        if self.is_global_zero or (is_after_fit and not self.host_rank):
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self.end(exception)

    def teardown(self) -> None:
        if self.is_running and self._loop:
            trainer, sync = self._loop.trainer, self.running
            try:
                if self._loop.epoch_loop.is_stopping:
                    sync.stop()  # For a rank that is joining.
                outputs.share_best_models(trainer, sync, writes=not self.host_rank)
                self.host_barrier()
            except BaseException as error:
                self.end(error)
                raise
            self.end()
        if self._loop and self._sigterm_handler is not None:  # Lightning would put IBSync's back.
            handlers = self._loop.trainer._signal_connector._original_handlers
            if signal.SIGTERM in handlers:
                handlers[signal.SIGTERM] = self._sigterm_handler
            self._sigterm_handler = None
        self.detach_metrics()
        super().teardown()

    def _start_fit(self, trainer: Trainer) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(each, BatchSizeFinder | LearningRateFinder) for each in callbacks):
            raise InputError("IBSyncStrategy cannot run a Tuner. Tune on one device, without it.")
        loop: Any = trainer.fit_loop
        loop.__class__ = FitLoop
        loop.attach(self)
        schedules = loop.epoch_loop.schedules
        expected, self._sigterm_handler = self.world_size, signal.getsignal(signal.SIGTERM)
        assert self.model
        sync = self.start(self.model, self.optimizers, loop.restore(), lightning=JoinerState(loop))
        if trainer.train_dataloader is not None and expected != self.world_size:
            raise InputError(
                f"estimated_stepping_batches was worked out for {expected} processes, but the job "
                f"started with {self.world_size}. Give the Trainer num_nodes={self.first_size}, "
                "or list all hosts as peers."
            )
        schedules.follow(sync)
        outputs.share_folders(trainer, sync)
        self._loop = loop
        self.update_rank_zero()
        signals: Any = trainer._signal_connector
        signals._sigterm_notifier_fn = self._note_sigterm

    def _note_sigterm(self, number: int, _frame: object) -> None:
        """Lightning's own handler would also broadcast in torch's default group."""
        assert self._loop
        signals = self._loop.trainer._signal_connector
        if self.launcher and not signals.received_sigterm:
            self.launcher.kill(number)
        signals.received_sigterm = True


Strategy.register(IBSyncStrategy)
IBSyncStrategy.register(FabricStrategy)
for _registry, _kind in (StrategyRegistry, IBSyncStrategy), (STRATEGY_REGISTRY, FabricStrategy):
    _registry.register("ibsync", _kind, "IBSync between hosts, and DDP in each", override=True)
