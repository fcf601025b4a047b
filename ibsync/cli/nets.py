"""`ibsync check`, `test` and `time`. Their options also take Caffe's one-dash spelling."""

import argparse
import contextlib
import io
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ibsync.caffe.ops import openmp
from ibsync.cli.command import Command, whole_number
from ibsync.errors import InputError
from ibsync.text import say

if TYPE_CHECKING:
    from ibsync.caffe.net.net import Net

log = logging.getLogger("ibsync")

_MAX_INT = 2**31 - 1
_level, _count = whole_number(-_MAX_INT - 1, _MAX_INT), whole_number(1, _MAX_INT)


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the prototxt of a solver or of a net")
    _add_state_options(parser)


def _check(arguments: argparse.Namespace) -> int:
    from ibsync.caffe.tools.checking import check

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a name's letters.
    check(arguments.file, say, stages=arguments.stage, level=arguments.level)
    say("")
    say(f"ibsync can run {arguments.file}.")
    return 0


CHECK = Command(
    """Tell whether a solver or a net can run, and list its layers. Needs no data.

The exit status is 0 if it can run, and 2 if not. Python layers are not run.

examples:
  ibsync check solvers/resnet50/solver.prototxt""",
    _add_check_arguments,
    _check,
)


def _test(arguments: argparse.Namespace) -> int:
    with _open_net(arguments, train=False, backward=False) as net:
        from ibsync.caffe.net.evaluate import log_scores

        log_scores(net, arguments.iterations)
    return 0


TEST = Command(
    """Score a trained net on its test data, as `caffe test` does.

examples:
  ibsync test --model solvers/lenet/net.prototxt --weights snapshots/lenet_iter_3200.caffemodel
""",
    lambda parser: _add_run_options(parser, needs_weights=True),
    _test,
)


def _add_time_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_options(parser, needs_weights=False)
    phases = ["TRAIN", "TEST"]
    about = "the phase whose layers run (default: %(default)s)"
    _add_option(parser, "phase", type=str.upper, choices=phases, default="TRAIN", help=about)


def _time(arguments: argparse.Namespace) -> int:
    with _open_net(arguments, train=arguments.phase == "TRAIN", backward=True) as net:
        from ibsync.caffe.tools.timing import log_times

        log_times(net, arguments.iterations)
    return 0


TIME = Command(
    """Time each layer's forward and backward pass, as `caffe time` does.

examples:
  ibsync time --model solvers/lenet/net.prototxt --iterations 20""",
    _add_time_arguments,
    _time,
)


def _add_option(parser: argparse.ArgumentParser, name: str, **settings: Any) -> None:
    parser.add_argument(f"--{name}", f"-{name}", **settings)


def _add_state_options(parser: argparse.ArgumentParser) -> None:
    stages = "the net's stages, with commas between them"
    _add_option(parser, "stage", type=_words, action="extend", default=[], help=stages)
    _add_option(
        parser, "level", type=_level, default=0, help="the net's level (default: %(default)s)"
    )


def _add_run_options(parser: argparse.ArgumentParser, *, needs_weights: bool) -> None:
    _add_option(
        parser, "model", type=Path, required=True, metavar="FILE", help="the net's prototxt"
    )
    weights = "a .caffemodel, or several with commas between them"
    _add_option(parser, "weights", required=needs_weights, metavar="FILE", help=weights)
    batches = "the number of batches (default: %(default)s)"
    _add_option(parser, "iterations", type=_count, default=50, metavar="N", help=batches)
    _add_option(parser, "gpu", type=_gpu, metavar="N", help="run on this GPU, not on the CPU")
    _add_state_options(parser)


@contextlib.contextmanager
def _open_net(arguments: argparse.Namespace, *, train: bool, backward: bool) -> Iterator["Net"]:
    """Yield the net that the options of `_add_run_options` describe, with its weights."""
    from ibsync.caffe.formats.netspec import load_net

    spec = load_net(arguments.model, train=train, stages=arguments.stage, level=arguments.level)

    openmp.limit_spinning()
    import torch

    from ibsync.caffe.net import weights
    from ibsync.caffe.net.net import Net

    paths = weights.find([arguments.weights], Path()) if arguments.weights is not None else []
    gpu = arguments.gpu
    if gpu is not None and gpu >= (count := torch.cuda.device_count()):
        raise InputError(f"There is no GPU {gpu}: torch sees {count}. Leave --gpu out for the CPU.")
    log.info("Use CPU." if gpu is None else f"Use GPU with device ID {gpu}")
    net = Net(spec, device="cpu" if gpu is None else f"cuda:{gpu}")
    with contextlib.closing(net.build(weight_copies=1 + backward)):
        if paths:
            weights.load(net, paths)
        yield net


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _gpu(text: str) -> int:
    """Parse `--gpu`. Of a list it takes the first, as Caffe does."""
    return 0 if text == "all" else whole_number(0, _MAX_INT)(text.partition(",")[0])
