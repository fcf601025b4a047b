"""A torch model as `IBSync` keeps it in step. Its tensors stay where they are, and as they are."""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.errors import InputError
from ibsync.library.async_mode import load_calls
from ibsync.library.async_mode.copied import CopiedTensors, fingerprint
from ibsync.library.async_mode.frozen import FrozenTensors
from ibsync.library.async_mode.load_detector import WriteFinder
from ibsync.library.async_mode.model_tensors import ModelTensors
from ibsync.library.async_mode.probe import Closure, LoopProbe, StepProbe
from ibsync.library.async_mode.step_hooks import StepHooks
from ibsync.library.async_mode.targets import StepObserver, Target
from ibsync.library.async_mode.weight_copies import WeightCopies
from ibsync.library.async_mode.weight_history import TensorSpan
from ibsync.library.async_mode.write_finder import BaselineFinder, CopyFinder
from ibsync.library.model import extra_state, inventory, serialization
from ibsync.library.model.array import sparse_zeros
from ibsync.library.model.instances import find_instances
from ibsync.library.model.inventory import Item, Role
from ibsync.library.other_states import OtherStates
from ibsync.sync.merge.context import Context, HostContext, Weights
from ibsync.sync.merge.policy import Assignment, MergeOptions
from ibsync.sync.tensors.contexts import open_parts
from ibsync.sync.tensors.device_copy import Part

_ALIGNMENT = 16  # Each tensor starts on a cache line of the flat buffer.


