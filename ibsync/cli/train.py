"""The `ib-train` command. It imports what is slow to load only once the arguments are good."""

import argparse
import contextlib
import dataclasses
import gc
import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import ibsync
from ibsync.caffe.ops.openmp import limit_spinning
from ibsync.cli.command import (
    Parser,
    add_local,
    add_options,
    add_precision,
    log_tag,
    parse_launch,
    status_of,
    whole_number,
)
from ibsync.config.devices import Devices, parse_devices, parse_gpu_flag
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import OPTIONS, Settings
from ibsync.errors import InputError
from ibsync.monitor.glog import can_show_footer, log_as_caffe

if TYPE_CHECKING:
    from ibsync.train.protocol.request import Request

log = logging.getLogger("ibsync")

_USAGE = """\
ib-train <peer,peer,...> <port> <solver.prototxt> [devices] [options]
       ib-train <nclients | server host> <port> <solver.prototxt> [devices] [options]
       ib-train <solver.prototxt> [devices] [options]"""

_DESCRIPTION = """\
Train a Caffe solver on one machine or on many.

devices is [gpu:[gpu:...]]cpu_solvers: the last field always counts CPU solvers.
With a list of peers, run the same command on each, and again whenever one dies:
it rejoins the job, or resumes it from the latest snapshot on any peer's disk.
With no address, the ranks are IBSYNC_PEERS, or those of mpirun, srun or torchrun."""

_EXAMPLES = """\
examples:
  ib-train n0,n1,n2 7000 solver.prototxt       the same on n0, n1 and n2
  ib-train 3 7000 solver.prototxt 0:1:4        server: GPUs 0 and 1, 4 CPU solvers, 3 clients
  ib-train 10.0.0.5 7000 solver.prototxt 0:0   client, or a later joiner: GPU 0 only
  ib-train solver.prototxt 2                   alone, with 2 CPU solvers
  ib-train solver.prototxt --local 2           2 ranks on this machine
  srun ib-train solver.prototxt --snapshot latest

signals: SIGHUP snapshots. SIGINT snapshots and stops the job. SIGTERM makes this
rank leave; if all ranks get it, the job writes a snapshot first."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run `ib-train`, and return its exit status."""
    arguments = _make_parser().parse_intermixed_args(argv)
    return status_of(lambda: _train(arguments), "ib-train")


def _make_parser() -> Parser:
    parser = Parser(
        prog="ib-train",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"ibsync {ibsync.__version__}")

    add = parser.add_argument_group("as in caffe train").add_argument
    add("--solver", "-solver", metavar="F", help="the solver, if not given by position")
    add("--weights", "-weights", metavar="F[,F...]", help="start from these layers' weights")
    add("--snapshot", "-snapshot", metavar="F|latest", help="resume from a .solverstate")
    add("--gpu", "-gpu", metavar="0,1|all", help="a solver on each of these GPUs")
    add("--stage", "-stage", metavar="A[,B...]", default="", help="the train net's stages")
    add("--level", "-level", metavar="N", type=whole_number(-(2**31), 2**31 - 1), default=0)
    for name, default in (("sigint_effect", "stop"), ("sighup_effect", "snapshot")):
        add(f"--{name}", f"-{name}", choices=("stop", "snapshot", "none"), default=default)

    group = parser.add_argument_group("the run")
    add = group.add_argument
    add("--set", action="append", default=[], metavar="FIELD=VALUE", help="change a solver field")
    add_local(group)
    add_precision(group)
    add(
        "--keep-snapshots",
        metavar="N",
        type=whole_number(1, 10**9),
        help="delete all but the last N",
    )

    add = parser.add_argument_group("watching").add_argument
    add("--metrics", metavar="FILE", type=Path, help="append the job's events, as JSON Lines")
    add("--tensorboard", metavar="DIR", type=Path, help="write TensorBoard's event files")
    add(
        "--prometheus",
        metavar="[HOST:]PORT",
        type=_listening_address,
        help="serve metrics over HTTP, on loopback unless a host is given",
    )
    add("--no-live", action="store_true", help="show the plain log on a terminal too")

    add_options(parser, "sync and network", OPTIONS.values())
    return parser


def _listening_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]") or "127.0.0.1", whole_number(1, 65535)(port)


