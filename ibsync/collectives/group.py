"""`Group`, the public collectives, and the functions by which ibsync forms and controls one."""

import json
import operator
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from ibsync.collectives.communicator import Communicator, exchange_addresses
from ibsync.collectives.executor import CheckedSchedule, Request
from ibsync.collectives.ir.moves import Kind
from ibsync.collectives.operands import Operand
from ibsync.collectives.transport.connector import Connector
from ibsync.config.launch import LaunchConfig, launch_from_keywords
from ibsync.config.settings import GroupSettings
from ibsync.errors import InputError

if TYPE_CHECKING:
    from ibsync.collectives.schedule import Schedule

Operation = Literal["sum", "mean", "min", "max", "prod", "and", "or", "xor"]
_Data = TypeVar("_Data")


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
        traffic_class: int | None = None,
        pkey: int | None = None,
        interface: str | None = None,
        encrypt: Literal["on", "off"] | None = None,
        join_timeout: float | None = None,
        peer_timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> None:
        settings = GroupSettings.read(locals())
        launch = launch_from_keywords(clients, server, port)
        self._attach(Communicator(*exchange_addresses(launch, settings, {})))

    def _attach(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._rank, self._size = communicator.rank, communicator.size

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            self._communicator.abort(f"raised {kind.__name__}")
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
        return self._communicator.peer_table.describe()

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
        root = check_root(self, root)
        operand = Operand(data, read=root == self._rank, written=True)
        self._call("broadcast", None, operand, operand, operand.flat.size, root)
        return data

    def barrier(self) -> None:
        """Return once every rank has called this."""
        self._communicator.barrier()

    def close(self) -> None:
        """Leave the group, without waiting for the others. A second call does nothing."""
        self._communicator.close()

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
        self._communicator.run(request, given, result)
        target.store()

    def _is_own_part(self, kind: Kind, given: Any, result: Any) -> bool:
        """Whether the smaller buffer is this rank's part of the larger, which is safe as it is."""
        part, whole = (given, result) if kind == "all_gather" else (result, given)
        offset_bytes = part.ctypes.data - whole.ctypes.data
        return kind in ("all_gather", "reduce_scatter") and offset_bytes == self._rank * part.nbytes


def connect_group(connector: Connector, rank: int, addresses: Sequence[bytes]) -> Group:
    """Form a group of ranks that have exchanged their connectors' addresses in any way.

    Returns once all are connected. The group owns the connector, also if this fails.
    """
    group = Group.__new__(Group)
    group._attach(Communicator(connector, rank, addresses))
    return group


def launch_group(
    launch: LaunchConfig, settings: GroupSettings, description: Mapping[str, str]
) -> Group:
    """Form a group as `Group()` does, of ranks whose descriptions must be equal."""
    return connect_group(*exchange_addresses(launch, settings, description))


def communicator_of(group: Group) -> Communicator:
    """Return the group's internal interface."""
    return group._communicator


def all_gather_json(group: Group, value: object) -> list[Any]:
    """Return every rank's `value`, which JSON must be able to hold."""
    text = json.dumps(value).encode()
    size_bytes = int(group.all_reduce(np.array([len(text)]), "max")[0])
    rows = group.all_gather(np.frombuffer(text.ljust(size_bytes), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def check_root(group: Group, root: object) -> int:
    """Return `root` as an int, or raise `InputError` if it is no rank of the group."""
    if not isinstance(root, int | np.integer) or not 0 <= root < group.size:
        raise InputError(f"The root is {root!r}; it must be a rank, 0 to {group.size - 1}.")
    return operator.index(root)


def _unwrap(schedule: object, kind: Kind, ranks: int) -> CheckedSchedule:
    from ibsync.collectives.schedule.checked import checked_for

    return checked_for(schedule, kind, ranks)
