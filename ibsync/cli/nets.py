"""The options that `check`, `test` and `time` share, also in Caffe's one-dash spelling."""

import argparse
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ibsync.caffe.ops import openmp
from ibsync.cli.arguments import whole_number
from ibsync.errors import InputError

if TYPE_CHECKING:
    from ibsync.caffe.net.net import Net

log = logging.getLogger("ibsync")

_MAX_INT = 2**31 - 1
_level, _count = whole_number(-_MAX_INT - 1, _MAX_INT), whole_number(1, _MAX_INT)


def add_option(parser: argparse.ArgumentParser, name: str, **settings: Any) -> None:
    parser.add_argument(f"--{name}", f"-{name}", **settings)


def add_state_options(parser: argparse.ArgumentParser) -> None:
    stages = "the net's stages, with commas between them"
    add_option(parser, "stage", type=_words, action="extend", default=[], help=stages)
    add_option(
        parser, "level", type=_level, default=0, help="the net's level (default: %(default)s)"
    )


def add_run_options(parser: argparse.ArgumentParser, *, needs_weights: bool) -> None:
    add_option(parser, "model", type=Path, required=True, metavar="FILE", help="the net's prototxt")
    weights = "a .caffemodel, or several with commas between them"
    add_option(parser, "weights", required=needs_weights, metavar="FILE", help=weights)
    batches = "the number of batches (default: %(default)s)"
    add_option(parser, "iterations", type=_count, default=50, metavar="N", help=batches)
    add_option(parser, "gpu", type=_gpu, metavar="N", help="run on this GPU, not on the CPU")
    add_state_options(parser)


@contextlib.contextmanager
def open_net(arguments: argparse.Namespace, *, train: bool, backward: bool) -> Iterator["Net"]:
    """Yield the net that the options of `add_run_options` describe, with its weights."""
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
    """Of a list, Caffe takes the first."""
    return 0 if text == "all" else whole_number(0, _MAX_INT)(text.partition(",")[0])
