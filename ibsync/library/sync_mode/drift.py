"""Compares the ranks' weights in sync mode, and makes them the same again."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ibsync.collectives.group import Group, all_gather_json
from ibsync.errors import ClusterError
from ibsync.library.sync_mode.meetings import Meetings
from ibsync.library.sync_mode.shared_state import Sources, Values
from ibsync.library.sync_mode.tensors import ModelScanner

log = logging.getLogger("ibsync")

# Different processors round an optimizer's step differently. A tensor that is passing through zero
# keeps its earlier errors, so the first limit is a share of the largest trained weight.
_ROUNDING = 1e-5
_ROUNDING_EPSILONS = 4  # Of the tensor's own largest value, for 16-bit weights.


def compare_weights(
    meetings: Meetings, tensors: ModelScanner, summarize: Callable[[Tensor], object]
) -> None:
    """Give all ranks the first one's weights, and raise if they differed by more than rounding."""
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
    beyond = [(index, *each) for index, found in enumerate(everyone) for each in found.items()]
    if not beyond:
        log.debug("%s differed between ranks by rounding, and are even again", ", ".join(differing))
        return values, ""
    index, name, gap = beyond[0]
    return values, (
        f"The ranks' weights differ after step {step}: {name} on rank {ranks[index]} is up to "
        f"{gap:.3g} from rank {ranks[0]}'s. All ranks now hold rank {ranks[0]}'s weights. "
        "Give every rank the same optimizer, learning rate schedule and, if the optimizer draws "
        "random numbers, seed."
    )


def _gap(own: Tensor, other: Tensor, largest_weight: float) -> float:
    """The largest difference, or 0 if rounding explains it."""
    own = own.detach().cpu()
    if own.is_floating_point() or own.is_complex():
        own_rounding = torch.finfo(own.dtype).eps * float(other.abs().nan_to_num(0, 0).max())
        rounding = max(_ROUNDING * largest_weight, _ROUNDING_EPSILONS * own_rounding)
        gaps = torch.where(own == other, 0, own - other).abs().nan_to_num(math.inf, math.inf)
    else:
        rounding, gaps = 0.0, (own.long() - other.long()).abs()
    return gap if (gap := float(gaps.max())) > rounding else 0.0
