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

    _program: Program
    _verdict: CheckResult

    def __init__(self) -> None:
        raise TypeError("Make a Schedule with load, from_xml, builtin or MSCCLProgram.schedule.")

    @classmethod
    def load(cls, path: str | os.PathLike[str], topology: Topology | None = None) -> "Schedule":
        """Read a file of MSCCL's XML."""
        return cls._of(xml_in.read_file(Path(path)), os.fspath(path), topology)

    @classmethod
    def from_xml(cls, text: str | bytes, topology: Topology | None = None) -> "Schedule":
        return cls._of(xml_in.read_text(text, "XML"), "The XML", topology)

    @classmethod
    def builtin(cls, name: str, ranks: int) -> "Schedule":
        """An all-reduce: ring, tree, pairs, doubling, or dgx1 for a multiple of 8 ranks."""
        return cls._of(make_program(name, ranks), name, None)

    @classmethod
    def _of(cls, program: Program, source: str, topology: Topology | None) -> "Schedule":
        schedule = cls.__new__(cls)
        schedule._program, schedule._verdict = program, check(program, topology)
        if schedule._verdict.problems:
            raise InputError(schedule._verdict.explain(source))
        return schedule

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

    def _verdict_for(self, kind: Kind, ranks: int) -> CheckResult:
        if (kind, ranks) != (self.collective, self.ranks):
            raise InputError(
                f"The schedule {self.name} is for {self.collective} on {self.ranks} ranks, and "
                f"this is {kind} on {ranks}."
            )
        return self._verdict
