"""Runs a batch of seeds, replays one, or measures one large job."""

import argparse
import sys
from collections import Counter

from simulator.chaos import Chaos
from simulator.checker import Violation
from simulator.scale import measure


def main():
    parser = argparse.ArgumentParser(prog="python -m simulator", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--runs", type=int, default=1, help="one run tells its story")
    parser.add_argument("--ranks", type=int, help="measure a job of this size instead")
    arguments = parser.parse_args()
    if arguments.ranks:
        for name, value in measure(arguments.ranks, arguments.seed).items():
            print(f"{name}: {value:g}")
        return 0
    tally = Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.runs):
        chaos = Chaos(seed, verbose=arguments.runs == 1)
        try:
            tally["finished" if chaos.run() else "left with no side that could go on"] += 1
        except Violation as violation:
            tally["BROKE AN INVARIANT"] += 1
            print(f"{violation}. Replay: make simulate SEED={seed} RUNS=1", flush=True)
        tally.update(f"faults: {kind}" for kind in chaos.faults)
    print("\n".join(f"{count:6} {name}" for name, count in sorted(tally.items())))
    return int("BROKE AN INVARIANT" in tally)


sys.exit(main())
