"""How often the host can merge for several GPU contexts at VGG-16's size. Needs no GPU.

    python benchmarks/library_contexts.py [--contexts 8] [--json FILE]

It times the host's whole part in a round: each context's thread merges its model into one flat
buffer, a staging slot at a time. The copies over PCIe, which would overlap that, are left out.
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
from ibsync.sync.merge.policy import MergeOptions, MergePolicy
from ibsync.sync.tensors.device_context import PIECE_FLOATS

VGG16_FLOATS = 138_357_544
ROUNDS = 3
# The merge reads the slot, its base and the buffer's position and pending part, and writes all but
# the position. With other ranks it reads the delta in flight too; and each copy is one more pass.
PASSES = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contexts", type=int, default=8)
    parser.add_argument("--floats", type=int, default=VGG16_FLOATS)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    buffer = _native.Buffer(args.floats, 1024, 1)
    buffer.alone, buffer.solvers = True, args.contexts + 1
    mergings = [MergePolicy(buffer, "adaptive", MergeOptions()) for _ in range(args.contexts)]
    # A slot keeps the last piece's values, which differ from the next piece's everywhere.
    slots = np.random.default_rng(0).random((args.contexts, 3, PIECE_FLOATS), np.float32)

    def run_round(index: int) -> None:
        rows = [
            (start, min(PIECE_FLOATS, args.floats - start), slots[index, piece % 3].ctypes.data)
            for piece, start in enumerate(range(0, args.floats, PIECE_FLOATS))
        ]
        pieces = (_native.Segments([(*row, _native.Format.FLOAT32)]) for row in rows)
        mergings[index].merge(pieces, training=True)

    seconds = []
    with ThreadPoolExecutor(args.contexts) as threads:
        for _ in range(1 + ROUNDS):
            began = time.perf_counter()
            list(threads.map(run_round, range(args.contexts)))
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
