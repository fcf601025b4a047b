"""What all commands share: the parser, common arguments, and errors as exit statuses."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple, NoReturn

from ibsync.config.launch import LaunchConfig, launch_from_environment, launch_from_peers
from ibsync.config.options import Option
from ibsync.errors import IBSyncError, InputError, exit_status
from ibsync.text import printable

# Their errors list faults, or quote a log. In any other, a line end can only come from a name.
_MULTI_LINE_ERRORS = ("ibsync schedule", "ibsync bench")


class Command(NamedTuple):
    """A subcommand. The first line of `help` is its summary, and the rest ends its `--help`."""

    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int] | None = None  # None if it has subcommands itself.

    @classmethod
    def of(cls, module: ModuleType) -> "Command":
        """Make one of a module's docstring, `add_arguments` and `run`."""
        return cls(module.__doc__ or "", module.add_arguments, module.run)


def add_commands(
    parser: argparse.ArgumentParser, dest: str, commands: Mapping[str, Command]
) -> None:
    """Add subcommands. In a help text, {name} stands for the subcommand's name."""
    parsers = parser.add_subparsers(dest=dest, required=True, metavar=dest.upper())
    for name, command in commands.items():
        summary, _, rest = command.help.replace("{name}", name).partition("\n")
        each = parsers.add_parser(name, help=summary, description=summary, epilog=rest.strip())
        each.formatter_class = argparse.RawDescriptionHelpFormatter
        command.add_arguments(each)
        each.set_defaults(run=command.run)


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers in this range."""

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


def add_precision(group: argparse._ActionsContainer) -> None:
    about = "of training's convolutions and matrix products; the weights stay fp32 (default fp32)"
    group.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help=about)


def add_local(parser: argparse._ActionsContainer) -> None:
    """Add `--local`."""
    about = "start N ranks on this machine"
    parser.add_argument("--local", metavar="N", type=whole_number(1, 256), help=about)


def parse_launch(address: Sequence[str], local: int | None, *, peers: bool = False) -> LaunchConfig:
    """Return the launch for `<nclients | server host> <port>`, or else the environment's.

    Only a command that takes `peers` reads IBSYNC_PEERS, and a list in place of the host.
    """
    if not address:
        unread = () if peers else ("IBSYNC_PEERS",)
        launch = launch_from_environment({k: v for k, v in os.environ.items() if k not in unread})
        if local and launch.peers:
            raise InputError("--local starts a whole job on this machine. Unset IBSYNC_PEERS.")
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
    if peers and "," in first:
        return launch_from_peers(first.removesuffix(","), int(port), "The list of peers")
    if re.fullmatch(r"\d{1,18}", first, re.ASCII):
        return LaunchConfig(clients=int(first), port=int(port))
    if re.fullmatch(r"-\d+", first):
        raise InputError(f"The number of clients is {first}; it must be 0 or more.")
    return LaunchConfig(server=first.removeprefix("[").removesuffix("]"), port=int(port))


def log_tag(launch: LaunchConfig) -> str:
    """Return the prefix that tells apart the lines of ranks that share one log."""
    return f"[rank {launch.rank}] " if launch.rank else ""


class Parser(argparse.ArgumentParser):
    """An argument parser that answers a bad argument with one line, not with the whole usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message.rstrip('.'))}. See {self.prog} --help.\n")


def status_of(command: Callable[[], int], program: str) -> int:
    """Run a command and return its exit status. An `IBSyncError` becomes a message."""
    try:
        status = command()
        sys.stdout.flush()
    except IBSyncError as error:
        text = f"{program}: {error}"
        lines = text.split("\n") if program in _MULTI_LINE_ERRORS else [text]
        print("\n".join(printable(line, keep_tabs=True) for line in lines), file=sys.stderr)
        return exit_status(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
