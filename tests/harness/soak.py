"""Ranks of ib-train come and go for a long time, while two that stay are watched for leaks."""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter

import psutil

from harness import Hosts, jobs, processes

MOST_GROWTH_BYTES = 4 << 20
WAYS_OUT = (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP)


def usage(rank):
    """Of the rank's process and its solver's."""
    family = [psutil.Process(pid) for pid in rank.family()]
    return sum(each.memory_info().rss for each in family), sum(each.num_fds() for each in family)


def soak(minutes, folder):
    """Return, for each round, the usage of the leader and of a client."""
    chance, samples, ways = random.Random(0), [], Counter()
    solver = jobs.write_job(folder, paced=True)
    options = [solver, 1, "--peer-timeout=4", "--keep-snapshots=2", f"--metrics={folder}/metrics"]
    options += jobs.settings(max_iter=10**9, snapshot=500, display=200, test_interval=1000)
    env = {"PYTHONPATH": folder, "OMP_NUM_THREADS": 1, "TRAIN_PAUSE": 0.02}
    with Hosts(3, loss=1, timeout_s=60 * minutes + 600) as hosts:

        def start(host, first):
            return hosts.start(host, ["ib-train", first, 7000, *options], env=env, cwd=folder)

        stayers = [start(0, 1), start(1, hosts.address(0))]
        stayers[0].wait_for("Start training")
        end = time.monotonic() + 60 * minutes
        while time.monotonic() < end:
            visitor = start(2, hosts.address(chance.randrange(2)))
            visitor.wait_for("Start training")
            time.sleep(chance.uniform(1, 10))
            way = chance.choice(WAYS_OUT)
            ways[way.name] += 1
            visitor.signal(way)
            (number,) = visitor.find(r"Rank (\d+) of")
            stayers[1].wait_for(f"Rank {number} on .* is gone")
            processes.started.pop().end()
            time.sleep(4)  # Until the last call to the visitor's port has been given up.
            samples.append([usage(rank) for rank in stayers])
            print(f"{len(samples):4} {way.name:8} bytes and descriptors: {samples[-1]}", flush=True)
        stayers[0].signal(signal.SIGINT)
        first, second = jobs.digests(*(rank.finish(128 + signal.SIGINT) for rank in stayers))
        assert first == second
        print(dict(ways), "in", max(jobs.iterations_shown(stayers[0].output)), "iterations")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    os.environ["IBSYNC_KEY"] = "the soak's key"
    try:
        with tempfile.TemporaryDirectory() as folder:
            samples = soak(parser.parse_args().minutes, folder)
    finally:
        while processes.started:
            processes.started.pop().end()
    quarter, flat = max(1, len(samples) // 4), True
    for index, name in enumerate(("leader", "client")):
        early, late = (
            [statistics.median(each[index][kind] for each in part) for kind in range(2)]
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        print(
            f"The {name}, from the second quarter to the last: {early[0] / 2**20:.1f} to "
            f"{late[0] / 2**20:.1f} MiB, {early[1]:g} to {late[1]:g} descriptors"
        )
        flat &= late[0] - early[0] < MOST_GROWTH_BYTES and late[1] <= early[1]
    return int(not flat)


if __name__ == "__main__":
    sys.exit(main())
