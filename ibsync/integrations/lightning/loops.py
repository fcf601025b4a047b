"""A Trainer's loops, for ranks that take different numbers of batches.

Lightning's own loops end a pass at `len(loader)`, and time all by this rank's count of batches.
These end it with the lease, and time all by the job's `Progress`. A loop that exists is given one
of these classes, and its `attach` stands for the constructor.
"""

import dataclasses
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.data import _update_dataloader
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ibsync import Sampler
from ibsync.integrations.checkpoints import merge_for_checkpoint
from ibsync.integrations.lightning import data, exchange, outputs, stream
from ibsync.integrations.lightning.base import BaseStrategy
from ibsync.integrations.lightning.progress import Mark, Progress
from ibsync.integrations.lightning.schedules import Schedules
from ibsync.integrations.streams import StreamFeed

log = logging.getLogger("ibsync")

_STREAM = "the training stream"


class EpochLoop(_TrainingEpochLoop):
    """One epoch: this rank's batches, and the validations, which all ranks make together."""

    def attach(self, strategy: BaseStrategy) -> None:
        self.strategy = strategy
        self.progress = Progress(Mark())
        self.sampler: data.LeasedSampler | stream.LeasedStream | None = None
        self.schedules = Schedules(self.trainer)
        self.saved: dict[str, Any] | None = None  # From the checkpoint of `ckpt_path`.
        self.place: tuple[int, int] | None = None  # Among the hosts that validate.
        self.is_stopping = self.has_stepped = self._took_step = False

    @property
    def accumulated(self) -> int | None:
        automatic = self.trainer.lightning_module.automatic_optimization
        return self.trainer.accumulate_grad_batches if automatic else None

    def run(self, data_fetcher: Any) -> None:
        self.reset()
        self._begin_pass(data_fetcher)
        self._checked = self.progress.batch  # What was due up to this batch has been done.
        while not (self._num_ready_batches_reached() or self.is_stopping or self._is_at_max_steps):
            self.strategy.update_rank_zero()
            self._is_counted = False
            try:
                self.advance(data_fetcher)
            except StopIteration:
                self.batch_progress.is_last_batch = True
                if not self._is_counted:
                    self._catch_up(has_batch=False)
            self.set_counts(self.progress.step)
            self._run_due_checks()
            self._save_loggers_on_train_batch_end()
            if self.trainer.received_sigterm:
                raise SIGTERMException

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning's first call after a batch's optimization is the one for steps."""
        if update_plateau_schedulers:
            super().update_lr_schedulers(interval, update_plateau_schedulers)
        elif interval == "step":
            self._count_batch()

    def after_step(self, *_: object) -> None:
        """The hook of the last optimizer, whose steps are the job's."""
        self._took_step = True
        fetcher: Any = self.trainer.fit_loop._data_fetcher
        if self.batch_progress.is_last_batch and self.sampler:
            # The pass ends here, so a followed scheduler that steps now counts epochs.
            fetcher.combined_loader._iterator.reset()

    def set_counts(self, step: int) -> None:
        """Set `global_step`, and the step under which loggers write."""
        if self.accumulated:
            self.automatic_optimization.optim_progress.optimizer.step.total.completed = step
            self._batches_that_stepped = step
        else:
            self.manual_optimization.optim_step_progress.total.completed = step
            self._batches_that_stepped = self.progress.mark.earlier_batches + self.progress.batch
        self._shown = step, self._batches_that_stepped

    @contextmanager
    def meeting(self, name: str, *, spans_job: bool = True) -> Iterator[None]:
        """Let collectives span the job. Afterwards take the leader's records, and agree to stop."""
        strategy, trainer, sync = self.strategy, self.trainer, self.strategy.running
        strategy.meeting = name if spans_job else None
        try:
            yield
        finally:
            strategy.meeting = None
        monitors = outputs.monitors_of(trainer)
        if own := outputs.export_states(monitors):
            chosen = sync.broadcast(own, key=(name, "callbacks"))
            outputs.import_states(monitors, chosen)
        # A joiner that is yet to train has seen only its own part of the metrics.
        trainer.should_stop &= self.has_stepped or sync.size == 1
        wishes = trainer.should_stop and trainer.fit_loop._can_stop_early
        if sync.mean(float(wishes or sync.stopped), key=(name, "stop")):
            self.is_stopping = trainer.should_stop = True
        strategy.update_rank_zero()

    def on_save_checkpoint(self) -> dict[str, Any]:
        state, sync = super().on_save_checkpoint(), self.strategy.job
        if sync and self.trainer.state.fn == "fit":
            strategy = self.strategy
            is_sound = strategy.is_running and self.trainer.state.status == TrainerStatus.RUNNING
            merges = is_sound and not strategy.is_lockstep and sync.is_leading_host
            own = merge_for_checkpoint(sync, strategy.host_size) if merges else sync.state_dict()
            progress, batches = self.progress, self.trainer.num_training_batches
            is_over = (
                self.strategy.meeting and self.batch_progress.is_last_batch and not sync.stopped
            )
            starts = stream.export_starts(self.strategy)
            if is_over and self.accumulated:  # With no place in it, the data may then change.
                epoch, own["samplers"], starts = progress.mark.epoch + 1, [], {}
                progress = progress.moved_to(epoch, batches, self.accumulated, sync.steps)
            mark, offsets = dataclasses.asdict(progress.mark), dict(self.schedules.offsets)
            state["ibsync"] = {"sync": own, "mark": mark, "offsets": offsets, "starts": starts}
            state["ibsync"]["trainable"] = outputs.export_trainable(self.trainer)
        return state

    def on_load_checkpoint(self, state_dict: dict[str, Any]) -> None:
        super().on_load_checkpoint(state_dict)
        self.saved = state_dict.get("ibsync")

    def _num_ready_batches_reached(self) -> bool:
        return self.batch_progress.is_last_batch

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning would use torch's default group, which may span hosts."""

    @property
    def _is_at_max_steps(self) -> bool:
        return 0 <= self.max_steps <= self.progress.step

    def _begin_pass(self, fetcher: Any) -> None:
        self.batch_progress.is_last_batch = False
        lengths = [sys.maxsize]

        def on_end(batches: int) -> None:
            fetcher.length = lengths[0] = batches

        def after_fetch() -> None:
            self._on_after_fetch()
            if not lengths[0]:  # Among several loaders, Lightning has begun an empty one again.
                raise StopIteration

        if self.sampler:
            self.sampler.begin(self.trainer.current_epoch, on_end)
        # An iterator that `setup_data` has made has already taken from the data.
        if self.sampler or fetcher.iterator is None or self.has_stepped or fetcher.done:
            iter(fetcher)
        if self.sampler:
            fetcher.length = lengths[0]
        fetcher._start_profiler = self._on_before_fetch
        fetcher._stop_profiler = after_fetch

    def _count_batch(self) -> None:
        strategy, progress = self.strategy, self.progress
        job_steps = strategy.running.steps if self._took_step else None
        ranks: float = 1 if strategy.is_lockstep else strategy.first_size
        if isinstance(self.sampler, stream.LeasedStream):
            ranks *= self.sampler.scale
        progress.count(self.global_step - self._shown[0], job_steps, ranks)
        self._is_counted = True
        self._catch_up(has_batch=True)
        if self._took_step and not self.has_stepped:  # A joiner skips what the others have done.
            self._checked = max(self._checked, progress.batch - self.batch_progress.current.ready)
        self.has_stepped, self._took_step = self.has_stepped or self._took_step, False

    def _catch_up(self, *, has_batch: bool) -> None:
        """Move the counts to the job's place, and do what was due at the steps between."""
        trainer, progress, own = self.trainer, self.progress, self.batch_progress
        before, logged = self._shown
        own.is_last_batch &= not self.strategy.running.stopped
        progress.update(trainer.num_training_batches, self.accumulated, is_over=own.is_last_batch)
        if 0 <= self.max_steps < progress.step and self.accumulated:
            progress.step, own.is_last_batch = self.max_steps, False
            last = (self.max_steps - progress.mark.earlier_steps) * self.accumulated
            progress.batch = min(progress.batch, last)
        self.schedules.advance("step", before, progress.step)
        if not any(map(self._validates_after, range(self._checked + 1, progress.batch))):
            self._step_epoch_schedulers()
        for saver in outputs.checkpointers_of(trainer):
            every = saver._every_n_train_steps
            due = progress.step // every * every if every else 0
            if before < due and (due < progress.step or not has_batch):
                self.set_counts(due)
                saver.on_train_batch_end(trainer, trainer.lightning_module, None, None, 0)
        self.set_counts(progress.step)
        # Lightning logs a batch if the count after it is a multiple.
        now, every = self._batches_that_stepped, trainer.log_every_n_steps or 1
        if (due := now // every * every) > logged:
            self._batches_that_stepped = due - 1
        elif now % every:
            self._batches_that_stepped = now - 1

    def _run_due_checks(self) -> None:
        """Make each validation that DDP would have made by now, so that all ranks make the same."""
        trainer, sync = self.trainer, self.strategy.running
        interval, validates = trainer.val_check_batch, self._should_check_val_epoch()
        # The epoch is not over at an earlier batch's validation, nor after one that stops the job.
        is_last, self.batch_progress.is_last_batch = self.batch_progress.is_last_batch, False
        self._check_up_to(self.progress.batch - 1)
        self.batch_progress.is_last_batch = is_last and not self.is_stopping
        self._step_epoch_schedulers()
        has_validated = self._check_up_to(self.progress.batch)
        if self.is_stopping:
            return
        if trainer.should_stop and trainer.fit_loop._can_stop_early:
            sync.stop()
            # Processes that step together must wait for `stopped`, which they learn together.
            is_apart = not self.strategy.is_lockstep or sync.size == 1
            self.is_stopping = is_apart and self.strategy.host is None
        if self.is_stopping or sync.stopped:
            self.is_stopping = trainer.should_stop = True
            if validates and not has_validated:
                self._validate()
        elif validates and interval in (None, math.inf):  # By the clock, or at a stream's end.
            fetcher: Any = trainer.fit_loop._data_fetcher
            if self.strategy.broadcast(self._should_check_val_fx(fetcher)):
                self._validate()

    def _check_up_to(self, batch: int) -> bool:
        """Do what is due after each batch up to this one, and return whether the last validated."""
        has_validated = False
        while self._checked < batch and not self.is_stopping:
            self._checked += 1
            if has_validated := self._validates_after(self._checked):
                self._validate()
            self._step_plateaus(self._checked)
        return has_validated

    def _validates_after(self, batch: int) -> bool:
        interval = self.trainer.val_check_batch
        if self.trainer.check_val_every_n_epoch is None:
            batch += self.progress.mark.earlier_batches
        return bool(interval and not batch % interval and self._should_check_val_epoch())

    def _step_epoch_schedulers(self) -> None:
        """Step them if the epoch is over and they have yet to count it."""
        if self.batch_progress.is_last_batch:
            epoch = self.trainer.current_epoch
            self.schedules.advance("epoch", epoch, epoch + 1)

    def _step_plateaus(self, batch: int) -> None:
        configs, current = self.trainer.lr_scheduler_configs, self.batch_progress.current
        if any(each.reduce_on_plateau and each.interval == "step" for each in configs):
            own, current.ready = current.ready, batch
            self.update_lr_schedulers("step", update_plateau_schedulers=True)
            current.ready = own

    def _validate(self) -> None:
        """Share the data out among the ranks that are here, and run Lightning's validation."""
        trainer, sync = self.trainer, self.strategy.running
        # One name serves all, as a rank that has heard of a stop may meet one that has not.
        name = f"a validation of epoch {trainer.current_epoch}"
        sync.flush()
        place = exchange.find_place(sync, name)
        sync.flush()
        self.strategy.update_rank_zero()
        if place != self.place:
            self.place, self.val_loop._combined_loader = place, None
        is_first = trainer._logger_connector._first_loop_iter
        trainer.validating = True
        if not self._should_accumulate():
            trainer.lightning_module.on_validation_model_zero_grad()
            self._batches_that_stepped -= 1  # Lightning counts a batch after its validation.
        self.val_loop.setup_data()
        for loader in getattr(self.val_loop._combined_loader, "flattened", ()):
            data.seed_order(loader, self.strategy)
        with self.meeting(name):
            self.val_loop.run()
        self.set_counts(self.progress.step)
        trainer.training = True
        trainer._logger_connector._first_loop_iter = is_first


class FitLoop(_FitLoop):
    """The epochs, from wherever the job is. It is also the state that a joiner gets."""

    epoch_loop: EpochLoop
    epoch_progress: Any

    def attach(self, strategy: BaseStrategy) -> None:
        self.strategy = strategy
        self.inherited: Mark | None = None
        self._leased_from: object = None
        self._samplers: dict[int, Sampler] = {}
        self._stream: StreamFeed | None = None
        self.epoch_loop.__class__ = EpochLoop
        self.epoch_loop.attach(strategy)

    def run(self) -> None:
        self.setup_data()
        if self._combined_loader is not None and self.max_batches:
            self._take_place()
        hook = self.trainer.optimizers[-1].register_step_post_hook(self.epoch_loop.after_step)
        with hook:
            super().run()

    def setup_data(self) -> None:
        super().setup_data()
        combined = self._combined_loader
        if self.strategy.is_running and combined is not None and combined is not self._leased_from:
            self._leased_from = combined
            self._lease(combined)

    def on_advance_end(self) -> None:
        loop, epoch = self.epoch_loop, self.trainer.current_epoch
        sync, name = self.strategy.running, f"the end of epoch {epoch}"
        sync.flush()
        # A rank that has had no batch has no metrics, and would not make the others' calls.
        is_idle, is_over = not loop.batch_progress.current.ready, loop.batch_progress.is_last_batch
        has_idle_rank, is_cut_short = sync.mean([float(is_idle), float(not is_over)], key=name)
        loop.batch_progress.is_last_batch = not is_cut_short  # Plateau schedulers step by this.
        with loop.meeting(name, spans_job=not has_idle_rank):
            super().on_advance_end()
        if is_over and not sync.stopped:
            self._move_to(epoch + 1)
            loop.batch_progress.is_last_batch = False
        if self.strategy.options.get("checkpoint") is not None:
            sync.save()

    def on_run_end(self) -> None:
        with self.epoch_loop.meeting("the end of training"):
            super().on_run_end()

    def _lease(self, combined: Any) -> None:
        """Lease the loaders as one if a stream is among them, or else the one that ends epochs."""
        loaders, strategy = list(combined.flattened), self.strategy
        for each in loaders:
            data.seed_order(each, strategy)
        self.epoch_loop.sampler = None
        if self.max_batches and stream.is_leasable(loaders, strategy, _STREAM):
            self._lease_stream(combined)
            return
        indices = [
            index
            for index, each in enumerate(loaders)
            if data.find_sampler(each) and len(each) >= self.max_batches
        ]
        if not indices:
            if strategy.first_size > 1 and not (len(loaders) == 1 and stream.is_stream(loaders[0])):
                log.warning(
                    "The loader that sets the epoch's length has no DistributedSampler to replace, "
                    "so each rank takes all that it gives. Split it by trainer.global_rank, or "
                    "take its parts from trainer.strategy.sync.shards()"
                )
            return
        index = min(indices, key=lambda each: abs(len(loaders[each]) - self.max_batches))
        loader = loaders[index]
        static = data.find_sampler(loader)
        samples = len(static.dataset)
        if self.max_batches < len(loader):
            samples = int(self.max_batches) * data.batch_size_of(loader) * strategy.world_size
        if samples not in self._samplers:
            self._samplers[samples] = data.make_sampler(strategy, static, samples)
        self.epoch_loop.sampler = data.LeasedSampler(loader, self._samplers[samples], samples)
        combined.reset()
        loaders[index] = _update_dataloader(loader, self.epoch_loop.sampler)
        combined.flattened = loaders
        iter(combined)  # It has no length until then.

    def _lease_stream(self, combined: CombinedLoader) -> None:
        assert self._data_fetcher
        combined.reset()
        whole = stream.WholeStream(combined, self.strategy)
        self._stream = self._stream or StreamFeed(whole, self.strategy, _STREAM)
        self.strategy.streams = [self._stream]
        leased = stream.LeasedStream(self._stream, whole, self.max_batches, self.strategy)
        self.epoch_loop.sampler = leased
        self._data_fetcher.setup(iter(CombinedLoader(leased)))

    def restore(self) -> dict[str, Any] | None:
        """Load the rest of `ckpt_path` ahead of Lightning, and return the job's state in it."""
        loop, checkpoints = self.epoch_loop, self.trainer._checkpoint_connector
        outputs.add_finetuned_groups(self.trainer)
        checkpoints.restore_training_state()
        outputs.import_trainable(self.trainer, (loop.saved or {}).get("trainable", {}))
        checkpoints._loaded_checkpoint = {}
        epoch = self.epoch_progress.current.processed
        own = Mark(epoch, loop.batch_progress.total.ready, loop.global_step)
        loop.progress = Progress(Mark(**loop.saved["mark"]) if loop.saved else own)
        loop.schedules.offsets.update((loop.saved or {}).get("offsets", {}))
        self.strategy.notes.clear()
        self.strategy.notes.update((loop.saved or {}).get("starts", {}))
        return loop.saved["sync"] if loop.saved else None

    def _take_place(self) -> None:
        """Go to the place of the running job, or else to that of the most advanced checkpoint."""
        loop = self.epoch_loop
        loop.progress = Progress(self.inherited or loop.progress.mark)
        # Lightning's own way to resume would skip batches by this rank's count of them.
        for each in (self, loop, loop.val_loop):
            each.on_iteration_done()
        self._move_to(loop.progress.mark.epoch)

    def _move_to(self, epoch: int) -> None:
        """Go on with this epoch, or with a later one if the job is there."""
        loop = self.epoch_loop
        epoch = loop.sampler.find_epoch(epoch) if loop.sampler else epoch
        if epoch > loop.progress.mark.epoch:
            steps = self.strategy.running.steps
            loop.progress = loop.progress.moved_to(epoch, self.max_batches, loop.accumulated, steps)
        for counts in (self.epoch_progress.total, self.epoch_progress.current):
            counts.ready = counts.started = counts.processed = counts.completed = epoch
        loop.set_counts(loop.progress.step)


class JoinerState:
    """What a joiner needs of a Trainer, besides the model, the optimizers and the schedulers."""

    def __init__(self, loop: FitLoop) -> None:
        self._loop, self._trainer = loop, loop.trainer

    def state_dict(self) -> dict[str, Any]:
        return {
            "mark": dataclasses.asdict(self._loop.epoch_loop.progress.mark),
            "offsets": dict(self._loop.epoch_loop.schedules.offsets),
            "callbacks": outputs.export_states(self._callbacks),
            "trainable": outputs.export_trainable(self._trainer),
            "precision": self._trainer.precision_plugin.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loop.inherited = Mark(**state["mark"])
        self._loop.epoch_loop.schedules.offsets.update(state["offsets"])
        outputs.import_states(self._callbacks, state["callbacks"])
        outputs.add_finetuned_groups(self._trainer)
        outputs.import_trainable(self._trainer, state["trainable"])
        self._trainer.precision_plugin.load_state_dict(state["precision"])

    @property
    def _callbacks(self) -> list[Any]:
        return self._trainer.callbacks  # type: ignore[attr-defined,no-any-return]
