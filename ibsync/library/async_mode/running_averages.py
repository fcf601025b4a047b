"""Tells a running average of the weights, as ASGD keeps, from copies that an update builds on.

An average takes in the merged weights by itself. If the merges were added to it too, it would be
left with this rank's own steps, and with those parts of them that the merges have taken back.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ibsync.library.async_mode.copy_candidates import Copy, sample

_PARALLEL = 0.9999  # A cosine.
_MOST_OF_THE_WAY = 0.9  # A master goes all the way to the new weights.
_LEAST_VALUES = 8


class RunningAverages:
    """Finds the state that two steps in a row move straight towards the weights, in part."""

    def __init__(self) -> None:
        self.kinds: set[Hashable] = set()
        self._suspects: set[Hashable] = set()
        self._before: dict[Hashable, tuple[Copy, Tensor]] = {}

    def before_step(self, kinds: Mapping[Any, Sequence[Copy]]) -> None:
        self._before = {}
        for kind, copies in kinds.items():
            copy = max(
                copies, key=lambda each: (each.parameter.requires_grad, each.parameter.numel())
            )
            if (found := copy.find()) is not None and found.numel() >= _LEAST_VALUES:
                self._before[kind] = copy, sample(found)

    def after_step(self) -> bool:
        """Return whether one has been found."""
        before, self._before = self._before, {}
        earlier, self._suspects = self._suspects, set()
        for kind, (copy, old) in before.items():
            if (found := copy.find()) is None:
                continue
            moved, way = sample(found) - old, sample(copy.parameter).to(old.device) - old
            is_straight = torch.cosine_similarity(moved.double(), way.double(), 0, 0) > _PARALLEL
            if is_straight and moved.norm() < _MOST_OF_THE_WAY * way.norm():
                self._suspects.add(kind)
        new = (earlier & self._suspects) - self.kinds
        self.kinds |= new
        return bool(new)
