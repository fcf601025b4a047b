"""Runs a batch of seeds, or replays one."""

import argparse
import sys
from collections import Counter

from simulator.checker import Violation
from simulator.outages.chaos import Outages


def main():
    parser = argparse.ArgumentParser(prog="python -m simulator.outages", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--runs", type=int, default=1, help="one run tells its story")
    parser.add_argument("--forgets", action="store_true", help="lose the memory at each restart")
    arguments = parser.parse_args()
    tally = Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.runs):
        run = Outages(seed, verbose=arguments.runs == 1, forgets=arguments.forgets)
        try:
            tally["formed a job anew" if run.run() > 1 else "kept the first job"] += 1
        except Violation as violation:
            tally["BROKE AN INVARIANT"] += 1
            options = f"--seed {seed}{' --forgets' * arguments.forgets}"
            print(f"{violation}. Replay: python -m simulator.outages {options}", flush=True)
        tally["had a job give way"] += run.has_given_way
        tally.update(f"faults: {kind}" for kind in run.faults)
    print("\n".join(f"{count:6} {name}" for name, count in sorted(tally.items())))
    return int("BROKE AN INVARIANT" in tally)


sys.exit(main())
