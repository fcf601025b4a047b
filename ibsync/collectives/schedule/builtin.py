"""The built-in all-reduces as programs, to be checked, drawn, saved and run like any other."""

from collections.abc import Iterable
from itertools import pairwise

from ibsync.collectives.ir.algorithms import Algorithm
from ibsync.collectives.ir.moves import INPUT, Collective, Slot
from ibsync.collectives.schedule.lower import Transfer, lower
from ibsync.collectives.schedule.program import Program
from ibsync.errors import InputError

NAMES = ("ring", "tree", "pairs", "doubling", "dgx1")

_MAX_RANKS = {"ring": 128, "pairs": 128}  # Their steps grow with its square.
_DGX1_RING = (1, 3, 2, 6, 7, 5, 4, 0)


def make_program(name: str, ranks: int) -> Program:
    """Return the built-in all-reduce of this name for so many ranks."""
    if name not in NAMES:
        raise InputError(f"There is no built-in schedule {name!r}. There are: {', '.join(NAMES)}.")
    if not isinstance(ranks, int) or not 1 <= ranks <= _MAX_RANKS.get(name, 1024):
        raise InputError(f"{name} takes 1 to {_MAX_RANKS.get(name, 1024)} ranks, not {ranks!r}.")
    if name == "dgx1":
        if ranks % 8:
            raise InputError(
                f"A DGX-1 has 8 GPUs, so dgx1 needs a multiple of 8 ranks, not {ranks}."
            )
        collective = Collective("all_reduce", ranks, 1, True)
        return Program("allreduce_dgx1", "Simple", collective, lower(_dgx1(ranks // 8)))
    algorithm = Algorithm("all_reduce", name)
    moves = algorithm.moves([range(ranks)])
    transfers = [Transfer(source, target, addend is not None) for source, target, addend in moves]
    return Program(f"allreduce_{name}", "Simple", algorithm.collective(ranks), lower(transfers))


def _dgx1(machines: int) -> list[Transfer]:
    """Return an all-reduce in which each machine sums along its NVLink ring into GPU 0, and back.

    In between, machines swap sums in pairs, at doubling distances: a sum leaves from GPU 0 and
    arrives at the partner's GPU 1. Machines beyond a power of two hand theirs to a partner first.
    """
    swapping = 1 << machines.bit_length() - 1
    transfers = []

    def send(hops: Iterable[tuple[int, int]], *, adds: bool) -> None:
        for sender, receiver in hops:
            transfers.append(Transfer(Slot(sender, INPUT, 0), Slot(receiver, INPUT, 0), adds))

    def pass_sums(pairs: list[tuple[int, int]]) -> None:
        send(((8 * sender, 8 * to + 1) for sender, to in pairs), adds=False)
        send(((8 * to + 1, 8 * to) for _, to in pairs), adds=True)

    rings = [[8 * machine + gpu for gpu in _DGX1_RING] for machine in range(machines)]
    send((hop for ring in rings for hop in pairwise(ring)), adds=True)
    pass_sums([(extra, extra - swapping) for extra in range(swapping, machines)])
    for power in range(swapping.bit_length() - 1):
        pass_sums([(machine, machine ^ 1 << power) for machine in range(swapping)])
    send(((8 * (extra - swapping), 8 * extra) for extra in range(swapping, machines)), adds=False)
    send((hop for ring in rings for hop in pairwise(ring[::-1])), adds=False)
    return transfers
