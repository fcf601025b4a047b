"""Draws a schedule as text: a column for each rank, and time running down."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ibsync.collectives.ir.moves import Slot
from ibsync.collectives.schedule.checker import CheckResult

LEGEND = "o sends, > and < receive, + adds what it receives; = copies and * adds within a rank."

_MAX_RUNS_SHOWN = 3


def draw(result: CheckResult) -> Iterator[str]:
    """Yield the lines of the picture."""
    ranks = result.collective.ranks
    width = max(len(str(ranks - 1)) + 1, 4 if ranks <= 16 else 0)
    rows: defaultdict[tuple[int, int, int, bool], list[tuple[Slot, Slot]]] = defaultdict(list)
    for number, (source, target, addend) in zip(result.rounds, result.moves, strict=True):
        rows[number, source.rank, target.rank, addend is not None].append((source, target))
    yield "round  " + "".join(f"{rank:<{width}}" for rank in range(ranks)).rstrip()
    last = None
    for (number, sender, receiver, adds), pairs in sorted(rows.items()):
        line = list("|".ljust(width) * ranks)
        low, high = sorted((sender * width, receiver * width))
        line[low:high] = "-" * (high - low)
        line[sender * width] = "o"
        if sender == receiver:
            line[low] = "*" if adds else "="
        else:
            line[receiver * width] = "+" if adds else ">" if receiver > sender else "<"
        sources, targets = (_name(slots) for slots in zip(*pairs, strict=True))
        what = sources if sources == targets else f"{sources} to {targets}"
        yield f"{number + 1 if number != last else '':>5}  {''.join(line)}{what}"
        last = number


def _name(slots: Sequence[Slot]) -> str:
    runs: list[tuple[Slot, int]] = []
    for slot in sorted(slots):
        if runs and runs[-1][0].buffer == slot.buffer and runs[-1][1] + 1 >= slot.chunk:
            runs[-1] = runs[-1][0], slot.chunk
        else:
            runs.append((slot, slot.chunk))
    names = [
        f"{first.buffer_name}[{first.chunk}{f'..{last}' * (last > first.chunk)}]"
        for first, last in runs[:_MAX_RUNS_SHOWN]
    ]
    return ", ".join(names + ["..."] * (len(runs) > _MAX_RUNS_SHOWN))
