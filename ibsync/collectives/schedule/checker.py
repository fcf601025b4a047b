"""Checks that a program computes its collective, with no deadlock, race or missing link."""

import dataclasses
import functools
import hashlib
from dataclasses import dataclass

from ibsync.collectives.ir.hazards import rounds
from ibsync.collectives.ir.moves import Collective, Move
from ibsync.collectives.schedule.outcome import find_outcome
from ibsync.collectives.schedule.program import EFFECTS, Program
from ibsync.collectives.schedule.trace import trace
from ibsync.collectives.topologies import Topology
from ibsync.errors import InputError

_MAX_PROBLEMS_SHOWN = 10


@dataclass(eq=False)
class CheckResult:
    """A program's moves, and what is wrong with it."""

    collective: Collective
    moves: list[Move]  # By round, so that what can run side by side is not queued behind the rest.
    rounds: list[int]  # Of each move.
    problems: list[str]
    wrong_slots: int
    notes: list[str]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.collective, self.moves)).encode()).hexdigest()

    def explain(self, name: str, limit: int | None = _MAX_PROBLEMS_SHOWN) -> str:
        """Return the problems as a message of several lines."""
        slots = self.collective.ranks * self.collective.output_chunks
        wrong = f": {self.wrong_slots} of its {slots} slots end up wrong" * bool(self.wrong_slots)
        shown = self.problems[:limit]
        if left := len(self.problems) - len(shown):
            shown.append(f"There are {left} more problems.")
        kind = self.collective.kind.replace("custom", "custom collective")
        return "\n  ".join([f"{name} is not a right {kind}{wrong}.", *shown])


def check(program: Program, topology: Topology | None = None) -> CheckResult:
    """Check a program, and with a topology also that each transfer has a link."""
    result = _check_as(program, program.collective)
    if program.also_out_of_place and not result.problems:
        other = _check_as(program, dataclasses.replace(program.collective, inplace=False))
        result.problems += [f"With outofplace=1: {each}" for each in other.problems]
    if topology:
        result.problems[:0] = _missing_links(program, topology)
    steps = {(block.rank, block.id): block.steps for block in program.blocks}
    for block in program.blocks:
        for index, step in enumerate(block.steps):
            if step.after and not steps[block.rank, step.after[0]][step.after[1]].awaited:
                result.notes.append(
                    f"{block.locate(index)} waits for a step with hasdep=0. That runs here, but "
                    "MSCCL needs hasdep=1."
                )
                return result
    return result


def _check_as(program: Program, collective: Collective) -> CheckResult:
    traced = trace(program, collective)
    found = rounds(((source, addend), (target,)) for source, target, addend in traced.moves)
    order = sorted(range(len(found)), key=found.__getitem__)
    moves = [traced.moves[index] for index in order]
    result = CheckResult(collective, moves, sorted(found), traced.problems, 0, [])
    if traced.finished:
        origins = traced.origins
        outcome = find_outcome(
            traced.moves, collective, lambda n: origins[n][0].locate(origins[n][1])
        )
        result.problems[:0] = outcome.problems
        result.wrong_slots = outcome.wrong_slots
        if not outcome.same_bits:
            result.notes.append(
                "Ranks add in different orders, so their floating-point results may differ in the "
                "last bits."
            )
    return result


def _missing_links(program: Program, topology: Topology) -> list[str]:
    if topology.num_nodes() != program.collective.ranks:
        raise InputError(
            f"The schedule is for {program.collective.ranks} ranks, but the topology "
            f"{topology.name} has {topology.num_nodes()}."
        )
    return [
        f"{block.locate(index)} sends to rank {block.send}, but {topology.name} has no link from "
        f"{block.rank} to {block.send}."
        for block in program.blocks
        for index, step in enumerate(block.steps)
        if EFFECTS[step.type].sends and not topology.link(block.rank, block.send)
    ]
