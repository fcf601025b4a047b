"""Times a collective at each size, counts wrong values, and prints nccl-tests' table or JSON."""

import dataclasses
import functools
import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from ibsync.collectives.group import Group
from ibsync.collectives.ir.moves import Kind
from ibsync.collectives.schedule import Schedule
from ibsync.collectives.schedule.checked import checked_for
from ibsync.config.launch import LaunchConfig
from ibsync.errors import InputError
from ibsync.text import say

_TYPES = {"half": "float16", "float": "float32", "double": "float64"}
_PERIOD = 4099  # Of the test data. A prime, so that a chunk in the wrong place shows.
_CONTRIBUTORS = 6  # To each element, so that every sum and product is exact in every type.
_REDUCERS: dict[str, Any] = {"prod": np.prod, "max": np.max, "min": np.min}
_PIECE = 256 * _PERIOD

_JSON_VERSION = 1
_LEFT = "{:>11}  {:>12}  {:>8}  {:>6}  {:>6}"
_SIDE = "  {:>8}  {:>6}  {:>6}  {:>6}"


@dataclass(frozen=True)
class Sweep:
    """The collective, and the sizes, types and operations to measure it with."""

    kind: Kind
    sizes: tuple[int, ...]  # In bytes, of the larger buffer.
    types: tuple[str, ...]  # These and the operations have nccl-tests' names.
    operations: tuple[str, ...]
    root: int
    iterations: int
    warm_up: int
    checks: int
    average: int

    @property
    def description(self) -> dict[str, str]:
        fields = {**dataclasses.asdict(self), "sizes": (*self.sizes[:2], self.sizes[-1])}
        return {f"the benchmark's {name}": str(value) for name, value in fields.items()}


@dataclass(frozen=True)
class Result:
    """The time, bandwidths and wrong values of one case, in place or out of place."""

    time_us: float
    algbw: float  # GB/s, as is busbw.
    busbw: float
    wrong: int | None


@dataclass(frozen=True)
class Row:
    """One line of the table: one size, type and operation."""

    size: int
    count: int
    type: str
    redop: str
    root: int
    out_of_place: Result
    in_place: Result

    @property
    def wrong(self) -> int:
        return (self.out_of_place.wrong or 0) + (self.in_place.wrong or 0)


