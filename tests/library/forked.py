"""python forked.py RANKS PORT SCRIPT ARGUMENTS: starts ranks that share one import of torch."""

import multiprocessing
import os
import runpy
import sys

import torch._dynamo  # noqa: F401


def run(rank, size, port, command):
    place = {"RANK": rank, "WORLD_SIZE": size, "IBSYNC_SERVER": f"127.0.0.1:{port}"}
    place |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size, "IBSYNC_PEER_TIMEOUT": 60}
    os.environ.update({name: str(value) for name, value in place.items()})
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _, size, port, *command = sys.argv
    forking = multiprocessing.get_context("fork")
    ranks = [forking.Process(target=run, args=(n, size, port, command)) for n in range(int(size))]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
