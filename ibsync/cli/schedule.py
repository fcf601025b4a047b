"""Check, draw and write the schedules of collectives.

A schedule is a file of MSCCL's XML, or a built-in all-reduce as NAME:RANKS, where NAME is ring,
tree, pairs, doubling or dgx1.

examples:
  ibsync schedule check mine.xml --topology dgx1
  ibsync schedule show ring:4
  ibsync schedule xml dgx1:24 > three_machines.xml
"""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ibsync.errors import InputError
from ibsync.text import printable, printable_errors, say

if TYPE_CHECKING:
    from ibsync.collectives.schedule.checker import CheckResult
    from ibsync.collectives.schedule.program import Program
    from ibsync.collectives.topologies import Topology

_TOPOLOGIES = ("dgx1", "ring", "line", "star", "fully_connected")
_ACTIONS = {
    "check": "exit with 0 if it is right, and else say where it is wrong",
    "show": "draw its transfers, round by round",
    "xml": "check it, and print it as MSCCL's XML",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, summary in _ACTIONS.items():
        add = actions.add_parser(name, help=summary, description=summary).add_argument
        add("schedule", metavar="FILE.xml|NAME:RANKS")
        add(
            "--topology",
            choices=_TOPOLOGIES,
            help="require a link for each transfer; dgx1 is a machine for each 8 ranks",
        )
        add("--all", action="store_true", help="list every problem, not only the first ten")


def run(arguments: argparse.Namespace) -> int:
    from ibsync.collectives.schedule import drawing, xml_out
    from ibsync.collectives.schedule.checker import check

    program = read_program(arguments.schedule)
    result = check(program, _topology(arguments.topology, program.collective.ranks))
    summary = _summary(program, result)
    if arguments.action == "show":
        for line in summary, "", *drawing.draw(result), "", drawing.LEGEND:
            say(line)
    if result.problems:
        everything = [None] if arguments.all else []
        raise InputError(result.explain(printable(arguments.schedule), *everything))
    if arguments.action == "xml":  # XML's own escapes keep a name from commanding a terminal.
        print(xml_out.write_text(program).encode("ascii", "xmlcharrefreplace").decode())
    elif arguments.action == "check":
        for line in f"{arguments.schedule} is right.", summary, *result.notes:
            say(line)
    return 0


def read_program(word: str, ranks: int | None = None) -> "Program":
    """Read a file or make a built-in schedule. `ranks` serves a name that gives none."""
    from ibsync.collectives.schedule import builtin, xml_in

    named = re.fullmatch(rf"({'|'.join(builtin.NAMES)})(?::([0-9]{{1,9}}))?", word)
    if not named or Path(word).is_file():
        with printable_errors():
            return xml_in.read_file(Path(word))
    if not (named[2] or ranks):
        raise InputError(f"Give the number of ranks too, as in {word}:16.")
    return builtin.make_program(named[1], int(named[2] or ranks or 0))


def _topology(name: str | None, ranks: int) -> "Topology | None":
    from ibsync.collectives import topologies

    if name == "dgx1":
        machines = max(1, ranks // 8)
        return topologies.distributed_fully_connected(topologies.dgx1(), machines, 1)
    return getattr(topologies, name)(ranks) if name else None


def _summary(program: "Program", result: "CheckResult") -> str:
    collective = program.collective
    chunks = max(collective.input_chunks, collective.output_chunks)
    transfers = sum(move.source.rank != move.target.rank for move in result.moves)
    return (
        f"{program.name}: {collective.kind} {'in' if collective.inplace else 'out of'} place; "
        f"ranks {collective.ranks}, chunks {chunks}, transfers {transfers}, "
        f"rounds {1 + max(result.rounds, default=-1)}."
    )
