"""Sync mode for a torch model: when `backward` returns, each gradient is the mean over ranks.

The ranks exchange a small status when a backward pass begins, before each step, and after each
call of a closure. From it all work out the same next calls, whatever each has done meanwhile.
"""

import enum
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ibsync.collectives.group import Group, all_gather_json
from ibsync.errors import ClusterError, DivergedError, InputError
from ibsync.library.sync_mode import collective_values, shared_state, write_tracker
from ibsync.library.sync_mode.gradients import Gradients, Selection
from ibsync.library.sync_mode.tensors import ModelScanner, crc, describe, overwrite

log = logging.getLogger("ibsync")

_COMPARE_INTERVAL_STEPS = 100


class _Point(enum.IntEnum):
    """Where a rank is in its loop. Optimizer i's step is `STEP + i`."""

    BACKWARD = 0
    CLOSURE = 1
    FLUSH = 2
    STEP = 3


class _Status(NamedTuple):
    """What a rank tells the others. Each field travels as a float64."""

    point: int
    passes: int  # Backward passes since the last step or closure.
    forms_crc: int
    wanted_crc: int  # Of the names whose gradients it wants averaged; 0 for none.
    replaced: int  # How much of the model has been loaded; -1 if it brings no gradients.
    writes_crc: int
    has_loss: bool
    loss: float


