"""What a rank takes from another when it enters sync mode's group, and at its later steps."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from ibsync.collectives.group import Group, all_gather_json
from ibsync.errors import InputError
from ibsync.library.model import extra_state, optimizer_state
from ibsync.library.model.blocks import digest_sums, sum_blocks
from ibsync.library.model.serialization import bytes_of, find_unsendable
from ibsync.library.sync_mode.collective_values import broadcast, can_send, digest
from ibsync.library.sync_mode.meetings import Meetings
from ibsync.library.sync_mode.shared_state import Values
from ibsync.library.sync_mode.tensors import ModelScanner, crc

_LEAST_COMPARED_VALUES = 1 << 14  # A smaller frozen parameter is simply sent.


@dataclass
class State:
    """All of one rank's model and optimizers that can be sent.

    Until it is kept, it lacks the frozen parameters whose values this rank holds already.
    """

    forms: dict[str, str]
    unsent: dict[int, tuple[str, str]]  # By optimizer: a type that needs pickle, and `_outline`.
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
        self.complete(tensors)
        given, own = self.values, extra_state.export(tensors.modules)
        for name in self.forms.keys() - given.parameters.keys() if is_kept else ():
            given.parameters[name] = tensors.parameters[name].detach().to("cpu", copy=True)
        extra_states = {
            prefix: state
            for prefix, state in given.extra_states.items()
            if prefix in own and digest(state) != digest(own[prefix])
        }
        optimizers = {
            index: state
            for index, state in given.optimizers.items()
            if is_late
            or digest(state["state"])
            != digest(optimizer_state.export(tensors.optimizers[index])["state"])
        }
        rest = given.buffers, extra_states, optimizers  # The model may go on to use these in place.
        Values(given.parameters, *(copy.deepcopy(rest) if is_kept else rest)).write(tensors)

    def complete(self, tensors: ModelScanner) -> None:
        """Take this rank's own state for optimizers whose state cannot be sent, if it is alike."""
        while self.unsent:
            index, (kind, outline) = self.unsent.popitem()
            own = optimizer_state.export(optimizer := tensors.optimizers[index])
            if digest(_outline(own.get("state"))) != outline:
                raise InputError(
                    f"The state of the job's {type(optimizer).__name__} holds a {kind}, which only "
                    "pickle could send, so this rank cannot take the same steps as the others. "
                    "Have its state_dict() return tensors, numbers, text, lists and dicts, or use "
                    "async mode."
                )
            self.values.optimizers[index] = copy.deepcopy(own)

    def differs(self, tensors: ModelScanner) -> bool:
        """Whether any parameter has other values now."""
        own = tensors.parameters
        return not all(
            name in own and torch.equal(own[name].cpu(), value.cpu())
            for name, value in self.values.parameters.items()
        )


def send_state(group: Group, source: int, tensors: ModelScanner) -> State:
    """A large frozen parameter is sent only if some rank has other values, and kept only there."""
    own_digests = {
        name: digest_sums(sum_blocks(bytes_of(each))).hex()
        for name, each in tensors.parameters.items()
        if not each.requires_grad and each.numel() >= _LEAST_COMPARED_VALUES
    }
    digests, is_source = all_gather_json(group, own_digests), group.rank == source
    own = _read(tensors, leaves_out=own_digests) if is_source else None
    forms, unsent, *parts = broadcast(group, own, source)
    state = State(forms, unsent, Values(*parts))
    for name, wanted in digests[source].items():
        if any(each.get(name) != wanted for each in digests):
            value = broadcast(
                group, tensors.parameters[name].detach() if is_source else None, source
            )
            if own_digests.get(name) != wanted:
                state.values.parameters[name] = value
    return state


def copy_state(tensors: ModelScanner) -> State:
    forms, unsent, *parts = copy.deepcopy(_read(tensors))
    (state := State(forms, unsent, Values(*parts))).complete(tensors)
    return state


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


def _read(tensors: ModelScanner, leaves_out: Collection[str] = ()) -> list[Any]:
    states = dict(enumerate(map(optimizer_state.export, tensors.optimizers)))
    unsent = {
        index: (kind, digest(_outline(each.get("state"))))
        for index, each in states.items()
        if (kind := find_unsendable(each))
    }
    return [
        tensors.forms,
        unsent,
        {
            name: each.detach()
            for name, each in tensors.parameters.items()
            if name not in leaves_out
        },
        {name: each.detach() for name, each in tensors.buffers.items()},
        extra_state.export(tensors.modules),
        {index: each for index, each in states.items() if index not in unsent},
    ]


def _outline(value: object) -> object:
    """A value with the name of its type in place of each thing that cannot be sent."""
    if isinstance(value, dict):
        return [_outline(each) for each in value.items()]
    if isinstance(value, list | tuple):
        return [_outline(each) for each in value]
    return find_unsendable(value) or value


def _read_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: group[key] for key in sorted(group) if key != "params" and can_send(group[key])}
        for group in optimizer.param_groups
    ]


def _find_difference(one: Mapping[str, str], other: Mapping[str, str]) -> str | None:
    return next((name for name in {**one, **other} if one.get(name) != other.get(name)), None)
