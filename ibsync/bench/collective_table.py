"""Prints a sweep of a collective as nccl-tests does, or as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from ibsync.bench.collective import Result, Row, Sweep
from ibsync.text import say

_JSON_VERSION = 1
_LEFT = "{:>11}  {:>12}  {:>8}  {:>6}  {:>6}"
_SIDE = "  {:>8}  {:>6}  {:>6}  {:>6}"


@dataclass(frozen=True)
class Title:
    sweep: Sweep
    ranks: int
    transport: str
    memory: str
    schedule: str | None


def print_table(title: Title, rows: Iterable[Row]) -> list[Row]:
    """Prints each row as it comes, and returns them all."""
    sweep = title.sweep
    names = _SIDE.format("time", "algbw", "busbw", "#wrong")
    units = _SIDE.format("(us)", "(GB/s)", "(GB/s)", "")
    head = [
        f" minBytes {sweep.sizes[0]} maxBytes {sweep.sizes[-1]} warmup iters: {sweep.warm_up} "
        f"iters: {sweep.iterations} validation: {sweep.checks}",
        f" {sweep.kind} on {title.ranks} ranks, over {title.transport}; buffers in {title.memory}",
        *([f" Schedule: {title.schedule}"] if title.schedule else []),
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
    verdict = "FAILED" if wrong else "OK" if sweep.checks else "NOT CHECKED"
    say(f"# Out of bounds values : {wrong} {verdict}")
    say(f"# Avg bus bandwidth : {_mean_busbw(shown):g}")
    say("#")
    return shown


def print_json(title: Title, rows: Iterable[Row]) -> list[Row]:
    rows = list(rows)
    document = {
        "version": _JSON_VERSION,
        "collective": title.sweep.kind,
        **{name: getattr(title, name) for name in ("ranks", "transport", "memory", "schedule")},
        "iterations": title.sweep.iterations,
        "rows": [dataclasses.asdict(row) for row in rows],
        "out_of_bounds": sum(row.wrong for row in rows) if title.sweep.checks else None,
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
