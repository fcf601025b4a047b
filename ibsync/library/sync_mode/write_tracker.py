"""Notices what user code writes to a model between steps, and gives it to the other ranks.

A write shows in a tensor's version, or else in its checksum, as one through `.data` or numpy
raises no version. A few sampled values tell how much of a parameter has been written.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from ibsync.collectives.group import Group, all_gather_json
from ibsync.collectives.operands import span
from ibsync.library.model import optimizer_state
from ibsync.library.sync_mode import collective_values, shared_state
from ibsync.library.sync_mode.checksums import Checksums
from ibsync.library.sync_mode.tensors import ModelScanner, crc, describe, locate

_SAMPLES = 16  # Of each parameter.
_MIN_REPLACED_SAMPLES = 8  # Fewer may all change by a clamp.
_SUMMED_VALUES = 1 << 22  # At once, which bounds the temporaries.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Writes(NamedTuple):
    """What one rank has written since the last step."""

    parameters: dict[str, int]  # How often each.
    checksums: dict[str, int]  # Of those parameters.
    changed_samples: int
    # How often each, where a change with no new version is a half. A forward pass writes equally
    # often on all ranks.
    buffers: dict[str, float]
    optimizers: dict[str, str | None]  # The digests of those that were loaded, by index.

    @property
    def crc(self) -> int:
        """Ranks with the same one have nothing to give each other."""
        return crc([self.checksums, self.buffers, self.optimizers])


class WriteTracker:
    """Compares a model with how `reset` found it. Scan the model before each call."""

    def __init__(self, tensors: ModelScanner) -> None:
        self._tensors = tensors
        self._sampler = _Sampler(tensors)
        self._generation = -1  # The scanner's, when `_checksums` was made.
        self._buffer_places: list[tuple[object, ...]] | None = None  # For `_buffer_checksums`.
        self._loaded: set[int] = set()  # The ids of optimizers.
        self.reset()

    def reset(self) -> None:
        tensors = self._tensors
        self._parameters, self._buffers = _versions(tensors.parameters), _versions(tensors.buffers)
        self._forms_crc, self._samples = tensors.forms_crc, self._sampler.take()
        self._sums, self._buffer_sums = self._take_checksums(), self._take_buffer_checksums()
        self._loaded.clear()

    def note_load(self, optimizer: Optimizer) -> None:
        self._loaded.add(id(optimizer))

    def count_replaced(self) -> int:
        """Return how many samples lie in parameters whose samples have all changed."""
        changed, counts = self._count_changed(), self._sampler.counts
        replaced = counts[changed == counts].sum()
        return int(replaced) if replaced >= min(_MIN_REPLACED_SAMPLES, counts.sum()) else 0

    def find(self) -> Writes:
        tensors, changed = self._tensors, self._count_changed()
        parameters = _count_writes(self._parameters, tensors.parameters)
        reshaped = tensors.forms_crc != self._forms_crc
        before = self._sums()
        for name, now in self._take_checksums()().items():
            if now != before.get(name) or reshaped:
                parameters.setdefault(name, 1)
        before, sums = self._buffer_sums(), self._take_buffer_checksums()()
        counted = _count_writes(self._buffers, tensors.buffers)
        # BatchNorm's pass raises only its counter's version, and may leave a rank's mean as it is.
        normed = {_module_of(name) for name in counted if name.endswith("num_batches_tracked")}
        written = (name for name in sums if sums[name] != before.get(name))
        buffers = {name: 0.5 for name in written if _module_of(name) not in normed} | counted
        return Writes(
            parameters,
            {name: checksum(tensors.parameters[name]) for name in sorted(parameters)},
            int(changed.sum()),
            {name: buffers[name] for name in sorted(buffers) if tensors.is_persistent(name)},
            {
                str(index): collective_values.digest(optimizer_state.export(optimizer))
                for index, optimizer in enumerate(tensors.optimizers)
                if id(optimizer) in self._loaded
            },
        )

    def _take_checksums(self) -> Callable[[], dict[str, int]]:
        if self._generation != self._tensors.generation:
            self._generation = self._tensors.generation
            self._checksums = Checksums(self._tensors.parameters)
        return self._checksums.take()

    def _take_buffer_checksums(self) -> Callable[[], dict[str, int]]:
        tensors = self._tensors
        kept = {name: each for name, each in tensors.buffers.items() if tensors.is_persistent(name)}
        if (places := locate(kept)) != self._buffer_places:
            for name, each in kept.items():
                describe(name, each)
            self._buffer_places, self._buffer_checksums = places, Checksums(kept)
        return self._buffer_checksums.take()

    def _count_changed(self) -> NDArray[np.int64]:
        """Return how many samples of each parameter differ, in the sampler's order."""
        now = self._sampler.take()
        if self._tensors.forms_crc != self._forms_crc or not now:
            return np.zeros_like(self._sampler.counts)
        differ = np.concatenate(
            [_differ(*pair) for pair in zip(now, self._samples, strict=True)], dtype=np.int64
        )
        return np.add.reduceat(differ, self._sampler.starts)


