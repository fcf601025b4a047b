"""Measure the network, the collectives and training.

Start it on every machine, as ib-train is started: with <nclients | server host> <port>, or under
mpirun, srun or torchrun. With --local N it starts N ranks on this machine.

examples:
  ibsync bench bw 1 7000                 on one machine
  ibsync bench bw node0 7000             on the other
  ibsync bench allreduce --local 2 -b 8 -e 64M -f 2
"""

import argparse
import importlib

# Each benchmark's module of this package, which is written as those in main.py are. In its
# docstring, NAME stands for the benchmark's name.
_BENCHMARKS = {
    "allreduce": "bench_collective",
    "allgather": "bench_collective",
    "reducescatter": "bench_collective",
    "broadcast": "bench_collective",
    "bw": "bench_bw",
    "train": "bench_train",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True, metavar="BENCHMARK")
    for name, module_name in _BENCHMARKS.items():
        module = importlib.import_module(f"ibsync.cli.{module_name}")
        summary, _, rest = (module.__doc__ or "").replace("NAME", name).partition("\n")
        benchmark = benchmarks.add_parser(name, help=summary, description=summary)
        benchmark.epilog, benchmark.formatter_class = rest.strip(), parser.formatter_class
        module.add_arguments(benchmark)
        benchmark.set_defaults(measure=module.run)


def run(arguments: argparse.Namespace) -> int:
    status: int = arguments.measure(arguments)
    return status