class SyncModel:
    """Keeps a module and its optimizers identical on all ranks of a group."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            raise InputError("The model has lazy layers. Run it once before giving it to IBSync.")
        self.steps = 0
        self._optimizers = list(optimizers)
        self._tensors = tensors = ModelScanner(model, self._optimizers)
        buffers = {name: describe(name, each) for name, each in tensors.buffers.items()}
        self.description = tensors.forms | buffers | {"the optimizers": str(len(optimizers))}
        self._hooks: list[RemovableHandle] = []
        self._gradients: Gradients
        self._passes = 0
        self._step_due = False  # The last optimizer's has begun, and is yet to be counted.
        self._sent_weights = False  # Before the last step.
        self._closure_calls: dict[int, int] = {}  # The most in one step, by the optimizer's id.
        self._unsent: set[str] = set()  # Modules with extra state, of which the log has told.
        self._waited_s = 0.0

    @property
    def waited_s(self) -> float:
        return self._waited_s + self._gradients.waited_s

    def start(self, group: Group) -> None:
        self._group = group
        shared_state.start_from_rank_0(group, self._tensors)
        self._writes = write_tracker.WriteTracker(self._tensors)
        self._gradients = Gradients(group, self._tensors, self._before_backward)
        for optimizer in self._optimizers:
            self._hooks += [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
            ]
            if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):  # A wrapper may not.
                hook = optimizer.register_load_state_dict_post_hook(self._writes.note_load)
                self._hooks.append(hook)

    def step(self) -> None:
        """Count an update that no optimizer has made, and spread what was loaded since the last."""
        if not self._optimizers:
            self._settle(_Point.STEP)
            self._reset_writes()
            self.steps += 1

    def flush(self) -> None:
        """Make all of `state_dict()` agree, and raise if the weights had drifted apart."""
        group, tensors = self._group, self._tensors
        with tensors.without_replaced():
            self._settle(_Point.FLUSH)
            unsent = shared_state.merge_rest(group, tensors)
            shared_state.compare_weights(group, tensors, collective_values.digest, self.steps)
        self._reset_writes()
        for prefix in sorted(set(unsent) - self._unsent):
            log.warning(
                "%s_extra_state holds objects that only pickle can send, so each rank keeps its "
                "own. Return tensors, numbers, strings, lists and dicts from get_extra_state",
                prefix,
            )
        self._unsent.update(unsent)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if hasattr(self, "_gradients"):
            self._gradients.close()

    def _before_backward(self) -> Selection:
        self._scan()
        trainable = [name for name, each in self._tensors.parameters.items() if each.requires_grad]
        statuses = self._exchange(_Point.BACKWARD, trainable)
        self._passes += 1
        return self._select(statuses, trainable)

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        point = _Point.STEP + self._optimizers.index(optimizer)
        self._step_due |= optimizer is self._optimizers[-1]
        if callable(keywords.get("closure")):
            self._settle(point)
            return arguments, keywords | {"closure": self._wrap(optimizer, keywords["closure"])}
        if len(arguments) > 1 and callable(arguments[1]):
            self._settle(point)
            return (optimizer, self._wrap(optimizer, arguments[1]), *arguments[2:]), keywords
        self._settle(point, _parameters_of(optimizer))
        self._check_finite(optimizer)
        return arguments, keywords

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # A subclass that calls its parent's step may run the hooks twice.
        if self._step_due and optimizer is self._optimizers[-1]:
            self._step_due = False
            self.steps += 1
        self._gradients.mark_used(_parameters_of(optimizer))
        self._reset_writes()

    def _wrap(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Return a closure that gives all ranks the mean loss, so that they decide alike."""
        parameters, calls = _parameters_of(optimizer), 0
        # A line search calls it at trial weights, which an error must not leave in the model.
        searches = self._closure_calls.get(id(optimizer)) != 1
        saved = [(each, each.detach().clone()) for each in parameters if searches]

        def averaging(*arguments: Any, **keywords: Any) -> Any:
            nonlocal calls
            calls += 1
            most = max(calls, self._closure_calls.get(id(optimizer), 0))
            self._closure_calls[id(optimizer)] = most
            try:
                loss = closure(*arguments, **keywords)
                statuses = self._meet(_Point.CLOSURE, parameters, loss=_as_number(loss))
            except ClusterError:
                for parameter, value in saved:
                    overwrite(parameter, value)
                raise
            if calls == 1:  # A line search copes with a later trial that overflows.
                self._check_finite(optimizer)
            losses = [each.loss for each in statuses if each.has_loss]
            return _with_value(loss, sum(losses) / len(losses)) if losses else loss

        return averaging

    def _check_finite(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "found_inf", None) is not None:
            return  # A fused optimizer is told by its GradScaler to skip such a step.
        if (found := self._gradients.find_non_finite(_parameters_of(optimizer))) is not None:
            name = next(name for name, each in self._tensors.parameters.items() if each is found)
            raise DivergedError(
                f"The gradient of {name} is not finite at step {self.steps}, on some rank. The "
                "weights are as they were. Lower the learning rate, or check the data."
            )

    def _settle(self, point: int, stepped: Sequence[Tensor] = ()) -> None:
        """Meet the other ranks, and give all of them what any has written since the last step."""
        self._scan()
        writes = self._writes.find()
        statuses = self._meet(point, stepped, writes_crc=writes.crc)
        # With neither an optimizer nor a backward pass, each rank has made an update of its own.
        by_hand = point == _Point.STEP and not self._optimizers
        are_updates = by_hand and not any(each.passes for each in statuses)
        differ = len({each.writes_crc for each in statuses}) > 1
        self._sent_weights = differ and write_tracker.spread(
            self._group, self._tensors, writes, are_updates=are_updates
        )
        if point != _Point.FLUSH and self.steps and not self.steps % _COMPARE_INTERVAL_STEPS:
            shared_state.compare_weights(
                self._group, self._tensors, write_tracker.checksum, self.steps
            )
        if differ:
            self._reset_writes()

    def _meet(
        self, point: int, stepped: Sequence[Tensor], writes_crc: int = 0, loss: float | None = None
    ) -> list[_Status]:
        """Return all ranks' statuses at this point, once `stepped` have averaged gradients."""
        if point == _Point.CLOSURE:
            self._scan()
        self._gradients.drop_failed_pass()
        self._gradients.finish()
        while True:
            assigned = self._gradients.find_unaveraged(stepped)
            parameters = self._tensors.parameters.items() if assigned else ()
            wanted = [name for name, each in parameters if id(each) in assigned]
            statuses = self._exchange(point, wanted, writes_crc, loss)
            if any(each.wanted_crc for each in statuses):
                self._gradients.average(self._select(statuses, wanted))
            if all(each.point == point for each in statuses):
                self._passes = 0
                return statuses

    def _exchange(
        self, point: int, wanted: Sequence[str], writes_crc: int = 0, loss: float | None = None
    ) -> list[_Status]:
        """Return all ranks' statuses. Raises unless they can go on together."""
        wanted_crc = 1 + crc(wanted) if wanted else 0
        replaced = self._writes.count_replaced() if wanted else -1
        own = _Status(
            *(point, self._passes, self._tensors.forms_crc, wanted_crc, replaced, writes_crc),
            *(loss is not None, loss or 0.0),
        )
        began = time.monotonic()
        rows = self._group.all_gather(np.array(own, np.float64)).tolist()
        self._waited_s += time.monotonic() - began
        statuses = [_Status(*row) for row in rows]
        _check_points(statuses)
        if len({each.forms_crc for each in statuses}) > 1:
            raise _mismatch(all_gather_json(self._group, self._tensors.forms))
        return statuses

    def _select(self, statuses: Sequence[_Status], wanted: Sequence[str]) -> Selection:
        """Return what any rank wants averaged, and this rank's weight in the mean."""
        if len({each.wanted_crc for each in statuses}) > 1:
            names, own = list(self._tensors.parameters), set(wanted)
            marks = self._group.all_reduce(np.array([name in own for name in names]), "or")
            wanted = [name for name, mark in zip(names, marks, strict=True) if mark]
        # After a load on some ranks, the others' gradients are of weights that are about to go.
        # But what is written before every step, such as noise, is no load.
        most = max(each.replaced for each in statuses)
        counted = [self._sent_weights or each.replaced in (most, -1) for each in statuses]
        return wanted, counted[self._group.rank] * len(counted) / sum(counted)

    def _scan(self) -> None:
        self._tensors.scan()
        self._gradients.update_hooks()

    def _reset_writes(self) -> None:
        self._scan()
        self._writes.reset()


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _check_points(statuses: Sequence[_Status]) -> None:
    """Raise if ranks are at different points. One with no backward pass may join the others'."""
    points = {int(each.point): rank for rank, each in reversed(list(enumerate(statuses)))}
    waiting = [each for each in statuses if each.point != _Point.BACKWARD]
    if len(points) == 1 or (
        len(points) == 2
        and _Point.BACKWARD in points
        and not any(each.passes or each.point == _Point.FLUSH for each in waiting)
    ):
        return
    words = ["a backward pass", "the end of a closure", "flush() or close()"]
    where = [
        f"rank {rank} is at "
        + (words[point] if point < _Point.STEP else f"a step (optimizer {point - _Point.STEP})")
        for point, rank in sorted(points.items())
    ]
    raise ClusterError(
        f"The ranks are out of step: {', and '.join(where)}. In sync mode every rank must make "
        "the same backward passes, steps and flushes."
    )


def _mismatch(forms: Sequence[dict[str, str]]) -> InputError:
    way_out = "In sync mode, make the same change to the model and the optimizer on every rank."
    for rank, theirs in enumerate(forms):
        for name in forms[0] | theirs:
            if (there := theirs.get(name, "missing")) != (first := forms[0].get(name, "missing")):
                return InputError(
                    f"{name} is now {there} on rank {rank}, but {first} on rank 0. {way_out}"
                )
    return InputError(f"The ranks' parameters are now in different orders. {way_out}")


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
