"""Makes the ranks' parameters, buffers, extra state and optimizer state agree, in sync mode.

Values arrive in memory of their own and are written afterwards, so a `ClusterError` in the middle
leaves the model as it was.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ibsync.collectives.group import Group, all_gather_json
from ibsync.errors import ClusterError
from ibsync.library.sync_mode.collective_values import broadcast, digest
from ibsync.library.sync_mode.tensors import ModelScanner, describe, overwrite

log = logging.getLogger("ibsync")

_Key = TypeVar("_Key")

_AVERAGED = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Different processors round an optimizer's step differently. A tensor that is passing through zero
# keeps its earlier errors, so the first limit is a share of the largest trained weight.
_ROUNDING = 1e-5
_ROUNDING_EPSILONS = 4  # Of the tensor's own largest value, for 16-bit weights.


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

    def take_extra_states_from(self, group: Group, tensors: ModelScanner, rank: int) -> list[str]:
        """Add the extra states that differ. Return the modules whose state cannot be sent."""
        own = {
            prefix: digest(module.get_extra_state())
            for prefix, module in tensors.modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        }
        digests = all_gather_json(group, own)
        for prefix, found in digests[rank].items():
            if found and any(each.get(prefix, found) != found for each in digests):
                self.extra_states[prefix] = rank
        return [prefix for prefix, found in digests[rank].items() if not found]

    def apply(self, group: Group, tensors: ModelScanner) -> None:
        modules, optimizers = tensors.modules, tensors.optimizers
        for name in self.buffers.keys() & tensors.buffers.keys():
            describe(name, tensors.buffers[name])
        parameters = _fetch(group, self.parameters, tensors.parameters.__getitem__)
        parameters |= {name: _average(group, tensors.parameters[name]) for name in self.averaged}
        buffers = _fetch(group, self.buffers, tensors.buffers.get)
        extra_states = _fetch(group, self.extra_states, lambda key: modules[key].get_extra_state())
        states = _fetch(group, self.optimizers, lambda index: optimizers[index].state_dict())
        for name, value in parameters.items():
            overwrite(tensors.parameters[name], value)
        for name, value in buffers.items():
            tensors.set_buffer(name, value)
        for prefix in extra_states.keys() & modules.keys():
            modules[prefix].set_extra_state(extra_states[prefix])
        for index, state in states.items():
            optimizers[index].load_state_dict(state)
        tensors.scan()


def start_from_rank_0(group: Group, tensors: ModelScanner) -> None:
    sources = Sources(dict.fromkeys(tensors.parameters, 0), dict.fromkeys(tensors.buffers, 0))
    sources.take_extra_states_from(group, tensors, 0)
    states = [each.state_dict() for each in tensors.optimizers]
    digests = all_gather_json(group, [digest(each) and digest(each["state"]) for each in states])
    for index, found in enumerate(zip(*digests, strict=True)):
        if found[0] and len(set(found)) > 1:
            sources.optimizers[index] = 0
    sources.apply(group, tensors)


def merge_rest(group: Group, tensors: ModelScanner) -> list[str]:
    """Average the floating-point buffers that differ, and take one rank's copy of all else.

    Return the modules whose extra state cannot be sent.
    """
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
    unsent = sources.take_extra_states_from(group, tensors, 0)
    sources.apply(group, tensors)
    for name, mean in means.items():
        tensors.set_buffer(name, mean)
    _take_custom_entries(group, tensors)
    return unsent


def compare_weights(
    group: Group, tensors: ModelScanner, summarize: Callable[[Tensor], object], step: int
) -> None:
    """Give all ranks rank 0's weights, and raise if they differed by more than rounding."""
    parameters = tensors.parameters
    summaries = zip(
        *all_gather_json(group, [summarize(each) for each in parameters.values()]), strict=True
    )
    names = [name for name, found in zip(parameters, summaries, strict=True) if len(set(found)) > 1]
    if not names:
        return
    values = _fetch(group, dict.fromkeys(names, 0), parameters.__getitem__)
    trained = [each.detach() for each in parameters.values() if each.requires_grad and each.numel()]
    largest = max((float(each.abs().nan_to_num(0, 0).max()) for each in trained), default=0.0)
    gaps = {name: _gap(parameters[name], value, largest) for name, value in values.items()}
    everyone = all_gather_json(group, {name: gap for name, gap in gaps.items() if gap})
    for name, value in values.items():
        overwrite(parameters[name], value)
    for rank, found in enumerate(everyone):
        for name, gap in found.items():
            raise ClusterError(
                f"The ranks' weights differ after step {step}: {name} on rank {rank} is up to "
                f"{gap:.3g} from rank 0's. All ranks now hold rank 0's weights. Give every rank "
                "the same optimizer, learning rate schedule and, if the optimizer draws random "
                "numbers, seed. Change weights under torch.no_grad(), and not through .data."
            )
    log.debug("%s differed between ranks by rounding. All now hold rank 0's", ", ".join(names))


def _take_custom_entries(group: Group, tensors: ModelScanner) -> None:
    """Take rank 0's value of what modules add to `state_dict()`, such as a quantized scale."""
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
    if differing := {key: fetched[key] for key in fetched.keys() & state.keys()}:
        state.update(differing)
        model.load_state_dict(state)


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


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _gap(own: Tensor, other: Tensor, largest_weight: float) -> float:
    """Return the largest difference, or 0 if rounding explains it."""
    own = own.detach().cpu()
    if not _is_inexact(own):
        return float((own.long() - other.long()).abs().max())
    own_rounding = torch.finfo(own.dtype).eps * float(other.abs().nan_to_num(0, 0).max())
    gap = float(torch.where(own == other, 0, own - other).abs().nan_to_num(math.inf).max())
    return gap if gap > max(_ROUNDING * largest_weight, _ROUNDING_EPSILONS * own_rounding) else 0.0
