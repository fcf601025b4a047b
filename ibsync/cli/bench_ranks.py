"""What the network benchmarks share: their ranks, their network options and their output."""

import argparse
import dataclasses
import functools
import logging
import os
import re
import signal
from collections.abc import Callable

from ibsync.cli.command import add_local, add_options, parse_launch, status_of
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import GROUP_OPTIONS
from ibsync.errors import ClusterError, InputError

# Is given its place and whether it is to print, and returns an exit status.
Work = Callable[[LaunchConfig, bool], int]

_LARGEST_BYTES = 1 << 40


def size_in_bytes(text: str) -> int:
    """Parse a size such as 8, 64K, 1.5M or 2GiB, in powers of two."""
    if found := re.fullmatch(r"(\d{1,13}(?:\.\d{1,9})?) ?(?:([KMG])i?)?B?", text, re.I | re.ASCII):
        size = int(float(found[1]) * 1024 ** " KMG".index((found[2] or " ").upper()))
        if size <= _LARGEST_BYTES:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K, 1M or 2G")


def add_rank_arguments(parser: argparse.ArgumentParser, aliases: dict[str, list[str]]) -> None:
    """Add the address, `--local`, `--json` and the network's options."""
    parser.usage = "%(prog)s [<nclients | server host> <port>] [options]"
    parser.add_argument("address", nargs="*", help=argparse.SUPPRESS)
    add_local(parser)
    about = "print one JSON object in place of the table"
    parser.add_argument("--json", action="store_true", help=about)
    add_options(parser, "network", GROUP_OPTIONS.values(), aliases)


def run_ranks(arguments: argparse.Namespace, work: Work, ranks_each: int = 1) -> int:
    """Run `work` on each rank of this process, and return the exit status.

    Each process that the user or a launcher has started stands for `ranks_each` ranks.
    """
    from ibsync.train.local import run_local
    from ibsync.train.worker import processes

    if len(arguments.address) not in (0, 2):
        raise InputError("Give <nclients | server host> <port>, or --local N, or use a launcher.")
    launch = parse_launch(arguments.address, arguments.local)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A native measurement would not notice Python's.
    if launch.alone:
        if (count := (arguments.local or 1) * ranks_each) == 1:
            return work(launch, True)
        logging.getLogger("ibsync").setLevel(logging.WARNING)
        return run_local(count, lambda launch, _: work(launch, launch.rank == 0))
    first, *rest = (_launch_of(index, ranks_each, launch) for index in range(ranks_each))
    children = [processes.fork(functools.partial(_run_extra_rank, work, each)) for each in rest]
    status = work(first, not launch.rank)
    for child in children:
        os.waitpid(child, 0)
    return status


def _launch_of(index: int, count: int, launch: LaunchConfig) -> LaunchConfig:
    serves = launch.clients is not None and index == 0
    return dataclasses.replace(
        launch,
        clients=((launch.clients or 0) + 1) * count - 1 if serves else None,
        server=None if serves else launch.server or "127.0.0.1",
        rank=None if launch.rank is None else launch.rank * count + index,
        local_rank=launch.local_rank * count + index,
        local_size=launch.local_size * count,
    )


def _run_extra_rank(work: Work, launch: LaunchConfig) -> int:
    def quietly() -> int:
        try:
            return work(launch, False)
        except ClusterError:  # The first rank of this process tells of it.
            return 1

    logging.getLogger("ibsync").setLevel(logging.WARNING)
    return status_of(quietly, "ibsync bench")
