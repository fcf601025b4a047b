"""`ElasticGroup`: a solver's end of a group that outlives its members, and takes new ones in."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ibsync.collectives.group import Group, connect_group
from ibsync.collectives.transport.connector import Connector, Place
from ibsync.config.settings import GroupSettings
from ibsync.errors import ChannelError, ClosedError, ClusterError, IBSyncError
from ibsync.sync.allreduce.formation import CheckIn, Formation, Role, SolverId

_T = TypeVar("_T")


class ElasticGroup:
    """Runs operations that take effect on all surviving solvers, or are done again among them.

    All solvers make the same operations in the same order, and `admit` first. An operation's work
    may be called several times, with other members each time, so it must change nothing but its
    result. A `ClusterError` comes from the same operation on all that are left.

    `regroup` takes a check-in to `AllReducePath.regroup`, and returns its answer. What it raises
    passes through. Of a new job's solvers exactly one `has_state`.
    """

    def __init__(
        self,
        place: Place,
        settings: GroupSettings,
        label: str,
        regroup: Callable[[bytes], bytes],
        joiners_waiting: Callable[[], bool],
        *,
        has_state: bool,
        batch_size: int = 0,
        gpu: int | None = None,
    ) -> None:
        # Inside an operation's work these are the same on all solvers. Outside it, two solvers may
        # learn of a death one operation apart.
        self.members: list[SolverId] = []
        self.gpus: list[int | None] = []  # Of the members.
        self.index = 0
        self.current: Group | None = None  # For calls that the next operation's work waits for.
        self.has_retired = False  # Whether any solver waits in `retire`.
        self.transport = ""

        self.joiners_waiting = False  # As the last operation has agreed.
        self.error: BaseException | None = None  # What every further operation raises.
        self.operations = 0  # Those begun, in the whole job.
        self._place, self._settings, self._label = place, settings, label
        self._regroup, self._knows_of_joiners = regroup, joiners_waiting
        self._state = CheckIn(role="member" if has_state else "joiner", batch_size=batch_size)
        self._state.gpu = gpu
        self._connector: Connector | None = None
        self._second_connector: Connector | None = None
        self._source: int | None = None
        self._silent_rank: int | None = None
        self._last: tuple[list[SolverId], list[list[float]]] = [], []

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def peer_timeout_s(self) -> float:
        return self._settings.peer_timeout

    def open_connector(self) -> Connector:
        """Return a connector for a group of some members. `interrupt` aborts the latest."""
        self._second_connector = self._make_connector()
        return self._second_connector

    def run(self, work: Callable[[Group], _T]) -> _T:
        """Return what `work` has returned in the attempt that all solvers completed."""
        result: _T = self._operate(work, ())
        return result

    def exchange(self, values: Sequence[float]) -> dict[SolverId, list[float]]:
        """Return every solver's values. Those of one that has just died may be among them."""
        self._operate(lambda _: None, values)
        return {solver: row[1:] for solver, row in zip(*self._last, strict=True)}

    def admit(self, work: Callable[[Group, int], _T], role: Role = "joiner") -> _T | None:
        """Take in the solvers that wait in this role, or on one of those, wait to be taken in.

        `work` sends them the state, from the rank of the group that it is given. If nobody comes,
        it is not called.
        """
        self._disconnect()
        self._state.admits = role
        result: _T | None = self._operate(
            lambda group: None if self._source is None else work(group, self._source), ()
        )
        return result

    def retire(self, work: Callable[[Group, int], _T]) -> _T | None:
        """Leave the others to go on, and wait until they `admit` the retired at their end.

        If they all die first, the state is that of the solver that retired last.
        """
        self._state.role, self._state.retired_at = "retired", self._state.completed
        return self.admit(work, "retired")

    def set_batch_size(self, batch_size: int) -> None:
        self._state.batch_size = batch_size

    def find_silent_rank(self) -> int | None:
        """Return the rank whose silence has made the group fail, if any. Safe on any thread."""
        members, connector = self.members, self._connector
        index = connector.find_silent() if connector else None
        return self._silent_rank if index is None or index >= len(members) else members[index][0]

    def interrupt(self) -> None:
        """Have the group form anew. Safe on any thread, and in a signal handler."""
        for connector in filter(None, (self._connector, self._second_connector)):
            connector.abort("its members have changed")

    def finish(self) -> None:
        """Close after the last operation, which solvers that have failed in it can then commit."""
        self.close()
        self._state.role, self._state.address = "finished", ""
        self._regroup(self._encode_state())

    def close(self, error: BaseException | None = None) -> None:
        """Leave at once, and raise `error` from then on. A second call does nothing."""
        self.error = self.error or error or ClosedError("This solver has left its group.")
        self._silent_rank = None
        self._disconnect()

    def _make_connector(self) -> Connector:
        return Connector(self._place.host, self._settings, self._label, self._place.gateway)

    def _operate(self, work: Callable[[Group], Any], values: Sequence[float]) -> Any:
        try:
            return self._complete(work, values)
        except BaseException as error:  # No later operation could match the others'.
            stopped = f"{type(error).__name__} has interrupted an exchange with the other ranks."
            self.close(error if isinstance(error, IBSyncError) else ClusterError(stopped))
            raise

    def _complete(self, work: Callable[[Group], Any], values: Sequence[float]) -> Any:
        result, self.operations = None, self._state.completed + 1
        while True:
            if self.error:
                raise self.error
            if (group := self.current) is None:
                if self._form():
                    return result
                continue
            try:
                result = work(group)
            except ClusterError as error:
                self._note_failure(error)
            if rows := self._gather(values):
                self._commit(self.members, rows)
                return result

    def _gather(self, values: Sequence[float]) -> list[list[float]] | None:
        """End an attempt with its all-gather. Return None if the group has failed."""
        if self.current is None:
            return None
        self._state.has_result = True
        try:
            own = np.array([self._knows_of_joiners(), *values], np.float64)
            rows: list[list[float]] = self.current.all_gather(own).tolist()
        except ClusterError as error:
            self._note_failure(error)
            return None
        return rows

    def _commit(self, solvers: list[SolverId], rows: list[list[float]]) -> None:
        state = self._state
        state.role, state.admits, state.has_result, state.failures = "member", None, False, 0
        state.completed = self.operations = state.completed + 1
        self._last = solvers, rows
        self.joiners_waiting = any(row[0] for row in rows)

    def _form(self) -> bool:
        """Try once to get a new group. Return whether the operation turned out to be committed."""
        state = self._state
        self._connector = connector = self._make_connector()
        state.address = connector.address.decode()
        formation = Formation(**json.loads(self._regroup(self._encode_state())))
        if formation.refusal:
            raise ClusterError(formation.refusal)
        if committed := state.has_result and formation.completed > state.completed:
            solvers = [(int(row[0]), int(row[1])) for row in formation.rows]
            self._commit(solvers, [row[2:] for row in formation.rows])
        state.completed, state.has_result = formation.completed, False
        if formation.error:
            self.error = ClusterError(formation.error)
            self._disconnect()
        else:
            self._connect(connector, formation)
        return committed

    def _connect(self, connector: Connector, formation: Formation) -> None:
        state = self._state
        if formation.members != state.members:
            state.members, state.failures = formation.members, 0
        self.members = [(rank, solver) for rank, solver in formation.members]
        self.gpus = formation.gpus
        self.index = formation.addresses.index(state.address)
        self.has_retired, self._source = formation.has_retired, formation.source
        self._silent_rank = None
        try:
            addresses = [each.encode() for each in formation.addresses]
            self.current = connect_group(connector, self.index, addresses)
            self.transport = self.current.transport
        except ClusterError as error:
            self._note_failure(error)
        except ChannelError as error:
            if not state.completed:
                raise
            self._note_failure(error)  # A newcomer that lacks the job's transport is refused.

    def _note_failure(self, error: IBSyncError) -> None:
        self._state.failures += 1
        self._state.failure = str(error)
        self._silent_rank = self.find_silent_rank()
        self._disconnect()

    def _disconnect(self) -> None:
        ours, self.current, self._connector = self.current or self._connector, None, None
        self._second_connector = None
        if ours:
            ours.close()

    def _encode_state(self) -> bytes:
        self._state.rows = [[*solver, *row] for solver, row in zip(*self._last, strict=True)]
        return json.dumps(vars(self._state)).encode()
