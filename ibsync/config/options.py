"""The options that `ib-train`, `IBSync` and the IBSYNC_* variables share, declared once."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ibsync.errors import InputError


@dataclass(frozen=True)
class Option:
    name: str
    metavar: str
    help: str
    expected: str
    parse: Callable[[str], Any]  # Raises ValueError.

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"IBSYNC_{self.name.upper()}"

    def read(self, value: object, source: str) -> Any:
        try:
            return self.parse(str(value).strip())
        except ValueError:
            raise InputError(f"{source} is {value!r}; it must be {self.expected}.") from None


def choice(name: str, choices: str, help: str) -> Option:
    known = choices.split("|")
    expected = f"{', '.join(known[:-1])} or {known[-1]}"
    return Option(name, choices, help, expected, lambda text: known[known.index(text.lower())])


def _whole(name: str, lowest: int, highest: int, help: str) -> Option:
    def parse(text: str) -> int:
        value = int(text, 16 if text.lower().startswith("0x") else 10)
        if not lowest <= value <= highest:
            raise ValueError
        return value

    return Option(name, "N", help, f"a whole number from {lowest} to {highest}", parse)


def seconds(name: str, lowest: float, help: str) -> Option:
    def parse(text: str) -> float:
        if not lowest <= float(text) < math.inf:
            raise ValueError
        return float(text)

    return Option(name, "S", help, f"a number of seconds, at least {lowest:g}", parse)


OPTIONS = (
    choice("mode", "async|sync", "sync averages all gradients in each step (default async)"),
    choice("merge", "adaptive|mean|sum", "how solvers' changes combine (default adaptive)"),
    _whole("max_staleness", 0, 10**6, "steps a solver may run unmerged (default 4; 1 for many)"),
    choice("wire", "fp32|bf16", "the format of this rank's deltas in async mode (default fp32)"),
    choice("transport", "auto|verbs|pyverbs|udp", "auto takes RDMA if every rank has it"),
    choice("multicast", "auto|on|off", "auto sends by unicast where multicast does not reach"),
    Option("adapter", "DEV[:PORT],...", "the RDMA ports to use, one for each rail", "", str),
    _whole("rails", 1, 8, "channel pairs, each with a thread (default: one for each RDMA port)"),
    _whole("gid_index", 0, 255, "the RDMA port's GID to use"),
    _whole("sl", 0, 15, "InfiniBand service level (default 0)"),
    _whole("pkey", 1, 0xFFFF, "InfiniBand partition key, such as 0x8001"),
    Option("interface", "NAME", "the network interface whose address to use", "", str),
    seconds("join_timeout", 0.1, "how long to wait for ranks to come (default 300)"),
    seconds("peer_timeout", 1, "how long a rank may be silent (default 10)"),
)


def read_options(
    given: Mapping[str, object], *, as_flags: bool, options: Sequence[Option] = OPTIONS
) -> dict[str, Any]:
    """Check the options that were given, and fill the rest in from the environment."""
    values = {}
    for option in options:
        if given.get(option.name) is not None:
            source = option.flag if as_flags else option.name
            values[option.name] = option.read(given[option.name], source)
        elif os.environ.get(option.variable, "").strip():
            values[option.name] = option.read(os.environ[option.variable], option.variable)
    return values
