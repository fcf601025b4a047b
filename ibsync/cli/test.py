"""Score a trained net on its test data, as `caffe test` does.

examples:
  ibsync test --model solvers/lenet/net.prototxt --weights snapshots/lenet_iter_3200.caffemodel
"""

import argparse

from ibsync.cli import nets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    nets.add_run_options(parser, needs_weights=True)


def run(arguments: argparse.Namespace) -> int:
    with nets.open_net(arguments, train=False, backward=False) as net:
        from ibsync.caffe.net.evaluate import log_scores

        log_scores(net, arguments.iterations)
    return 0
