"""Decides which solvers form sync mode's next group, and where it resumes. It does no I/O.

The rules:

- A solver whose group has failed checks in with the leader, with the address of a new connector.
  The leader decides once every solver of the view that was in a group has checked in. So only the
  cluster's membership can leave a solver out.
- Every operation ends in an all-gather, which no solver completes before all have done their work.
  So the solvers' counts of completed operations differ by one at most.
- If any of them has completed an operation, it is committed. The others then have their results,
  and lack only that all-gather's rows, which the formation carries. If none has, all do it again.
- Solvers from outside are taken in only when all members ask for it, in the same operation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

SolverId = tuple[int, int]  # The rank, and the solver's index in it.
# A joiner has no state yet. One that has retired takes no more steps, and waits for the last state.
Role = Literal["member", "joiner", "retired", "finished"]

# How often an operation may fail among the same solvers, before the newcomers or else all give up.
_MAX_FAILURES_WITH_NEWCOMERS = 2
_MAX_FAILURES = 3


@dataclass(kw_only=True)
class CheckIn:
    """What a solver tells the leader when it needs a group."""

    role: Role
    address: str = ""
    completed: int = 0  # Operations.
    rows: list[list[float]] = field(default_factory=list)  # Of the last, each after a solver's id.
    has_result: bool = False  # Of the next one, which only its all-gather kept from completing.
    admits: Role | None = None  # Whom the next one is to take in.
    retired_at: int = 0
    batch_size: int = 0  # 0 if it is not known.
    gpu: int | None = None  # If it can add gradients with its rank's other solvers there.
    members: list[list[int]] = field(default_factory=list)  # Of its last group.
    failures: int = 0  # In a row, among those.
    failure: str = ""


@dataclass(kw_only=True)
class Formation:
    """The leader's answer. With an `error`, members only complete what has been committed."""

    members: list[list[int]] = field(default_factory=list)  # In the order of the group.
    addresses: list[str] = field(default_factory=list)
    gpus: list[int | None] = field(default_factory=list)
    completed: int = 0
    rows: list[list[float]] = field(default_factory=list)
    source: int | None = None  # The member whose state the newcomers take, if there are any.
    has_retired: bool = False  # Whether any solver waits outside for the last state.
    batch_size: int = 0
    error: str = ""
    refused: list[list[int]] = field(default_factory=list)
    refusal: str = ""


def decide(check_ins: Mapping[SolverId, CheckIn], min_ranks: int, departure: str) -> Formation:
    """Return the next formation. `departure` is a sentence on the last rank that has gone."""

    def having(*roles: Role | None) -> list[SolverId]:
        return sorted(solver for solver, each in check_ins.items() if each.role in roles)

    if not (known := having("member", "retired", "finished")):
        cause = f"Every rank that had the job's weights has gone. {departure}"
        return _refuse(Formation(), having("joiner"), f"{cause}Start all ranks again.")
    latest = max((check_ins[solver] for solver in known), key=lambda each: each.completed)
    formation = Formation(completed=latest.completed, rows=latest.rows)
    members = sorted(
        solver
        for solver, each in check_ins.items()
        if each.role == "member" or (each.has_result and each.completed < latest.completed)
    )
    outside = [solver for solver in having("joiner", "retired") if solver not in members]
    if having("finished"):
        formation.members = [list(solver) for solver in members]
        formation.error = "Another rank has finished, and this one has more to do in step with it."
        return _refuse(formation, outside, "The job finished before this rank could take a step.")

    if members:
        asked = {(check_ins[solver].admits, check_ins[solver].completed) for solver in members}
        admits = check_ins[members[0]].admits if len(asked) == 1 else None
        source = members[0]
    else:
        admits = "retired"
        source = max(having("retired"), key=lambda solver: check_ins[solver].retired_at)
    newcomers = [solver for solver in having(admits) if solver in outside]
    failures, failure = _count_failures(check_ins, members + newcomers)
    has_started = bool(members and latest.completed)  # No rank of the first is refused alone.
    if has_started and newcomers and failures >= _MAX_FAILURES_WITH_NEWCOMERS:
        _refuse(formation, newcomers, f"This rank cannot enter the job's group. {failure}")
        newcomers = []
    elif failures >= _MAX_FAILURES:
        formation.error = failure

    members = sorted(members + newcomers)
    retired = [solver for solver in having("retired") if solver not in members]
    if (ranks := len({rank for rank, _ in members + retired})) < min_ranks:
        formation.error = (
            f"Too few ranks are left: {ranks}, and --min-ranks (min_ranks=) is {min_ranks}. "
            f"{departure}Start the job again from its last checkpoint."
        )
    if formation.error:
        _refuse(formation, [each for each in outside if each not in members], formation.error)
    formation.members = [list(solver) for solver in members]
    formation.addresses = [check_ins[solver].address for solver in members]
    formation.gpus = [check_ins[solver].gpu for solver in members]
    formation.source = members.index(source) if newcomers else None
    formation.has_retired = bool(retired)
    sizes = [check_ins[solver].batch_size for solver in members]
    known_size = max(sizes)  # One that has just joined may not know its own yet.
    formation.batch_size = sum(size or known_size for size in sizes)
    return formation


def _refuse(formation: Formation, solvers: list[SolverId], reason: str) -> Formation:
    formation.refused += [list(solver) for solver in solvers]
    formation.refusal = reason
    return formation


def _count_failures(
    check_ins: Mapping[SolverId, CheckIn], solvers: list[SolverId]
) -> tuple[int, str]:
    """Return how often the same solvers have just failed, and why."""
    members = [list(solver) for solver in sorted(solvers)]
    same = [(each.failures, each.failure) for each in check_ins.values() if each.members == members]
    return max(same, key=lambda each: each[0], default=(0, ""))
