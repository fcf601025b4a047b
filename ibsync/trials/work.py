"""What one rank does in each kind of trial. It uses `IBSync` and `Group` as a program would."""

import hashlib
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ibsync import Group, IBSync

Kind = Literal["sums", "kill", "collectives"]
Figures = dict[str, Any]

_ROUNDS = 8
_ENOUGH_S = 3.0  # After this, two rounds of sums will do.
_STEPS_AROUND_KILL = 3
_PAUSE_S = 0.01


@dataclass(frozen=True)
class Trial:
    """One small job. All ranks run the same."""

    kind: Kind
    transport: str
    floats: int
    multicast: str = "off"
    is_needed: bool = True  # If not, a job can do without what it tries.


@dataclass(frozen=True)
class Seat:
    """A rank's part in the trials. The last rank is the one that is killed."""

    rank: int
    ranks: int
    keywords: Mapping[str, Any]  # The address and the options, for `IBSync`.
    group_keywords: Mapping[str, Any]


class _Tally:
    """Weights in which a lost or doubled delta shows, and their `IBSync`.

    Each rank adds ones to a lane of its own, and all add to the last lane.
    """

    def __init__(self, trial: Trial, seat: Seat) -> None:
        self._weights = np.zeros(trial.floats, np.float32)
        lanes = seat.ranks + 1
        self._own, self._shared = (self._weights[i::lanes] for i in (seat.rank, seat.ranks))
        self.steps = 0
        fixed = {"mode": "async", "merge": "sum", "wire": "fp32", "min_ranks": 1}
        chosen = {"transport": trial.transport, "multicast": trial.multicast, "rejoin_timeout": 0}
        self.sync = IBSync(self._weights, **{**seat.keywords, **fixed, **chosen})

    def step(self) -> float:
        """Add, and return the seconds until the change has reached its owners."""
        self._own += 1
        self._shared += 1
        self.steps += 1
        began = time.perf_counter()
        self.sync.step()
        self.sync.flush()
        return time.perf_counter() - began

    def figures(self) -> Figures:
        """For after the job's end."""
        return {
            "steps": self.steps,
            "own_lane": [float(self._own.min()), float(self._own.max())],
            "shared_lane": [float(self._shared.min()), float(self._shared.max())],
            "digest": hashlib.sha256(self._weights.data).hexdigest()[:16],
            "stats": self.sync.stats(),
        }


def _add_sums(trial: Trial, seat: Seat) -> Figures:
    tally, times_s = _Tally(trial, seat), list[float]()
    with tally.sync as sync:
        for _ in range(_ROUNDS):
            # The call also starts the round on all ranks together.
            if sync.broadcast(len(times_s) >= 2 and sum(times_s) > _ENOUGH_S):
                break
            times_s.append(tally.step())
    return tally.figures() | {"round_s": statistics.median(times_s)}


def _outlive_kill(trial: Trial, seat: Seat) -> Figures:
    tally, times_s = _Tally(trial, seat), [0.0]
    with tally.sync as sync:
        for _ in range(_STEPS_AROUND_KILL):
            tally.step()
        sync.barrier()
        if seat.rank == seat.ranks - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dead_steps = tally.steps
        while sync.size == seat.ranks:
            times_s.append(tally.step())
            time.sleep(_PAUSE_S)
        times_s += [tally.step() for _ in range(_STEPS_AROUND_KILL)]
    return tally.figures() | {"dead_steps": dead_steps, "pause_s": max(times_s)}


def _run_collectives(trial: Trial, seat: Seat) -> Figures:
    keywords: dict[str, Any] = {**seat.group_keywords, "transport": trial.transport}
    with Group(**keywords) as group:
        wrong = {name for count in (1, trial.floats) for name in _find_wrong(group, count)}
        figures: Figures = {"transport": group.transport, "wrong": sorted(wrong)}
        for name, floats in (("small_s", 1), ("large_s", trial.floats)):
            data, times_s = np.zeros(floats, np.float32), []
            for _ in range(_ROUNDS):
                group.barrier()
                began = time.perf_counter()
                group.all_reduce(data)
                times_s.append(time.perf_counter() - began)
            figures[name] = statistics.median(times_s)
    return figures


def _find_wrong(group: Group, floats: int) -> list[str]:
    """Name the collectives that give a wrong element. Rank r's data is a pattern plus r."""
    rank, size = group.rank, group.size
    pattern = (np.arange(-(-floats // size) * size) % 251).astype(np.float32).reshape(size, -1)
    own, total = pattern + rank, pattern * size + size * (size - 1) // 2
    ranks = np.arange(size, dtype=np.float32)[:, np.newaxis]
    are_right = {
        "all_reduce": np.array_equal(group.all_reduce(own.copy()), total),
        "reduce_scatter": np.array_equal(group.reduce_scatter(own)[0], total[rank]),
        "all_gather": np.array_equal(group.all_gather(own[0]), pattern[0] + ranks),
        "all_to_all": np.array_equal(group.all_to_all(own), pattern[rank] + ranks),
        "broadcast": np.array_equal(group.broadcast(own.copy(), size - 1), pattern + size - 1),
    }
    return [name for name, is_right in are_right.items() if not is_right]


WORK: Mapping[Kind, Callable[[Trial, Seat], Figures]] = {
    "sums": _add_sums,
    "kill": _outlive_kill,
    "collectives": _run_collectives,
}
