"""Write one self-contained HTML page from the files of ib-train --metrics or IBSync(metrics=).

It shows loss and accuracy by iteration and by time, each rank's throughput and
traffic, and the ranks that joined or went. Several runs stand side by side.

examples:
  ibsync report run.jsonl
  ibsync report async.jsonl sync.jsonl -o compare.html
"""

import argparse
import os
from pathlib import Path

from ibsync import extras
from ibsync.errors import InputError
from ibsync.text import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("metrics", nargs="+", type=Path, metavar="METRICS", help="may be gzipped")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="default %(default)s",
    )


def run(arguments: argparse.Namespace) -> int:
    extras.require("report", "The report")

    from ibsync.monitor.report.runs import read_runs

    paths, output = arguments.metrics, arguments.output
    runs = [run for path in paths for run in read_runs(path, _label(path, paths))]
    if output.exists() and any(output.samefile(path) for path in paths):
        raise InputError(f"--output {output} is one of the metrics files. Name another.")

    from ibsync.monitor.report.page import make_page

    try:
        output.write_text(make_page(runs), encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}.") from None
    say(f"Wrote {output}: {len(runs)} run{'s' * (len(runs) > 1)}.")
    return 0


def _label(path: Path, paths: list[Path]) -> str:
    """As much of the path as tells it from the others."""
    shared = os.path.commonpath([each.absolute().parent for each in paths])
    return str(path.absolute().relative_to(shared)).removesuffix(".gz").removesuffix(".jsonl")
