"""What a schedule is once it is ready to run: a list of moves of chunks, in one order.

The result is as if the moves were made one after another. Built-in algorithms are written as
moves, and programs and XML files are turned into them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "custom"]

INPUT, OUTPUT, SCRATCH = "i", "o", "s"


class Slot(NamedTuple):
    """The place of one chunk: a rank, a buffer and an index."""

    rank: int
    buffer: str  # Any name but those of the input and the output is scratch.
    chunk: int

    @property
    def buffer_name(self) -> str:
        return {INPUT: "input", OUTPUT: "output", SCRATCH: "scratch"}.get(self.buffer, self.buffer)

    def __str__(self) -> str:
        return f"rank {self.rank} {self.buffer_name}[{self.chunk}]"


class Move(NamedTuple):
    """target = source, or target = source + addend. The addend is on the target's rank."""

    source: Slot
    target: Slot
    addend: Slot | None = None


@dataclass(frozen=True)
class Collective:
    """What is to be computed. A block is one rank's share, or all the data if ranks have none."""

    kind: Kind
    ranks: int
    block_chunks: int
    inplace: bool
    custom_blocks: tuple[int, int] = (1, 1)  # Of a custom collective's input and output.

    @property
    def input_chunks(self) -> int:
        shared_out = self.kind in ("reduce_scatter", "all_to_all")
        return self.block_chunks * (self.ranks if shared_out else self.custom_blocks[0])

    @property
    def output_chunks(self) -> int:
        gathered = self.kind in ("all_gather", "all_to_all")
        return self.block_chunks * (self.ranks if gathered else self.custom_blocks[1])

    def canonical(self, slot: Slot) -> Slot:
        """Return the slot's one name. In place, the smaller buffer is part of the larger."""
        rank, buffer, chunk = slot
        smaller, larger = (INPUT, OUTPUT) if self.kind == "all_gather" else (OUTPUT, INPUT)
        if not self.inplace or buffer != smaller:
            return slot
        start = 0 if self.input_chunks == self.output_chunks else rank * self.block_chunks
        return Slot(rank, larger, start + chunk)
