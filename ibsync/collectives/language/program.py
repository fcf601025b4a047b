"""A program records its transfers as Python runs it. They count as made in that order."""

import operator
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ibsync.collectives.ir import moves
from ibsync.collectives.ir.moves import Move, Slot
from ibsync.collectives.language.collectives import Buffer, Chunk, Collective
from ibsync.collectives.schedule import xml_out
from ibsync.collectives.schedule.checked import Schedule, make_schedule
from ibsync.collectives.schedule.checker import CheckResult
from ibsync.collectives.schedule.lower import Transfer, lower
from ibsync.collectives.schedule.outcome import find_outcome
from ibsync.collectives.schedule.program import Program
from ibsync.collectives.topologies import Topology
from ibsync.errors import InputError

_PROTOCOLS = ("Simple", "LL", "LL128")

_current: ContextVar["MSCCLProgram | None"] = ContextVar("program", default=None)


class ThreadblockPolicy(Enum):
    """MSCCL's ways to assign thread blocks. Both mean `auto` here."""

    auto = "auto"
    manual = "manual"


class MSCCLProgram:
    """A schedule being written: `chunk`, `Check` and `XML` act on it in its `with` block.

    The arguments after `protocol` tune MSCCL's GPU kernels, as do a transfer's `sendtb` and
    `recvtb`. They are taken and not used: thread blocks are always assigned automatically.
    """

    def __init__(
        self,
        name: str,
        topo: Topology,
        collective: Collective,
        instances: int,
        protocol: str = "Simple",
        threadblock_policy: ThreadblockPolicy = ThreadblockPolicy.auto,
        interleaved_replication: bool = True,
        instr_fusion: bool = True,
        check_xml: bool = True,
        dependence_nop: bool = False,
    ) -> None:
        if topo.num_nodes() != collective.num_ranks:
            raise InputError(
                f"The collective has {collective.num_ranks} ranks, but the topology {topo.name} "
                f"has {topo.num_nodes()}. Give the collective topology.num_nodes()."
            )
        if not isinstance(instances, int) or instances < 1:
            raise InputError(f"instances is {instances!r}; it must be a whole number, at least 1.")
        if protocol not in _PROTOCOLS:
            raise InputError(f"The protocol is {protocol!r}; it must be Simple, LL or LL128.")
        self.name, self.topo, self.collective = name, topo, collective
        self.instances, self.protocol, self.num_ranks = instances, protocol, topo.num_nodes()
        self.buffers = collective.init_buffers()
        self._transfers: list[Transfer] = []
        self._lines: list[str] = []  # Where each was written.

    def __enter__(self) -> "MSCCLProgram":
        if _current.get():
            raise InputError("A program is open already. Start the next after its `with` block.")
        _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.set(None)

    def check(self) -> bool:
        """Return whether the program is right, and if not say why on standard error."""
        return bool(self.collective.check(self))

    def generate_xml(self) -> str:
        return xml_out.write_text(self._lower())

    def schedule(self) -> Schedule:
        """The program, ready for a `Group`. Raises `InputError` if it is wrong."""
        if self.collective._kind is None and not self.check():
            raise InputError(f"{self.name} fails the check of {type(self.collective).__name__}.")
        if problems := self._problems():
            raise InputError(problems)
        if self.collective._kind is None:  # No instances, so that any size divides into its chunks.
            program = Program(self.name, self.protocol, self._shape(), lower(self._transfers))
            return make_schedule(program, self.name, self.topo)
        return make_schedule(self._lower(), self.name, self.topo)

    def _shape(self) -> moves.Collective:
        if self.collective._kind:
            return self.collective._shape()
        inputs, outputs = (
            max(1, *(len(rank.get(name, ())) for rank in self.buffers))
            for name in (Buffer.input, Buffer.output)
        )
        used = {slot.buffer for each in self._transfers for slot in (each.source, each.target)}
        inplace = self.collective.inplace and moves.OUTPUT not in used
        blocks = inputs, inputs if inplace else outputs
        return moves.Collective("custom", self.num_ranks, 1, inplace, blocks)

    def _check_standard(self) -> bool:
        if problems := self._problems():
            print(problems, file=sys.stderr)
        return not problems

    def _problems(self) -> str:
        shape, all_moves, lines = self._shape(), [], []
        for each, line in zip(self._transfers, self._lines, strict=True):
            for source, target in zip(
                each.slots(each.source), each.slots(each.target), strict=True
            ):
                all_moves.append(Move(source, target, target if each.adds else None))
                lines.append(line)
        outcome = find_outcome(all_moves, shape, lines.__getitem__)
        result = CheckResult(shape, [], [], outcome.problems, outcome.wrong_slots, [])
        return result.explain(self.name) if outcome.problems else ""

    def _lower(self) -> Program:
        collective = self.collective
        if collective._kind:
            shape = collective._shape(self.instances)
        else:
            chunks = max(self._shape().custom_blocks) * self.instances
            shape = moves.Collective("custom", self.num_ranks, chunks, collective.inplace)
        return Program(self.name, self.protocol, shape, lower(self._transfers, self.instances))

    def _refer(self, rank: int, buffer: Any, index: int, size: int) -> "Ref":
        try:
            rank, index, size = map(operator.index, (rank, index, size))
        except TypeError:
            raise InputError(
                f"A rank, an index and a size must be whole numbers, not {(rank, index, size)}."
            ) from None
        if not 0 <= rank < self.num_ranks:
            raise InputError(f"There is no rank {rank}; the ranks are 0 to {self.num_ranks - 1}.")
        room = sys.maxsize
        if buffer in (Buffer.input, Buffer.output):
            room = len(self.buffers[rank].get(buffer, ())) or room
        if index < 0 or size < 1 or index + size > room:
            limit = f", which has {room} chunks" if room < sys.maxsize else ""
            first = Slot(rank, _name_of(buffer), index)
            raise InputError(f"{size} chunks from {first} do not lie in that buffer{limit}.")
        return Ref(rank, *self.collective.get_buffer_index(rank, buffer, index), size, self)

    def _transfer(self, source: "Ref", target: "Ref", adds: bool, channel: int) -> None:
        if source.prog is not self or _current.get() is not self:
            raise InputError("A reference can be used only inside its own program's `with` block.")
        if source.rank != target.rank and not self.topo.link(source.rank, target.rank):
            raise InputError(
                f"{_line_of_caller()}: {self.topo.name} has no link from rank {source.rank} to "
                f"rank {target.rank}. Go by one of {self.topo.destinations(source.rank)}."
            )
        if source.size != target.size:
            raise InputError(f"{_line_of_caller()}: {source} and {target} differ in size.")
        if source == target and not adds:
            return
        held = self.buffers[target.rank].setdefault(target.buffer, [])
        held += [None] * (target.index + target.size - len(held))
        for offset in range(source.size):
            new, old = source._held(offset), target._held(offset)
            held[target.index + offset] = (old and new and old.reduce(new)) if adds else new
        first, second = (Slot(r.rank, _name_of(r.buffer), r.index) for r in (source, target))
        self._transfers.append(Transfer(first, second, adds, source.size, max(channel, 0)))
        self._lines.append(_line_of_caller())


