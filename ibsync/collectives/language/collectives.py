"""What a program is to compute, and the chunks that it starts with."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar

from ibsync.collectives.ir import moves
from ibsync.errors import InputError

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Buffer",
    "Chunk",
    "Collective",
    "ReduceChunk",
    "ReduceScatter",
]


class Buffer(Enum):
    """The named buffers of a rank."""

    input = moves.INPUT
    output = moves.OUTPUT
    scratch = moves.SCRATCH


@dataclass(frozen=True)
class Chunk:
    """A chunk of some rank's input, and where it is to end up; -1 is every rank."""

    origin_rank: int
    origin_index: int
    dst_rank: int = field(default=-1, compare=False)
    dst_index: int = field(default=-1, compare=False)

    def reduce(self, *arguments: Any) -> "ReduceChunk":
        return ReduceChunk([self]).reduce(*arguments)


class ReduceChunk:
    """A sum of chunks. Two are equal if they hold the same ones, in whatever order.

    In the newer dialect a rank comes before the argument of the constructor and of `reduce`.
    """

    def __init__(self, *arguments: Any) -> None:
        self.chunks: list[Chunk] = arguments[-1]

    def reduce(self, *arguments: Any) -> "ReduceChunk":
        other = arguments[-1]
        return ReduceChunk(self.chunks + ([other] if isinstance(other, Chunk) else other.chunks))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReduceChunk) and Counter(self.chunks) == Counter(other.chunks)

    def __repr__(self) -> str:
        return f"ReduceChunk({self.chunks})"


class Collective:
    """What a program is to compute.

    A subclass of your own defines `init_buffers` and `check`, and runs by `Group.custom`.
    """

    name = "custom"
    _kind: ClassVar[moves.Kind | None] = None

    def __init__(self, num_ranks: int, chunk_factor: int, inplace: bool) -> None:
        for what, value in (("number of ranks", num_ranks), ("chunk factor", chunk_factor)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"The {what} is {value!r}; it must be a whole number, at least 1.")
        self.num_ranks, self.chunk_factor, self.inplace = num_ranks, chunk_factor, bool(inplace)

    def init_buffers(self) -> list[dict[Any, Any]]:
        """For each rank, its input and its output as lists of chunks; None is an empty slot."""
        shape, ranks = self._shape(), []
        for rank in range(self.num_ranks):
            buffers: dict[Buffer, list[Chunk | None]] = {
                Buffer.input: [None] * shape.input_chunks,
                Buffer.output: [None] * shape.output_chunks,
            }
            for index in range(shape.input_chunks):
                buffer, place = self.get_buffer_index(rank, Buffer.input, index)
                buffers[buffer][place] = Chunk(rank, index, *self._destination(rank, index))
            ranks.append(buffers)
        return ranks

    def check(self, prog: Any) -> bool:
        """Return whether the buffers of `prog`, an `MSCCLProgram`, hold the right result."""
        self._shape()  # It refuses a subclass that lacks a check of its own.
        return bool(prog._check_standard())

    def get_buffer_index(self, rank: int, buffer: Any, index: int) -> tuple[Any, int]:
        """Return a slot's one name. In place, the smaller buffer is part of the larger."""
        if self._kind is None or not isinstance(buffer, Buffer):
            return buffer, index
        slot = self._shape().canonical(moves.Slot(rank, buffer.value, index))
        return Buffer(slot.buffer), slot.chunk

    def _destination(self, rank: int, index: int) -> tuple[int, int]:
        block, within = divmod(index, self.chunk_factor)
        to = block if self._kind in ("reduce_scatter", "all_to_all") else -1
        gathered = self._kind in ("all_gather", "all_to_all")
        return to, within + gathered * rank * self.chunk_factor

    def _shape(self, instances: int = 1) -> moves.Collective:
        if self._kind is None:
            raise InputError(
                f"{type(self).__name__} is a collective of your own. It needs its own init_buffers "
                "and check."
            )
        chunks = self.chunk_factor * instances
        return moves.Collective(self._kind, self.num_ranks, chunks, self.inplace)


class AllReduce(Collective):
    """An all-reduce. `chunk_factor` is the number of chunks in the buffer."""

    name = "allreduce"
    _kind = "all_reduce"


class AllGather(Collective):
    """An all-gather. `chunk_factor` is the number of chunks that each rank gives."""

    name = "allgather"
    _kind = "all_gather"


class ReduceScatter(Collective):
    """A reduce-scatter. `chunk_factor` is the number of chunks that each rank gets."""

    name = "reduce_scatter"
    _kind = "reduce_scatter"


class AllToAll(Collective):
    """An all-to-all. `chunk_factor` is the number of chunks that each rank has for each rank."""

    name = "alltoall"
    _kind = "all_to_all"
