"""Works out what each slot holds after a list of moves, and compares that with the collective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ibsync.collectives.ir.moves import INPUT, OUTPUT, Collective, Move, Slot

_MAX_RANKS_SHOWN = 8


class _Value(NamedTuple):
    """A sum of input chunks. Sets of ranks are bit masks."""

    chunk: int
    ranks: int
    doubled: int = 0
    stray_chunk: int | None = None  # Another chunk that was added in.
    formula: int = 0  # The same for sums that round alike.


@dataclass(frozen=True)
class Outcome:
    """How the slots' final values compare with the collective's."""

    problems: list[str]
    wrong_slots: int
    same_bits: bool  # Whether all ranks add in the same order.


def find_outcome(
    moves: Sequence[Move], collective: Collective, locate: Callable[[int], str]
) -> Outcome:
    """Run the moves symbolically. `locate` says where the move with an index was written."""
    formulas: dict[tuple[int, int], int] = {}
    values: dict[Slot, _Value | None] = {
        collective.canonical(Slot(rank, INPUT, chunk)): _Value(chunk, 1 << rank, formula=~rank)
        for rank in range(collective.ranks)
        for chunk in range(collective.input_chunks)
    }
    outputs = [
        (rank, chunk, collective.canonical(Slot(rank, OUTPUT, chunk)))
        for rank in range(collective.ranks)
        for chunk in range(collective.output_chunks)
    ]
    if collective.kind == "custom":  # Only its own `check` knows what they start and end with.
        values.update((slot, None) for _, _, slot in outputs)
        outputs = []
    problems, writers = [], {}
    for number, (source, target, addend) in enumerate(moves):
        for slot in (source, addend):
            if slot and slot not in values:
                problems.append(f"{locate(number)} uses {slot}, which nothing has written.")
        value = values.get(source)
        if addend:
            other = values.get(addend)
            value = _add(value, other, formulas) if value and other else None
        values[target], writers[target] = value, number
    wrong, orders = [], set()
    for rank, chunk, slot in outputs:
        value = values.get(slot)
        if faults := _faults(value, _expected(collective, rank, chunk)):
            last = f"Last written by {locate(writers[slot])}" if slot in writers else ""
            wrong.append(f"{slot} {faults}. {last or 'Nothing writes it'}.")
        elif value and collective.kind == "all_reduce":
            orders.add((chunk, value.formula))
    return Outcome(problems + wrong, len(wrong), len(orders) <= collective.output_chunks)


def _add(first: _Value, second: _Value, formulas: dict[tuple[int, int], int]) -> _Value:
    stray = second.chunk if second.chunk != first.chunk else second.stray_chunk
    pair = min(first.formula, second.formula), max(first.formula, second.formula)
    return _Value(
        first.chunk,
        first.ranks | second.ranks,
        first.doubled | second.doubled | first.ranks & second.ranks,
        stray if first.stray_chunk is None else first.stray_chunk,
        formulas.setdefault(pair, len(formulas)),
    )


def _expected(collective: Collective, rank: int, chunk: int) -> _Value:
    block, within = divmod(chunk, collective.block_chunks)
    own_block = collective.kind in ("reduce_scatter", "all_to_all")
    summed = collective.kind in ("all_reduce", "reduce_scatter")
    return _Value(
        within + own_block * rank * collective.block_chunks,
        (1 << collective.ranks) - 1 if summed else 1 << block,
    )


def _faults(value: _Value | None, expected: _Value) -> str:
    if value is None:
        return "holds no data"
    if value.stray_chunk is not None:
        return f"mixes chunks {value.chunk} and {value.stray_chunk} of the input"
    if value.chunk != expected.chunk:
        return (
            f"holds chunk {value.chunk} of {_ranks(value.ranks)}, and should hold chunk "
            f"{expected.chunk} of {_ranks(expected.ranks)}"
        )
    faults = [
        text.format(_ranks(mask))
        for text, mask in (
            ("is missing the contribution of {}", expected.ranks & ~value.ranks),
            ("has the contribution of {} doubled", value.doubled),
            ("should have nothing from {}", value.ranks & ~expected.ranks),
        )
        if mask
    ]
    return ", and ".join(faults)


def _ranks(mask: int) -> str:
    total = mask.bit_count()
    shown: list[str] = []
    while mask and len(shown) < _MAX_RANKS_SHOWN:
        shown.append(str((mask & -mask).bit_length() - 1))
        mask &= mask - 1
    more = f" and {total - len(shown)} more" if mask else ""
    return f"rank{'s' * (total > 1)} {', '.join(shown)}{more}"
