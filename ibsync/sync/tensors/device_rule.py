"""The merge rule of the engine's merge.h, for tensors on any device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ibsync.engine import _native
from ibsync.engine.cuda import launcher
from ibsync.engine.cuda.kernels import merge_fused
from ibsync.sync.merge.policy import Recipe

_LEAST_LEAD = 1 / 256


class Operands(NamedTuple):
    """A run of the flat copy that starts on one of the rule's blocks."""

    sent: Tensor
    base: Tensor  # The weights as the last merge left them.
    values: Tensor  # The position before the merge, and the delta after it.
    lead: Tensor | None  # What the last merge handed over in advance, in bfloat16.
    averaged: Tensor | None  # True for running statistics.


def compute_delta(recipe: Recipe, operands: Operands) -> None:
    """Queue the work that turns the position into the delta, and makes their sum the base.

    The delta is not finite wherever the change is not. `Rule.ALONE` reads no position.
    """
    sent, base, values, _, _ = operands
    own = recipe.rate / (recipe.solvers if recipe.rule == _native.Rule.MEAN else 1)
    if recipe.rule == _native.Rule.ALONE:
        torch.sub(sent, base, out=values)
        base.copy_(sent)
    elif launch := launcher.find(sent.device):
        overlap = recipe.overlap * (recipe.rule == _native.Rule.ADAPTIVE)
        merge_fused(launch, operands, own, 1 / recipe.solvers, recipe.look_ahead, overlap)
    else:
        whole = len(sent) // _native.BLOCK_FLOATS * _native.BLOCK_FLOATS
        for start, stop in ((0, whole), (whole, len(sent))):
            if width := min(stop - start, _native.BLOCK_FLOATS):
                blocks: list[Any] = [
                    x if x is None else x[start:stop].view(-1, width) for x in operands
                ]
                _merge_blocks(recipe, own, *blocks)


def _merge_blocks(
    recipe: Recipe,
    own: float,
    sent: Tensor,
    base: Tensor,
    position: Tensor,
    lead: Tensor | None,
    averaged: Tensor | None,
) -> None:
    """Each row is a block. The operations are those of engine/cuda/merge.cu."""
    change, others = sent - base, position - base
    if averaged is not None:
        turns_negative = (sent > 0) & (position > 0) & (-change > position)
        statistics = change.masked_fill(turns_negative, 0).mul_(1 / recipe.solvers)
        change.masked_fill_(averaged, 0)
        others.masked_fill_(averaged, 0)
    last = None if lead is None else lead.float()
    steps = change.new_zeros(len(change))
    if recipe.look_ahead:
        assert last is not None
        momentum = _fraction(vecdot(change, last), change.norm(dim=1) * last.norm(dim=1))
        for _ in range(recipe.look_ahead):
            steps = momentum * (1 + steps)
        steps.clamp_(min=_LEAST_LEAD)
    delta = own * change
    if recipe.rule == _native.Rule.ADAPTIVE:
        repeated = own * (1 + steps) * vecdot(change, others)
        if last is not None:
            repeated -= vecdot(last, others)
        delta -= others.mul_(recipe.overlap * _fraction(repeated, vecdot(others, others))[:, None])
    if lead is not None and last is not None:
        # The lead is handed over as it is stored, so that taking it back leaves nothing.
        ahead = change.mul_(own * steps[:, None])
        ahead.view(torch.int32).bitwise_and_(-(1 << 16))
        lead.copy_(ahead)
        delta += ahead.sub_(last)
    if averaged is not None:
        torch.where(averaged, statistics, delta, out=delta)
    torch.add(position, delta, out=base)
    position.copy_(delta)


def _fraction(part: Tensor, whole: Tensor) -> Tensor:
    """Overflow and 0 / 0 count as none."""
    ratio = part / whole
    return torch.where((ratio > 0) & (whole > 0), ratio.clamp(max=1), 0)
