"""Writes MSCCL's XML."""

from collections import Counter
from xml.etree import ElementTree

from ibsync.collectives.ir.moves import INPUT, OUTPUT, SCRATCH
from ibsync.collectives.schedule.program import EFFECTS, Block, Program
from ibsync.collectives.schedule.xml_in import KINDS


def write_text(program: Program) -> str:
    """Return the program as XML."""
    collective = program.collective
    algo = _element(
        None,
        "algo",
        name=program.name,
        proto=program.protocol,
        nchannels=1 + max((block.channel for block in program.blocks), default=0),
        nchunksperloop=max(collective.input_chunks, collective.output_chunks),
        ngpus=collective.ranks,
        coll=next((name for name, kind in KINDS.items() if kind == collective.kind), "custom"),
        inplace=int(collective.inplace),
        outofplace=int(program.also_out_of_place or not collective.inplace),
        **program.limits,
    )
    by_rank: list[list[Block]] = [[] for _ in range(collective.ranks)]
    for block in program.blocks:
        by_rank[block.rank].append(block)
    for rank, blocks in enumerate(by_rank):
        used = _chunks_used(blocks)
        counts = {f"{buffer}_chunks": used[buffer] for buffer in (INPUT, OUTPUT, SCRATCH)}
        gpu = _element(algo, "gpu", id=rank, **counts)
        for block in blocks:
            _write_block(gpu, block)
    ElementTree.indent(algo)
    return ElementTree.tostring(algo, encoding="unicode").replace(" />", "/>")


def _write_block(gpu: ElementTree.Element, block: Block) -> None:
    tb = _element(gpu, "tb", id=block.id, send=block.send, recv=block.receive, chan=block.channel)
    for index, step in enumerate(block.steps):
        other, other_step = step.after or (-1, -1)
        _element(
            tb,
            "step",
            s=index,
            type=step.type,
            srcbuf=step.source[0],
            srcoff=step.source[1],
            dstbuf=step.target[0],
            dstoff=step.target[1],
            cnt=step.count,
            depid=other,
            deps=other_step,
            hasdep=int(step.awaited),
        )


def _chunks_used(blocks: list[Block]) -> Counter[str]:
    used: Counter[str] = Counter()
    for step in (step for block in blocks for step in block.steps):
        effect = EFFECTS[step.type]
        for (buffer, start), local in ((step.source, effect.reads), (step.target, effect.writes)):
            used[buffer] = max(used[buffer], start + step.count if local else 0)
    return used


def _element(
    parent: ElementTree.Element | None, tag: str, /, **values: object
) -> ElementTree.Element:
    element = ElementTree.Element(tag, {name: str(value) for name, value in values.items()})
    if parent is not None:
        parent.append(element)
    return element
