"""Puts runs on one page, which needs no other file and runs no script."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from ibsync.monitor.report.charts import Line, colour, draw
from ibsync.monitor.report.counters import LibraryRun
from ibsync.monitor.report.runs import Run
from ibsync.monitor.report.series import Series
from ibsync.monitor.units import format_count, format_duration
from ibsync.text import printable

_MOST_TEST_OUTPUTS = 6
_MOST_MARKS = 100
# A title, and what to multiply by.
_RANK_CHARTS = {
    "images_per_s": ("Images/s", 1),
    "sent_bytes_per_s": ("MB/s sent", 1e-6),
    "received_bytes_per_s": ("MB/s received", 1e-6),
    "staleness": ("Staleness, steps", 1),
    "waiting": ("Waiting, %", 100),
    "merge_rate": ("Merge rate, %", 100),
    "effective_solvers": ("Effective solvers", 1),
    "packet_loss": ("Packets lost, %", 100),
}
_LIBRARY_CHARTS = {
    "job_steps": ("Steps of all ranks", 1),
    "steps_per_s": ("Steps/s of all ranks", 1),
    "ranks": ("Ranks", 1),
    **_RANK_CHARTS,
}


class _Chart(NamedTuple):
    """A drawn chart and its title."""

    title: str
    svg: Markup


def make_page(all_runs: Sequence[Run | LibraryRun]) -> str:
    """Return the HTML of the report."""
    runs = [run for run in all_runs if isinstance(run, Run)]
    library_runs = [run for run in all_runs if isinstance(run, LibraryRun)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ibsync.monitor.report", "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count=format_count, duration=format_duration, colour=colour)
    # Accuracy first, and what is only a part of a blob last.
    names = sorted(
        dict.fromkeys(name for run in runs for name in run.tests),
        key=lambda name: ("[" in name, "acc" not in name.lower()),
    )
    outputs = names[:_MOST_TEST_OUTPUTS]
    curves = [*_curves("Training loss", [run.loss for run in runs])]
    for name in outputs:
        curves += _curves(f"Test {name}", [run.tests.get(name, Series()) for run in runs])
    return environment.get_template("page.html").render(
        labels=[run.label for run in all_runs],
        runs=runs,
        library_runs=library_runs,
        library_charts=list(_library_charts(library_runs)),
        outputs=outputs,
        outputs_left_out=len(names) - len(outputs),
        curves=curves,
        measures=_RANK_CHARTS,
        rank_charts=[list(_rank_charts(run)) for run in runs],
    )


def _curves(title: str, by_run: Sequence[Series]) -> Iterator[_Chart]:
    if not any(series.points for series in by_run):
        return
    unit, unit_s = _time_unit(max(point.time_s for series in by_run for point in series.points))
    by_iteration, by_time = [], []
    for index, series in enumerate(by_run):
        by_iteration.append(Line([(p.iteration, p.value) for p in series.points], colour(index)))
        by_time.append(Line([(p.time_s / unit_s, p.value) for p in series.points], colour(index)))
    yield _Chart(f"{title} by iteration", Markup(draw(by_iteration, "iteration")))
    yield _Chart(f"{title} by time", Markup(draw(by_time, unit)))


def _rank_charts(run: Run) -> Iterator[_Chart]:
    unit, unit_s = _time_unit(run.time_s)
    marks = [(change.time_s / unit_s, change.kind) for change in run.changes[:_MOST_MARKS]]
    for measure, (title, scale) in _RANK_CHARTS.items():
        lines = [
            Line([(p.time_s / unit_s, p.value * scale) for p in each[measure].points], colour(rank))
            for rank, each in run.ranks.items()
        ]
        if any(y for line in lines for _, y in line.points):
            yield _Chart(title, Markup(draw(lines, unit, marks, from_zero=True)))


def _library_charts(runs: Sequence[LibraryRun]) -> Iterator[_Chart]:
    unit, unit_s = _time_unit(max((run.time_s for run in runs), default=0))
    for measure, (title, scale) in _LIBRARY_CHARTS.items():
        lines = [
            Line([(p.time_s / unit_s, p.value * scale) for p in points], colour(index))
            for index, points in enumerate(run.series[measure].points for run in runs)
        ]
        if any(y for line in lines for _, y in line.points):
            yield _Chart(title, Markup(draw(lines, unit, from_zero=True)))


def _time_unit(longest_s: float) -> tuple[str, int]:
    units = (("hours", 3600), ("minutes", 60))
    return next((unit for unit in units if longest_s >= 3 * unit[1]), ("seconds", 1))
