"""The `ibsync` command.

A subcommand imports what is slow to load only when it runs, so that `--help` answers at once.
"""

import argparse
from collections.abc import Sequence

import ibsync
from ibsync.cli import bench_bw, bench_collective, bench_train, data, doctor, nets, report, schedule
from ibsync.cli.command import Command, Parser, add_commands, status_of
from ibsync.monitor.glog import log_as_caffe

_BENCH_HELP = """\
Measure the network, the collectives and training.

Start it on every machine, as ib-train is started: with <nclients | server host> <port>, or under
mpirun, srun or torchrun. With --local N it starts N ranks on this machine.

examples:
  ibsync bench bw 1 7000                 on one machine
  ibsync bench bw node0 7000             on the other
  ibsync bench allreduce --local 2 -b 8 -e 64M -f 2"""
_BENCHMARKS = {
    **dict.fromkeys(bench_collective.KINDS, Command.of(bench_collective)),
    "bw": Command.of(bench_bw),
    "train": Command.of(bench_train),
}
_COMMANDS = {
    "data": Command.of(data),
    "check": nets.CHECK,
    "test": nets.TEST,
    "time": nets.TIME,
    "doctor": Command.of(doctor),
    "bench": Command(_BENCH_HELP, lambda parser: add_commands(parser, "benchmark", _BENCHMARKS)),
    "schedule": Command.of(schedule),
    "report": Command.of(report),
}
_EXAMPLES = """\
examples:
  ibsync data fashion-mnist                     make the data for solvers/lenet
  ibsync check solvers/lenet/solver.prototxt    can it run?
  ibsync doctor                                 is this machine ready for RDMA?"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run `ibsync`, and return its exit status."""
    parser = Parser(prog="ibsync", description="Tools around training. To train, run ib-train.")
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument("--version", action="version", version=f"ibsync {ibsync.__version__}")
    add_commands(parser, "command", _COMMANDS)
    arguments = parser.parse_args(argv)
    log_as_caffe()
    return status_of(lambda: arguments.run(arguments), f"ibsync {arguments.command}")
