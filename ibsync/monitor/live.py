"""The live view: the job's progress and a line for each rank, below the log on a terminal."""

import os
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ibsync.monitor.events import Event
from ibsync.monitor.glog import set_footer
from ibsync.monitor.state import JobState
from ibsync.monitor.units import format_count, format_duration
from ibsync.text import printable

_REDRAWN_AT = ("start", "progress", "join", "leave")
_OTHER_LINES = 5
_MOST_OUTPUTS = 4
_BAR_COLUMNS = 24
_WIDE_COLUMNS = 100  # From here on there is room for the hosts.


class LiveView:
    """The sink that redraws the footer on a terminal."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._console = Console(stderr=True, highlight=False)

    def emit(self, event: Event) -> None:
        if event["event"] == "end":
            self.close()
        elif event["event"] in _REDRAWN_AT:
            try:
                columns, lines = os.get_terminal_size(sys.stderr.fileno())
            except OSError:
                return  # The terminal has been closed, which does not end the job.
            self._console.size = columns or 80, lines or 24
            set_footer(render(self._state, self._console))

    def close(self) -> None:
        set_footer([])


def render(state: JobState, console: Console) -> list[str]:
    """Return the view's lines, which fill at most half of the terminal."""
    room = max(1, console.height // 2 - _OTHER_LINES)
    # If not all ranks fit, those that are marked do.
    shown = sorted(sorted(state.ranks, key=lambda rank: (rank not in state.marks, rank))[:room])
    with console.capture() as capture:
        console.rule(style="dim")
        console.print(_progress(state))
        console.print(_plain("   ".join(_results(state))))
        if shown:
            console.print(_rank_table(state, shown, console.width >= _WIDE_COLUMNS))
        if len(shown) < len(state.ranks):
            console.print(f"and {len(state.ranks) - len(shown)} more ranks", style="dim")
    return capture.get().splitlines()[: console.height - 1]


def _progress(state: JobState) -> Table:
    share = min(1.0, state.iteration / max(1, state.max_iter))
    text = f"{int(100 * share)}%  {state.iteration:,} of {state.max_iter:,}"
    if (left_s := state.time_left_s) is not None:
        text += f"  {format_duration(left_s)} left"
    line = Table.grid(padding=(0, 2))
    line.add_column(max_width=20, style="bold")
    line.add_row(_plain(state.name), ProgressBar(1, share, width=_BAR_COLUMNS), _plain(text))
    return line


def _results(state: JobState) -> Iterator[str]:
    if state.ranks:
        yield f"{format_count(state.images_per_s)} images/s"
    if state.loss is not None:
        yield f"loss {state.loss:.4g}"
    for net, outputs in sorted(state.tests.items()):
        values = [f"{name} {value:.4g}" for name, value in list(outputs.items())[:_MOST_OUTPUTS]]
        yield f"test{f' #{net}' if net else ''}: {', '.join(values)}"
    events = [rank.latest for rank in state.ranks.values()]
    solvers = sum(each["solvers"] for each in events)
    if solvers and any(each["effective_solvers"] > each["merge_rate"] for each in events):
        worth = sum(each["merge_rate"] * each["solvers"] for each in events)
        yield f"merge rate {worth / solvers:.0%}, worth {worth:.1f} of {solvers} solvers"


def _rank_table(state: JobState, shown: list[int], with_hosts: bool) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    names = ["rank", "host", "images/s", "staleness", "waiting", "MB/s out", "MB/s in", "lost", ""]
    for name in (each for each in names if each != "host" or with_hosts):
        table.add_column(name, justify="left" if name in ("host", "") else "right", no_wrap=True)
    for rank in shown:
        latest, mark = state.ranks[rank].latest, state.marks.get(rank)
        table.add_row(
            str(rank),
            *[_plain(latest["host"])] * with_hosts,
            format_count(latest["images_per_s"]),
            f"{latest['staleness']:.1f}",
            f"{latest['waiting']:.0%}",
            format_count(latest["sent_bytes_per_s"] / 1e6),
            format_count(latest["received_bytes_per_s"] / 1e6),
            f"{latest['packet_loss']:.1%}",
            f"< {mark}" if mark else "",
            style="bold yellow" if mark else None,
        )
    return table


def _plain(text: str) -> Text:
    """A name from the user's files is neither markup nor a command to the terminal."""
    return Text(printable(text), no_wrap=True, overflow="ellipsis")
