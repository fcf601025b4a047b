"""How often the host can merge for several GPU contexts at VGG-16's size. Needs no GPU.

    python benchmarks/library_contexts.py [--contexts 8] [--json FILE]

It times the host's whole part in a round: for each piece, a context's thread reads the position
into its slot and adds a delta from there. The copies over PCIe and the GPU's work are left out.
"""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ibsync.engine import _native
from ibsync.sync.tensors.device_merger import PIECE_FLOATS, THREADS

VGG16_FLOATS = 138_357_544
ROUNDS = 3
# The position and the pending part are read and the slot is written; then the slot and the pending
# part are read, and that is written. With other ranks the delta in flight is read too, and each
# copy is one more pass.
PASSES = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contexts", type=int, default=8)
    parser.add_argument("--floats", type=int, default=VGG16_FLOATS)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    buffer = _native.Buffer(args.floats, 1024, 1)
    buffer.alone, buffer.solvers = True, args.contexts + 1
    buffer.load(np.ones(args.floats, np.float32))
    slots = np.empty((args.contexts * THREADS, PIECE_FLOATS), np.float32)

    def run_thread(index: int) -> None:
        for start in range(0, args.floats, PIECE_FLOATS)[index % THREADS :: THREADS]:
            slot = slots[index, : args.floats - start]
            buffer.read_part(slot, start)
            _native.add_delta(buffer, slot, start)

    seconds = []
    with ThreadPoolExecutor(len(slots)) as threads:
        for _ in range(1 + ROUNDS):
            began = time.perf_counter()
            list(threads.map(run_thread, range(len(slots))))
            seconds.append(time.perf_counter() - began)
    median_s = statistics.median(seconds[1:])
    moved_gb = args.contexts * PASSES * 4 * args.floats / 1e9
    print(
        f"{args.contexts} contexts on {len(os.sched_getaffinity(0))} cores: each merges "
        f"{1 / median_s:.2f} times a second. A round of all reads and writes {moved_gb:.1f} GB, "
        f"at {moved_gb / median_s:.1f} GB/s"
    )
    if args.json:
        work = f"The host's part in a round of {args.contexts} GPU contexts"
        args.json.write_text(
            json.dumps([{"work": work, "unit": "s", "samples": {"ibsync": seconds[1:]}}])
        )


if __name__ == "__main__":
    main()
