"""A schedule as MSCCL's XML has it: for each rank, blocks of steps that run side by side."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ibsync.collectives.ir.moves import Collective


class Effect(NamedTuple):
    """What a type of step does."""

    receives: bool = False
    reads: bool = False  # Its source.
    writes: bool = False  # Its target.
    sends: bool = False


EFFECTS = {
    "s": Effect(reads=True, sends=True),
    "r": Effect(receives=True, writes=True),
    "rcs": Effect(receives=True, writes=True, sends=True),
    "rrs": Effect(receives=True, reads=True, sends=True),
    "rrc": Effect(receives=True, reads=True, writes=True),
    "rrcs": Effect(receives=True, reads=True, writes=True, sends=True),
    "cpy": Effect(reads=True, writes=True),
    "re": Effect(reads=True, writes=True),
    "nop": Effect(),
}


@dataclass
class Step:
    """One instruction of a block: a send, a receive, a copy or a sum of chunks."""

    type: str
    source: tuple[str, int]  # A buffer and the first chunk in it.
    target: tuple[str, int]
    count: int
    after: tuple[int, int] | None = None  # A block of the same rank, and a step of it.
    awaited: bool = False
    line: int = 0


@dataclass(eq=False)
class Block:
    """A thread block: steps that run in order, with at most one peer each way."""

    rank: int
    id: int
    send: int  # A peer, or -1.
    receive: int
    channel: int
    steps: list[Step] = field(default_factory=list)

    def locate(self, index: int) -> str:
        line = self.steps[index].line
        return f"rank {self.rank} tb {self.id} step {index}" + (f" (line {line})" if line else "")


@dataclass
class Program:
    """A whole schedule: its collective and the blocks of all ranks."""

    name: str
    protocol: str
    collective: Collective
    blocks: list[Block]
    also_out_of_place: bool = False
    limits: dict[str, int] = field(default_factory=dict)  # minBytes and maxBytes; only kept.
