"""Makes the ranks' parameters, buffers, extra state and optimizer state agree, in sync mode.

Values arrive in memory of their own, and are written once the operation that brought them is
committed. So a death in the middle leaves the model as it was.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ibsync.collectives.group import Group, all_gather_json
from ibsync.library.model import extra_state, optimizer_state
from ibsync.library.sync_mode.collective_values import broadcast, digest
from ibsync.library.sync_mode.tensors import ModelScanner, describe, overwrite
from ibsync.sync.allreduce.elastic import ElasticGroup

_Key = TypeVar("_Key")

_AVERAGED = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Values:
    """Parts of a model and its optimizers, by the keys of `Sources`."""

    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor | None]
    extra_states: dict[str, Any]
    optimizers: dict[int, dict[str, Any]]

    def write(self, tensors: ModelScanner) -> None:
        for name, value in self.parameters.items():
            overwrite(tensors.parameters[name], value)
        for name, buffer in self.buffers.items():
            tensors.set_buffer(name, buffer)
        extra_state.load(tensors.modules, self.extra_states)
        for index, state in self.optimizers.items():
            optimizer_state.load(tensors.optimizers[index], state)
        tensors.scan()


@dataclass
class Sources:
    """The rank from which all are to take each thing. Identical on all ranks."""

    parameters: dict[str, int] = field(default_factory=dict)
    buffers: dict[str, int] = field(default_factory=dict)
    extra_states: dict[str, int] = field(default_factory=dict)  # By the module's prefix.
    optimizers: dict[int, int] = field(default_factory=dict)
    averaged: list[str] = field(default_factory=list)  # Parameters that take all ranks' mean.

    def take_rest_from(self, group: Group, tensors: ModelScanner, rank: int) -> None:
        """Add all that `state_dict()` holds besides the parameters."""
        persistent = [name for name in tensors.buffers if tensors.is_persistent(name)]
        self.buffers |= dict.fromkeys(all_gather_json(group, persistent)[rank], rank)
        self.take_extra_states_from(group, tensors, rank)

    def take_extra_states_from(self, group: Group, tensors: ModelScanner, rank: int) -> None:
        """Add the extra states that differ."""
        own = {prefix: digest(each) for prefix, each in extra_state.export(tensors.modules).items()}
        digests = all_gather_json(group, own)
        for prefix, found in digests[rank].items():
            if any(each.get(prefix, found) != found for each in digests):
                self.extra_states[prefix] = rank

    def fetch(self, group: Group, tensors: ModelScanner) -> Values:
        optimizers = tensors.optimizers
        for name in self.buffers.keys() & tensors.buffers.keys():
            describe(name, tensors.buffers[name])
        parameters = _fetch(group, self.parameters, tensors.parameters.__getitem__)
        parameters |= {name: _average(group, tensors.parameters[name]) for name in self.averaged}
        buffers = _fetch(group, self.buffers, tensors.buffers.get)
        exported = extra_state.export(tensors.modules) if self.extra_states else {}
        extra_states = _fetch(group, self.extra_states, exported.__getitem__)
        states = _fetch(group, self.optimizers, lambda n: optimizer_state.export(optimizers[n]))
        return Values(parameters, buffers, extra_states, states)


def merge_rest(group: ElasticGroup, tensors: ModelScanner) -> None:
    """Average the floating-point buffers that differ, and take one rank's copy of all else."""
    group.run(lambda each: _fetch_rest(each, tensors)).write(tensors)
    if state := group.run(lambda each: _fetch_custom_entries(each, tensors)):
        tensors.modules[""].load_state_dict(state)


def _fetch_rest(group: Group, tensors: ModelScanner) -> Values:
    own = {
        name: [describe(name, each), each.numel(), digest(each), tensors.is_persistent(name)]
        for name, each in tensors.buffers.items()
    }
    everyone, sources = all_gather_json(group, own), Sources()
    means = {}
    for name in sorted({name for each in everyone for name in each}):
        forms, sizes, digests, persistent = zip(
            *(each.get(name, ["", -1, "", False]) for each in everyone), strict=True
        )
        alike = len(set(forms)) == 1
        if len(set(digests)) == 1:
            continue
        if alike and tensors.buffers[name].dtype in _AVERAGED:
            means[name] = _average(group, tensors.buffers[name])
        elif alike or any(persistent):  # An observer that has seen no data has not grown yet.
            sources.buffers[name] = sizes.index(max(sizes))
    sources.take_extra_states_from(group, tensors, 0)
    values = sources.fetch(group, tensors)
    values.buffers |= means
    return values


def _fetch_custom_entries(group: Group, tensors: ModelScanner) -> dict[str, Any]:
    """Return a state dict to load, if the first rank's modules add other values to theirs.

    A quantized layer's scale is such a value.
    """
    model, plain = tensors.modules[""], nn.Module._save_to_state_dict
    custom = any(type(each)._save_to_state_dict is not plain for each in tensors.modules.values())
    state = model.state_dict(keep_vars=True) if custom else {}
    known = set(map(id, [*tensors.parameters.values(), *tensors.buffers.values()]))
    digests = all_gather_json(
        group, {key: digest(v) for key, v in state.items() if id(v) not in known}
    )
    keys = [
        key
        for key, found in digests[0].items()
        if found and any(each.get(key, found) != found for each in digests)
    ]
    fetched = _fetch(group, dict.fromkeys(keys, 0), state.__getitem__)
    differing = {key: fetched[key] for key in fetched.keys() & state.keys()}
    state.update(differing)
    return state if differing else {}


def _fetch(
    group: Group, sources: Mapping[_Key, int], read: Callable[[_Key], object]
) -> dict[_Key, Any]:
    """Return the values that come from other ranks."""
    keys: defaultdict[int, list[_Key]] = defaultdict(list)
    for key, rank in sources.items():
        keys[rank].append(key)
    fetched: dict[_Key, Any] = {}
    for rank, wanted in sorted(keys.items()):
        if rank == group.rank:
            broadcast(group, [read(key) for key in wanted], rank)
        else:
            fetched.update(zip(wanted, broadcast(group, None, rank), strict=True))
    return fetched


def _average(group: Group, tensor: Tensor) -> Tensor:
    """Return the mean. Equal values keep their bits.

    Unless it is trained, a finite value wins over the infinity of an observer that saw no data.
    """
    low, high, mean = (
        group.all_reduce(tensor.detach().clone(), op) for op in ("min", "max", "mean")
    )
    if not tensor.requires_grad:
        mean = torch.where(mean.isfinite(), mean, torch.where(low.isfinite(), low, high))
    return torch.where(low == high, low, mean)