@dataclass(frozen=True)
class Ref:
    """A reference to `size` slots in a row, whatever they hold when it is used."""

    rank: int
    buffer: Any
    index: int
    size: int
    prog: MSCCLProgram = field(repr=False)

    def split(self, num: int) -> list["Ref"]:
        if num < 1 or self.size % num:
            raise InputError(f"{self.size} chunks cannot be split into {num} equal parts.")
        size = self.size // num
        starts = range(self.index, self.index + self.size, size)
        return [Ref(self.rank, self.buffer, start, size, self.prog) for start in starts]

    def group(self, other: "Ref") -> "Ref":
        """Return a reference from the first slot of either to the last."""
        if (self.rank, self.buffer) != (other.rank, other.buffer):
            raise InputError(f"{self} and {other} are in different buffers, and cannot be grouped.")
        start = min(self.index, other.index)
        end = max(self.index + self.size, other.index + other.size)
        return Ref(self.rank, self.buffer, start, end - start, self.prog)

    def copy(
        self,
        dst: int,
        buffer: Any = None,
        index: int = -1,
        sendtb: int = -1,
        recvtb: int = -1,
        ch: int = -1,
    ) -> "Ref":
        """Return the copy. By default it has the same place, or goes at a scratch buffer's end."""
        target = self._place_on(dst, buffer, index)
        self.prog._transfer(self, target, False, ch)
        return target

    send = copy  # Its name in the older dialect.

    def reduce(self, *arguments: Any, **keywords: Any) -> "Ref":
        """`a.reduce(b)` adds b into a, and `a.reduce(rank, buffer, index)` adds a into that place.

        Both return where the sum is.
        """
        first = arguments[0] if arguments else keywords.get("other_chunkref")
        way = self._add_from if isinstance(first, Ref) else self._add_into
        return way(*arguments, **keywords)

    def get_origin_rank(self, index: int = 0) -> int:
        return self._single(index).origin_rank

    def get_origin_index(self, index: int = 0) -> int:
        return self._single(index).origin_index

    def get_dst_rank(self, index: int = 0) -> int:
        return self._single(index).dst_rank

    def get_dst_index(self, index: int = 0) -> int:
        return self._single(index).dst_index

    def _add_from(
        self, other_chunkref: "Ref", sendtb: int = -1, recvtb: int = -1, ch: int = -1
    ) -> "Ref":
        self.prog._transfer(other_chunkref, self, True, ch)
        return self

    def _add_into(
        self,
        dst: int,
        buffer: Any = None,
        index: int = -1,
        sendtb: int = -1,
        recvtb: int = -1,
        ch: int = -1,
    ) -> "Ref":
        return self._place_on(dst, buffer, index)._add_from(self, ch=ch)

    def _place_on(self, rank: int, buffer: Any, index: int) -> "Ref":
        if index == -1 and buffer in (None, Buffer.input, Buffer.output):
            index = self.index
        elif index == -1:
            rank = self.prog._refer(rank, buffer, 0, 1).rank
            index = len(self.prog.buffers[rank].get(buffer, ()))
        if self.prog.collective._kind == "all_gather":  # In place, "input" is the sender's part.
            buffer, index = self.prog.collective.get_buffer_index(self.rank, buffer, index)
        return self.prog._refer(rank, self.buffer if buffer is None else buffer, index, self.size)

    def _held(self, offset: int) -> Any:
        held = self.prog.buffers[self.rank].get(self.buffer, ())
        return held[self.index + offset] if self.index + offset < len(held) else None

    def _single(self, offset: int) -> Chunk:
        if not isinstance(held := self._held(offset), Chunk):
            raise InputError(f"{self} holds {'a sum' if held else 'nothing'}, which has no origin.")
        return held


def chunk(rank: int, buffer: Any, index: int, size: int = 1) -> Ref:
    """Refer to slots of `Buffer.input`, `Buffer.output`, or a scratch buffer of any other name."""
    return _open_program()._refer(rank, buffer, index, size)


def Check() -> bool:
    """Return whether the program is right so far, and if not say why on standard error."""
    return _open_program().check()


def XML() -> None:
    """Print the program as MSCCL's XML."""
    print(_open_program().generate_xml())


def _open_program() -> MSCCLProgram:
    if (program := _current.get()) is None:
        raise InputError("No program is open. Call this inside `with MSCCLProgram(...):`.")
    return program


def _name_of(buffer: Any) -> str:
    return str(buffer.value) if isinstance(buffer, Buffer) else repr(buffer)


def _line_of_caller() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
