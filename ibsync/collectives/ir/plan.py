"""Takes one rank's part out of a list of moves, for the native engine."""

from collections.abc import Iterable
from dataclasses import dataclass

from ibsync.collectives.ir.hazards import Hazards
from ibsync.collectives.ir.moves import INPUT, OUTPUT, Collective, Move, Slot
from ibsync.engine import _collective

_INPUT, _OUTPUT, _SCRATCH = range(3)  # As in engine/collective/plan.h.

_Place = tuple[int, int]


@dataclass(frozen=True)
class Plan:
    """One rank's steps for the engine, and the peers that they need links to."""

    native: _collective.Plan
    peers: frozenset[int]


def make_plan(
    moves: Iterable[Move], collective: Collective, rank: int, ring: tuple[int, int], aliased: bool
) -> Plan:
    """Return one rank's plan.

    `ring` is the next rank and the previous one. `aliased` makes the output the input too.
    Whether the moves are in place does not matter: the caller's input is never written, since a
    slot is read from there only until its first write, which goes to the output or to scratch.
    """
    steps: list[tuple[int, _Place | None, _Place | None, _Place | None, list[int]]] = []
    hazards: Hazards[int] = Hazards()

    def add(peer: int, source: _Place | None, target: _Place | None, addend: _Place | None) -> None:
        after = hazards.add(len(steps), (source, addend), (target,))
        steps.append((peer, source, target, addend, list(after)))

    where = {
        collective.canonical(Slot(rank, INPUT, chunk)): (_OUTPUT if aliased else _INPUT, chunk)
        for chunk in range(collective.input_chunks)
    }
    results = {
        collective.canonical(Slot(rank, OUTPUT, chunk)): (_OUTPUT, chunk)
        for chunk in range(collective.output_chunks)
    }
    if collective.kind == "custom":  # It may read what its output holds, or leave that there.
        where = results | where
    scratch: dict[Slot, _Place] = {}
    for source, target, addend in moves:
        if target.rank == rank:
            first = where[source] if source.rank == rank else None
            second = where[addend] if addend else None
            home = results.get(target) or scratch.setdefault(target, (_SCRATCH, len(scratch)))
            where[target] = home
            add(-1 if first else source.rank, first, home, second)
        elif source.rank == rank:
            add(target.rank, where[source], None, None)
    for slot, home in results.items():
        if where[slot] != home:
            add(-1, where[slot], home, None)
    peers = {step[0] for step in steps} | set(ring)
    return Plan(_collective.Plan(steps, *ring), frozenset(peers - {-1}))
