"""Measure images/s on synthetic data, over batch sizes, ranks and solvers.

Efficiency is the measured rate over N times one solver's, for N solvers in all.
Each run is a real ib-train, which listens on the port after the given one.

examples:
  ibsync bench train --model lenet --local 2 --against ddp
  ibsync bench train 3 7000 --model resnet50 --batch 32,64 --solvers 1,8   the server
  ibsync bench train node0 7000 --model resnet50 --batch 32,64 --solvers 1,8
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable

from ibsync.cli.bench_ranks import add_rank_arguments, run_ranks
from ibsync.cli.command import add_options, add_precision, whole_number
from ibsync.config.devices import MAX_SOLVERS
from ibsync.config.launch import MAX_RANKS, LaunchConfig
from ibsync.config.options import read_options
from ibsync.config.settings import GROUP_OPTIONS, OPTIONS, GroupSettings, Settings
from ibsync.errors import InputError

_MODELS = ("vgg16", "inception3", "resnet50", "lenet", "alexnet", "resnet20")
_TRAINING_OPTIONS = ("mode", "wire", "rails", "multicast")


def _numbers(highest: int) -> Callable[[str], tuple[int, ...]]:
    return lambda text: tuple(sorted(set(map(whole_number(1, highest), text.split(",")))))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, choices=_MODELS)
    add(
        "--batch", metavar="N,...", type=_numbers(10**6), help="for each solver; default: the net's"
    )
    add("--ranks", metavar="N,...", type=_numbers(MAX_RANKS), help="default: 1, 2, 4, ... and all")
    add("--solvers", metavar="N,...", type=_numbers(MAX_SOLVERS), default=(1,), help="in each rank")
    add("--cpu", action="store_true", help="leave the GPUs unused")
    add("--steps", metavar="N", type=whole_number(4, 10**6), help="timed, for each solver")
    add("--against", choices=["ddp"], help="also run DDP: NCCL on GPUs, Gloo on CPUs")
    add_precision(parser)
    add_rank_arguments(parser, {})
    add_options(parser, "training", (OPTIONS[name] for name in _TRAINING_OPTIONS))


def run(arguments: argparse.Namespace) -> int:
    from ibsync.bench import train
    from ibsync.collectives.group import launch_group

    settings = GroupSettings.read(vars(arguments), as_flags=True)
    flags = vars(arguments) | {"transport": settings.network.transport}
    Settings.read(flags, as_flags=True)  # Refuses now what ib-train would.
    given = read_options(OPTIONS.values(), flags, as_flags=True)
    for name, option in GROUP_OPTIONS.items():  # ib-train has no flags for some of them.
        if name not in OPTIONS and flags[name]:
            os.environ[option.variable] = flags[name]
    sweep = train.Sweep(
        model=arguments.model,
        batches=arguments.batch or (),
        ranks=arguments.ranks or (),
        solvers=arguments.solvers,
        steps=arguments.steps or 0,
        cpu=arguments.cpu,
        ddp=bool(arguments.against),
        precision=arguments.precision,
    )
    options = {OPTIONS[name].flag: str(value) for name, value in given.items()}
    description = {f"the benchmark's {name}": str(value) for name, value in vars(sweep).items()}
    by_tcp = dataclasses.replace(settings.network, transport="udp")

    def work(launch: LaunchConfig, prints: bool) -> int:
        control_settings = dataclasses.replace(settings, network=by_tcp)
        with launch_group(launch, control_settings, description) as group:
            if max(sweep.ranks, default=1) > group.size:
                raise InputError(
                    f"--ranks goes up to {max(sweep.ranks)}, but the benchmark has {group.size}. "
                    "Start it on more machines, or with --local N."
                )
            bench = train.Bench(group, launch, sweep, options)
            if prints and group.rank:
                print("The server prints the figures.", file=sys.stderr)
            if group.rank:
                list(bench.rows())
            elif arguments.json:
                train.print_json(bench.setting, bench.rows())
            else:
                train.print_table(bench.setting, bench.rows())
        return 0

    return run_ranks(arguments, work)
