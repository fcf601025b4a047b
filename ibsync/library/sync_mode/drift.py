"""Compares the ranks' weights in sync mode, and makes them the same again."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ibsync.collectives.group import Group, all_gather_json
from ibsync.errors import ClusterError
from ibsync.library.sync_mode.collective_values import can_send
from ibsync.library.sync_mode.meetings import Meetings
from ibsync.library.sync_mode.shared_state import Sources, Values
from ibsync.library.sync_mode.tensors import ModelScanner

log = logging.getLogger("ibsync")

# Different processors round an optimizer's step differently. A tensor that is passing through zero
# keeps its earlier errors, so the first limit is a share of the largest trained weight.
_ROUNDING = 1e-5
_ROUNDING_EPSILONS = 4  # Of the tensor's own largest value, for 16-bit weights.
_WRITTEN_SHARE = 0.25  # Of a tensor's values. A write to more would have shown in its sample.


class _Gap(NamedTuple):
    """How one rank's tensor differs from the first rank's, beyond rounding."""

    largest: float
    is_sparse: bool  # Few values differ, and they are finite on both.


def compare_weights(
    meetings: Meetings, tensors: ModelScanner, summarize: Callable[[Tensor], object]
) -> None:
    """Give all ranks the first one's weights, and raise if they differed by more than rounding.

    If one rank differs from two or more others in a few values, it has written them, and all take
    its weights instead.
    """
    own = [summarize(each) for each in tensors.parameters.values()]
    step = meetings.steps
    found = meetings.group.run(lambda group: _compare(group, meetings.ranks, tensors, own, step))
    if found:
        values, error = found
        values.write(tensors)
        if error:
            raise ClusterError(error)


def _compare(
    group: Group, ranks: Sequence[int], tensors: ModelScanner, own: list[object], step: int
) -> tuple[Values, str] | None:
    parameters = tensors.parameters
    summaries = zip(*all_gather_json(group, own), strict=True)
    differing = {
        name: each for name, each in zip(parameters, summaries, strict=True) if len(set(each)) > 1
    }
    if not differing:
        return None
    values = Sources(dict.fromkeys(differing, 0)).fetch(group, tensors)
    trained = [each.detach() for each in parameters.values() if each.requires_grad and each.numel()]
    largest = max((float(each.abs().nan_to_num(0, 0).max()) for each in trained), default=0.0)
    gaps = {name: _gap(parameters[name], each, largest) for name, each in values.parameters.items()}
    everyone = all_gather_json(group, {name: gap for name, gap in gaps.items() if gap})
    beyond = [
        (index, name, _Gap(*gap))
        for index, found in enumerate(everyone)
        for name, gap in found.items()
    ]
    if not beyond:
        log.debug("%s differed between ranks by rounding, and are even again", ", ".join(differing))
        return values, ""
    odd = {_find_odd_one(differing[name]) for _, name, _ in beyond}
    writer = odd.pop() if len(odd) == 1 else None
    if writer is not None and all(gap.is_sparse for *_, gap in beyond):
        log.info(
            "Rank %d has written a few values of %s. All take them", ranks[writer], beyond[0][1]
        )
        # Weight decay has brought those values into its optimizers' state too.
        sources = Sources(dict.fromkeys(differing, writer))
        sendable = [can_send(each.state_dict()) for each in tensors.optimizers]
        sendable = all_gather_json(group, sendable)[writer]
        sources.optimizers = {index: writer for index, each in enumerate(sendable) if each}
        return sources.fetch(group, tensors), ""
    index, name, gap = beyond[0]
    return values, (
        f"The ranks' weights differ after step {step}: {name} on rank {ranks[index]} is up to "
        f"{gap.largest:.3g} from rank {ranks[0]}'s. All ranks now hold rank {ranks[0]}'s weights. "
        "Give every rank the same optimizer, learning rate schedule and, if the optimizer draws "
        "random numbers, seed. Change weights under torch.no_grad(), and not through .data."
    )


def _find_odd_one(summaries: Sequence[object]) -> int | None:
    """Return the one rank that differs from all the others. Of two, nothing tells which."""
    single = [index for index, each in enumerate(summaries) if summaries.count(each) == 1]
    return single[0] if len(single) == 1 and len(set(summaries)) == 2 else None


def _gap(own: Tensor, other: Tensor, largest_weight: float) -> _Gap | None:
    """Return None if rounding explains the difference."""
    own = own.detach().cpu()
    if own.is_floating_point() or own.is_complex():
        own_rounding = torch.finfo(own.dtype).eps * float(other.abs().nan_to_num(0, 0).max())
        rounding = max(_ROUNDING * largest_weight, _ROUNDING_EPSILONS * own_rounding)
        gaps = torch.where(own == other, 0, own - other).abs().nan_to_num(math.inf, math.inf)
    else:
        rounding, gaps = 0.0, (own.long() - other.long()).abs()
    if (gap := float(gaps.max())) <= rounding:
        return None
    return _Gap(gap, gap < math.inf and int(gaps.count_nonzero()) <= _WRITTEN_SHARE * own.numel())
