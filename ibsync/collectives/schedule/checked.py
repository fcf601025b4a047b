"""`Schedule`: a program that the checker has passed."""

import os
from pathlib import Path

from ibsync.collectives.ir.moves import Kind
from ibsync.collectives.schedule import xml_in, xml_out
from ibsync.collectives.schedule.builtin import make_program
from ibsync.collectives.schedule.checker import CheckResult, check
from ibsync.collectives.schedule.program import Program
from ibsync.collectives.topologies import Topology
from ibsync.errors import InputError


class Schedule:
    """An algorithm for one collective on one number of ranks, for a `Group` call's `schedule=`.

    Each way to make one raises `InputError` unless it is right, and says where it is wrong. With a
    `topology`, each transfer must also have a link.
    """

    def __init__(self, *, _checked: tuple[Program, CheckResult] | None = None) -> None:
        if _checked is None:
            raise TypeError(
                "Make a Schedule with load, from_xml, builtin or MSCCLProgram.schedule."
            )
        self._program, self._result = _checked

    @classmethod
    def load(cls, path: str | os.PathLike[str], topology: Topology | None = None) -> "Schedule":
        """Read a file of MSCCL's XML."""
        return make_schedule(xml_in.read_file(Path(path)), os.fspath(path), topology)

    @classmethod
    def from_xml(cls, text: str | bytes, topology: Topology | None = None) -> "Schedule":
        return make_schedule(xml_in.read_text(text, "XML"), "The XML", topology)

    @classmethod
    def builtin(cls, name: str, ranks: int) -> "Schedule":
        """An all-reduce: ring, tree, pairs, doubling, or dgx1 for a multiple of 8 ranks."""
        return make_schedule(make_program(name, ranks), name, None)

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def collective(self) -> str:
        """The name of the `Group` method that it is for."""
        return self._program.collective.kind

    @property
    def ranks(self) -> int:
        return self._program.collective.ranks

    def to_xml(self) -> str:
        return xml_out.write_text(self._program)

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}: {self.collective} on {self.ranks} ranks>"


def make_schedule(program: Program, source: str, topology: Topology | None) -> Schedule:
    """Check a program. If it is wrong, raise an `InputError` that names its `source`."""
    result = check(program, topology)
    if result.problems:
        raise InputError(result.explain(source))
    return Schedule(_checked=(program, result))


def checked_for(schedule: object, kind: Kind, ranks: int) -> CheckResult:
    """Return a schedule's checked moves, or raise `InputError` if it does not fit this call."""
    if not isinstance(schedule, Schedule):
        raise InputError("schedule= takes a Schedule. Read a file with Schedule.load(path).")
    if (kind, ranks) != (schedule.collective, schedule.ranks):
        raise InputError(
            f"The schedule {schedule.name} is for {schedule.collective} on {schedule.ranks} ranks, "
            f"and this is {kind} on {ranks}."
        )
    return schedule._result
