"""Check this machine, or the links between several, and say how to mend what is wrong.

With an address, or under mpirun, srun or torchrun, every pair of ranks is tested for
unicast, multicast, MTU, loss, latency and bandwidth. The exit status is 1 if there
is a problem; warnings leave it 0.

examples:
  ibsync doctor                   this machine
  ibsync doctor 3 7000            on the server, which waits for 3 clients
  ibsync doctor 10.0.0.5 7000     on each client
  srun ibsync doctor --json
"""

import argparse
import json
import shutil
import sys

from ibsync.cli.command import add_options, log_tag, parse_launch
from ibsync.config.settings import OPTIONS, Settings
from ibsync.errors import InputError
from ibsync.monitor.glog import log_as_caffe
from ibsync.text import say

_TRAINING_ONLY = ("mode", "merge", "max_staleness", "min_ranks", "rejoin_timeout", "wire", "rails")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [<nclients | server host> <port>] [options]"
    parser.add_argument("address", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = (each for name, each in OPTIONS.items() if name not in _TRAINING_ONLY)
    add_options(parser, "network, as for ib-train", options)


def run(arguments: argparse.Namespace) -> int:
    import asyncio

    from ibsync.doctor.findings import Report
    from ibsync.doctor.links import check_links
    from ibsync.doctor.machine import check_machine

    if len(arguments.address) not in (0, 2):
        raise InputError("Give both <nclients | server host> and <port>, or neither.")
    launch = parse_launch(arguments.address, None)
    log_as_caffe(log_tag(launch))
    settings = Settings.read(vars(arguments), as_flags=True)
    report = Report(check_machine(settings.network))
    if launch.clients or launch.server:
        report = asyncio.run(check_links(launch, settings, report.findings))
    if launch.rank:
        return 0  # A launcher would kill rank 0 over a failure here, before it has printed.
    if arguments.json:
        print(json.dumps(report.to_json()))
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        for line in report.lines(width):
            say(line)
    return 1 if report.count("problem") else 0
