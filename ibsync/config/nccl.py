"""NCCL's network variables, which stand in for options that are unset. Clusters already set them.

They are read where they are used, so a variable for RDMA does not concern a job over UDP.
They were set for another program, so one that makes no sense here is ignored, with a warning.
"""

import functools
import logging
import os
from dataclasses import dataclass

from ibsync.config.settings import OPTIONS
from ibsync.errors import InputError

log = logging.getLogger("ibsync")

VARIABLES = {  # By the option that each stands in for.
    "adapter": "NCCL_IB_HCA",
    "gid_index": "NCCL_IB_GID_INDEX",
    "interface": "NCCL_SOCKET_IFNAME",
    "sl": "NCCL_IB_SL",
    "traffic_class": "NCCL_IB_TC",
}


@dataclass(frozen=True)
class NameList:
    """A list of adapters or interfaces in NCCL's syntax: `[^][=]NAME[:PORT],...`.

    Names are prefixes, or whole names after `=`. After `^` they are the ones to leave out.
    """

    source: str  # The variable and its value, for messages.
    excludes: bool
    is_exact: bool
    entries: tuple[tuple[str, int | None], ...]

    def __str__(self) -> str:
        return self.source

    def admits(self, name: str, port: int | None = None) -> bool:
        is_listed = any(
            (name == listed if self.is_exact else name.startswith(listed))
            and (port is None or listed_port in (None, port))
            for listed, listed_port in self.entries
        )
        return is_listed != self.excludes


def read_number(option: str) -> int | None:
    """Return the value of NCCL's variable for this option, if it is set."""
    variable, text = _look_up(option)
    if text in ("", "-1"):  # NCCL's own default.
        return None
    try:
        value: int = OPTIONS[option].read(text, variable)
    except InputError as error:
        warn_of_ignored(str(error))
        return None
    _log_use(option, text)
    return value


def read_names(option: str) -> NameList | None:
    """Return the list in NCCL's variable for this option, if it names anything."""
    variable, text = _look_up(option)
    rest = text.removeprefix("^")
    entries = []
    for entry in rest.removeprefix("=").split(","):
        name, port, *_ = f"{entry.strip()}:".split(":")  # A rail and a plane may follow the port.
        if name:
            entries.append((name, int(port) if port.isdecimal() else None))
    if not entries:
        return None
    _log_use(option, text)
    return NameList(f"{variable}={text}", text != rest, rest.startswith("="), tuple(entries))


@functools.cache
def warn_of_ignored(problem: str) -> None:
    log.warning("%s The variable is ignored.", problem)


def _look_up(option: str) -> tuple[str, str]:
    return VARIABLES[option], os.environ.get(VARIABLES[option], "").strip()


@functools.cache
def _log_use(option: str, text: str) -> None:
    log.info("Using %s=%s, as %s is unset", VARIABLES[option], text, OPTIONS[option].flag)
