"""The built-in all-reduces as programs, to be checked, drawn, saved and run like any other."""

from itertools import pairwise

from ibsync.collectives.ir.algorithms import Algorithm
from ibsync.collectives.language import AllReduce, Buffer, MSCCLProgram, chunk
from ibsync.collectives.schedule.lower import Transfer, lower
from ibsync.collectives.schedule.program import Program
from ibsync.collectives.topologies import dgx1, distributed_fully_connected
from ibsync.errors import InputError

NAMES = ("ring", "tree", "pairs", "doubling", "dgx1")

_MAX_RANKS = {"ring": 128, "pairs": 128}  # Their steps grow with its square.
_DGX1_RING = (1, 3, 2, 6, 7, 5, 4, 0)


def make_program(name: str, ranks: int) -> Program:
    if name not in NAMES:
        raise InputError(f"There is no built-in schedule {name!r}. There are: {', '.join(NAMES)}.")
    if not isinstance(ranks, int) or not 1 <= ranks <= _MAX_RANKS.get(name, 1024):
        raise InputError(f"{name} takes 1 to {_MAX_RANKS.get(name, 1024)} ranks, not {ranks!r}.")
    if name == "dgx1":
        if ranks % 8:
            raise InputError(
                f"A DGX-1 has 8 GPUs, so dgx1 needs a multiple of 8 ranks, not {ranks}."
            )
        return _dgx1(ranks // 8)._lower()
    algorithm = Algorithm("all_reduce", name)
    moves = algorithm.moves([range(ranks)])
    transfers = [Transfer(source, target, addend is not None) for source, target, addend in moves]
    return Program(f"allreduce_{name}", "Simple", algorithm.collective(ranks), lower(transfers))


def _dgx1(machines: int) -> MSCCLProgram:
    """Each machine sums along its NVLink ring into GPU 0, and later spreads the total back.

    In between, machines swap sums in pairs, at doubling distances: a sum leaves from GPU 0 and
    arrives at the partner's GPU 1. Machines beyond a power of two hand theirs to a partner first.
    """
    topology = distributed_fully_connected(dgx1(), machines, 1)
    swapping = 1 << machines.bit_length() - 1

    def pass_sums(pairs: list[tuple[int, int]]) -> None:
        arrived = [chunk(8 * sender, Buffer.input, 0).copy(8 * to + 1) for sender, to in pairs]
        for each in arrived:
            chunk(each.rank - 1, Buffer.input, 0).reduce(each)

    with MSCCLProgram("allreduce_dgx1", topology, AllReduce(8 * machines, 1, True), 1) as program:
        rings = [[8 * machine + gpu for gpu in _DGX1_RING] for machine in range(machines)]
        for sender, receiver in (hop for ring in rings for hop in pairwise(ring)):
            chunk(receiver, Buffer.input, 0).reduce(chunk(sender, Buffer.input, 0))
        pass_sums([(extra, extra - swapping) for extra in range(swapping, machines)])
        for power in range(swapping.bit_length() - 1):
            pass_sums([(machine, machine ^ 1 << power) for machine in range(swapping)])
        for extra in range(swapping, machines):
            chunk(8 * (extra - swapping), Buffer.input, 0).copy(8 * extra)
        for sender, receiver in (hop for ring in rings for hop in pairwise(ring[::-1])):
            chunk(sender, Buffer.input, 0).copy(receiver)
    return program