class TorchTarget(Target):
    """A module or a set of tensors, and the optimizers that train it."""

    _may_freeze = True

    def __init__(self, model: object, optimizer: object) -> None:
        self._optimizers = inventory.list_optimizers(optimizer)
        self.has_optimizer = bool(self._optimizers)
        if isinstance(model, Iterator):
            model = list(model)
        self._cupy = sys.modules["cupy"] if _holds_cupy(model) else None
        named = model if isinstance(model, nn.Module) else inventory.name_tensors(model)
        self._model = self._find_tensors(named)
        self._parts, self.tensors, end = [], [], 0
        for item in self._model.merged:
            item.start, values = end + -end % _ALIGNMENT, inventory.flatten(item.tensor)
            end, epsilon = item.start + len(values), torch.finfo(values.dtype).eps
            self._parts.append(Part(item.start, values))
            span = TensorSpan(item.name, item.start, len(values), epsilon, item.is_buffer)
            self.tensors.append(span)
        first = next((each.start for each in self.tensors if each.is_buffer), end)
        self._averaged = [(first, end)]
        self._copied = CopiedTensors(self._model, end)
        self._frozen = FrozenTensors(self._model.merged, self._parts, self._copied.end)
        self.floats = self._frozen.end
        items = self._model.items
        order = hashlib.sha256(repr([(each.name, each.role) for each in items]).encode())
        self.description = {item.name: item.form for item in items}
        self.description["the order of the tensors"] = order.hexdigest()[:12]
        self._stand_ins: dict[str, Tensor] = {}  # For buffers that have changed their form.
        self._loaded: dict[Item, tuple[int, int]] = {}  # Fingerprints before and after.
        self._copies: WeightCopies | None = None  # None if no other rank can ever join.
        self._has_opened = False
        self._step_probe: StepProbe | None = None
        self._loop_probe: LoopProbe | None = None
        self._writes: BaselineFinder | CopyFinder | None = None
        self._unnamed: list[torch.optim.Optimizer] = []
        self._resets: set[int] = set()
        self._first_rest = b""
        self._cleanup = contextlib.ExitStack()

    def choose_frozen(self, *, joinable: bool, exact: bool) -> FrozenTensors:
        self.in_use()
        if joinable:  # While the weights are still those from which the copies were made.
            self._copies = self._copies or self._find_copies()
        self._frozen.choose(
            may_freeze=self._may_freeze and not exact,
            stages=self._has_opened or self.has_copies,
        )
        return self._frozen

    def first_weights(self) -> Weights:
        flat = sparse_zeros(self.floats)
        with self.in_use():
            for start, values in self._merged_parts():
                torch.from_numpy(flat[start : start + len(values)]).copy_(values)
        self._copied.write_first(flat)
        self._frozen.write_first(flat)
        return flat

    def open(
        self,
        buffer: _native.Buffer,
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
    ) -> Context:
        self.in_use()
        if self._loop_probe:
            self._loop_probe.pause()
        self._buffer, self.has_aligned_copies = buffer, False
        self._loaded.clear()
        self._first_rest = b""
        is_first, self._has_opened = not self._has_opened, True
        if merge_options.joinable:
            self._copied.open(buffer)
            self._copies = self._copies or self._find_copies()
        merge_options = dataclasses.replace(
            merge_options,
            averaged=self._averaged,
            threads=torch.get_num_threads(),
            name_value=self._name_value,
        )
        with self._on_callers_stream(), self.moving():
            self._context = open_parts(
                buffer, self._parts, settings, check, merge_options, self._frozen.tensors
            )
        if self._copies and is_first:
            self._copies.note_start()
        return self._context

    def in_use(self) -> contextlib.AbstractContextManager[object]:
        if self._model.refresh():
            self._parts = [
                Part(span.start, self._find_values(item, span))
                for item, span in zip(self._model.merged, self.tensors, strict=True)
            ]
            self._context.rebind_parts(self._parts)
            self._frozen.rebind(self._parts)
            if self._writes:
                self._writes.bind(self._merged_parts())
        return self._on_callers_stream()

    def thaw(self, tensors: Collection[int]) -> None:
        self._context.thaw(tensors)
        if self._writes:
            self._writes.bind(self._merged_parts())

    def read(self, tensor: int) -> Weights:
        return self._parts[tensor].values.to("cpu", torch.float32, copy=True).numpy()

    def moving(self) -> contextlib.AbstractContextManager[None]:
        return self._copies.following() if self._copies else contextlib.nullcontext()

    def export_copies(self) -> bytes:
        offsets = self._copies.export_offsets() if self._copies else None
        return serialization.pack(offsets) if offsets else b""

    def realign_copies(self, exported: bytes) -> None:
        if self._copies:
            self._copies.import_offsets(serialization.unpack(exported) if exported else {})
        self.has_aligned_copies = True

    def hook(self, observer: StepObserver, others: OtherStates) -> None:
        self._observer = observer
        if self._optimizers:
            hooks = StepHooks(
                self._optimizers, self._list_parameters, observer, others, self._wrap_closure
            )
            self._cleanup.callback(hooks.remove)
        if self._copies:
            load_calls.watch(self._watch_load)
            self._cleanup.callback(load_calls.unwatch, self._watch_load)
        for each in self._unnamed:
            before, after = map(torch.compiler.disable, (self._before_update, self._after_update))
            self._cleanup.callback(each.register_step_pre_hook(before).remove)
            self._cleanup.callback(each.register_step_post_hook(after).remove)

    @property
    def has_copies(self) -> bool:
        return bool(self._copies and self._copies.has_any)

    @property
    def needs_every_merge(self) -> bool:
        is_probed = bool(self._step_probe or self._loop_probe)
        return is_probed or self.has_copies or len(self._optimizers) > 1

    def has_pulled(self) -> bool:
        return bool(self._copies and self._copies.has_pulled())

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._model.check_optimizers()
        if self._copies:
            self._frozen.copy_trainable()
            if optimizer in self._optimizers:
                self._copies.before_step(optimizer)
        if self._step_probe:
            self._step_probe.begin(optimizer)

    def include(self, optimizer: torch.optim.Optimizer) -> None:
        assert self._copies
        self._copies.include(optimizer)

    def after_step(self) -> None:
        assert self._copies
        if self._step_probe and self._step_probe.end():
            self._step_probe = None
        self._copies.after_step()

    @contextlib.contextmanager
    def between_updates(self, *, after_step: bool, is_last: bool) -> Iterator[None]:
        if after_step and self._copies:  # No hook has told of this step.
            self._copies.after_step()
        if self._loop_probe and not after_step:
            self._loop_probe.pause()
        elif self._loop_probe and self._loop_probe.end():
            self._loop_probe = None
        yield
        if self._loop_probe and not is_last:
            self._loop_probe.begin()

    def plan_probe(self, tensor: int, step: float) -> None:
        if not 0 < step < torch.finfo(torch.float16).max / 256:
            return
        if self._optimizers:
            self._step_probe = StepProbe(self._model.merged[tensor], step, self.moving)
        elif not (self._loop_probe or self.has_copies):  # Copies would miss its offset.
            self._loop_probe = LoopProbe(self._model.merged[tensor], step)

    def watch_writes(self, on_update: Callable[[], None]) -> WriteFinder | None:
        self._on_update, merged = on_update, self._model.merged
        if not self._optimizers:
            return None
        if isinstance(self._context, HostContext):
            baseline = self._context.baseline(slice(0, self.floats))
            self._writes = BaselineFinder(baseline, lambda n: merged[n].may_be_stepped)
        else:
            self._writes = CopyFinder()
        self._writes.bind(self._merged_parts())
        return self._writes

    def collect_resets(self) -> set[int]:
        resets, self._resets = self._resets, set()
        return resets

    def invalidate_graphs(self) -> None:
        if self._copies:
            for item in self._model.merged:
                if item.tensor.requires_grad:
                    torch.autograd.graph.increment_version(item.whole)

    def collect_unmerged_loads(self, *, even_unchanged: bool) -> list[Assignment]:
        loaded, self._loaded = self._loaded, {}
        return [
            each
            for item, (before, after) in loaded.items()
            if (even_unchanged or before != after) and item.name not in self._model.changed_buffers
            for each in self._copied.assignments(item)
        ]

    def take_unmerged_loads(self) -> None:
        if self._copies and self._copied.items:
            self._copied.take_loads(self._buffer)

    def restore_unmerged(self) -> None:
        self._loaded.clear()
        self.import_first_rest(self._first_rest or serialization.pack([{}, {}]))

    def export_rest(self) -> bytes:
        shared = set()  # What the flat buffer has.
        for item in self._model.items:
            if item.role == Role.COPIED:
                is_shared = not self._copied.differs(self._buffer, item)
            else:
                is_shared = item.name not in self._model.changed_buffers
            shared |= {item.name, *item.aliases} if is_shared else set()
        tensors = {name: each for name, each in self._model.named.items() if name not in shared}
        return serialization.pack([tensors, extra_state.export(self._model.modules())])

    def import_rest(self, exported: bytes) -> None:
        tensors, extra_states = serialization.unpack(exported)
        self._copied.restore(self._buffer, [i for i in self._copied.items if i.name not in tensors])
        for name, values in (self._stand_ins | tensors).items():
            self._model.overwrite(name, values)
        extra_state.load(self._model.modules(), extra_states)

    def import_first_rest(self, exported: bytes) -> None:
        self._first_rest = exported
        with self.in_use():
            self.take_unmerged_loads()  # They are older, and would come at the first merge.
            self.import_rest(exported)

    def close(self) -> None:
        self._cleanup.close()
        if self._loop_probe:
            self._loop_probe.pause(restores=self._is_usable())

    def _list_tensors(self) -> list[Tensor]:
        return [*self._model.named.values(), *(item.whole for item in self._model.items)]

    def _list_parameters(self) -> Iterable[Tensor]:
        """What an optimizer may hold, in an order that is the same in all processes."""
        return self._list_tensors()

    def _merged_parts(self) -> list[Part]:
        """A frozen tensor's is empty."""
        return [
            Part(part.start, part.values[:0]) if number in self._frozen.tensors else part
            for number, part in enumerate(self._parts)
        ]

    def _find_tensors(self, model: nn.Module | Mapping[str, Tensor]) -> ModelTensors:
        return ModelTensors(model, self._optimizers)

    def _find_copies(self) -> WeightCopies:
        if self._optimizers:
            return WeightCopies(self._optimizers)
        found = self._find_unnamed_optimizers()
        # A wrapper that skips Optimizer.__init__ takes no hooks.
        self._unnamed = [each for each in found if hasattr(each, "_optimizer_step_pre_hooks")]
        return WeightCopies(found)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        assert self._copies
        if self._frozen.tensors and self._is_usable():
            self._frozen.copy_trainable()
        self._copies.before_step(optimizer)

    def _after_update(self, *_: object) -> None:
        if self._is_usable():
            self._on_update()

    def _find_unnamed_optimizers(self) -> list[torch.optim.Optimizer]:
        """Those that train this model in a loop which calls `step()`, such as a Lookahead."""
        own = {id(item.tensor) for item in self._model.merged}

        def trains_it(optimizer: torch.optim.Optimizer) -> bool:
            groups = getattr(optimizer, "param_groups", ())
            trained = {id(each) for group in groups for each in group["params"]}
            return bool(trained) and trained <= own and hasattr(optimizer, "state")

        return list(filter(trains_it, find_instances(torch.optim.Optimizer)))

    def _find_values(self, item: Item, span: TensorSpan) -> Tensor:
        if item.name not in self._model.changed_buffers:
            return inventory.flatten(item.tensor)
        if item.name not in self._stand_ins:
            stand_in = torch.empty_like(item.template, device=self._model.device)
            inventory.flatten(stand_in).copy_(torch.from_numpy(self._context.baseline(span.span)))
            self._stand_ins[item.name] = stand_in
        return inventory.flatten(self._stand_ins[item.name])

    @contextlib.contextmanager
    def _watch_load(self, module: nn.Module, is_reset: bool) -> Iterator[None]:
        """Find the tensors that a load or a reset writes, by their versions."""
        own = set(map(id, self._list_tensors()))
        given = map(id, itertools.chain(module.parameters(), module.buffers()))
        if own.isdisjoint(given) or not self._is_usable():
            yield
            return
        if self._loop_probe:
            self._loop_probe.pause()
        versions = {item: item.version for item in self._model.items}
        before = {item: fingerprint(item.tensor) for item in self._copied.items}
        with contextlib.nullcontext(self._resets) if is_reset else self._observer.loading() as told:
            yield
            self.in_use()
            changed = {item for item, version in versions.items() if item.version != version}
            written = {n for n, item in enumerate(self._model.merged) if item in changed}
            self._resets -= written
            told |= written
            for item in changed & before.keys():
                first, _ = self._loaded.get(item, (before[item], 0))
                self._loaded[item] = first, fingerprint(item.tensor)

    def _wrap_closure(self, closure: Closure) -> Closure:
        return self._step_probe.hide_from(closure) if self._step_probe else closure

    def _is_usable(self) -> bool:
        """Whether the model has its form. Between steps it may be converted, as for a test."""
        try:
            self.in_use()
        except InputError:
            return False
        return True

    def _name_value(self, index: int) -> str:
        tensor = self.tensors[bisect.bisect([each.start for each in self.tensors], index) - 1]
        return f"A value of {tensor.name}"

    def _on_callers_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Make CuPy's current stream torch's, if the weights are CuPy's."""
        if not self._cupy:
            return contextlib.nullcontext()
        device = self._model.device
        with torch.cuda.device(device):
            handle = self._cupy.cuda.get_current_stream().ptr
        if not handle:
            return torch.cuda.stream(torch.cuda.default_stream(device))
        return torch.cuda.stream(torch.cuda.ExternalStream(handle, device))


def _holds_cupy(model: object) -> bool:
    if isinstance(model, Mapping):
        model = list(model.values())
    listed = model if isinstance(model, list | tuple) else [model]
    listed = [each[1] if isinstance(each, tuple) and len(each) == 2 else each for each in listed]
    cupy = sys.modules.get("cupy")
    return cupy is not None and any(isinstance(each, cupy.ndarray) for each in listed)
