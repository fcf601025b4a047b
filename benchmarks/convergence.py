"""The loss that many solvers reach, beside tuned synchronous training on the same samples.

All of it takes about three hours on two cores. The options choose a part.
"""

import argparse
import functools
import json
import logging
import os
import sys
import warnings
from pathlib import Path
from statistics import fmean

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from workloads.catalog import WORKLOADS
from workloads.runs import LENET, Outcome, run_ibsync, run_synchronous, samples

from results import Result, repeats, table

NAMES = [*WORKLOADS, LENET]
# By their names: how many solvers, whether their speeds differ, and how many seeds.
CASES = {
    "4": (4, False, 1),
    "8": (8, False, 3),
    "8-unequal": (8, True, 1),
    "32": (32, False, 3),
    "64": (64, False, 1),
}


class Peers:
    """The synchronous runs, which are kept in a file. Delete it after changing a workload."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._runs = json.loads(path.read_text()) if path.exists() else {}

    def run(self, name: str, solvers: int, factor: float, seed: int) -> Outcome:
        key = f"{name}, {solvers} solvers, {factor:g} times the rate, seed {seed}"
        if key not in self._runs:
            self._runs[key] = run_synchronous(name, solvers, factor, seed)
            self._path.write_text(json.dumps(self._runs))
        return Outcome(*self._runs[key])

    def tune(self, name: str, solvers: int) -> float:
        """The best power of two by which to multiply the rate, up to the number of solvers."""
        loss = functools.partial(self._first_loss, name, solvers)
        factor = float(solvers if "cautious" in name else 1 if "bold" in name else min(4, solvers))
        for change in (2, 0.5):
            while factor * change <= solvers and loss(factor * change) < loss(factor):
                factor *= change
        while loss(factor) == float("inf"):
            factor /= 2
        return factor

    def _first_loss(self, name: str, solvers: int, factor: float) -> float:
        return self.run(name, solvers, factor, 0).loss


def compare(name: str, case: str, peers: Peers) -> dict[str, list[Outcome]]:
    solvers, unequal, usual = CASES[case]
    seeds, factor = repeats(usual)[:usual], peers.tune(name, solvers)
    return {
        "ibsync": [run_ibsync(name, solvers, seed, unequal=unequal) for seed in seeds],
        f"synchronous, {factor:g} times the rate": [
            peers.run(name, solvers, factor, seed) for seed in seeds
        ],
        "one solver": [peers.run(name, 1, 1, seed) for seed in seeds],
    }


def plot(runs: dict[tuple[str, str], dict[str, list[Outcome]]], path: Path) -> None:
    """Draw the training loss against the samples, for the first seed."""
    from matplotlib.figure import Figure

    columns = min(4, len(runs))
    rows = -(-len(runs) // columns)
    figure = Figure(figsize=(3 * columns, 2.4 * rows), layout="constrained")
    for place, ((name, case), contenders) in enumerate(runs.items(), 1):
        panel = figure.add_subplot(rows, columns, place, yscale="log", xlabel="1,000 samples")
        for contender, (first, *_) in contenders.items():
            along = (torch.arange(len(first.curve)) + 0.5) * samples(name) / len(first.curve) / 1000
            panel.plot(along, first.curve, label=contender.split(",")[0])
        panel.set_title(f"{name}, {case} solvers", fontsize=10)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("{x:g}")
    figure.axes[0].legend()
    figure.supylabel("Training loss")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--solvers", nargs="+", choices=CASES, default=list(CASES))
    add("--out", type=Path, default=Path("results"), help="for the peers' runs and the plot")
    add("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("IBSYNC_KEY", "the benchmarks' key")
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    logging.getLogger("ibsync").setLevel(logging.ERROR)  # The ranks wait for a core.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    peers, runs, results = Peers(arguments.out / "convergence-peers.json"), {}, []
    for case in arguments.solvers:
        for name in arguments.workloads:
            runs[name, case] = contenders = compare(name, case, peers)
            for unit, field in (("test loss", "loss"), ("% accuracy", "accuracy")):
                figures = {k: [getattr(run, field) for run in v] for k, v in contenders.items()}
                results.append(Result(f"{name}, {case} solvers", unit, figures))
            ours, tuned, _ = map(fmean, results[-2].samples.values())
            print(f"{results[-2].work}: {ours:.4f}, {ours / tuned - 1:+.1%}", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps([vars(each) for each in results]))
    plot(runs, arguments.out / "convergence-curves.png")
    if not arguments.json:
        print(table(results))


if __name__ == "__main__":
    main()
