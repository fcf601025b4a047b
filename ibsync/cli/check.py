"""Tell whether a solver or a net can run, and list its layers. Needs no data.

The exit status is 0 if it can run, and 2 if not. Python layers are not run.

examples:
  ibsync check solvers/resnet50/solver.prototxt
"""

import argparse
import io
import sys
from pathlib import Path

from ibsync.cli import nets
from ibsync.text import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the prototxt of a solver or of a net")
    nets.add_state_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from ibsync.caffe.tools.checking import check

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a name's letters.
    check(arguments.file, say, stages=arguments.stage, level=arguments.level)
    say("")
    say(f"ibsync can run {arguments.file}.")
    return 0
