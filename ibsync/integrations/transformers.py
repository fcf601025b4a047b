"""`IBSyncTrainer`, which takes the place of Transformers' `Trainer`."""

import dataclasses
import functools
import itertools
import json
import logging
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ibsync import InputError, extras

extras.require("transformers", "IBSyncTrainer")

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers import DefaultFlowCallback, Trainer

from ibsync.integrations.accelerate import IBSyncAccelerator, refuse_plugins
from ibsync.integrations.huggingface.checkpoints import (
    Best,
    choose_best,
    find_checkpoint,
    inherit_best,
    read_best,
    write_best,
)
from ibsync.integrations.huggingface.flow import JobFlow
from ibsync.integrations.huggingface.job import read_place, write_place
from ibsync.integrations.huggingface.loader import SharedLoader
from ibsync.integrations.huggingface.schedule import JobScheduler, follow
from ibsync.integrations.streams import Progress, StreamFeed, log_shortfall

__all__ = ["IBSyncTrainer"]

log = logging.getLogger("ibsync")

_SHARED_LOGS = 5000  # The last so many of the leader's go to all ranks, in one broadcast.
_OWN_FIELDS = "is_local_process_zero", "is_world_process_zero"


@dataclasses.dataclass
class _Run:
    """The state of one call of `train`."""

    began: float = dataclasses.field(default_factory=time.time)
    leads: bool = False  # This host does.
    has_ended: bool = False  # All ranks have taken their last step.
    logged_steps: int = 0  # Of this rank's own, as is the sum of their losses.
    logged_loss: float = 0.0
    job_loss: float = 0.0  # The mean over all ranks' steps, at the end.
    evaluated_at: int = -1
    saved_at: int = -1
    place: dict[str, Any] | None = None  # The job's, at the last evaluation or save.
    own_best: Best | None = None  # As of the last checkpoint that this host has loaded or saved.


class IBSyncTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose hosts are the ranks of an ibsync job. Each call of `train` is one job.

    `ibsync` is a dict of `IBSync`'s keywords. `global_step` is the step at which DDP would be after
    the samples that all hosts have done. The leading host evaluates and saves, and the others train
    on meanwhile.
    """

    control: Any
    lr_scheduler: Any
    _accelerator_arguments: dict[str, Any]

    def __init__(self, *args: Any, ibsync: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._ibsync_options = ibsync
        super().__init__(*args, **kwargs)
        self._job, self._run, self._is_evaluating = self.accelerator.job, _Run(), False
        self._flow = JobFlow(self._read_progress)
        self.remove_callback(DefaultFlowCallback)
        self.callback_handler.callbacks.insert(0, self._flow)

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_arguments(self.args)
        super().create_accelerator_and_postprocess()
        arguments, seed = self._accelerator_arguments, self.args.data_seed
        arguments["dataloader_config"].data_seed = self.args.seed if seed is None else seed
        self.accelerator = IBSyncAccelerator(**arguments, ibsync=self._ibsync_options)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        refuse_plugins(arguments)
        self._accelerator_arguments = arguments
        return arguments

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args) * self._job.processes)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """With `resume_from_checkpoint=True`, the job goes on from the newest that any host has."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = find_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                log.warning("This host has no checkpoint in %s", self.args.output_dir)
        self._run, self._flow.own_steps = _Run(), 0
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        except BaseException as error:
            self._job.close(error)
            raise

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Each host that evaluates does so on the whole set."""
        whole = self.accelerator.prepare_data_loader(dataloader, training=False)
        self.accelerator.loops.forget(whole)
        self._is_evaluating = True
        try:
            return super().evaluation_loop(whole, *args, **kwargs)
        finally:
            self._is_evaluating = False

    def store_flos(self) -> None:
        self.current_flos *= self._job.processes
        super().store_flos()

    # The start.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._loader: SharedLoader = self.accelerator.prepare_data_loader(dataloader, training=True)
        return super().set_initial_training_values(args, self._loader)

    def _prepare_for_training(self, max_steps: int, _: object, checkpoint: str | None) -> Any:
        self.model_wrapped = self.model
        prepared = super()._prepare_for_training(max_steps, self._loader, checkpoint)
        if isinstance(prepared[0], torch.nn.DataParallel):  # `Trainer` does not prepare that.
            self.accelerator.include_model(self.model)
        job, state = self._job, self.state
        self._run.own_best = read_best(state)
        job.notes["first step"] = [state.global_step, int(state.epoch or 0)]
        if place := self._resumed_place:
            job.restore(place)
            self._load_rng_state(checkpoint)
        sync = self.accelerator.start_training()
        self._loader.feed.open()
        progress = self._count_progress()
        state.global_step = self._flow.step = min(progress.steps, max_steps)
        if isinstance(self.lr_scheduler, LambdaLR) and checkpoint:
            _set_count(
                self.lr_scheduler, state.global_step
            )  # It may be of another number of hosts.
        if isinstance(self.lr_scheduler, LRScheduler):
            self._scheduler = self._pace(self.lr_scheduler)
            follow(sync, self.lr_scheduler)
        else:
            self._scheduler = self.lr_scheduler
        state.epoch, self._run.leads = progress.epochs, job.is_leading_host
        state.is_world_process_zero = self.accelerator.is_main_process
        return prepared

    def _init_training_state(self, *args: Any) -> tuple[int, int]:
        """The sampler knows the place in the epoch, so no batch is skipped."""
        epoch, skipped = super()._init_training_state(*args)
        checkpoint = args[3]
        self._resumed_place = place = read_place(Path(checkpoint)) if checkpoint else None
        if place and self.args.ignore_data_skip:
            self._resumed_place = {"sync": {**place["sync"], "samplers": []}, "notes": {}}
        elif place:
            epoch = place["epoch"]
        elif skipped:
            log.warning("%s is of a plain Trainer, so its epoch begins again", checkpoint)
        return epoch, 0

    def _pace(self, scheduler: LRScheduler) -> Any:
        if isinstance(scheduler, ReduceLROnPlateau):
            return scheduler
        return JobScheduler(
            scheduler,
            self.optimizer,
            lambda _: min(self._count_progress().steps, self.state.max_steps),
        )

    # The loop.

    def _run_epoch(self, *, epoch: int, **others: Any) -> None:
        self._run_pass(epoch=epoch, **others)
        # The job may have ended between two passes, as while this host evaluated.
        if self.control.should_training_stop and self._flow.own_steps and not self._run.has_ended:
            self._run_due_events(epoch, others)

    def _run_pass(self, *, epoch: int, train_dataloader: Any, **others: Any) -> None:
        state, control = self.state, self.control
        if state.global_step >= state.max_steps or self._job.running.stopped:
            control.should_training_stop = True
            return
        self._loader.set_epoch(epoch)
        batches = iter(self._loader)
        first = list(itertools.islice(batches, 1))
        if first:
            # A pass is as long as this rank is fast, and `get_batch_samples` ends it.
            window = self.args.gradient_accumulation_steps
            others["steps_in_epoch"] = sys.maxsize // window * window
            others["num_update_steps_per_epoch"] = sys.maxsize
            others["resume_from_checkpoint"] = None
            scheduler, self.lr_scheduler = self.lr_scheduler, self._scheduler
            try:
                passed = itertools.chain(first, batches)
                super()._run_epoch(epoch=epoch, train_dataloader=passed, **others)
            finally:
                self.lr_scheduler = scheduler
        elif self._flow.own_steps or (self._run.leads and not self._job.in_lockstep):
            self.control = self.callback_handler.on_epoch_end(self.args, state, control)
            self._run_due_events(epoch, others)

    def _run_due_events(self, epoch: int, others: Mapping[str, Any]) -> None:
        self._maybe_log_save_evaluate(
            *(self._tr_loss, None, others["model"], others["trial"], epoch),
            *(others["ignore_keys_for_eval"], others["start_time"]),
        )

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self.control.should_epoch_stop |= not batches
        return batches, items

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Tokens are averaged over the processes that step together."""
        items, job = super()._get_num_items_in_batch(*args, **kwargs), self._job
        if items is None or not self.args.average_tokens_across_devices or job.processes == 1:
            return items
        items = self._average(torch.as_tensor(items), "tokens")
        # `compute_loss` multiplies by the number of processes.
        return items * job.processes if self.args.n_gpu <= 1 else items

    def _maybe_log_save_evaluate(
        self, loss: Any, norm: Any, model: Any, trial: Any, epoch: int, *args: Any, **kwargs: Any
    ) -> None:
        run, job = self._run, self._job
        self._share_stop(is_agreed=self.state.global_step >= self.state.max_steps)
        is_through = self._loader.end_of_dataloader and epoch + 1 >= self.state.num_train_epochs
        if self.control.should_training_stop or is_through:
            self._end_steps(is_through=is_through)
        self._follow_leader()
        control, step = self.control, self.state.global_step
        saves = run.leads or self.args.save_on_each_node
        evaluates = saves or job.in_lockstep or not isinstance(self._scheduler, JobScheduler)
        control.should_evaluate &= evaluates and step != run.evaluated_at
        control.should_save &= saves and step != run.saved_at
        is_evaluating, run.place = control.should_evaluate, None
        if is_evaluating or control.should_save:
            # This changes the weights, and those that are judged are to be those saved.
            run.place = job.export(by_all=True)
            run.evaluated_at = step if is_evaluating else run.evaluated_at
        if control.should_log:
            self._average_loss(loss)
        super()._maybe_log_save_evaluate(loss, norm, model, trial, epoch, *args, **kwargs)
        if is_evaluating and job.in_lockstep and not run.has_ended:
            wishes = job.running.mean(float(self.control.should_training_stop), key="early stop")
            self.control.should_training_stop = wishes > 0
        self._share_stop(is_agreed=is_evaluating)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._run.saved_at = step = self.state.global_step
        if self.args.should_save:
            place = self._run.place or self._job.export()
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{step}")
            write_place(folder, place and {**place, "epoch": self._loader.epoch})
            super()._save_checkpoint(model, trial)
            self._run.own_best = read_best(self.state)

    def _count_progress(self) -> Progress:
        steps, epochs = self._loader.feed.progress(self.args.gradient_accumulation_steps)
        first_step, first_epoch = self._job.notes["first step"]
        return Progress(first_step + steps, first_epoch + epochs)

    def _read_progress(self) -> Progress | None:
        return None if self._run.has_ended else self._count_progress()

    def _average(self, value: torch.Tensor, key: str) -> torch.Tensor:
        """The mean over the processes that step together."""
        job = self._job
        if job.in_lockstep and not self._is_evaluating:
            return job.running.mean(value.detach().float(), key=key)
        return job.host.sum(value) / job.host.size

    def _average_loss(self, loss: torch.Tensor) -> None:
        """Scale the sum over this rank's steps to the job's steps, by which `Trainer` divides."""
        run, job_steps = self._run, self.state.global_step - self._globalstep_last_logged
        own_steps = self._flow.own_steps - run.logged_steps
        if not own_steps or job_steps <= 0:
            self.control.should_log = False
            return
        run.logged_steps, run.logged_loss = self._flow.own_steps, run.logged_loss + float(loss)
        loss.copy_(self._average(loss / own_steps, "loss") * job_steps)

    def _share_stop(self, *, is_agreed: bool) -> None:
        """Where processes step together, a stop that only one has chosen waits for a step."""
        control, sync = self.control, self._job.running
        if self._run.has_ended:
            return
        if wishes := control.should_training_stop:
            sync.stop()
        together = self._job.host.size * (sync.size if self._job.in_lockstep else 1)
        control.should_training_stop = sync.stopped or (wishes and (is_agreed or together == 1))

    def _follow_leader(self) -> None:
        """A host that comes to lead takes over the best checkpoint, and starts to report."""
        run, state = self._run, self.state
        state.is_world_process_zero = self.accelerator.is_main_process
        was_leading, run.leads = run.leads, self._job.is_leading_host
        if was_leading or not run.leads:
            return
        log.info("This host leads now, so it evaluates, saves and reports")
        callbacks = self.callback_handler.callbacks
        write_best(state, run.own_best)  # It may have evaluated without saving.
        inherit_best(state, callbacks, find_checkpoint(self.args.output_dir, since=run.began))
        if state.is_world_process_zero:
            for each in callbacks:
                if getattr(each, "_initialized", False):  # As a reporter that had nothing to do.
                    each._initialized = False
            self.callback_handler.on_train_begin(
                self.args, state, dataclasses.replace(self.control)
            )

    # The end.

    def _end_steps(self, *, is_through: bool) -> None:
        """Wait until all ranks have taken their last step, and make the last events due."""
        run, job, state = self._run, self._job, self.state
        if run.has_ended:
            return
        run.has_ended = self.control.should_training_stop = True
        sync = job.running
        if not job.in_lockstep:
            sync.flush()  # All of a host's processes now know of its stop.
        is_complete = state.global_step >= state.max_steps or (is_through and not sync.stopped)
        job.wait_for_all("the last step", last=True)
        own = [run.logged_loss + float(self._tr_loss), self._flow.own_steps, is_complete]
        loss, steps, complete = sync.mean(own, key="train_loss")
        run.job_loss = loss / steps if steps else 0.0
        state.epoch = self._count_progress().epochs
        if complete:
            self._flow.advance(self.args, state, self.control, state.max_steps)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._end_steps(is_through=False)
        self._follow_leader()
        if self.args.load_best_model_at_end:
            self._load_best_of_all()
        self._share_state()
        self._job.close()
        self._follow_leader()
        if isinstance(feed := self._loader.feed, StreamFeed) and not self._job.running.stopped:
            log_shortfall(feed.shortfall)
        steps = self.state.global_step - self._initial_global_step
        self._total_loss_scalar = self._run.job_loss * max(steps, 0.001)
        self._tr_loss.zero_()
        # `Trainer` would look for the folder on this disk, to delete the others.
        best = self.state.best_model_checkpoint
        if best and self.args.should_save and not Path(best).is_dir():
            self.state.best_model_checkpoint = None
        try:
            return super()._finalize_training(*args, **kwargs)
        finally:
            self.state.best_model_checkpoint = best

    def _share_state(self) -> None:
        """Give all ranks the leader's step count, best metric and logs."""
        sync, state = self._job.running, self.state
        self.store_flos()
        fields = {**vars(state), "log_history": state.log_history[-_SHARED_LOGS:]}
        text = json.dumps(fields, default=str) if state.is_world_process_zero else None
        shared = sync.broadcast(text, key="the trainer's state")
        if not shared:  # It has joined too late to take part.
            write_best(state, None)
        elif not state.is_world_process_zero:
            for name, value in json.loads(shared).items():
                if name not in _OWN_FIELDS:
                    setattr(state, name, value)

    def _load_best_of_all(self) -> None:
        """The host that has it loads it while the job is open, which gives it to the others.

        That may be an earlier leader that has come back, once it has taken a step.
        """
        run, state, sync = self._run, self.state, self._job.running
        own = read_best(state) if run.leads else run.own_best if self._flow.own_steps else None
        if chosen := choose_best(sync, own, greater_is_better=self.args.greater_is_better):
            write_best(state, chosen[1])
            if chosen[0] == sync.rank:
                super()._load_best_model()

    def _load_best_model(self) -> None:
        """`Trainer` calls it after the job's end, when all hosts have those weights already."""


def _set_count(scheduler: LambdaLR, count: int) -> None:
    if scheduler.last_epoch != count:
        scheduler.last_epoch = count - 1
        scheduler.step()


def _refuse_arguments(args: Any) -> None:
    refuse_plugins({"deepspeed_plugin": args.deepspeed, "fsdp_plugin": args.fsdp})
    optimizer = str(getattr(args.optim, "value", args.optim))
    if optimizer.endswith(("lomo", "layerwise")):
        raise InputError(
            f"optim={optimizer!r} updates the weights during the backward pass, where ibsync "
            "cannot merge them. Choose another optimizer."
        )
    if args.auto_find_batch_size:
        raise InputError(
            "auto_find_batch_size would give the hosts different batch sizes, and so different "
            "step counts. Set per_device_train_batch_size instead."
        )
    if args.train_sampling_strategy == "batch_rebalance":
        raise InputError(
            "train_sampling_strategy='batch_rebalance' needs all hosts to step together. Use "
            "'group_by_length': a host with short batches takes more of them."
        )
