"""Measure bare bandwidth, with the sweep and the table of ib_write_bw.

Rank 0 sends to each other rank in turn: first RC writes, if the fabric has them, and then through
the datagram channel that training uses, which is UDP where there is no RDMA.

examples:
  ibsync bench bw 1 7000                       on one machine
  ibsync bench bw node0 7000                   on the other
  srun -N 4 ibsync bench bw -s 1M -c RC --report_gbits
"""

import argparse
import dataclasses

from ibsync.cli.bench_ranks import add_rank_arguments, run_ranks, size_in_bytes
from ibsync.cli.command import whole_number
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import GroupSettings
from ibsync.errors import InputError

_SWEEP = tuple(2 << power for power in range(23))
_DEFAULT_MESSAGES, _DEFAULT_BYTES, _DEFAULT_DEPTH = 5000, 256 << 20, 128
_LARGEST_BYTES = 1 << 30
_MOST_BYTES_A_SIZE = 1 << 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in ib_write_bw")
    add = group.add_mutually_exclusive_group().add_argument
    add("-a", "--all", action="store_true", help="sizes from 2 B to 8 MiB (the default)")
    add("-s", "--size", type=size_in_bytes, help="only this size, such as 4096 or 1M")
    add = group.add_argument
    add(
        "-n",
        "--iters",
        metavar="N",
        type=whole_number(1, 10**7),
        help=f"messages of each size (default {_DEFAULT_MESSAGES}, or as many as make "
        f"{_DEFAULT_BYTES >> 20} MiB)",
    )
    add(
        "-t",
        "--tx-depth",
        metavar="N",
        type=whole_number(1, 8192),
        help=f"writes under way (default {_DEFAULT_DEPTH}), or datagrams "
        "(half of what the receiver holds)",
    )
    add("-c", "--connection", type=str.upper, choices=("RC", "UD"), help="only writes or datagrams")
    add("--report_gbits", action="store_true", help="in Gb/s, not MiB/s")
    add("-F", "--CPU-freq", action="store_true", help="no effect: the CPU's clock is not used")
    add_rank_arguments(parser, {"adapter": ["-d", "--ib-dev"], "gid_index": ["-x"], "sl": ["-S"]})


def run(arguments: argparse.Namespace) -> int:
    settings = GroupSettings.read(vars(arguments), as_flags=True)
    sizes = _SWEEP if arguments.size is None else (arguments.size,)
    if not 1 <= sizes[-1] <= _LARGEST_BYTES:
        raise InputError(f"The size (-s) is {arguments.size}; it must be from 1 to 1G.")
    if sizes[-1] * (arguments.iters or 1) > _MOST_BYTES_A_SIZE:
        raise InputError("That is over 1 TiB at one size. Lower -n.")

    from ibsync.bench import bandwidth
    from ibsync.collectives.group import launch_group

    messages = tuple(
        arguments.iters or min(_DEFAULT_MESSAGES, max(_DEFAULT_BYTES // size, 5)) for size in sizes
    )
    depth = arguments.tx_depth
    sweep = bandwidth.Sweep(sizes, messages, depth or _DEFAULT_DEPTH, depth, arguments.connection)
    description = {f"the benchmark's {name}": str(value) for name, value in vars(sweep).items()}
    # Ranks agree by TCP, so that they can still say what is wrong if RDMA does not work.
    by_tcp = dataclasses.replace(settings.network, transport="udp")

    def work(launch: LaunchConfig, prints: bool) -> int:
        if launch.alone or launch.clients == 0:
            raise InputError(
                "Bandwidth is between ranks. Give <nclients | server host> <port> on each machine, "
                "or --local 2."
            )
        control_settings = dataclasses.replace(settings, network=by_tcp)
        with launch_group(launch, control_settings, description) as group:
            tables = bandwidth.measure(group, sweep, settings, launch)
            if not prints:
                for table in tables:
                    list(table.rows)
            elif arguments.json:
                bandwidth.print_json(tables)
            else:
                bandwidth.print_tables(tables, arguments.report_gbits)
        return 0

    return run_ranks(arguments, work)
