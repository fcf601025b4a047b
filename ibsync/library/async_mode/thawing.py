"""Brings a frozen tensor into the flat buffer, once it is trained or written on any rank.

The first such rank *fills* the tensor's place with its own values, as a part of a load. When every
rank has found them there the tensor is *thawed*, and each merges it from its next merge on. A rank
that has written it meanwhile loads the blocks that it wrote.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import torch

from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.library.async_mode.frozen import FrozenTensors, check_finite
from ibsync.library.async_mode.frozen_sweep import DeviceSweep
from ibsync.library.async_mode.frozen_tensor import Blocks
from ibsync.library.async_mode.load_detector import Write
from ibsync.library.async_mode.weight_history import WeightHistory
from ibsync.library.model.blocks import BLOCK_VALUES
from ibsync.sync.engines.frozen import fill_checksum
from ibsync.sync.engines.path import EnginePath
from ibsync.sync.job.job import Job
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge.context import CHECK_INTERVAL_S, Weights

log = logging.getLogger("ibsync")

_RUN_VALUES = 1024 * BLOCK_VALUES  # Bounds the temporaries.


class Thawer:
    """A solver's part in this, for one job. Its calls are for the solver's thread.

    The weights change only inside `moving`. `thaw` has the solver's context take some tensors.
    """

    def __init__(
        self,
        frozen: FrozenTensors,
        path: EnginePath,
        job: Job,
        loop: BackgroundLoop,
        moving: Callable[[], contextlib.AbstractContextManager[None]],
        thaw: Callable[[Collection[int]], None],
    ) -> None:
        self._frozen, self._path, self._job, self._loop = frozen, path, job, loop
        self._moving, self._thaw = moving, thaw
        self._thawed = 0  # The job's mask, at the last look.
        self._written: dict[int, Blocks] = {}
        self._judged: dict[int, bool] = {}  # Taken for loads, and whether for whole ones.

    @property
    def tensors(self) -> Collection[int]:
        """Those that this rank does not merge."""
        return self._frozen.tensors.keys()

    @property
    def has_writes(self) -> bool:
        return bool(self._written)

    @property
    def is_due(self) -> bool:
        """Whether `loading` has anything to hand over."""
        return bool(self._choose_fills() or self._choose_loads())

    def start(self) -> None:
        """Before the context opens: thaw what this rank cannot leave frozen."""
        with self._moving():
            self._frozen.open()
        self._thawed = self._path.thawed
        while fills := [n for n in sorted(self._frozen.unwanted) if not self._is_thawed(n)]:
            if self._begin_load([], fills, {}):
                self._end_load(fills)
            self._thawed = self._path.thawed
        self._frozen.drop(list(filter(self._is_thawed, self.tensors)))

    def note_samples(self, history: WeightHistory) -> None:
        """Before each merge. Of a GPU's steps it takes the one before, so as not to wait."""
        if not self._frozen.tensors:
            return
        is_on_host = not isinstance(self._frozen.sweep, DeviceSweep)
        steps = [history.stepped] if is_on_host else [*history.recent_steps][-1:]
        for movement in (history.written, *steps):
            if (moved := movement.read()) is None:
                continue
            shares = history.sum_each((moved != 0).astype(np.float32)) / history.counts
            for number in self._frozen.tensors.keys() & np.flatnonzero(shares).tolist():
                tensor = self._frozen.tensors[number]
                tensor.is_suspect = True
                tensor.is_mostly_written |= movement is history.written and shares[number] > 0.5

    def look(self, writes: Sequence[Write], *, in_full: bool) -> None:
        """Before a merge: find what has been written. `writes` are those that may be loads."""
        self._judged = {each.tensor: each.least_change is None for each in writes}
        for number, is_whole in self._judged.items():
            if is_whole:  # Such a load holds the step that has followed it.
                self._frozen.tensors[number].before_step = None
        if in_full:
            self._frozen.sweep.read_all()
        else:
            self._frozen.sweep.read_share()
        self._find_writes()

    @contextlib.contextmanager
    def loading(self, spans: Sequence[Load.Span]) -> Iterator[list[int]]:
        """Make one load of the frozen tensors and of these spans, which the block is to assign.

        It yields the tensors that have been written.
        """
        while not self._begin_load(spans, fills := self._choose_fills(), self._choose_loads()):
            self._find_writes()
        yield sorted({*self._choose_loads(), *self._written.keys() & fills})
        self._end_load(fills)
        self._thawed |= _mask(fills)

    def take_thawed(self) -> None:
        """After `look` and any load: merge from now on what the job has thawed."""
        if thawed := list(filter(self._is_thawed, self.tensors)) if self._thawed else []:
            self._take(thawed)

    def take_unwritten(self) -> None:
        """As `take_thawed`, when no load can be made any more."""
        self.look([], in_full=False)
        self._take([n for n in self.tensors if self._is_thawed(n) and n not in self._written])

    def check_written(self) -> None:
        """Raise if a write that has not been handed over is not finite."""
        self.look([], in_full=True)
        for number in self._written:
            check_finite(
                self._frozen.tensors[number].item.name, self._frozen.tensors[number].values
            )

    def discard_writes(self) -> None:
        """Give the frozen tensors the job's values again, which takes another rank."""
        frozen, path, job = self._frozen, self._path, self._job
        transfer = path.transfer
        assert transfer

        async def fetch() -> None:
            frozen.want_again(self._written)
            try:
                await job.until(lambda: transfer.fetch(path.thawed) or job.is_leader)
            finally:
                frozen.want_again({})

        with self._moving():
            for each in frozen.tensors.values():
                if each.before_step is not None:
                    with torch.inference_mode():
                        each.values.copy_(each.before_step)
                    each.before_step = None
            self.look([], in_full=True)
            if self._written:
                self._loop.run(fetch())
        self._find_writes()
        self.take_thawed()
        if self._written:
            name = frozen.tensors[min(self._written)].item.name
            log.warning("No other rank has the job's values of %r, so this rank's stay", name)

    def _is_thawed(self, number: int) -> bool:
        return bool(self._thawed >> number & 1)

    def _find_writes(self) -> None:
        self._thawed = self._path.thawed
        self._written = self._frozen.find_changes(self._thawed)

    def _choose_fills(self) -> list[int]:
        return [
            number
            for number, each in self._frozen.tensors.items()
            if (number in self._written or each.before_step is not None or each.item.may_be_stepped)
            and not self._is_thawed(number)
        ]

    def _choose_loads(self) -> dict[int, Blocks | None]:
        """Of the tensors that another rank has thawed: the blocks to load, or None for all.

        A write to most values that is no load, such as a rounding, must roll nobody back. Its size
        is lost with the old values, so it is dropped.
        """
        loads: dict[int, Blocks | None] = {
            number: blocks
            for number, blocks in self._written.items()
            if self._is_thawed(number) and (number in self._judged or not self._is_slight(number))
        }
        loads |= {number: None for number, is_whole in self._judged.items() if is_whole}
        return {number: blocks for number, blocks in loads.items() if self._is_thawed(number)}

    def _is_slight(self, number: int) -> bool:
        tensor, is_spread = self._frozen.tensors[number], self._written[number].mean() > 0.5
        return tensor.is_mostly_written or (is_spread and tensor.is_only_rounded())

    def _begin_load(
        self, spans: Sequence[Load.Span], fills: Sequence[int], loads: dict[int, Blocks | None]
    ) -> bool:
        """Return False, with no load under way, if another rank has thawed a tensor meanwhile."""
        tensors, assigned = self._frozen.tensors, {**dict.fromkeys(fills), **loads}
        for number in assigned:
            check_finite(tensors[number].item.name, tensors[number].unstepped)
        spans = [*spans]
        for number, blocks in loads.items():
            start, count = tensors[number].item.start, len(tensors[number].values)
            spans.append(Load.Span(start=start, end=start + count, whole=blocks is None))
        announced = [
            Load.Fill(start=start, end=start + len(values), checksum=fill_checksum([values]))
            for number in fills
            for start, values in self._read_runs(number, None)
        ]
        self._loop.run(self._job.begin_load(spans, announced))
        if (self._path.thawed ^ self._thawed) & _mask(self.tensors):
            self._loop.run(self._job.end_load())
            return False
        buffer, ticket = self._path.buffer, 0
        for number, blocks in assigned.items():
            for start, values in self._read_runs(number, blocks):
                ticket = buffer.assign(values, start)
        while not buffer.wait_settled(ticket, int(CHECK_INTERVAL_S * 1e9)):
            self._job.check()
        return True

    def _end_load(self, fills: Sequence[int]) -> None:
        self._loop.run(self._job.end_load(_mask(fills)))
        if fills:
            others = f" and {len(fills) - 1} more" if len(fills) > 1 else ""
            name = self._frozen.tensors[fills[0]].item.name
            log.info("The job now merges %r%s, frozen so far", name, others)

    def _read_runs(self, number: int, blocks: Blocks | None) -> Iterator[tuple[int, Weights]]:
        """Yield places in the buffer and their values, which are NaN outside the blocks."""
        tensor = self._frozen.tensors[number]
        for offset in range(0, len(tensor.values), _RUN_VALUES):
            run = tensor.unstepped[offset : offset + _RUN_VALUES]
            values = run.to("cpu", torch.float32, copy=True).numpy()
            if blocks is not None:
                chosen = blocks[offset // BLOCK_VALUES :][: _RUN_VALUES // BLOCK_VALUES]
                values[~chosen.repeat(BLOCK_VALUES)[: len(values)]] = np.nan
            yield tensor.item.start + offset, values

    def _take(self, numbers: Sequence[int]) -> None:
        if not numbers:
            return
        tensors = [self._frozen.tensors[number] for number in numbers]
        self._frozen.drop(numbers)
        self._written = {n: each for n, each in self._written.items() if n not in numbers}
        self._judged = {}
        with self._moving():
            stepped = [(t.values, t.before_step) for t in tensors if t.before_step is not None]
            with torch.inference_mode():
                steps = [(values, torch.sub(values, kept, out=kept)) for values, kept in stepped]
            self._thaw(numbers)
            with torch.inference_mode():
                for values, step in steps:
                    values.add_(step)


def _mask(numbers: Collection[int]) -> int:
    return sum(1 << number for number in numbers)
