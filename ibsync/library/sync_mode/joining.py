"""What a rank takes from another when it enters sync mode's group, and at its later steps."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from ibsync.collectives.group import Group
from ibsync.errors import InputError
from ibsync.library.sync_mode.collective_values import broadcast, can_send, digest
from ibsync.library.sync_mode.meetings import Meetings
from ibsync.library.sync_mode.shared_state import Values, read_extra_states
from ibsync.library.sync_mode.tensors import ModelScanner, crc

log = logging.getLogger("ibsync")


@dataclass
class State:
    """All of one rank's model and optimizers that can be sent."""

    forms: dict[str, str]
    values: Values

    def write(self, tensors: ModelScanner, *, is_kept: bool, is_late: bool) -> None:
        """Make it this rank's. Only a late rank gives up the settings of a like optimizer."""
        tensors.scan()
        if name := _find_difference(self.forms, tensors.forms):
            raise InputError(
                f"{name} is {self.forms.get(name, 'missing')} in the job by now, but "
                f"{tensors.forms.get(name, 'missing')} on this rank, which cannot take its "
                "weights. Start all ranks again from a checkpoint of the changed model."
            )
        given, own = self.values, read_extra_states(tensors)
        extra_states = {
            prefix: state
            for prefix, state in given.extra_states.items()
            if prefix in own and digest(state) != digest(own[prefix])
        }
        optimizers = {
            index: state
            for index, state in given.optimizers.items()
            if is_late
            or digest(state["state"]) != digest(tensors.optimizers[index].state_dict()["state"])
        }
        rest = given.buffers, extra_states, optimizers  # The model may go on to use these in place.
        Values(given.parameters, *(copy.deepcopy(rest) if is_kept else rest)).write(tensors)
        if is_late and len(optimizers) < len(tensors.optimizers):
            log.warning("An optimizer's state holds objects that only pickle can send, so it stays")

    def differs(self, tensors: ModelScanner) -> bool:
        """Whether any parameter has other values now."""
        own = tensors.parameters
        return not all(
            name in own and torch.equal(own[name].cpu(), value.cpu())
            for name, value in self.values.parameters.items()
        )


def send_state(group: Group, source: int, tensors: ModelScanner) -> State:
    forms, *parts = broadcast(group, _read(tensors) if group.rank == source else None, source)
    return State(forms, Values(*parts))


def copy_state(tensors: ModelScanner) -> State:
    forms, *parts = copy.deepcopy(_read(tensors))
    return State(forms, Values(*parts))


def check_forms(forms: Mapping[int, dict[str, str]]) -> None:
    """Raise if the ranks' parameters differ in a name, a shape, a dtype or their order."""
    way_out = "In sync mode, make the same change to the model and the optimizer on every rank."
    first = forms[leader := min(forms)]
    for rank, theirs in forms.items():
        if name := _find_difference(first, theirs):
            raise InputError(
                f"{name} is now {theirs.get(name, 'missing')} on rank {rank}, but "
                f"{first.get(name, 'missing')} on rank {leader}. {way_out}"
            )
    if any(list(each) != list(first) for each in forms.values()):
        raise InputError(f"The ranks' parameters are now in different orders. {way_out}")


def settings_crc(optimizer: Optimizer) -> int:
    return crc(digest(_read_settings(optimizer)))


def share_settings(meetings: Meetings, optimizer: Optimizer) -> None:
    """Give late ranks the learning rate and other settings of the rank that has trained longest."""

    def send(group: Group) -> list[dict[str, Any]]:
        is_late = [meetings.places[rank].is_late for rank in meetings.ranks]
        settings: list[dict[str, Any]] = broadcast(
            group, _read_settings(optimizer), is_late.index(min(is_late))
        )
        return settings

    settings = meetings.group.run(send)
    for own, theirs in zip(optimizer.param_groups, settings, strict=False):
        for key, value in theirs.items() if meetings.is_late else ():
            if isinstance(own.get(key), torch.Tensor):
                own[key].copy_(torch.as_tensor(value))
            else:
                own[key] = value


def _read(tensors: ModelScanner) -> list[Any]:
    states = enumerate(each.state_dict() for each in tensors.optimizers)
    return [
        tensors.forms,
        {name: each.detach() for name, each in tensors.parameters.items()},
        {name: each.detach() for name, each in tensors.buffers.items()},
        {prefix: each for prefix, each in read_extra_states(tensors).items() if can_send(each)},
        {index: each for index, each in states if can_send(each)},
    ]


def _read_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: group[key] for key in sorted(group) if key != "params" and can_send(group[key])}
        for group in optimizer.param_groups
    ]


def _find_difference(one: Mapping[str, str], other: Mapping[str, str]) -> str | None:
    return next((name for name in {**one, **other} if one.get(name) != other.get(name)), None)
