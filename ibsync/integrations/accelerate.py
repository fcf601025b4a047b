"""`IBSyncAccelerator`, which takes the place of Accelerate's `Accelerator`."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ibsync import IBSync, InputError, extras

extras.require("accelerate", "IBSyncAccelerator")

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ibsync.integrations.huggingface.collectives import JobCollectives
from ibsync.integrations.huggingface.job import Job, read_place, write_place
from ibsync.integrations.huggingface.loader import Loops, SharedLoader
from ibsync.integrations.huggingface.recount import Recount
from ibsync.integrations.huggingface.schedule import JobScheduler, follow
from ibsync.integrations.huggingface.step_count import StepCount
from ibsync.integrations.streams import log_shortfall

__all__ = ["IBSyncAccelerator"]

log = logging.getLogger("ibsync")

# Each plugin's keywords, and the variable by which `accelerate launch` turns it on.
_PLUGINS = {
    "DeepSpeed": ("deepspeed_plugin", "deepspeed_plugins", "ACCELERATE_USE_DEEPSPEED"),
    "Accelerate's FSDP": ("fsdp_plugin", "ACCELERATE_USE_FSDP"),
    "Megatron-LM": ("megatron_lm_plugin", "ACCELERATE_USE_MEGATRON_LM"),
    "A parallelism_config": (
        *("parallelism_config", "torch_tp_plugin", "ACCELERATE_USE_PARALLELISM_CONFIG"),
    ),
}


class IBSyncAccelerator(JobCollectives):
    """An `Accelerator` whose hosts are the ranks of an ibsync job. `end_training` closes it.

    `ibsync` is a dict of `IBSync`'s keywords. The job starts at the first training batch, so that
    all has been prepared and loaded by then. DDP runs only among the processes of one host.
    """

    def __init__(self, *args: Any, ibsync: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        refuse_plugins(kwargs)
        super().__init__(*args, **kwargs)
        self._refuse_settings()
        self.job = Job(ibsync, self.device, self.dataloader_config.data_seed or 0)
        self.loops = Loops(self.job, self.start_training, self._read_mode)
        self._wraps: dict[nn.Module, nn.Module] = {}
        self._hooks: list[Any] = []
        self._start_trackers: Callable[[], None] | None = None
        self._missing_checkpoint: Path | None = None
        self._count = StepCount(self.loops, self._count_steps)
        self._has_ended = False
        self.publish_role()

    @property
    def sync(self) -> IBSync | None:
        """The job's `IBSync`, once training has started."""
        return self.job.sync

    @property
    def steps(self) -> int:
        """The optimizer steps that DDP would have taken for the samples that the job has done."""
        steps = self._count_steps()
        self._count.note_told(steps)
        return steps

    @property
    def num_processes(self) -> int:
        """How many the job was started with, on all hosts."""
        return self.job.processes

    @property
    def process_index(self) -> int:
        return self.job.process_index

    @property
    def is_main_process(self) -> bool:
        """True in the job's leader. Before training starts, in each host's first process."""
        self.publish_role()
        return self.job.is_leader

    def publish_role(self) -> None:
        """Tell Accelerate whether this process leads, and that it has no peers of its own."""
        local_rank = os.environ.get("LOCAL_RANK", "")
        for state in PartialState(), self.state:
            state.distributed_type, state.num_processes = DistributedType.NO, 1
            state.process_index = self.job.process_index
            state.local_process_index = int(local_rank) if local_rank.isdecimal() else 0
        if self.sync and self.sync.is_leader and dist.is_initialized() and dist.get_rank():
            for model in self._wraps:  # Or `save_pretrained` would write only on torch's rank 0.
                if hasattr(model, "should_save_on_this_rank"):
                    vars(model)["should_save_on_this_rank"] = bool

    # Preparing.

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if any(model is each for each in self._wraps.values()):
            return model
        is_trained = not evaluation_mode and any(p.requires_grad for p in model.parameters())
        if is_trained and self.job.is_open:
            raise _too_late("A model")
        model = super().prepare_model(model, device_placement, evaluation_mode)
        return self.include_model(model) if is_trained else model

    def include_model(self, model: nn.Module) -> nn.Module:
        """Have the job train a model that is on its device. Return it, in DDP if need be."""
        if model not in self._wraps:
            wrap = model
            if group := self.job.host.group:
                options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
                wrap = DistributedDataParallel(model, process_group=group, **options)
                if self.ddp_handler:
                    self.ddp_handler.register_comm_hook(wrap)
            self._wraps[model] = wrap
            self._hooks.append(wrap.register_forward_pre_hook(self._start_with_no_loader))
        return self._wraps[model]

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if self.job.is_open and optimizer not in self._optimizers:
            raise _too_late("An optimizer")
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: object = None,
        *,
        training: bool | None = None,
    ) -> SharedLoader:
        """`training` says whether the hosts share the batches, or each validates on all of them."""
        if isinstance(data_loader, SharedLoader):
            data_loader.training = data_loader.training if training is None else training
            return data_loader
        is_placed = self.device_placement if device_placement is None else device_placement
        device = self.device if is_placed else None
        return SharedLoader(data_loader, self.loops, self.dataloader_config, device, training)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, JobScheduler):
            return scheduler
        plain = super().prepare_scheduler(scheduler)
        self._schedulers[-1] = prepared = JobScheduler(
            scheduler,
            plain.optimizers,
            self._find_target,
            step_with_optimizer=plain.step_with_optimizer,
        )
        if self.job.is_open:
            follow(self.job.running, scheduler)
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        """It also ends the job, so that another may be prepared."""
        self.job.close()
        self.job.notes.clear()
        self._remove_hooks()
        self._wraps, self.loops.loaders, self._missing_checkpoint = {}, [], None
        self._count, self._has_ended = StepCount(self.loops, self._count_steps), False
        return super().free_memory(*objects)

    # Training.

    def start_training(self) -> IBSync:
        """Start or join the job now, and not at the first training batch."""
        job = self.job
        if job.is_open:
            return job.running
        if not self._wraps or not self._optimizers:
            raise InputError("Give prepare() the model and its optimizer before training starts.")
        self._remove_hooks()
        shared = self._custom_objects if job.hosts > 1 else []
        state = {f"object {index}": each for index, each in enumerate(shared)}
        state |= {"scaler": self.scaler} if self.scaler else {}
        job.notes.setdefault("first steps", [each.count for each in self._schedulers])
        optimizers = [each.optimizer for each in self._optimizers]
        sync = job.start(list(self._wraps.values()), optimizers, state)
        if self._missing_checkpoint and not sync.steps:
            error = InputError(
                f"No host has the checkpoint {self._missing_checkpoint}. Name another, or call "
                "load_state() only if there is one."
            )
            job.close(error)
            raise error
        for each in self._schedulers:
            follow(sync, each.scheduler)
        self._open_trackers()
        return sync

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.loops.note_backward()
        if not self.job.is_open and self.job.hosts > 1:
            raise InputError(
                "backward() was called outside the job, so this host would train alone. Loop over "
                "a prepared DataLoader, or call accelerator.start_training() before the loop."
            )
        super().backward(loss, **kwargs)

    @property
    def sync_gradients(self) -> bool:
        """False also after a step that the script is not to count, as it is ahead of the job."""
        return self.gradient_state.sync_gradients and not self._count.is_held()

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        with self._count.block(self._optimizers), super().accumulate(*models):
            yield

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        is_wrapped = isinstance(model, DistributedDataParallel)
        return model.no_sync() if is_wrapped else contextlib.nullcontext()  # type: ignore[operator]

    def check_trigger(self) -> bool:
        """Whether any process has called `set_trigger`, which ends the training loops of all."""
        is_set = self.job.host.max(self.flag_tensor is not None)
        self.flag_tensor: Tensor | None = None
        if not self.job.is_open or self.job.hosts == 1:
            return bool(is_set)
        if self.job.in_lockstep and not self.loops.in_training_pass:
            is_set = self.job.is_true_for_any(bool(is_set), "check_trigger")
            if is_set:  # A host would learn of the stop only in another step.
                self.job.running.stop()
                return True
        if is_set:
            self.job.running.stop()
        return self.job.running.stopped or (bool(is_set) and not self.job.in_lockstep)

    def end_training(self) -> None:
        """Wait for the other hosts. All then hold the same model."""
        job = self.job
        is_unstopped = job.is_open and not job.running.stopped
        if job.is_open:
            # Or the lead would pass to a slower host.
            job.running.barrier(key="end_training", last=True)
            if self.loops.is_between_epochs and not job.in_lockstep:
                job.running.stop()  # Any other host is in an epoch that this loop has left out.
        lacks_hosts = self._count.lacks_hosts
        job.close()
        loader = self.loops.training
        if is_unstopped and not job.in_lockstep and loader is not None and loader.end_of_dataloader:
            log_shortfall(loader.feed.shortfall)  # IBSync says nothing of a job that has stopped.
        self._has_ended = True
        self.publish_role()
        super().end_training()
        job.host.close()
        if is_unstopped and loader is not None and loader.broken_at:
            steps = loader.broken_at // self.gradient_accumulation_steps
            self._count.check_end(steps, lacks_hosts=lacks_hosts)

    # What only some processes do.

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _only_if(lambda: self.is_main_process, function)

    def on_local_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _only_if(lambda: self.is_local_main_process, function)

    def init_trackers(self, *args: Any, **kwargs: Any) -> None:
        """The trackers start when this process is known to lead."""
        self._start_trackers = functools.partial(super().init_trackers, *args, **kwargs)
        if self.job.hosts == 1 or self.sync:
            self._open_trackers()

    def get_tracker(self, *args: Any, **kwargs: Any) -> Any:
        self._open_trackers()
        return super().get_tracker(*args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        self._open_trackers()
        if self.is_main_process:
            super().log(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.publish_role()
        super().save(*args, **kwargs)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Path:
        """On the leader, write a checkpoint with the job's place. The other hosts train on."""
        config = self.project_configuration
        if config.automatic_checkpoint_naming:
            if self.job.hosts > 1:  # An earlier leader may have come further.
                config.iteration = max(config.iteration, 1 + self._find_last_number())
            output_dir = f"{self.project_dir}/checkpoints/checkpoint_{config.iteration}"
        if output_dir is None:
            raise InputError("save_state() needs a folder, or automatic_checkpoint_naming.")
        saves_here = self.job.is_leading_host or config.save_on_each_node
        place, loader = self.job.export_if_all_call() if saves_here else None, self.loops.training
        if not (self.is_main_process or (config.save_on_each_node and self.is_local_main_process)):
            config.iteration += 1
            return Path(output_dir)
        self._is_saving = True
        try:
            folder = Path(super().save_state(output_dir, *args, **kwargs))
        finally:
            self._is_saving = False
        epoch = loader.epoch if loader is not None else 0
        write_place(folder, place and {**place, "epoch": epoch, "counts": self._export_counts()})
        return folder

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Resume from a checkpoint, which one host is enough to have.

        Once this host has trained, it instead gives all hosts the weights of the leader's.
        """
        job, window = self.job, self.gradient_accumulation_steps
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            input_dir = (
                f"{self.project_dir}/checkpoints/checkpoint_{max(0, self._find_last_number())}"
            )
        self.publish_role()
        has_passed = any(each.end_of_dataloader for each in self.loops.loaders)
        if job.is_open and job.hosts > 1 and (has_passed or job.running.stats()["steps"]):
            job.wait_for_all("before load_state")
            if job.is_leading_host:
                super().load_state(input_dir, *args, **kwargs)
            job.running.flush()
            job.wait_for_all("after load_state")
        elif input_dir and job.hosts > 1 and not Path(input_dir).expanduser().is_dir():
            log.info("This host lacks %s, so it takes the job's state from another", input_dir)
            self._missing_checkpoint = Path(input_dir)
            self._count.recount = Recount(Path(input_dir), {}, window, job.notes)
        else:
            super().load_state(input_dir, *args, **kwargs)
            if place := read_place(Path(str(input_dir)).expanduser()):
                job.restore(place)
                self._count.recount = Recount(Path(str(input_dir)), place, window, job.notes)
                for each in self.loops.loaders:
                    each.set_epoch(place.get("epoch", 0))
        self.step = 0  # A checkpoint holds no gradients, so an accumulation begins again.

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A prepared loader goes on from the checkpoint's place, with no skipping.

        `num_batches` shows from which count the script has worked out its first epoch.
        """
        if not isinstance(dataloader, SharedLoader):
            return super().skip_first_batches(dataloader, num_batches)
        if self._count.recount:
            self._count.recount.align(dataloader, num_batches)
        elif num_batches:
            log.warning("No checkpoint with the job's place was loaded, so no batch is skipped")
        return dataloader

    def _count_steps(self) -> int:
        if (loader := self.loops.training) is not None:
            return loader.feed.progress(self.gradient_accumulation_steps).steps
        if self.sync is None:
            return self._count.recount.steps if self._count.recount else 0
        return self.sync.steps // (1 if self.job.in_lockstep else self.job.hosts)

    def _export_counts(self) -> dict[str, int]:
        """For a `Recount`: the job's steps, and this loop's batches in all and in this pass."""
        loader, recount = self.loops.training, self._count.recount
        held = self._count.held * self.gradient_accumulation_steps
        earlier = (recount.batches if recount else 0) - held
        own, before = (0, 0) if loader is None else (loader.batches, loader.earlier_batches)
        return {"steps": self._count_steps(), "batches": earlier + own, "in pass": own - before}

    def _read_mode(self) -> bool | None:
        if self._has_ended or not (self._optimizers and self._wraps and torch.is_grad_enabled()):
            return None
        return any(each.training for each in self._wraps)

    def _find_target(self, scheduler: JobScheduler) -> int:
        """Accelerate steps a scheduler once for each process."""
        loader, processes = self.loops.training, self.job.processes
        is_plain = not self.job.is_open or self.job.hosts == 1
        if is_plain or (loader is not None and not loader.open_passes):
            return scheduler.count + processes
        least = self.gradient_accumulation_steps
        window = scheduler.window
        steps = self._count_steps() if loader is None else window.count_steps(loader, least)
        index, firsts = self._schedulers.index(scheduler), self.job.notes["first steps"]
        return steps * processes + sum(firsts[index : index + 1])

    def _start_with_no_loader(self, model: nn.Module, _: object) -> None:
        if not self.loops.loaders and self._hooks and self._read_mode():
            self.start_training()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _open_trackers(self) -> None:
        if self.is_main_process and (start := self._start_trackers):
            self._start_trackers = None
            start()

    def _find_last_number(self) -> int:
        """That of the last automatic checkpoint, or -1."""
        names = (each.name for each in Path(self.project_dir, "checkpoints").glob("checkpoint_*"))
        numbers = (name.removeprefix("checkpoint_") for name in names)
        return max((int(each) for each in numbers if each.isdecimal()), default=-1)

    def _refuse_settings(self) -> None:
        if self.distributed_type == DistributedType.XLA:
            raise InputError("ibsync does not train on XLA devices. Use the plain Accelerator.")
        if self.split_batches:
            raise InputError(
                "split_batches cannot work, as the hosts take their batches at different times. "
                "Divide the DataLoader's batch size by num_processes instead."
            )
        if self.use_stateful_dataloader:
            raise InputError(
                "use_stateful_dataloader cannot work, as the job shares the samples out. Leave it "
                "out: a checkpoint holds the job's place in the data."
            )


def refuse_plugins(keywords: Mapping[str, Any]) -> None:
    """Raise if an `Accelerator` with these keywords would make collectives over all processes."""
    for name, (*arguments, variable) in _PLUGINS.items():
        is_launched = os.environ.get(variable, "").lower() == "true"
        if is_launched or any(keywords.get(each) for each in arguments):
            raise InputError(
                f"{name} cannot be used with ibsync, as it makes all hosts step together. Remove "
                "it from the arguments and from the launch. For a model that is too large for one "
                "GPU, shard it by fully_shard over ibsync.host_group() and give it to IBSync."
            )


def _too_late(thing: str) -> InputError:
    return InputError(
        f"{thing} was prepared after training had started. Prepare all before the first training "
        "batch, or call accelerator.free_memory() to end this job first."
    )


def _only_if(condition: Callable[[], bool], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if condition() else None

    return guarded
