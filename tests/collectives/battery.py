"""Compares every collective with numpy, on whatever group it is given.

Run as a program, it does so on test hosts or virtual hosts: battery.py SERVER PORT [RANKS_A_HOST].
"""

import functools
import hashlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ibsync.collectives.group import Group

TYPES = ["float32", "float64", "float16"]
TYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# In float32 these reach every algorithm, and the largest has several tiles in a chunk.
COUNTS = (0, 1, 2, 7, 1009, 16411, 65537, 400009)
REDUCERS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def inputs(ranks, count, dtype):
    """Small whole numbers, whose sums are exact in every type and every order."""
    values = np.random.default_rng(count).integers(0, 15, (ranks, count), np.int8)
    return (values if np.dtype(dtype).kind == "u" else values - 7).astype(dtype)


def reduced(rows, op):
    if op == "mean":
        return (rows.sum(0, np.float64) / len(rows)).astype(rows.dtype)
    return functools.reduce(REDUCERS[op], rows)


def same(got, expected):
    assert got.dtype == expected.dtype
    assert got.shape == expected.shape
    assert np.array_equal(got, expected), f"{np.flatnonzero(got != expected)[:5]} of {got.size}"


def check_reductions(group, count, dtype, op):
    rank, size = group.rank, group.size
    rows = inputs(size, count, dtype)
    mine, expected = rows[rank].copy(), reduced(rows, op)
    same(group.all_reduce(mine, op, out=np.ones_like(mine)), expected)
    same(mine, rows[rank])
    same(group.all_reduce(mine, op), expected)
    part = count // size
    mine, expected = rows[rank, : part * size].copy(), expected[rank * part : (rank + 1) * part]
    same(group.reduce_scatter(mine, op), expected)
    same(mine, rows[rank, : part * size])
    same(group.reduce_scatter(mine, op, out=mine[rank * part : (rank + 1) * part]), expected)


def check_copies(group, count, dtype):
    rank, size = group.rank, group.size
    rows = inputs(size, count, dtype)
    same(group.all_gather(rows[rank]), rows)
    room = np.ones_like(rows)
    room[rank] = rows[rank]
    same(group.all_gather(room[rank], out=room), rows)
    for root in {0, count % size, size - 1}:
        same(group.broadcast(rows[rank].copy(), root), rows[root])
    parts = rows[:, : count // size * size].reshape(size, size, count // size)
    same(group.all_to_all(parts[rank]), parts[:, rank])
    group.barrier()


def check_everything(group, counts=COUNTS):
    """Return a digest of sums that do round, which must be the same on all ranks."""
    digest = hashlib.sha256()
    for count in counts:
        check_reductions(group, count, "float32", "sum")
        check_copies(group, count, "float32")
        noise = np.random.default_rng(count).standard_normal((group.size, count), np.float32)
        total = group.all_reduce(noise[group.rank].copy(), "mean")
        np.testing.assert_allclose(total, noise.mean(0), atol=1e-6)
        digest.update(total.tobytes())
    for dtype in TYPES:
        for op in ("sum", "mean", "min", "max"):
            check_reductions(group, 131, dtype, op)
    check_reductions(group, 70001, "float16", "mean")
    check_reductions(group, 70001, "int8", "max")
    check_reductions(group, 70001, "float64", "min")
    return digest.hexdigest()


def on_host(server, port, ranks_a_host=1, counts=COUNTS, **options):
    def run(local):
        clients = int(os.environ["NODES"]) * ranks_a_host - 1
        place = {"server": server} if local or int(os.environ["NODE"]) else {"clients": clients}
        with Group(**place, port=port, **options) as group:
            return f"{group.size} ranks by {group.transport}: {check_everything(group, counts)}"

    with ThreadPoolExecutor(ranks_a_host) as threads:
        print(*set(threads.map(run, range(ranks_a_host))), flush=True)


if __name__ == "__main__":
    on_host(sys.argv[1], *map(int, sys.argv[2:]))
