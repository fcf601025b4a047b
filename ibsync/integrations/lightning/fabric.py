"""`IBSyncStrategy`, as Fabric uses it."""

import concurrent.futures.thread  # noqa: F401 (Its exit handler must come after this module's.)
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from types import FrameType
from typing import Any

import torch
from lightning.fabric.strategies.ddp import DDPStrategy, _DDPBackwardSyncControl
from lightning.fabric.strategies.launchers import _SubprocessScriptLauncher
from lightning.fabric.utilities.data import _update_dataloader
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from ibsync import IBSync, InputError, Sampler
from ibsync.integrations.checkpoints import merge_for_checkpoint
from ibsync.integrations.lightning import data, exchange, stream
from ibsync.integrations.lightning.base import BaseStrategy
from ibsync.integrations.streams import TRIAL_BATCHES, StreamFeed, await_progress, read_done

log = logging.getLogger("ibsync")


class FabricStrategy(BaseStrategy, DDPStrategy):
    """The job starts at the first batch or forward pass, when the script has set all up.

    It ends at `close`, or else with the function given to `launch`, or with the program.
    """

    def __init__(self, **options: Any) -> None:
        self.passes: list[_Loader] = []  # Those under way, from the outermost.
        super().__init__(**options)
        self._backward_sync_control = _BackwardSyncControl()
        self._modules: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._followed: list[Any] = []
        self._loaders: list[_Loader] = []
        self._hooks: list[Any] = []
        self._loaded: dict[str, Any] | None = None
        self._loaded_epochs: dict[int, int] = {}  # Of the streams, by their loaders' numbers.
        self._pid = os.getpid()
        self._handlers: tuple[Any, Any] | None = None  # Of SIGTERM: the earlier, and this one's.
        self._termination: SystemExit | None = None

    @property
    def sync(self) -> IBSync:
        """The job's `IBSync`. Reading this starts the job."""
        self.start_if_ready()
        return self.running

    def close(self) -> None:
        """Return when all ranks have finished, and hold the same weights."""
        self.end()

    @property
    def meeting(self) -> str | None:
        """Ranks meet outside their passes over the training data, and in sync mode everywhere."""
        is_apart = not self.is_lockstep and any(each.is_trained_on for each in self.passes)
        if not self.is_running or is_apart or any(each.is_behind for each in self._loaders):
            return None
        epochs = [each.stream_epoch for each in self._loaders if each.stream_epoch]
        return f"Fabric after epoch {epochs[0]}" if epochs else "Fabric"

    @meeting.setter
    def meeting(self, _: str | None) -> None:
        pass

    @property
    def has_trained(self) -> bool:
        """Whether this rank has, or another is known to have."""
        return any(each.is_trained_on or each.has_progress for each in self._loaders)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return self.shard(self.global_rank // self.host_size, self.world_size // self.host_size)

    def setup_module(self, module: nn.Module) -> Any:
        self.attach_metrics(module)
        wrapped = self.wrap(module) if _has_weights_to_train(module) else module
        if _has_weights_to_train(module):
            self._check_unstarted()
            self._modules.append(wrapped)
            self._hooks.append(wrapped.register_forward_pre_hook(self.start_if_ready))
        return wrapped

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._check_unstarted()
        self._optimizers.append(optimizer)
        return optimizer

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> Any:
        self._followed += [scheduler] if scheduler is not None else []
        return super().setup_module_and_optimizers(module, optimizers, scheduler)

    def process_dataloader(self, dataloader: DataLoader[Any]) -> Any:
        data.seed_order(dataloader, self)
        self._loaders.append(loader := _Loader(self, dataloader, len(self._loaders)))
        return loader

    def find_first_epoch(self, number: int) -> int:
        """That of a loader's stream, in the checkpoint that the loop goes on from."""
        return self._loaded_epochs.get(number, 0)

    def is_evaluating(self, loader: "_Loader") -> bool:
        """Whether the pass that begins is no training. A model may also train in eval mode."""
        is_second = any(each.is_leased for each in self._loaders if each is not loader)
        is_in_eval_mode = not any(_unwrap(each).training for each in self._modules)
        return not torch.is_grad_enabled() or (is_in_eval_mode and is_second)

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        for each in self.passes:
            each.is_trained_on = True
        self.update_rank_zero()
        super().backward(tensor, module, *args, **kwargs)

    def barrier(self, name: str | None = None) -> None:
        if self.job is None:
            self.launch_barrier()
        else:
            super().barrier(name)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self.start_if_ready()
        if self.job is None and self.world_size > self.host_size:
            log.warning("Before fabric.setup() there is no job, so broadcast() stays on one host")
        return super().broadcast(obj, src)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        """The file also gets the job's step count and the samplers' places."""
        merges = self.is_running and not self.is_lockstep
        if merges and self.meeting:  # The file is to have, and to count, the others' last steps.
            self.running.flush()
            self.barrier()
        if self.job:
            epochs = [each.stream_epoch for each in self._loaders]
            streams = {"starts": stream.export_starts(self), "epochs": epochs}
            own = (
                merge_for_checkpoint(self.job, self.host_size) if merges else self.job.state_dict()
            )
            state = {**state, "ibsync": own, "ibsync.streams": streams}
        state = self._convert_stateful_objects_in_state(state, filter=filter or {})
        is_after_end = self.job is not None and not self.is_running
        if self.is_global_zero or (is_after_end and not self.host_rank):
            self.checkpoint_io.save_checkpoint(state, path, storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        rest = super().load_checkpoint(path, *args, **kwargs)
        self._loaded = rest.pop("ibsync", self._loaded)
        if (streams := rest.pop("ibsync.streams", None)) and self.job is None:
            self.notes.update(streams["starts"])
            self._loaded_epochs = dict(enumerate(streams["epochs"]))
        return rest

    def start_if_ready(self, *_: object) -> None:
        if self.job is not None or not (self._modules and self._optimizers):
            return
        while self._hooks:
            self._hooks.pop().remove()
        model = self._modules[0] if len(self._modules) == 1 else nn.ModuleList(self._modules)
        sync = self.start(model, self._optimizers, self._loaded)
        threading._register_atexit(self._end_at_exit)  # type: ignore[attr-defined]
        if threading.current_thread() is threading.main_thread():
            self._watch_sigterm()
        for each in self._followed:
            sync.follow(each)
        samplers = [each.sampler_of_job() for each in self._loaders if each.static]
        # The loop counts on from its own checkpoint, through empty epochs if the job is further.
        for sampler, place in zip(samplers, (self._loaded or {}).get("samplers", []), strict=False):
            sampler.set_epoch(place["epoch"])

    def end(self, error: BaseException | None = None) -> None:
        if self._handlers and signal.getsignal(signal.SIGTERM) is self._handlers[1]:
            signal.signal(signal.SIGTERM, self._handlers[0])
        super().end(error)

    def _watch_sigterm(self) -> None:
        """A program that SIGTERM ends is to leave the job, and not to wait for its end."""
        if callable(previous := signal.getsignal(signal.SIGTERM)):

            def handle(number: int, frame: FrameType | None) -> None:
                self._termination = SystemExit(128 + number)
                previous(number, frame)

            self._handlers = previous, handle
            signal.signal(signal.SIGTERM, handle)

    def _check_unstarted(self) -> None:
        if self.is_running:
            raise InputError(
                "The job has started, and takes no more models or optimizers. Set them all up "
                "before the first batch, forward pass or broadcast."
            )

    def _end_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.end(getattr(sys, "last_value", None) or self._termination)

    def _configure_launcher(self) -> None:
        self._launcher = _Launcher(self)

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        self.find_host()


class _Launcher(_SubprocessScriptLauncher):
    """Ends the job when the function that started it returns."""

    def __init__(self, strategy: FabricStrategy) -> None:
        super().__init__(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)
        self._strategy = strategy

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = super().launch(function, *args, **kwargs)
        except BaseException as error:
            self._strategy.end(error)
            raise
        self._strategy.end()
        return result


class _BackwardSyncControl(_DDPBackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[Any]:
        is_wrapped = isinstance(module, nn.parallel.DistributedDataParallel)
        return super().no_backward_sync(module, enabled) if is_wrapped else nullcontext()


class _Loader:
    """A loader that takes its indices from the job, and tells the strategy of its passes."""

    def __init__(self, strategy: FabricStrategy, loader: DataLoader[Any], number: int) -> None:
        self.static = data.find_sampler(loader)
        self._indices = _Indices(self.static)
        inner = _update_dataloader(loader, self._indices) if self.static else loader
        vars(self).update(vars(inner))  # Fabric copies them, for the user to read.
        self._strategy, self._inner, self._number = strategy, inner, number
        self._shared: Sampler | None = None
        self._feed = StreamFeed(loader, strategy, f"stream {number}", number)
        strategy.streams.append(self._feed)
        self._epochs = 0  # Of the stream, that this loop has been through.
        self._has_batch = self._validates = False
        self.is_behind = False  # The last pass was of an epoch that the job has left.
        self.is_trained_on = self.is_leased = False

    @property
    def stream_epoch(self) -> int:
        return self._strategy.find_first_epoch(self._number) + self._epochs

    @property
    def has_progress(self) -> bool:
        """Whether the job is known to have trained on any of it."""
        return self._feed.has_progress or read_done(self._shared) > 0

    def sampler_of_job(self) -> Sampler:
        if self._shared is None:
            self._shared = data.make_sampler(self._strategy, self.static, len(self.static.dataset))
        return self._shared

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        strategy = self._strategy
        strategy.start_if_ready()
        if self.static:
            self._indices.places = self._choose_places()
        name = f"stream {self._number}"
        is_leased = self._may_train() and stream.is_common(self._inner, strategy, name)
        strategy.passes.append(self)
        try:
            yield from self._try_stream() if is_leased else self._inner
        finally:
            strategy.passes.remove(self)

    def _try_stream(self) -> Iterator[Any]:
        """A loop that trains on none of its first batches gets all the others, as under DDP."""
        seen: list[int] = []
        if self.is_trained_on or not self._validates:
            epochs = self._epochs
            with closing(self._lease_stream()) as batches:
                for batch in batches:
                    yield batch
                    if not self.is_trained_on and len(seen := self._feed.firsts) == TRIAL_BATCHES:
                        break
            if self.is_trained_on or (not seen and self._others_train()):
                return
            self._feed.give_back()
            self._validates, self._epochs, self.is_leased = True, epochs, False
        for batch in self._feed.read_rest(seen) if seen else self._inner:
            yield batch
            if self.is_trained_on:
                yield from self._lease_stream()
                return

    def _others_train(self) -> bool:
        """Whether the ranks that have left this pass no batch train on theirs."""
        strategy = self._strategy
        if self.is_behind or self.has_progress:
            return True
        if strategy.has_trained:
            return False
        return strategy.is_lockstep or await_progress(strategy, lambda: self.has_progress)

    def _lease_stream(self) -> Generator[Any, None, None]:
        feed, epoch = self._feed, self.stream_epoch
        feed.open(epoch)
        self.is_leased, self.is_behind = True, False
        try:
            for batch, _ in feed.run(epoch):
                self._has_batch = True
                yield batch
        finally:
            feed.pause()
        self._epochs += 1
        is_past = epoch < feed.first_epoch or self._strategy.is_late
        self.is_behind = is_past and not self._has_batch

    def _may_train(self) -> bool:
        strategy = self._strategy
        is_free = strategy.meeting or self.is_behind
        may_train = self.is_trained_on or (is_free and not strategy.is_evaluating(self))
        return strategy.is_running and bool(may_train)

    def _choose_places(self) -> Iterable[int]:
        """A lease to train on, or else a share as long as the others', for calls in each batch."""
        strategy = self._strategy
        if self._may_train():
            self.is_leased = True
            return self.sampler_of_job()
        place = 0, 1  # If no other host is at this point, this one takes all the data.
        if strategy.meeting:
            place = exchange.find_place(strategy.running, f"a pass over loader {self._number}")
        return DistributedSampler(
            self.static.dataset,
            shuffle=self.static.shuffle,
            seed=strategy.seed,
            **strategy.shard(*place),
        )


class _Indices:
    """A sampler with no `set_epoch`, since Fabric would count a resumed loop's epochs from 0."""

    def __init__(self, static: Any) -> None:
        self._static = self.places = static

    def __len__(self) -> int:
        return len(self._static)

    def __iter__(self) -> Iterator[int]:
        yield from data.resolve(self._static, self.places, lambda: self.places.epoch)


def _unwrap(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module


def _has_weights_to_train(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())
