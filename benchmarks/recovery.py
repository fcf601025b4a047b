"""What a kill -9 costs three hosts that train LeNet."""

import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import Hosts, Process, jobs
from harness.processes import wait_until

import lenet
from results import Result, repeats

SCENARIOS = {"undisturbed": [], "a client": [2], "rank 0": [0], "rank 0, then rank 1": [0, 1]}
SHOWN = r"Iteration (\d+) \("


def recovery() -> Iterator[Result]:
    pause = Result("From the last kill until 60 more iterations are done", "s")
    accuracy = Result("LeNet, 3 hosts, with a kill at iteration 1,500", "% accuracy")
    for seed in repeats(3):
        for name, victims in SCENARIOS.items():
            with Hosts(3) as hosts, tempfile.TemporaryDirectory() as scratch:
                fields = {"snapshot_prefix": f"{scratch}/lenet", "snapshot_after_train": "true"}
                ranks = lenet.start(
                    hosts, random_seed=seed, display=10, test_interval=3200, **fields
                )
                survivors = [rank for index, rank in enumerate(ranks) if index not in victims]
                wait_until(lambda ranks=ranks: _iteration(ranks) >= 1500)
                if victims:
                    pause.add(name, _kill(ranks, victims, survivors[0]))
                accuracy.add(name, 100 * jobs.accuracy(lenet.finish(survivors)))
                assert Path(scratch, "lenet_iter_3200.solverstate").exists()
    yield from (accuracy, pause)


def _iteration(ranks: Sequence[Process]) -> int:
    return max(map(int, (each for rank in ranks for each in rank.find(SHOWN))), default=0)


def _kill(ranks: Sequence[Process], victims: Sequence[int], witness: Process) -> float:
    """No solver can take that many steps unless its deltas are being merged."""
    for victim in victims:
        killed_at = time.perf_counter()
        ranks[victim].signal(signal.SIGKILL)
        witness.wait_for(f"Rank {victim} on .* is gone")
    reached = _iteration(ranks)
    wait_until(lambda: _iteration(ranks) >= reached + 60)
    return time.perf_counter() - killed_at
