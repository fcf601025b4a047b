"""Line charts as SVG. They hold no name from the user's files: titles and legends are HTML."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Okabe and Ito's, which colour-blind readers can tell apart, and then a few more.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#000000", "#882255", "#999933", "#777777"),
)
_MARKS = {"join": "#009e73", "leave": "#c00000", "resume": "#777777"}
_FEW_POINTS = 30
_LOG_RATIO = 100
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ibsync",  # So that the same runs give the same page.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "grid.color": "#ececec",
    "figure.subplot.left": 0.13,
    "figure.subplot.right": 0.96,
    "figure.subplot.bottom": 0.18,
    "figure.subplot.top": 0.96,
}


class Line(NamedTuple):
    """One curve of a chart."""

    points: Sequence[tuple[float, float]]
    colour: str


def colour(index: int) -> str:
    """Return the colour of the line with this index."""
    return _COLOURS[index % len(_COLOURS)]


def draw(
    lines: Sequence[Line],
    x_label: str,
    marks: Sequence[tuple[float, str]] = (),
    from_zero: bool = False,
) -> str:
    """Return a chart as SVG. `marks` are places on the x axis, each with its kind of change."""
    values = [y for line in lines for _, y in line.points]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5, 2.4))
        axes = figure.subplots()
        for points, line_colour in lines:
            xs, ys = zip(*sorted(points), strict=True) if points else ((), ())
            marker = "." if len(points) <= _FEW_POINTS else None
            axes.plot(xs, ys, color=line_colour, linewidth=1.3, marker=marker, clip_on=False)
        for x, kind in marks:
            axes.axvline(x, color=_MARKS[kind], linestyle="--", linewidth=0.9)
        if from_zero:
            axes.set_ylim(0, 1.08 * max(values, default=0) or 1)
        elif values and 0 < _LOG_RATIO * min(values) < max(values):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(numticks=6))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.locator_params("x", nbins=6)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(_tick))
        axes.set_xlabel(x_label)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _tick(value: float, _: object) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.5g}"
