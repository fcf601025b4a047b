"""Time each layer's forward and backward pass, as `caffe time` does.

examples:
  ibsync time --model solvers/lenet/net.prototxt --iterations 20
"""

import argparse

from ibsync.cli import nets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    nets.add_run_options(parser, needs_weights=False)
    phases = ["TRAIN", "TEST"]
    about = "the phase whose layers run (default: %(default)s)"
    nets.add_option(parser, "phase", type=str.upper, choices=phases, default="TRAIN", help=about)


def run(arguments: argparse.Namespace) -> int:
    with nets.open_net(arguments, train=arguments.phase == "TRAIN", backward=True) as net:
        from ibsync.caffe.tools.timing import log_times

        log_times(net, arguments.iterations)
    return 0
