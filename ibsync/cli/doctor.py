"""Check this machine, or the links between several, and say how to mend what is wrong.

With an address, or under mpirun, srun or torchrun, every pair of ranks is tested for
unicast, multicast, MTU, loss, latency and bandwidth. The exit status is 1 if there
is a problem; warnings leave it 0.

--full then runs small jobs on each transport: exact sums, multicast, a kill, bandwidth
and the collectives. Rank 0 writes all of it to one file, which holds no key.

examples:
  ibsync doctor                   this machine
  ibsync doctor 3 7000            on the server, which waits for 3 clients
  ibsync doctor 10.0.0.5 7000     on each client
  srun ibsync doctor --json
  srun ibsync doctor --full
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from ibsync.cli.command import add_options, log_tag, parse_launch
from ibsync.config.settings import OPTIONS, Settings
from ibsync.doctor.findings import Report
from ibsync.errors import InputError
from ibsync.monitor.glog import log_as_caffe
from ibsync.text import printable, say

_TRAINING_ONLY = ("mode", "merge", "max_staleness", "min_ranks", "rejoin_timeout", "wire", "rails")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [<nclients | server host> <port>] [options]"
    parser.add_argument("address", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    about = "also run small jobs, and write a file to attach to a report; give it on all ranks"
    parser.add_argument("--full", action="store_true", help=about)
    about = "the file of --full (default ibsync-doctor-DATE-TIME.json)"
    parser.add_argument("--output", metavar="FILE", type=Path, help=about)
    options = (each for name, each in OPTIONS.items() if name not in _TRAINING_ONLY)
    add_options(parser, "network, as for ib-train", options)


def run(arguments: argparse.Namespace) -> int:
    import asyncio

    from ibsync.doctor.machine import check_machine

    if len(arguments.address) not in (0, 2):
        raise InputError("Give both <nclients | server host> and <port>, or neither.")
    launch = parse_launch(arguments.address, None)
    has_peers = bool(launch.clients or launch.server)
    if arguments.output and not arguments.full:
        raise InputError("--output names the file that --full writes. Give --full too.")
    if arguments.full and not has_peers:
        raise InputError(
            "--full needs two or more ranks. Start `ibsync doctor --full 1 7000` on one machine "
            "and `ibsync doctor --full HOST 7000` on another, or use a launcher."
        )
    log_as_caffe(log_tag(launch))
    settings = Settings.read(vars(arguments), as_flags=True)
    report, record = Report(check_machine(settings.network)), None
    if arguments.full:
        from ibsync.trials.record import Record
        from ibsync.trials.series import examine_fully

        record = None if launch.server else Record(arguments.output)
        report = asyncio.run(examine_fully(launch, settings, report.findings, record))
    elif has_peers:
        from ibsync.doctor.links import examine_links

        report = asyncio.run(examine_links(launch, settings, report.findings))
    if launch.rank:
        return 0  # A launcher would kill rank 0 over a failure here, before it has printed.
    try:
        _print(report, arguments.json)
    finally:  # The output's reader may have gone.
        if record:
            record.write(report)
    if record:
        where = f"The report is in {record.path}. It names hosts and addresses, and holds no key."
        print(printable(where), file=sys.stderr if arguments.json else sys.stdout)
    return 1 if report.count("problem") else 0


def _print(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.to_json()), flush=True)
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        for line in report.lines(width):
            say(line)
