"""Arguments that several commands share."""

import argparse
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from ibsync.config.launch import LaunchConfig, launch_from_environment
from ibsync.config.options import Option
from ibsync.errors import InputError


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"-?\d{1,10}", text, re.ASCII) or not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {lowest} to {highest}")
        return int(text)

    return parse


def add_options(
    parser: argparse.ArgumentParser,
    title: str,
    options: Iterable[Option],
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Add a flag for each of these options, under one heading of the help."""
    add = parser.add_argument_group(f"{title} (also IBSYNC_* variables)").add_argument
    for each in options:
        flags = each.flag, *(aliases or {}).get(each.name, ())
        add(*flags, metavar=each.values.metavar, help=each.help)


def add_local(parser: argparse._ActionsContainer) -> None:
    """Add `--local`."""
    about = "start N ranks on this machine"
    parser.add_argument("--local", metavar="N", type=whole_number(1, 256), help=about)


def find_place(address: Sequence[str], local: int | None) -> LaunchConfig:
    """`address` is empty, or `<nclients | server host> <port>`."""
    if not address:
        launch = launch_from_environment()
        if local and not launch.alone:
            raise InputError("--local starts ranks itself. Leave it out under a launcher.")
        return launch
    if local:
        raise InputError("--local starts a whole job on this machine. Leave the address out.")
    first, port = address
    if not re.fullmatch(r"\d{1,5}", port, re.ASCII):
        raise InputError(
            f"The port is {port!r}; it must be a number from 1 to 65535. The order is "
            "<nclients | server host> <port>, and then the rest."
        )
    if re.fullmatch(r"\d{1,18}", first, re.ASCII):
        return LaunchConfig(clients=int(first), port=int(port))
    if re.fullmatch(r"-\d+", first):
        raise InputError(f"The number of clients is {first}; it must be 0 or more.")
    return LaunchConfig(server=first.removeprefix("[").removesuffix("]"), port=int(port))


def log_tag(launch: LaunchConfig) -> str:
    """Tells apart the lines of ranks that share one log."""
    return f"[rank {launch.rank}] " if launch.rank else ""
