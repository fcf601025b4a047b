"""Lowers a list of transfers to MSCCL's blocks of steps.

Each side of a connection gets a block, and local work gets one for each channel. All blocks follow
one order of the transfers, so they cannot deadlock.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ibsync.collectives.ir.hazards import Hazards, rounds
from ibsync.collectives.ir.moves import INPUT, OUTPUT, SCRATCH, Slot
from ibsync.collectives.schedule.program import Block, Step

_NOWHERE = (INPUT, -1), (OUTPUT, -1)


class Transfer(NamedTuple):
    """Copies or adds `chunks` chunks in a row."""

    source: Slot
    target: Slot
    adds: bool
    chunks: int = 1
    channel: int = 0

    def slots(self, first: Slot) -> list[Slot]:
        return [Slot(first.rank, first.buffer, first.chunk + n) for n in range(self.chunks)]


def lower(transfers: Sequence[Transfer], instances: int = 1) -> list[Block]:
    """Return the blocks of all ranks, with each transfer cut into so many instances."""
    all_of_them = list(_replicate(list(_merge_scratch(transfers)), instances))
    found = rounds((each.slots(each.source), each.slots(each.target)) for each in all_of_them)
    assigner = _BlockAssigner()
    for index in sorted(range(len(found)), key=found.__getitem__):
        assigner.assign(all_of_them[index])
    return sorted(assigner.blocks.values(), key=lambda block: (block.rank, block.id))


def _merge_scratch(transfers: Sequence[Transfer]) -> Iterator[Transfer]:
    """Lay each rank's named buffers end to end."""
    sizes: dict[tuple[int, str], int] = {}
    for each in transfers:
        for rank, buffer, chunk in (each.source, each.target):
            if buffer not in (INPUT, OUTPUT):
                sizes[rank, buffer] = max(sizes.get((rank, buffer), 0), chunk + each.chunks)
    starts, ends = {}, dict.fromkeys((rank for rank, _ in sizes), 0)
    for (rank, buffer), size in sizes.items():
        starts[rank, buffer] = ends[rank]
        ends[rank] += size

    def moved(slot: Slot) -> Slot:
        start = starts.get((slot.rank, slot.buffer))
        return slot if start is None else Slot(slot.rank, SCRATCH, start + slot.chunk)

    for each in transfers:
        yield each._replace(source=moved(each.source), target=moved(each.target))


def _replicate(transfers: Sequence[Transfer], instances: int) -> Iterator[Transfer]:
    """Cut each chunk into a part for each instance, which has channels of its own."""
    if instances == 1:
        yield from transfers
        return
    channels = 1 + max((each.channel for each in transfers), default=0)
    for each in transfers:
        for pair in zip(each.slots(each.source), each.slots(each.target), strict=True):
            for part in range(instances):
                source, target = (s._replace(chunk=s.chunk * instances + part) for s in pair)
                yield Transfer(source, target, each.adds, 1, each.channel + part * channels)


class _BlockAssigner:
    """Appends each transfer's steps to their blocks, with the waits that they need."""

    def __init__(self) -> None:
        self.blocks: dict[tuple[int, int, int, int], Block] = {}
        self._counts: dict[int, int] = {}
        self._hazards: Hazards[_Placed] = Hazards()
        self._awaited: dict[tuple[Block, Block], int] = {}  # How far one has waited for the other.

    def assign(self, transfer: Transfer) -> None:
        source, target, adds, chunks, channel = transfer
        reads, writes = transfer.slots(source), transfer.slots(target)
        start, end = source[1:], target[1:]
        if source.rank == target.rank:
            step = Step("re" if adds else "cpy", start, end, chunks)
            self._append((source.rank, -1, -1, channel), step, reads, writes)
            return
        step = Step("s", start, end, chunks)
        self._append((source.rank, target.rank, -1, channel), step, reads, [])
        step = Step("rrc", end, end, chunks) if adds else Step("r", start, end, chunks)
        self._append((target.rank, -1, source.rank, channel), step, [], writes)

    def _append(
        self, key: tuple[int, int, int, int], step: Step, reads: list[Slot], writes: list[Slot]
    ) -> None:
        if key not in self.blocks:
            rank = key[0]
            self._counts[rank] = self._counts.get(rank, 0) + 1
            self.blocks[key] = Block(rank, self._counts[rank] - 1, *key[1:])
        block = self.blocks[key]
        # A step can wait for only one other, so nops before it wait for the rest.
        place = _Placed(block)
        waits: dict[Block, int] = {}
        for other in self._hazards.add(place, reads, writes):
            if other.block is not block and other.index > self._awaited.get(
                (block, other.block), -1
            ):
                waits[other.block] = self._awaited[block, other.block] = other.index
        afters = [(other.id, index) for other, index in waits.items()]
        for other_block, index in waits.items():
            other_block.steps[index].awaited = True
        step.after = afters.pop() if afters else None
        block.steps += [Step("nop", *_NOWHERE, 0, after) for after in afters]
        place.index = len(block.steps)
        block.steps.append(step)


@dataclass(eq=False)
class _Placed:
    """The position of a step in its block."""

    block: Block
    index: int = -1
