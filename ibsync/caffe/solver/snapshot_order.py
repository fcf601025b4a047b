"""The order of snapshots, by what each stores. Neither a clock nor the iteration decides it.

- A run is numbered above all whose snapshots were in any of its ranks' folders when that rank
  began.
- Within a run, a higher epoch is later. A side that goes on has installed a new view, and a rank
  that was cut off has not.
- Within an epoch, the emergency snapshots are last.
- Caffe and ibsync 0.1.0 store no order. Their snapshots go by iteration, before all others, unless
  they have continued from the last of those.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from ibsync.caffe.caffe_pb2 import ResumeState, SnapshotOrder


@dataclass
class Run:
    """A run's identity, from which a solver gives its snapshots their order."""

    id: int
    number: int
    unordered_below: int
    epoch: int = 0
    written: int = 0

    def next_order(self, solver: int, *, emergency: bool) -> SnapshotOrder:
        self.written += 1
        return SnapshotOrder(
            run_id=self.id,
            run_number=self.number,
            epoch=self.epoch,
            emergency=emergency,
            solver=solver,
            sequence=self.written,
            unordered_below=self.unordered_below,
        )


def _encode(order: SnapshotOrder) -> bytes:
    return ResumeState(order=order).SerializeToString()


_ENCODED_BYTES = len(_encode(Run(0, 0, 0).next_order(0, emergency=False)))


def append(state: Path, order: SnapshotOrder) -> None:
    """Repeat the order at the end of a binary state, where it can be read without the rest."""
    with state.open("ab") as stream:
        stream.write(_encode(order))


def read(state: Path) -> SnapshotOrder | None:
    """Return the order that a state stores, or None if it has none or cannot be read."""
    try:
        if state.suffix == ".h5":
            import h5py

            with h5py.File(state, "r", locking=False) as file:
                end = file["ibsync"][-_ENCODED_BYTES:].tobytes()
        else:
            with state.open("rb") as stream:
                stream.seek(-_ENCODED_BYTES, os.SEEK_END)
                end = stream.read()
        order = ResumeState.FromString(end).order
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, DecodeError):
        return None
    return order if _encode(order) == end else None


def sort(iterations: Mapping[Path, int]) -> list[Path]:
    """Return these states from the earliest to the latest."""
    by_iteration = sorted(iterations, key=lambda state: (iterations[state], state))
    orders = {state: order for state in by_iteration if (order := read(state)) is not None}
    unordered = [state for state in by_iteration if state not in orders]
    if not orders:
        return unordered
    runs = _rank_runs(list(orders.values()))

    def key(state: Path) -> tuple[object, ...]:
        order = orders[state]
        within = (iterations[state],) if order.emergency else (order.solver, order.sequence)
        return runs[order.run_id], order.run_id, order.epoch, order.emergency, within

    ordered = sorted(orders, key=key)
    later = max(orders[ordered[-1]].unordered_below, iterations[ordered[-1]] + 1)
    earlier = sum(iterations[state] < later for state in unordered)
    return [*unordered[:earlier], *ordered, *unordered[earlier:]]


def across_folders(order: SnapshotOrder, iteration: int) -> tuple[int, ...]:
    """Return a key by which the latest snapshots of several folders compare."""
    return order.run_number, order.epoch, int(order.emergency), iteration


def _rank_runs(orders: Sequence[SnapshotOrder]) -> dict[int, tuple[int, bool]]:
    """Return a sort key for each run's id.

    A run that wrote nothing shares its number with the next. If one of its ranks wakes later and
    writes an emergency snapshot, the run that has regular ones stays ahead.
    """
    runs: dict[int, tuple[int, bool]] = {}
    for order in orders:
        number, has_regular = runs.get(order.run_id, (0, False))
        runs[order.run_id] = max(number, order.run_number), has_regular or not order.emergency
    return runs