@dataclass(frozen=True)
class Memory:
    """Where the benchmark's buffers are: in host memory or on a GPU."""

    name: str
    device: str = "cpu"

    def make(self, values: NDArray[Any], type_name: str, count: int) -> Any:
        """Return a buffer of `values`, repeated: a numpy array if possible, else a tensor."""
        if self.device == "cpu" and type_name != "bfloat16":
            return np.resize(values.astype(type_name), count)
        import torch

        period = torch.from_numpy(values).to(self.device, getattr(torch, type_name))
        return period.repeat(-(-count // len(values)))[:count]


def choose_memory(launch: LaunchConfig, wants_gpu: bool, sweep: Sweep) -> Memory:
    """Choose this rank's memory, or raise `InputError` if the sweep cannot fit."""
    needed_bytes, free_bytes = (
        2 * sweep.sizes[-1] * launch.local_size,
        psutil.virtual_memory().available,
    )
    if needed_bytes > free_bytes:
        raise InputError(
            f"The ranks of this machine need {needed_bytes >> 20} MiB for the last size, and "
            f"{free_bytes >> 20} MiB are free. Lower -e."
        )
    if not wants_gpu:
        return Memory("host memory")
    if Path("/dev/nvidiactl").exists():
        import torch

        if gpus := torch.cuda.device_count():
            if gpus not in (
                1,
                *range(launch.local_size, gpus + 1),
            ):  # A launcher may show only one.
                raise InputError(f"{launch.local_size} ranks are here, but {gpus} GPUs. Lower -g.")
            return Memory("GPU memory, through pinned memory", f"cuda:{launch.local_rank % gpus}")
    return Memory("host memory, as there is no GPU for -g")


def measure(group: Group, sweep: Sweep, memory: Memory, schedule: Schedule | None) -> Iterator[Row]:
    """Return the rows, each measured as it is read. Every rank must read them all."""
    if schedule:
        checked_for(schedule, sweep.kind, group.size)
    if sweep.root >= group.size:
        raise InputError(f"The root (-r) is {sweep.root}, but the last rank is {group.size - 1}.")
    return (
        _Case(group, sweep, memory, schedule, *case).measure()
        for case in product(sweep.types, sweep.operations, sweep.sizes)
    )


@functools.lru_cache(1)
def _patterns(ranks: int, operation: str) -> NDArray[np.int8]:
    """One period of each rank's input."""
    random = np.random.default_rng(0)
    neutral, most = {"prod": (1, 2), "min": (20, 19)}.get(operation, (0, 19))
    values = random.integers(1, most + 1, (ranks, _PERIOD), np.int8)
    turns = (np.arange(ranks)[:, None] + random.integers(0, ranks, _PERIOD)) % ranks
    return np.where((turns < _CONTRIBUTORS) | (operation == "none"), values, np.int8(neutral))


class _Case:
    """The measurement of one row."""

    def __init__(
        self,
        group: Group,
        sweep: Sweep,
        memory: Memory,
        schedule: Schedule | None,
        type_name: str,
        operation: str,
        size_bytes: int,
    ) -> None:
        self._group, self._sweep, self._memory, self._schedule = group, sweep, memory, schedule
        self._shown_type, self._type = type_name, _TYPES.get(type_name, type_name)
        self._operation = operation
        self._patterns = _patterns(group.size, operation)
        element_bytes = 2 if type_name == "bfloat16" else np.dtype(self._type).itemsize
        self._blocks = group.size if sweep.kind in ("all_gather", "reduce_scatter") else 1
        self._count = size_bytes // element_bytes // self._blocks
        self._bytes = self._count * self._blocks * element_bytes

    def measure(self) -> Row:
        results = self._measure(in_place=False), self._measure(in_place=True)
        shown = self._shown_type, self._operation, self._sweep.root
        return Row(self._bytes, self._count, *shown, *results)

    def _measure(self, in_place: bool) -> Result:
        group, sweep = self._group, self._sweep
        elapsed_s = self._time(self._prepare(in_place)[0])
        times_s = group.all_gather(np.array(elapsed_s / sweep.iterations))
        time_s = float((times_s[0], times_s.mean(), times_s.min(), times_s.max())[sweep.average])
        wrong = sum(self._check(in_place) for _ in range(sweep.checks))
        wrong = int(group.all_reduce(np.array(wrong)))
        algbw = self._bytes / time_s / 1e9
        share = (group.size - 1) / group.size
        factor = {"all_reduce": 2 * share, "broadcast": 1}.get(sweep.kind, share)
        return Result(time_s * 1e6, algbw, algbw * factor, wrong if sweep.checks else None)

    def _time(self, call: Callable[[], object]) -> float:
        for _ in range(self._sweep.warm_up):
            call()
        self._group.barrier()
        began_s = time.perf_counter()
        for _ in range(self._sweep.iterations):
            call()
        return time.perf_counter() - began_s

    def _prepare(self, in_place: bool) -> tuple[Callable[[], object], Any]:
        """The call, on fresh buffers, and where its result goes."""
        group, kind, count = self._group, self._sweep.kind, self._count
        own = slice(group.rank * count, (group.rank + 1) * count)
        gathers, scatters = kind == "all_gather", kind == "reduce_scatter"
        source = self._make(self._patterns[group.rank], count * (self._blocks if scatters else 1))
        target = source[own] if scatters else source
        if gathers or not in_place:
            target = self._make(np.full(_PERIOD, 127), count * (self._blocks if gathers else 1))
        if gathers and in_place:
            target[own] = source
            source = target[own]
        if kind == "broadcast":
            root = self._sweep.root

            def copy_and_send() -> None:
                target[...] = source
                group.broadcast(target, root)

            copies = not in_place and group.rank == root
            return copy_and_send if copies else lambda: group.broadcast(target, root), target
        operation = [] if gathers else ["mean" if self._operation == "avg" else self._operation]
        keywords = {"out": target, "schedule": self._schedule}
        return functools.partial(getattr(group, kind), source, *operation, **keywords), target

    def _check(self, in_place: bool) -> int:
        call, result = self._prepare(in_place)
        call()
        kind, patterns, count = self._sweep.kind, self._patterns, self._count
        if kind == "all_gather":
            blocks = (result[rank * count : (rank + 1) * count] for rank in range(len(patterns)))
            return sum(map(self._count_wrong, blocks, patterns))
        if kind == "broadcast":
            return self._count_wrong(result, patterns[self._sweep.root])
        expected = _REDUCERS.get(self._operation, np.sum)(patterns.astype(np.int64), axis=0)
        if self._operation == "avg":
            expected = (
                expected // len(patterns) if "int" in self._type else expected / len(patterns)
            )
        start = self._group.rank * count if kind == "reduce_scatter" else 0
        return self._count_wrong(result, np.roll(expected, -start))

    def _count_wrong(self, result: Any, period: NDArray[Any]) -> int:
        expected = self._make(period, min(len(result), _PIECE))
        pieces = (result[start : start + _PIECE] for start in range(0, len(result), _PIECE))
        return sum(int((piece != expected[: len(piece)]).sum()) for piece in pieces)

    def _make(self, period: NDArray[Any], count: int) -> Any:
        return self._memory.make(period, self._type, count)


@dataclass(frozen=True)
class TableHeader:
    """What the table and the JSON say about the run."""

    sweep: Sweep
    ranks: int
    transport: str
    memory: str
    schedule: str | None


def print_table(header: TableHeader, rows: Iterable[Row]) -> list[Row]:
    """Print each row as it is measured, and return them all."""
    sweep = header.sweep
    names = _SIDE.format("time", "algbw", "busbw", "#wrong")
    units = _SIDE.format("(us)", "(GB/s)", "(GB/s)", "")
    head = [
        f" minBytes {sweep.sizes[0]} maxBytes {sweep.sizes[-1]} warmup iters: {sweep.warm_up} "
        f"iters: {sweep.iterations} validation: {sweep.checks}",
        f" {sweep.kind} on {header.ranks} ranks, over {header.transport}; "
        f"buffers in {header.memory}",
        *([f" Schedule: {header.schedule}"] if header.schedule else []),
        "",
        f"{'':51}{'out-of-place':^34}{'in-place':^34}",
        _LEFT.format("size", "count", "type", "redop", "root") + 2 * names,
        _LEFT.format("(B)", "(elements)", "", "", "") + 2 * units,
    ]
    for line in head:
        say(f"#{line}".rstrip())
    shown = []
    for row in rows:
        left = _LEFT.format(row.size, row.count, row.type, row.redop, row.root)
        say(f" {left}{_side(row.out_of_place)}{_side(row.in_place)}")
        shown.append(row)
    wrong = sum(row.wrong for row in shown)
    status = "FAILED" if wrong else "OK" if sweep.checks else "NOT CHECKED"
    say(f"# Out of bounds values : {wrong} {status}")
    say(f"# Avg bus bandwidth : {_mean_busbw(shown):g}")
    say("#")
    return shown


def print_json(header: TableHeader, rows: Iterable[Row]) -> list[Row]:
    """Print the rows as one JSON object, and return them."""
    rows = list(rows)
    document = {
        "version": _JSON_VERSION,
        "collective": header.sweep.kind,
        **{name: getattr(header, name) for name in ("ranks", "transport", "memory", "schedule")},
        "iterations": header.sweep.iterations,
        "rows": [dataclasses.asdict(row) for row in rows],
        "out_of_bounds": sum(row.wrong for row in rows) if header.sweep.checks else None,
        "avg_bus_bandwidth": _mean_busbw(rows),
    }
    print(json.dumps(document, indent=1))
    return rows


def _side(result: Result) -> str:
    decimals = (result.time_us < 100) + (result.time_us < 10_000)
    wrong = "N/A" if result.wrong is None else result.wrong
    rates = f"{result.algbw:.2f}", f"{result.busbw:.2f}"
    return _SIDE.format(f"{result.time_us:.{decimals}f}", *rates, wrong)


def _mean_busbw(rows: list[Row]) -> float:
    return statistics.fmean(side.busbw for row in rows for side in (row.out_of_place, row.in_place))
