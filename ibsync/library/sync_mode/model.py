"""Sync mode for a torch model: when `backward` returns, each gradient is the mean over ranks.

The ranks meet when a backward pass begins, before each step, and after each call of a closure.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ibsync.collectives.group import Group, all_gather_json
from ibsync.errors import ClusterError, CutOffError, DivergedError, InputError
from ibsync.library.model.other_optimizers import OtherOptimizers, StateKeeper
from ibsync.library.sync_mode import collective_values, joining, shared_state, write_tracker
from ibsync.library.sync_mode.drift import compare_weights
from ibsync.library.sync_mode.gradients import Gradients, Selection
from ibsync.library.sync_mode.meetings import Meetings, Point
from ibsync.library.sync_mode.tensors import ModelScanner, crc, describe, overwrite

log = logging.getLogger("ibsync")

_COMPARE_INTERVAL_STEPS = 100


class Status(NamedTuple):
    """What a rank tells the others. Each field travels as a float64."""

    passes: int  # Backward passes since the last step or closure.
    forms_crc: int
    wanted_crc: int  # Of the names whose gradients it wants averaged; 0 for none.
    replaced: int  # How much of the model has been loaded; -1 if it brings no gradients.
    is_stale: bool  # Its gradients are of a load that has been discarded.
    sent_weights: bool  # Before the last step.
    writes_crc: int
    settings_crc: int  # Of the optimizer that is to step; 0 while no rank is late.
    other_steps: int  # Since the last optimizer's.
    has_loss: bool
    loss: float


Statuses = Mapping[int, Status]  # By rank.


class SyncModel:
    """Keeps a module and its optimizers identical on all ranks of a group.

    A rank that enters a job in the middle of a step, after an outage, ends that step by itself.
    The step is void: it is not counted, and at its end the job's state is written again.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            raise InputError("The model has lazy layers. Run it once before giving it to IBSync.")
        self.waited_s = 0.0
        self._optimizers = list(optimizers)
        self._tensors = tensors = self._make_scanner(model)
        buffers = {name: describe(name, each) for name, each in tensors.buffers.items()}
        self.description = tensors.forms | buffers | {"the optimizers": str(len(optimizers))}
        self._hooks: list[RemovableHandle | OtherOptimizers] = []
        self._meetings: Meetings
        self._gradients: Gradients
        self._entry: joining.State | None = None  # The job's, while it may be needed again.
        self._passes = 0
        self._left_in_step = self._is_void = self._is_stale = False
        self._stepping: set[Optimizer] = set()
        self._others: OtherOptimizers | None = None
        self._sent_weights = False
        self._before_search: list[tuple[Tensor, Tensor]] = []
        self._closure_calls: dict[int, int] = {}  # The most in one step, by the optimizer's id.

    def attach(self, meetings: Meetings) -> None:
        if hasattr(self, "_meetings"):
            self._left_in_step |= not self._meetings.at_boundary
        else:
            self._hook(meetings.observer.other_states)
        self._meetings, self._passes = meetings, 0
        self._gradients.set_group(meetings.group)

    def send_state(self, group: Group, source: int) -> joining.State:
        self._scan()
        return joining.send_state(group, source, self._tensors)

    def take_state(self, state: joining.State | None) -> None:
        self._is_void, self._left_in_step = self._is_void or self._left_in_step, False
        is_kept = self._is_void or self._meetings.is_new
        if state:
            state.write(self._tensors, is_kept=is_kept, is_late=self._meetings.is_late)
        self._entry = (state or joining.copy_state(self._tensors)) if is_kept else None
        self._reset_writes()

    def discard_load(self) -> bool:
        if not (self._entry and self._meetings.is_new):
            return False
        self._scan()
        writes = self._writes.find()
        if not (writes.parameters or writes.optimizers):
            return False
        log.info("This rank has joined a running job, so it keeps that job's weights and state")
        differed = self._entry.differs(self._tensors)
        self._write_entry()
        return differed

    def step(self) -> None:
        """Count an update that no optimizer has made, and spread what was loaded since the last."""
        if not self._optimizers:
            self._begin_step(Point.STEP)
            self._end_step()

    def flush(self, point: Point) -> None:
        """Make all of `state_dict()` agree, and raise if the weights had drifted apart."""
        meetings, tensors = self._meetings, self._tensors
        self._end_void_step()
        with tensors.without_replaced():
            if self._settle(point) is None:
                return
            shared_state.merge_rest(meetings.group, tensors)
            compare_weights(meetings, tensors, collective_values.digest)
        self._reset_writes()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if hasattr(self, "_gradients"):
            self._gradients.close()

    def _make_scanner(self, model: nn.Module) -> ModelScanner:
        return ModelScanner(model, self._optimizers)

    def _make_gradients(self) -> Gradients:
        return Gradients(self._tensors, self._before_backward, self._rejoin, self._count_wait)

    def _hook(self, keeper: StateKeeper) -> None:
        self._writes = write_tracker.WriteTracker(self._tensors)
        self._gradients = self._make_gradients()
        for optimizer in self._optimizers:
            self._hooks += [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
            ]
            if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):  # A wrapper may not.
                hook = optimizer.register_load_state_dict_post_hook(self._note_load)
                self._hooks.append(hook)
        if self._optimizers:
            self._others = OtherOptimizers(
                self._optimizers, self._list_parameters, keeper, after=self._after_other_step
            )
            self._hooks.append(self._others)

    def _list_parameters(self) -> Iterable[Tensor]:
        return self._tensors.parameters.values()

    def _note_load(self, optimizer: Optimizer) -> None:
        self._writes.note_load(self._tensors.optimizers[self._optimizers.index(optimizer)])

    def _count_wait(self, waited_s: float) -> None:
        self.waited_s += waited_s

    def _rejoin(self) -> None:
        """After a `CutOffError` inside a step."""
        self._undo_search()
        self._meetings.at_boundary = False
        self._meetings.rejoin()

    def _end_void_step(self) -> None:
        if self._is_void:
            self._is_void = False
            self._write_entry()

    def _write_entry(self) -> None:
        assert self._entry
        self._entry.write(self._tensors, is_kept=True, is_late=True)
        self._reset_writes()

    def _before_backward(self) -> Selection | None:
        if self._is_void:
            return None
        self._scan()
        trainable = [name for name, each in self._tensors.parameters.items() if each.requires_grad]
        statuses = self._exchange(Point.BACKWARD, trainable)
        assert statuses
        self._passes += 1
        return self._select(statuses, trainable)

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        point = Point.STEP + self._optimizers.index(optimizer)
        self._stepping.add(optimizer)
        if callable(keywords.get("closure")):
            self._begin_step(point)
            return arguments, keywords | {"closure": self._wrap(optimizer, keywords["closure"])}
        if len(arguments) > 1 and callable(arguments[1]):
            self._begin_step(point)
            return (optimizer, self._wrap(optimizer, arguments[1]), *arguments[2:]), keywords
        self._begin_step(point, _parameters_of(optimizer))
        self._check_finite(optimizer)
        return arguments, keywords

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._before_search = []
        self._gradients.mark_used(_parameters_of(optimizer))
        # A subclass that calls its parent's step may run the hooks twice.
        if optimizer in self._stepping:
            self._stepping.remove(optimizer)
            if self._others and self._others.count_step(optimizer):
                self._end_step()
                return
        self._reset_writes()

    def _after_other_step(self, optimizer: Optimizer) -> None:
        """Its update is a write, which is the same on all ranks if its state is."""
        self._meetings.observer.note_update()
        if self._others and self._others.count_step(optimizer):
            self._begin_step(Point.STEP)
            self._end_step()

    def _begin_step(self, point: int, stepped: Sequence[Tensor] = ()) -> None:
        if self._is_void:
            return
        meetings = self._meetings
        self._is_stale |= self.discard_load()
        meetings.observer.before_step()
        try:
            statuses = self._settle(point, stepped)
            assert statuses
            if len({each.settings_crc for each in statuses.values()}) > 1:
                joining.share_settings(meetings, self._optimizers[point - Point.STEP])
        except CutOffError:
            self._rejoin()

    def _end_step(self) -> None:
        if self._is_void:
            self._end_void_step()
        else:
            self._reset_writes()
            self._meetings.count_step()

    def _wrap(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Return a closure that gives all ranks the mean loss, so that they decide alike."""
        parameters, calls = _parameters_of(optimizer), 0
        # A line search calls it at trial weights, which an error must not leave in the model.
        searches = self._closure_calls.get(id(optimizer)) != 1
        searched = map(self._gradients.local, parameters if searches else ())
        self._before_search = [(each, each.detach().clone()) for each in searched]

        def averaging(*arguments: Any, **keywords: Any) -> Any:
            nonlocal calls
            calls += 1
            most = max(calls, self._closure_calls.get(id(optimizer), 0))
            self._closure_calls[id(optimizer)] = most
            try:
                loss = closure(*arguments, **keywords)
                statuses = self._end_closure(parameters, _as_number(loss))
            except ClusterError:
                self._undo_search()
                raise
            if calls == 1:  # A line search copes with a later trial that overflows.
                self._check_finite(optimizer)
            losses = [each.loss for each in statuses.values() if each.has_loss]
            return _with_value(loss, sum(losses) / len(losses)) if losses else loss

        return averaging

    def _end_closure(self, stepped: Sequence[Tensor], loss: float | None) -> Statuses:
        if not self._is_void:
            self._scan()
            try:
                return self._meet(Point.CLOSURE, stepped, loss=loss) or {}
            except CutOffError:
                self._rejoin()
        return {}

    def _undo_search(self) -> None:
        while self._before_search:
            overwrite(*self._before_search.pop())

    def _check_finite(self, optimizer: Optimizer) -> None:
        # A fused optimizer is told by its GradScaler to skip such a step.
        if self._is_void or getattr(optimizer, "found_inf", None) is not None:
            return
        if (found := self._gradients.find_non_finite(_parameters_of(optimizer))) is not None:
            name = next(name for name, each in self._gradients.parameters.items() if each is found)
            raise DivergedError(
                f"The gradient of {name} is not finite at step {self._meetings.steps}, on some "
                "rank. The weights are as they were. Lower the learning rate, or check the data."
            )

    def _settle(self, point: int, stepped: Sequence[Tensor] = ()) -> Statuses | None:
        """Meet the other ranks, and give all of them what any has written since the last step."""
        meetings, tensors = self._meetings, self._tensors
        self._scan()
        if (statuses := self._meet(point, stepped)) is None:
            return None
        # With neither an optimizer nor a backward pass, each rank has made an update of its own.
        by_hand = point == Point.STEP and not self._optimizers
        are_updates = by_hand and not any(each.passes for each in statuses.values())
        differ = len({each.writes_crc for each in statuses.values()}) > 1
        differ |= any(each.is_new for each in meetings.places.values())
        self._sent_weights = False
        if differ:
            options = {"is_new": meetings.is_new, "are_updates": are_updates}
            values, self._sent_weights = meetings.group.run(
                lambda group: write_tracker.spread(group, tensors, self._written, **options)
            )
            values.write(tensors)
        meetings.is_new, self._entry = False, None
        if point >= Point.STEP and meetings.steps and not meetings.steps % _COMPARE_INTERVAL_STEPS:
            compare_weights(meetings, tensors, write_tracker.checksum)
        if differ:
            self._reset_writes()
        return statuses

    def _meet(
        self, point: int, stepped: Sequence[Tensor], loss: float | None = None
    ) -> Statuses | None:
        """Return all ranks' statuses at this point, once `stepped` have averaged gradients."""
        self._gradients.drop_failed_pass()
        self._gradients.finish()
        while True:
            assigned = self._gradients.find_unaveraged(stepped)
            parameters = self._gradients.parameters.items() if assigned else ()
            wanted = [name for name, each in parameters if id(each) in assigned]
            if (statuses := self._exchange(point, wanted, loss)) is None:
                return None
            if any(each.wanted_crc for each in statuses.values()):
                self._gradients.average(self._select(statuses, wanted))
            if all(each.point == point for each in self._meetings.places.values()):
                self._passes = 0
                return statuses

    def _exchange(
        self, point: int, wanted: Sequence[str], loss: float | None = None
    ) -> Statuses | None:
        """Return all ranks' statuses, or None for a flush to skip. Raises unless they can go on."""
        meetings = self._meetings
        while True:
            rows = meetings.meet(point, lambda: self._read_status(point, wanted, loss))
            self._is_stale = False
            if rows is None:
                return None
            statuses = {rank: Status(*row) for rank, row in rows.items()}  # type: ignore[arg-type]
            if meetings.can_go_on({rank: each.passes for rank, each in statuses.items()}):
                break
        if meetings.is_new and self._others:
            self._others.takeover.steps = int(max(each.other_steps for each in statuses.values()))
        if len({each.forms_crc for each in statuses.values()}) > 1:
            joining.check_forms(meetings.group.run(self._gather_forms))
        return statuses

    def _read_status(self, point: int, wanted: Sequence[str], loss: float | None) -> Status:
        is_joining = self._meetings.is_late and self._meetings.is_new
        self._is_stale |= self.discard_load()
        writes_crc = settings_crc = 0
        if point >= Point.FLUSH:
            self._written = self._writes.find()
            writes_crc = self._written.crc
        if point >= Point.STEP and self._optimizers and self._meetings.has_late:
            settings_crc = joining.settings_crc(self._optimizers[point - Point.STEP])
        return Status(
            passes=self._passes,
            forms_crc=self._tensors.forms_crc,
            wanted_crc=1 + crc(wanted) if wanted else 0,
            replaced=self._writes.count_replaced() if wanted else -1,
            is_stale=self._is_stale,
            sent_weights=self._sent_weights,
            writes_crc=writes_crc,
            settings_crc=settings_crc,
            other_steps=self._others.takeover.steps if self._others and not is_joining else 0,
            has_loss=loss is not None,
            loss=loss or 0.0,
        )

    def _gather_forms(self, group: Group) -> dict[int, dict[str, str]]:
        forms = all_gather_json(group, self._tensors.forms)
        return dict(zip(self._meetings.ranks, forms, strict=True))

    def _select(self, statuses: Statuses, wanted: Sequence[str]) -> Selection:
        """Return what any rank wants averaged, and this rank's weight in the mean."""
        meetings = self._meetings
        if len({each.wanted_crc for each in statuses.values()}) > 1:
            names, own = list(self._tensors.parameters), set(wanted)
            marks = meetings.group.run(
                lambda group: group.all_reduce(np.array([name in own for name in names]), "or")
            )
            wanted = [name for name, mark in zip(names, marks, strict=True) if mark]

        def weigh() -> float:
            # After a load on some ranks, the others' gradients are of weights that are about to
            # go. But what is written before every step, such as noise, is no load.
            alive = {rank: statuses[rank] for rank in meetings.ranks}
            most = max(each.replaced for each in alive.values())
            is_regular = any(each.sent_weights for each in alive.values())
            counted = [
                rank
                for rank, each in alive.items()
                if not each.is_stale and (is_regular or each.replaced in (most, -1))
            ]
            return len(alive) / len(counted) if meetings.rank in counted else 0.0

        return wanted, weigh

    def _scan(self) -> None:
        self._tensors.scan()
        self._gradients.update_hooks()

    def _reset_writes(self) -> None:
        self._scan()
        self._writes.reset()


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _as_number(loss: object) -> float | None:
    """Return a closure's result if it is one real number."""
    if isinstance(loss, Tensor):
        return loss.item() if loss.numel() == 1 and loss.is_floating_point() else None
    return float(loss) if isinstance(loss, float | np.floating) else None


def _with_value(loss: object, value: float) -> object:
    """Return `value` in the type of `loss`. A tensor keeps its graph."""
    if _as_number(loss) is None:
        return torch.tensor(value) if loss is None else loss
    if isinstance(loss, Tensor):
        loss = loss.clone()
        loss.data.fill_(value)
        return loss
    return type(loss)(value)  # type: ignore[call-arg]
