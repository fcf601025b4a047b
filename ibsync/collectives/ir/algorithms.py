"""The built-in algorithms, as moves in place, and the choice among them.

Most are built from a way to spread data. Run backwards, with each copy turned into a sum, a
broadcast is a reduction and an all-gather is a reduce-scatter.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ibsync.collectives.ir.moves import INPUT, OUTPUT, SCRATCH, Collective, Kind, Move, Slot

Machines = Sequence[Sequence[int]]  # The ranks of each.
_Copy = tuple[int, int, int]  # From a rank, to a rank, this chunk.

_SMALL_BYTES = 16 << 10  # Up to here, the number of hops matters more than the bytes sent.
_SMALL_PAIR_BYTES = 64 << 10  # Two ranks send no more bytes by swapping all than by halves.
_RING_CHUNK_BYTES = 64 << 10  # From here, a ring's many hops are worth its even load.
_MAX_ALL_PAIRS = 16


@dataclass(frozen=True)
class Algorithm:
    """A built-in algorithm for one kind of collective."""

    kind: Kind
    name: str
    root: int = 0

    def collective(self, ranks: int) -> Collective:
        chunks = 1
        if self.kind == "all_reduce":
            chunks = {"doubling": 1, "tree": 2}.get(self.name, ranks)
        return Collective(self.kind, ranks, chunks, inplace=self.kind != "all_to_all")

    def moves(self, machines: Machines) -> Iterator[Move]:
        order = [rank for machine in machines for rank in machine]
        if self.kind == "all_to_all":
            yield from _all_to_all(order)
        elif self.kind == "broadcast":
            spread = _chain if self.name == "chain" else _two_level_fan
            yield from _copies(spread(_led_by(self.root, machines)), INPUT)
        elif self.name == "doubling":
            yield from _doubling(machines)
        else:
            copies = list(
                _double_tree(machines) if self.name == "tree" else _GATHERS[self.name](order)
            )
            if self.kind != "all_gather":
                yield from _sums(copies)
            if self.kind != "reduce_scatter":
                yield from _copies(copies, OUTPUT if self.kind == "all_gather" else INPUT)


def choose(kind: Kind, block_bytes: int, machines: Machines, root: int = 0) -> Algorithm:
    """Return the built-in algorithm for a collective of this size on these machines."""
    ranks = sum(map(len, machines))
    close = ranks <= 2 or (len(machines) == 1 and ranks <= _MAX_ALL_PAIRS)
    if kind == "broadcast":
        name = "fan" if block_bytes < _RING_CHUNK_BYTES * ranks else "chain"
    elif kind == "all_reduce" and block_bytes <= (_SMALL_BYTES if ranks > 2 else _SMALL_PAIR_BYTES):
        name = "doubling"
    elif close or kind == "all_to_all":
        name = "pairs"
    elif kind == "all_reduce":
        name = "tree" if ranks > 3 and block_bytes < _RING_CHUNK_BYTES * ranks else "ring"
    else:
        name = "bruck" if block_bytes <= _SMALL_BYTES else "ring"
    return Algorithm(kind, name, root)


def _copies(copies: Iterable[_Copy], buffer: str) -> Iterator[Move]:
    for sender, receiver, chunk in copies:
        yield Move(Slot(sender, buffer, chunk), Slot(receiver, buffer, chunk))


def _sums(copies: Sequence[_Copy]) -> Iterator[Move]:
    for receiver, sender, chunk in reversed(copies):
        target = Slot(receiver, INPUT, chunk)
        yield Move(Slot(sender, INPUT, chunk), target, target)


# Ways to give every rank chunk r of each rank r.


def _ring(order: Sequence[int]) -> Iterator[_Copy]:
    """Yield the copies of a ring all-gather.

    The order keeps a machine's ranks together, so a chunk enters each machine once.
    """
    for hop in range(len(order) - 1):
        for place, rank in enumerate(order):
            yield rank, order[(place + 1) % len(order)], order[place - hop]


def _pairs(order: Sequence[int]) -> Iterator[_Copy]:
    for distance in range(1, len(order)):
        for place, rank in enumerate(order):
            yield rank, order[place - distance], rank


def _bruck(order: Sequence[int]) -> Iterator[_Copy]:
    """Yield the copies of Bruck's all-gather, in which what a rank holds doubles with each hop."""
    count = len(order)
    for held in _powers_of_two_below(count):
        for extra in range(min(held, count - held)):
            for place, rank in enumerate(order):
                yield rank, order[place - held], order[(place + extra) % count]


_GATHERS = {"ring": _ring, "pairs": _pairs, "bruck": _bruck}


# Ways to give every rank a chunk of the first rank.


def _chain(machines: Machines) -> Iterator[_Copy]:
    for sender, receiver in pairwise(rank for machine in machines for rank in machine):
        yield sender, receiver, 0


def _fan(ranks: Sequence[int]) -> Iterator[_Copy]:
    for reached in _powers_of_two_below(len(ranks)):
        for sender, receiver in zip(ranks[:reached], ranks[reached:], strict=False):
            yield sender, receiver, 0


def _two_level_fan(machines: Machines) -> Iterator[_Copy]:
    yield from _fan([machine[0] for machine in machines])
    for machine in machines:
        yield from _fan(machine)


def _double_tree(machines: Machines) -> Iterator[_Copy]:
    """A binary tree of machines for each half of the data. One's leaves are the other's forks."""
    if len(machines) == 1:
        machines = [[rank] for rank in machines[0]]
    for chunk, nodes in enumerate([machines, [machine[::-1] for machine in machines[::-1]]]):
        for place in range(1, len(nodes)):
            yield nodes[(place - 1) // 2][0], nodes[place][0], chunk
        for node in nodes:
            yield from ((sender, receiver, chunk) for sender, receiver, _ in _fan(node))


def _doubling(machines: Machines) -> Iterator[Move]:
    """Ranks swap and add all their data with partners twice as far away each time.

    One rank swaps for each machine, and only a power of two of those. The rest hand their data to
    one that does, and get the result back.
    """
    if len(machines) == 1:
        machines = [[rank] for rank in machines[0]]
    leaders = [machine[0] for machine in machines]
    count = 1 << len(leaders).bit_length() - 1
    rest = [(leaders[place], rank, 0) for place, rank in enumerate(leaders[count:])]
    rest += [copy for machine in machines for copy in _fan(machine)]
    yield from _sums(rest)
    for distance in _powers_of_two_below(count):
        for place, rank in enumerate(leaders[:count]):
            yield Move(Slot(leaders[place ^ distance], INPUT, 0), Slot(rank, SCRATCH, distance))
        for rank in leaders[:count]:
            yield Move(Slot(rank, SCRATCH, distance), Slot(rank, INPUT, 0), Slot(rank, INPUT, 0))
    yield from _copies(rest, INPUT)


def _all_to_all(order: Sequence[int]) -> Iterator[Move]:
    for sender, receiver, _ in [*_pairs(order), *((rank, rank, 0) for rank in order)]:
        yield Move(Slot(sender, INPUT, receiver), Slot(receiver, OUTPUT, sender))


def _led_by(root: int, machines: Machines) -> Machines:
    rooted = [sorted(machine, key=lambda rank: rank != root) for machine in machines]
    return sorted(rooted, key=lambda machine: machine[0] != root)


def _powers_of_two_below(limit: int) -> list[int]:
    return [1 << power for power in range((limit - 1).bit_length())]
