"""Make LMDBs and mean files, from a published data set or from your own images.

examples:
  ibsync data fashion-mnist
  ibsync data images --help
"""

import argparse
import re
from pathlib import Path

from ibsync.text import say

_PUBLISHED = {
    "fashion-mnist": "70,000 gray pictures of clothes, 28 x 28, in ten classes",
    "mnist": "70,000 gray handwritten digits, 28 x 28",
    "cifar10": "60,000 colour photographs, 32 x 32, in ten classes",
}
_MAX_SIDE = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)

    def add_kind(name: str, description: str) -> argparse.ArgumentParser:
        return kinds.add_parser(name, help=description, description=description)

    for name, description in _PUBLISHED.items():
        published = add_kind(name, description)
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

    _add_image_arguments(add_kind("images", "an LMDB of your own images"))

    mean = add_kind("mean", "the mean image of an LMDB or a LevelDB")
    mean.add_argument("database", type=Path, help="the database to read")
    mean.add_argument("output", type=Path, help="the .binaryproto file to write")


def _add_image_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        type=Path,
        help="a folder with a subfolder for each class, or a list of lines like: cats/1.jpg 0",
    )
    add("output", type=Path, help="the LMDB to make")
    add("--resize", type=_size, metavar="WxH", help="stretch each image; one number for a square")
    add("--gray", action="store_true", help="store one channel, not blue, green and red")
    add("--encoded", action="store_true", help="store compressed files, not raw pixels")
    add("--format", choices=["jpg", "png"], help="compress in this format; implies --encoded")
    add("--shuffle", action="store_true", help="store the images in a random order")
    add("--seed", type=int, default=0, help="for --shuffle (default: %(default)s)")
    add("--mean", type=Path, metavar="FILE", help="also write the mean image")
    add("--root", default="", metavar="FOLDER", help="what a list's paths are relative to")
    add(
        "--classes",
        type=Path,
        metavar="FILE",
        help="number a folder's classes as this file does, such as another LMDB's classes.txt",
    )


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})(?:[xX](\d{1,9}))?", text)
    width, height = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (1 <= width <= _MAX_SIDE and 1 <= height <= _MAX_SIDE):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size such as 256 or 320x240, with sides of 1 to {_MAX_SIDE}"
        )
    return width, height


def run(arguments: argparse.Namespace) -> int:
    if arguments.kind == "images":
        _convert_images(arguments)
    elif arguments.kind == "mean":
        _write_mean(arguments.database, arguments.output)
    else:
        from ibsync.caffe.datasets.catalog import DATASETS
        from ibsync.caffe.datasets.published import prepare

        wrote = prepare(DATASETS[arguments.kind], arguments.output, arguments.source)
        say(f"{arguments.kind} is {'ready' if wrote else 'already'} in {arguments.output}")
    return 0


def _convert_images(arguments: argparse.Namespace) -> None:
    from ibsync.caffe.datasets.from_images import Conversion, convert

    conversion = Conversion(
        size=arguments.resize,
        gray=arguments.gray,
        encoding=arguments.format or ("same" if arguments.encoded else None),
        shuffle_seed=arguments.seed if arguments.shuffle else None,
        root=arguments.root,
        classes=arguments.classes,
    )
    count = convert(arguments.source, arguments.output, conversion)
    say(f"Wrote {count:,} record{'s' * (count != 1)} to {arguments.output}")
    if arguments.mean:
        _write_mean(arguments.output, arguments.mean)


def _write_mean(database: Path, output: Path) -> None:
    from ibsync.caffe.datasets.mean import write_mean

    means = write_mean(database, output)
    say(f"Wrote {output}")
    if len(means) <= 4:  # More are features, not colours.
        say(" ".join(["By channel:", *(f"mean_value: {mean:.6g}" for mean in means)]))
