"""A rank that adds whole numbers to a shared array, so that any lost or doubled delta shows.

Each rank has a lane: every `LANES`-th element, which only it adds to, one for each step. All ranks
also add to the last lane. Run as a program, it takes `IBSync`'s keywords as JSON, and prints JSON.
"""

import ctypes
import hashlib
import json
import logging
import select
import signal
import sys
import time

import numpy as np

from ibsync import IBSync, IBSyncError

LANES = 8


def add(
    lane,
    steps=None,
    floats=100_003,
    pause_s=0.0,
    idle_after=None,
    between_steps=lambda: None,
    until=lambda: select.select([sys.stdin], [], [], 0)[0],
    **keywords,
):
    """Without `steps`, go on `until`: by default, a line comes on the standard input."""
    array = np.zeros(floats, np.float32)
    taken = 0
    with IBSync(array, merge="sum", **keywords) as sync:
        print(f"Adding as rank {sync.rank}", flush=True)
        while taken != steps and (steps or not until()):
            array[lane::LANES] += 1
            array[LANES - 1 :: LANES] += 1
            sync.step()
            taken += 1
            if taken == idle_after:
                print("Idle", flush=True)
                time.sleep(1000)
            if taken % 20 == 0:
                print(f"Step {taken} among {sync.size}", flush=True)
            time.sleep(pause_s)
            between_steps()
    lanes = [array[index::LANES] for index in range(LANES)]
    whole = floats // LANES * LANES
    return {
        "lane": lane,
        "steps": taken,
        "lanes": [[float(each.min()), float(each.max())] for each in lanes],
        # A dead rank's last delta may be in one chunk and not the next, but never in part of one.
        "imbalance": float(abs(array[:whole].reshape(-1, LANES) @ ([1] * 7 + [-1])).max()),
        "digest": hashlib.sha256(array.data).hexdigest(),
        "stats": sync.stats(),
    }


def command(lane, **keywords):
    return [sys.executable, __file__, json.dumps({"lane": lane, **keywords})]


def result(output):
    lines = [line for line in output.splitlines() if line.startswith("{")]
    assert lines, output
    return json.loads(lines[-1])


def check(results, everyone_survived=True):
    """Every survivor's steps are there exactly once, and all hold the same bits."""
    assert len({each["digest"] for each in results}) == 1
    lanes = results[0]["lanes"]
    for each in results:
        assert lanes[each["lane"]] == [each["steps"]] * 2
    total = sum(each["steps"] for each in results)
    if everyone_survived:
        assert lanes[-1] == [total] * 2
    else:
        assert lanes[-1][0] >= total
        assert results[0]["imbalance"] == 0


def hold_the_gil(*_):
    ctypes.PyDLL(None).sleep(8)
    print("Let go of the GIL", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, hold_the_gil)
    logging.basicConfig(level=logging.INFO, format="%(created).3f %(message)s")
    try:
        print(json.dumps(add(**json.loads(sys.argv[1]))))
    except IBSyncError as error:
        sys.exit(f"{type(error).__name__}: {error}")
