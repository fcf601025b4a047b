"""The `ibsync` command.

Each subcommand is a module of this package with `add_arguments(parser)` and `run(arguments)`. The
first line of its docstring is its summary, and the rest ends its help. It imports what is slow to
load inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
from collections.abc import Sequence

import ibsync
from ibsync.cli.exits import Parser, status_of
from ibsync.monitor.glog import log_as_caffe

_COMMANDS = ("data", "check", "test", "time", "doctor", "bench", "schedule", "report")
_EXAMPLES = """\
examples:
  ibsync data fashion-mnist                     make the data for solvers/lenet
  ibsync check solvers/lenet/solver.prototxt    can it run?
  ibsync doctor                                 is this machine ready for RDMA?"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="ibsync", description="Tools around training. To train, run ib-train.")
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument("--version", action="version", version=f"ibsync {ibsync.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"ibsync.cli.{name}")
        summary, _, rest = (module.__doc__ or "").partition("\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=rest.strip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    log_as_caffe()
    return status_of(lambda: arguments.run(arguments), f"ibsync {arguments.command}")