def spread(
    group: Group, tensors: ModelScanner, own: Writes, *, is_new: bool, are_updates: bool
) -> tuple[shared_state.Values, bool]:
    """Return what other ranks have written, and whether any parameters had to be sent.

    Where ranks wrote different values, the one that changed most wins, and of equals the lowest.
    So a load wins over a clamp. With `are_updates`, what all of them wrote is averaged instead.
    A rank that `is_new` has a copy of another's weights, which may have held such writes already.
    """
    gathered = all_gather_json(group, [is_new, own])
    writes = [Writes(*each) for _, each in gathered]
    old = [rank for rank, (new, _) in enumerate(gathered) if not new] or [0]
    order = sorted(
        range(group.size),
        key=lambda rank: (-writes[rank].changed_samples, -sum(writes[rank].parameters.values())),
    )
    sources = shared_state.Sources()
    written = {name for each in writes for name in each.parameters}
    written |= tensors.parameters.keys() if len(old) < group.size else set()
    copied = {}  # On which only new ranks differ.
    for name, sums in _find_differing(group, tensors, written, own).items():
        unwritten = {sums[rank] for rank in old if name not in writes[rank].parameters}
        if are_updates and not unwritten and tensors.parameters[name].is_floating_point():
            sources.averaged.append(name)
        elif writers := [rank for rank in order if rank in old and sums[rank] not in unwritten]:
            sources.parameters[name] = writers[0]
        elif len(unwritten) == 1:
            copied[name] = old[0]
    if sources.parameters:  # The same load may have written more, and changed nothing there.
        loader = next(rank for rank in order if rank in sources.parameters.values())
        unnoticed = _find_differing(group, tensors, tensors.parameters.keys() - written, own)
        sources.parameters |= dict.fromkeys(unnoticed, loader)
        sources.take_rest_from(group, tensors, loader)
    for name in sorted({name for each in writes for name in each.buffers}):
        counts = [each.buffers.get(name, 0) for each in writes]
        if len(set(counts)) > 1:
            sources.buffers[name] = max(filter(old.__contains__, order), key=counts.__getitem__)
    for index in range(len(tensors.optimizers)):
        digests = [each.optimizers.get(str(index)) for each in writes]
        if len(set(digests)) > 1:
            sources.optimizers[index] = next(rank for rank in order if digests[rank])
    sources.parameters |= copied
    return sources.fetch(group, tensors), bool(sources.parameters or sources.averaged)


def _find_differing(
    group: Group, tensors: ModelScanner, among: set[str], own: Writes
) -> dict[str, list[int]]:
    """Return the ranks' checksums of each parameter that is not the same on all."""
    names = sorted(among)
    sums = [own.checksums.get(name) or checksum(tensors.parameters[name]) for name in names]
    columns = group.all_gather(np.array(sums, np.int64)).T.tolist()
    return {name: each for name, each in zip(names, columns, strict=True) if len(set(each)) > 1}


def checksum(tensor: Tensor) -> int:
    """Return a checksum of a tensor's bits and of their order, computed on their own device."""
    values = tensor.detach()
    if span(values) != values.numel():
        values = values.contiguous()
    flat = values.as_strided([values.numel()], [1])
    bits = flat.view(_INTEGERS[min(flat.element_size(), 8)])
    sums = (each.cumsum(0, dtype=bits.dtype) for each in bits.split(_SUMMED_VALUES))
    parts = torch.cat(
        [torch.cat([each.sum(0, True, dtype=bits.dtype), each[-1:]]) for each in sums]
    )
    return zlib.crc32(parts.cpu().numpy().data)


class _Sampler:
    """Reads a few values of every parameter, with one call for each dtype and device."""

    def __init__(self, tensors: ModelScanner) -> None:
        self.counts = self.starts = np.zeros(0, np.int64)
        self._tensors = tensors
        self._generation = 0
        self._views: list[list[Tensor]] = []

    def take(self) -> list[Tensor]:
        if self._generation != self._tensors.generation:
            self._generation = self._tensors.generation
            self._make_views()
        return [
            torch.cat(views).view(torch.uint8).view(-1, views[0].element_size())
            for views in self._views
        ]

    def _make_views(self) -> None:
        alike: defaultdict[object, dict[str, Tensor]] = defaultdict(dict)
        for name, each in self._tensors.parameters.items():
            if each.numel():
                alike[each.dtype, each.device][name] = _sample(each.detach())
        self._views = [list(views.values()) for views in alike.values()]
        self.counts = np.array([len(each) for views in self._views for each in views], np.int64)
        self.starts = self.counts.cumsum() - self.counts


def _sample(tensor: Tensor) -> Tensor:
    """Return a view of values that are spread evenly over a tensor's memory."""
    count = min(span(tensor), _SAMPLES)
    return tensor.as_strided([count], [(span(tensor) - 1) // (count - 1) if count > 1 else 1])


def _differ(now: Tensor, before: Tensor) -> NDArray[np.bool_]:
    differ: NDArray[np.bool_] = (now.cpu().numpy() != before.cpu().numpy()).any(1)
    return differ


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _versions(named: dict[str, Tensor]) -> dict[str, tuple[Tensor, int]]:
    return {name: (each, _version(each)) for name, each in named.items()}


def _version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # One that was made in inference mode has none.
        return 0


def _count_writes(before: dict[str, tuple[Tensor, int]], now: dict[str, Tensor]) -> dict[str, int]:
    """Return how often each tensor was written, if at all. A new one counts as one write."""
    counts = {}
    for name, tensor in now.items():
        old, version = before.get(name, (None, 0))
        if count := _version(tensor) - version if tensor is old else 1:
            counts[name] = count
    return counts
