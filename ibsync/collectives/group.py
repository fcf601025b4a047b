"""`Group`: the ranks that make collective calls together."""

import atexit
import logging
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from ibsync import forks
from ibsync.collectives.calls import Caller, Request, Runnable
from ibsync.collectives.formation import meet
from ibsync.collectives.ir.moves import Kind
from ibsync.collectives.operands import Operand
from ibsync.collectives.transport.connector import Connector
from ibsync.config.launch import LaunchConfig, launch_from_keywords
from ibsync.config.settings import GroupSettings
from ibsync.engine._collective import GroupFailure
from ibsync.errors import ClosedError, ClusterError, IBSyncError, InputError

if TYPE_CHECKING:
    from ibsync.collectives.schedule import Schedule

log = logging.getLogger("ibsync")

Operation = Literal["sum", "mean", "min", "max", "prod", "and", "or", "xor"]
_Data = TypeVar("_Data")

_SPIN_NS = 2_000_000
_CROWDED_SPIN_NS = 20_000  # Where ranks outnumber cores.

_open_groups: set["Group"] = set()


class Group:
    """Collectives on numpy arrays and torch tensors, with the same bits on every rank.

    One rank is the server, and is given `clients`, the number of others to wait for; they are
    given `server`, its host. All are given the same `port`. With none of these, the ranks are those
    of the launcher (torchrun, mpirun or srun), or else this one is alone. An option that is left
    out is read from its IBSYNC_* variable.

    Every rank must make the same calls in the same order. If they do not, or if a rank dies, calls
    raise `ClusterError` within seconds, what they were writing is undefined, and the group is of
    no further use. After an `InputError` nothing has been sent, and the group goes on.
    """

    def __init__(
        self,
        *,
        clients: int | None = None,
        server: str | None = None,
        port: int | None = None,
        transport: Literal["auto", "verbs", "tcp"] | None = None,
        shm: Literal["on", "off"] | None = None,
        adapter: str | None = None,
        gid_index: int | None = None,
        sl: int | None = None,
        pkey: int | None = None,
        interface: str | None = None,
        join_timeout: float | None = None,
        peer_timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> None:
        settings = GroupSettings.read(locals())
        self._form(*meet(launch_from_keywords(clients, server, port), settings, {}))

    @classmethod
    def _from_connector(
        cls, connector: Connector, rank: int, addresses: Sequence[bytes]
    ) -> "Group":
        """Returns once all ranks are connected. The group owns the seat, also if this fails."""
        group = cls.__new__(cls)
        group._form(connector, rank, addresses)
        return group

    @classmethod
    def _from_launch(
        cls, launch: LaunchConfig, settings: GroupSettings, description: Mapping[str, str]
    ) -> "Group":
        return cls._from_connector(*meet(launch, settings, description))

    def _form(self, connector: Connector, rank: int, addresses: Sequence[bytes]) -> None:
        self._connector = connector
        self._rank, self._size = rank, len(addresses)
        self._lock = threading.Lock()
        self._closed = ""
        try:
            connector.take(rank, addresses)
        except BaseException:
            connector.close()
            raise
        _open_groups.add(self)
        forks.disown_in_child(self, Group._disown)
        kernels = [each.machine.split()[0] for each in connector.peer_table.addresses]
        crowded = kernels.count(kernels[rank]) > (os.cpu_count() or 1)
        self._spin_ns = _CROWDED_SPIN_NS if crowded else _SPIN_NS
        self._set_urgent(True)
        try:
            self._caller: Caller = self._guarded(Caller, connector)
            self.barrier()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            self._abort(f"raised {kind.__name__}")
        self.close()

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def transport(self) -> str:
        """What the data travels by, in words."""
        return self._connector.peer_table.describe()

    def all_reduce(
        self,
        data: _Data,
        op: Operation = "sum",
        *,
        out: _Data | None = None,
        schedule: "Schedule | None" = None,
    ) -> _Data:
        """Combine all ranks' `data`, element by element, into `out`, or else into `data`."""
        source = Operand(data, read=True, written=out is None or out is data)
        target = source if out is None or out is data else self._result(source, out, 1, 1)
        self._call("all_reduce", op, source, target, source.flat.size, 0, schedule)
        return data if out is None else out

    def reduce_scatter(
        self,
        data: _Data,
        op: Operation = "sum",
        *,
        out: _Data | None = None,
        schedule: "Schedule | None" = None,
    ) -> _Data:
        """Combine as `all_reduce` does, but return only part `rank` of `size` equal parts."""
        source = self._divisible(data)
        if out is None:
            first, *rest = source.data.shape or (1,)
            whole_rows = first % self._size == 0
            shape = (
                (first // self._size, *rest) if whole_rows else (source.flat.size // self._size,)
            )
            out = source.make_like(shape)
        target = self._result(source, out, 1, self._size)
        self._call("reduce_scatter", op, source, target, target.flat.size, 0, schedule)
        return out

    def all_gather(
        self, data: _Data, *, out: _Data | None = None, schedule: "Schedule | None" = None
    ) -> _Data:
        """Return all ranks' `data`, stacked along a new first axis unless `out` has its shape."""
        source = Operand(data, read=True, written=False)
        out = source.make_like((self._size, *source.data.shape)) if out is None else out
        target = self._result(source, out, self._size, 1)
        self._call("all_gather", None, source, target, source.flat.size, 0, schedule)
        return out

    def all_to_all(
        self, data: _Data, *, out: _Data | None = None, schedule: "Schedule | None" = None
    ) -> _Data:
        """Send part r of `size` equal parts to rank r, and return those sent here, by rank."""
        source = self._divisible(data)
        out = source.make_like(source.data.shape) if out is None else out
        target = self._result(source, out, 1, 1)
        self._call("all_to_all", None, source, target, source.flat.size // self._size, 0, schedule)
        return out

    def custom(
        self, data: _Data, op: Operation = "sum", *, out: _Data | None = None, schedule: "Schedule"
    ) -> _Data:
        """Run a `Collective` of your own, with `data` as its input buffer and `out` as its output.

        Chunks of `out` that it does not write stay as they are, or are zeros if it is made here.
        """
        inputs, outputs = _unwrap(schedule, "custom", self._size).collective.custom_blocks
        if op == "mean":
            raise InputError("A custom collective has no mean. Use sum, and divide.")
        source = Operand(data, read=True, written=False)
        count, rest = divmod(source.flat.size, inputs)
        if rest:
            raise InputError(
                f"{source.flat.size} elements cannot be cut into the {inputs} input chunks of "
                f"{schedule.name}. Pad them to a multiple of {inputs}."
            )
        if out is None:
            made = source.make_like(source.data.shape if inputs == outputs else (count * outputs,))
            made[...] = 0
            out = made
        target = self._result(source, out, outputs, inputs, read=True)
        self._call("custom", op, source, target, count, 0, schedule)
        return out

    def broadcast(self, data: _Data, root: int = 0) -> _Data:
        """Fill `data` with that of rank `root`."""
        root = self._checked_root(root)
        operand = Operand(data, read=root == self._rank, written=True)
        self._call("broadcast", None, operand, operand, operand.flat.size, root)
        return data

    def barrier(self) -> None:
        """Return once every rank has called this."""
        self._guarded(self._caller.barrier)

    def close(self) -> None:
        """Leave the group, without waiting for the others. A second call does nothing."""
        if self._closed:
            return
        if not self._lock.acquire(blocking=False):
            self._abort("closed the group in the middle of a call")
            self._lock.acquire()
        try:
            self._closed = "This group has been closed. Make a new one."
            _open_groups.discard(self)
            self._connector.native.close()
            self._connector.close()
        finally:
            self._lock.release()

    def _abort(self, what: str) -> None:
        """Fail every rank's calls, also one under way here. `what` follows this rank's name."""
        if not self._closed:
            self._connector.native.abort(f"{self._connector.peer_table.names[self._rank]} {what}")

    def _disown(self) -> None:
        self._lock = threading.Lock()
        self._closed = "A group cannot be used after a fork. Use it in its own process."

    def _meet(self, purpose: str) -> None:
        """A barrier that goes by this name in the error, if ranks disagree."""
        self._guarded(self._caller.meet, purpose)

    def _is_sound(self) -> bool:
        if self._closed:
            return False
        try:
            self._connector.native.check()
        except GroupFailure:
            return False
        return True

    def _set_urgent(self, urgent: bool) -> None:
        """A call that overlaps computation sleeps at once, and leaves the core to that."""
        self._connector.native.set_spin(self._spin_ns if urgent else 0)

    def _checked_root(self, root: object) -> int:
        if not isinstance(root, int | np.integer) or not 0 <= root < self._size:
            raise InputError(f"The root is {root!r}; it must be a rank, 0 to {self._size - 1}.")
        return operator.index(root)

    def _divisible(self, data: object) -> Operand:
        source = Operand(data, read=True, written=False)
        if source.flat.size % self._size:
            raise InputError(
                f"{source.flat.size} elements cannot be cut into equal parts for {self._size} "
                f"ranks. Pad them to a multiple of {self._size}."
            )
        return source

    def _result(
        self, source: Operand, out: object, times: int, parts: int, read: bool = False
    ) -> Operand:
        target = Operand(out, read=read, written=True)
        count = source.flat.size * times // parts
        if target.type != source.type or target.flat.size != count:
            raise InputError(
                f"The result is {count} elements of {source.type}, but out= has "
                f"{target.flat.size} of {target.type}."
            )
        return target

    def _call(
        self,
        kind: Kind,
        operation: str | None,
        source: Operand,
        target: Operand,
        block_count: int,
        root: int,
        schedule: "Schedule | None" = None,
    ) -> None:
        given, result = source.flat, target.flat
        aliased = source is target
        checked = None if schedule is None else _unwrap(schedule, kind, self._size)
        if aliased and checked and not checked.collective.inplace:
            aliased = False
        overlapping = not aliased and np.may_share_memory(given, result)
        if overlapping and (schedule is not None or not self._is_own_part(kind, given, result)):
            given = given.copy()
        request = Request(
            kind, operation, source.type, given.itemsize, block_count, root, checked, aliased
        )
        self._guarded(self._caller.run, request, given, result)
        target.store()

    def _is_own_part(self, kind: Kind, given: Any, result: Any) -> bool:
        """Whether the smaller buffer is this rank's part of the larger, which is safe as it is."""
        part, whole = (given, result) if kind == "all_gather" else (result, given)
        offset_bytes = part.ctypes.data - whole.ctypes.data
        return kind in ("all_gather", "reduce_scatter") and offset_bytes == self._rank * part.nbytes

    def _guarded(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self._lock:
            if self._closed:
                raise ClosedError(self._closed)
            try:
                return function(*arguments)
            except GroupFailure as failure:
                self._connector.native.abort(str(failure))
                raise ClusterError(f"The group has failed: {failure}.") from None
            except InputError:
                raise
            except BaseException as error:
                known = isinstance(error, IBSyncError)
                self._abort(f"says: {str(error).rstrip('.')}" if known else "was interrupted")
                raise


def _unwrap(schedule: object, kind: Kind, ranks: int) -> Runnable:
    from ibsync.collectives.schedule import Schedule

    if not isinstance(schedule, Schedule):
        raise InputError("schedule= takes a Schedule. Read a file with Schedule.load(path).")
    return schedule._verdict_for(kind, ranks)


@atexit.register
def _close_open_groups() -> None:
    for group in list(_open_groups):
        group.close()
