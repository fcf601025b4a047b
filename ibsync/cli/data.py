"""Make LMDBs and mean files, from a published data set or from your own images."""

import argparse
from pathlib import Path

_PUBLISHED = {
    "fashion-mnist": "70,000 gray pictures of clothes, 28 x 28, in ten classes",
    "mnist": "70,000 gray handwritten digits, 28 x 28",
    "cifar10": "60,000 colour photographs, 32 x 32, in ten classes",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)
    for name, description in _PUBLISHED.items():
        published = kinds.add_parser(name, help=description, description=description)
        published.add_argument(
            "-o",
            "--output",
            type=Path,
            default=Path("data", name),
            metavar="FOLDER",
            help="where train_lmdb, test_lmdb and mean.binaryproto go (default: %(default)s)",
        )
        published.add_argument(
            "--from",
            dest="source",
            metavar="FOLDER|URL",
            help="take the publisher's files from here, and from nowhere else",
        )


def run(arguments: argparse.Namespace) -> int:
    from ibsync.caffe.datasets.catalog import DATASETS
    from ibsync.caffe.datasets.published import prepare

    wrote = prepare(DATASETS[arguments.kind], arguments.output, arguments.source)
    print(f"{arguments.kind} is {'ready' if wrote else 'already'} in {arguments.output}")
    return 0