def _train(arguments: argparse.Namespace) -> int:
    address, solver, devices = _split_words(arguments.words, arguments.solver)
    launch = parse_launch(address, arguments.local, peers=True)
    arguments.live = can_show_footer() and not arguments.no_live
    log_as_caffe(log_tag(launch), arguments.live)
    limit_spinning()
    with _importing():
        request = _make_request(arguments, solver, _choose_devices(devices, arguments.gpu), launch)

        from ibsync.train.local import run_local
        from ibsync.train.rank import run_rank

    if (arguments.local or 1) == 1:
        return run_rank(request, launch)

    def run_local_rank(launch: LaunchConfig, on_start: Callable[[], None]) -> int:
        log_as_caffe(log_tag(launch), arguments.live)
        sinks = dataclasses.replace(request.sinks, first_here=not launch.local_rank)
        return run_rank(dataclasses.replace(request, sinks=sinks), launch, on_start)

    return run_local(arguments.local, run_local_rank)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Keep what the block imports out of garbage collection.

    torch's objects live for good. Scanning them is slow, and unshares the forks' pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _split_words(words: list[str], solver: str | None) -> tuple[list[str], str, str | None]:
    """Return the address, if any, the solver and the device list."""
    if solver is not None:
        words = [] if words == ["train"] else words  # As in `caffe train -solver F`.
        at = 2 if len(words) >= 2 else 0
        words = [*words[:at], solver, *words[at:]]
    address, rest = (words[:2], words[2:]) if len(words) > 2 else ([], words)
    forgot_solver = len(words) == 2 and words[1].isdecimal() and not Path(words[0]).is_file()
    forgot_solver = forgot_solver and (words[0].isdecimal() or int(words[1][:9]) > 256)
    if not 1 <= len(rest) <= 2 or forgot_solver:
        raise InputError(
            "Give <nclients | server host> <port> <solver.prototxt> [devices], with a list of "
            "peers as the first if you like, or to train alone <solver.prototxt> [devices]. See "
            "ib-train --help."
        )
    return address, rest[0], rest[1] if len(rest) > 1 else None


def _choose_devices(listed: str | None, gpu: str | None) -> Devices | None:
    if listed is not None and gpu is not None:
        raise InputError(f"The device list {listed} and --gpu both choose devices. Keep one.")
    if gpu is not None:
        return parse_gpu_flag(gpu)
    return None if listed is None else parse_devices(listed)


def _make_request(
    arguments: argparse.Namespace, solver: str, devices: Devices | None, launch: LaunchConfig
) -> "Request":
    from ibsync.caffe.formats.config import load_solver
    from ibsync.monitor.sinks import SinkSettings
    from ibsync.train.protocol.request import Request

    settings = Settings.read(vars(arguments), as_flags=True)
    latest = arguments.snapshot == "latest"
    if arguments.weights and arguments.snapshot and not latest:
        raise InputError("Give --snapshot to resume or --weights to fine-tune, not both.")
    ranks = arguments.local or len(launch.peers) or 1 + (launch.clients or 0)
    if launch.server is None and settings.min_ranks > ranks:
        raise InputError(f"--min-ranks is {settings.min_ranks}, but the job starts with {ranks}.")
    stages = [stage for stage in arguments.stage.split(",") if stage]
    config = load_solver(solver, overrides=arguments.set, stages=stages, level=arguments.level)
    return Request(
        config=config,
        settings=settings,
        devices=devices,
        mixed_precision=arguments.precision == "bf16",
        weights=(arguments.weights,) if arguments.weights else (),
        snapshot=Path(arguments.snapshot) if arguments.snapshot and not latest else None,
        resume_latest=latest or bool(launch.peers),
        keep_snapshots=arguments.keep_snapshots,
        signal_effects={
            signal.SIGINT: arguments.sigint_effect,
            signal.SIGHUP: arguments.sighup_effect,
        },
        sinks=SinkSettings(
            metrics=arguments.metrics,
            tensorboard=arguments.tensorboard,
            prometheus=arguments.prometheus,
            live=arguments.live,
            first_here=not launch.local_rank,
            name=config.name,
            max_iter=config.param.max_iter,
        ),
    )
