"""Reads MSCCL's XML. Anything that is not plainly a schedule is refused, with its line."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from ibsync.collectives.ir.moves import INPUT, OUTPUT, SCRATCH, Collective, Kind
from ibsync.collectives.schedule.program import EFFECTS, Block, Program, Step
from ibsync.config.launch import MAX_RANKS
from ibsync.errors import InputError

MAX_FILE_BYTES = 16 << 20
MAX_CHUNKS = 1 << 20  # In all ranks' buffers; and moved by all steps. It bounds the checker's work.

KINDS: dict[str, Kind] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
_NESTING = ("algo", "gpu", "tb", "step")
_LARGEST = 2**63 - 1


@dataclass
class _Element:
    """An XML element that knows its line, for errors."""

    source: str
    line: int
    tag: str
    attributes: dict[str, str]
    children: list["_Element"] = field(default_factory=list)

    def error(self, text: str) -> InputError:
        return InputError(f"{self.source}:{self.line}: <{self.tag}> {text}")

    def text(self, name: str, default: str | None = None) -> str:
        value = self.attributes.get(name, default)
        if value is None:
            raise self.error(f"has no {name}. Add it.")
        return value.strip()

    def choice(self, name: str, choices: Collection[str]) -> str:
        if (value := self.text(name)).lower() not in choices:
            raise self.error(f"has {name}={value[:40]!r}; it must be one of {', '.join(choices)}.")
        return value.lower()

    def number(self, name: str, lowest: int, highest: int, default: int | None = None) -> int:
        value = self.text(name, None if default is None else str(default))
        if not re.fullmatch(r"[-+]?[0-9]{1,19}", value) or not lowest <= int(value) <= highest:
            raise self.error(
                f"has {name}={value[:40]!r}; it must be a whole number from {lowest} to {highest}."
            )
        return int(value)


def read_file(path: Path) -> Program:
    """Read a program from a file."""
    try:
        with path.open("rb") as file:
            return read_text(file.read(MAX_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def read_text(text: bytes | str, source: str) -> Program:
    """Read a program from XML. Errors call it `source`."""
    if len(text) > MAX_FILE_BYTES:
        raise InputError(
            f"{source} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a schedule. "
            "Write it with fewer chunks or instances."
        )
    algo = _parse(text, source)
    collective = _read_collective(algo)
    gpus: dict[int, list[Block]] = {}
    for gpu in algo.children:
        rank = gpu.number("id", 0, collective.ranks - 1)
        if rank in gpus:
            raise gpu.error(f"{rank} comes twice. Remove one.")
        gpus[rank] = _read_blocks(gpu, rank, collective)
    if missing := sorted(set(range(collective.ranks)) - set(gpus)):
        raise algo.error(f"has ngpus={collective.ranks}, but no <gpu> {missing[0]}. Add it.")
    blocks = [block for rank in sorted(gpus) for block in gpus[rank]]
    if sum(step.count for block in blocks for step in block.steps) > MAX_CHUNKS:
        raise algo.error(f"has steps that move over {MAX_CHUNKS} chunks in all. Use fewer.")
    limits = [name for name in ("minBytes", "maxBytes") if name in algo.attributes]
    return Program(
        algo.text("name", "unnamed"),
        algo.text("proto", "Simple"),
        collective,
        blocks,
        also_out_of_place=collective.inplace and bool(algo.number("outofplace", 0, 1, 0)),
        limits={name: algo.number(name, 0, _LARGEST) for name in limits},
    )


def _parse(text: bytes | str, source: str) -> _Element:
    parser = expat.ParserCreate()
    stack = [_Element(source, 0, "", {})]

    def start(tag: str, attributes: dict[str, str]) -> None:
        element = _Element(source, parser.CurrentLineNumber, tag[:40], attributes)
        if (tag,) != _NESTING[len(stack) - 1 : len(stack)]:
            raise element.error(f"does not belong here. A schedule is {' > '.join(_NESTING)}.")
        stack[-1].children.append(element)
        stack.append(element)

    def refuse_declaration(*_: object) -> None:
        raise InputError(
            f"{source}:{parser.CurrentLineNumber}: a schedule may have no DOCTYPE and no entities. "
            "Remove the declaration."
        )

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: stack.pop()
    parser.StartDoctypeDeclHandler = refuse_declaration
    try:
        parser.Parse(text, True)
    except InputError:
        raise
    except (expat.ExpatError, ValueError, LookupError) as error:
        cause = expat.ErrorString(error.code) if isinstance(error, expat.ExpatError) else error
        raise InputError(
            f"{source}:{parser.ErrorLineNumber}: this is not well-formed XML ({cause}). "
            "Give a whole file, as XML() prints it."
        ) from None
    return stack[0].children[0]


def _read_collective(algo: _Element) -> Collective:
    if algo.text("coll").lower() == "custom":
        raise algo.error(
            "has coll='custom', and so does not say what it is to compute. Check and run the "
            "program that it came from, with program.schedule()."
        )
    kind = KINDS[algo.choice("coll", KINDS)]
    ranks = algo.number("ngpus", 1, MAX_RANKS)
    chunks = algo.number("nchunksperloop", 1, MAX_CHUNKS // ranks)
    blocks = 1 if kind == "all_reduce" else ranks
    if chunks % blocks:
        raise algo.error(f"has nchunksperloop={chunks}, which {ranks} ranks cannot share equally.")
    return Collective(kind, ranks, chunks // blocks, bool(algo.number("inplace", 0, 1)))


def _read_blocks(gpu: _Element, rank: int, collective: Collective) -> list[Block]:
    sizes = {
        INPUT: collective.input_chunks,
        OUTPUT: collective.output_chunks,
        SCRATCH: gpu.number("s_chunks", 0, MAX_CHUNKS),
    }
    for name in ("i_chunks", "o_chunks"):  # They follow use, and so tell nothing.
        gpu.number(name, 0, MAX_CHUNKS, 0)
    lengths: dict[int, int] = {}
    for tb in gpu.children:
        if (number := tb.number("id", 0, MAX_CHUNKS)) in lengths:
            raise tb.error(f"{number} comes twice in this <gpu>. Give each its own id.")
        lengths[number] = len(tb.children)
    blocks = []
    for number, tb in zip(lengths, gpu.children, strict=True):
        peers = [tb.number(name, -1, collective.ranks - 1) for name in ("send", "recv")]
        if rank in peers:
            raise tb.error(f"has its own rank, {rank}, as a peer. Use a cpy step, and -1.")
        block = Block(rank, number, peers[0], peers[1], tb.number("chan", 0, MAX_CHUNKS))
        for index, step in enumerate(tb.children):
            if step.number("s", 0, MAX_CHUNKS) != index:
                raise step.error(f"has s={step.text('s')}, but is step {index} of its <tb>.")
            block.steps.append(_read_step(step, block, sizes, lengths))
        blocks.append(block)
    return blocks


def _read_step(
    step: _Element, block: Block, sizes: dict[str, int], lengths: dict[int, int]
) -> Step:
    kind = step.choice("type", EFFECTS)
    effect = EFFECTS[kind]
    if effect.sends and block.send < 0:
        raise step.error(f"of type {kind} sends, but its <tb> has send=-1. Name the peer.")
    if effect.receives and block.receive < 0:
        raise step.error(f"of type {kind} receives, but its <tb> has recv=-1. Name the peer.")
    count = 0 if kind == "nop" else step.number("cnt", 1, MAX_CHUNKS)

    def place(side: str, used: bool) -> tuple[str, int]:
        buffer = step.choice(f"{side}buf", sizes)
        start = step.number(f"{side}off", 0 if used else -1, MAX_CHUNKS)
        if used and start + count > sizes[buffer]:
            raise step.error(
                f"reaches chunk {start + count - 1} of {side}buf={buffer}, which has "
                f"{sizes[buffer]} chunks on rank {block.rank}."
            )
        return buffer, start

    after = None
    if (other := step.number("depid", -1, MAX_CHUNKS, -1)) >= 0:
        after = other, step.number("deps", 0, MAX_CHUNKS)
        if after[1] >= lengths.get(other, 0):
            raise step.error(f"waits for tb {other} step {after[1]}, which this <gpu> lacks.")
    source, target = place("src", effect.reads), place("dst", effect.writes)
    return Step(kind, source, target, count, after, bool(step.number("hasdep", 0, 1, 0)), step.line)
