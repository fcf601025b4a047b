"""A group's options, which are mostly those of `ib-train` and have the same variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from ibsync.config.options import OPTIONS as _TRAINING_OPTIONS
from ibsync.config.options import Option, choice, read_options, seconds
from ibsync.config.settings import NetworkSettings

# One variable serves both modes of training, so `udp` too means "not RDMA".
_TRANSPORTS = {"auto": "auto", "verbs": "verbs", "pyverbs": "pyverbs", "tcp": "udp", "udp": "udp"}
_SHARED = ("adapter", "gid_index", "sl", "pkey", "interface", "join_timeout", "peer_timeout")


def _transport(text: str) -> str:
    if text.lower() not in _TRANSPORTS:
        raise ValueError
    return _TRANSPORTS[text.lower()]


OPTIONS = (
    Option(
        "transport",
        "auto|verbs|tcp",
        "between machines; auto takes verbs if every rank has it",
        "auto, verbs or tcp",
        _transport,
    ),
    choice("shm", "on|off", "shared memory between the ranks of a machine (default on)"),
    *(option for option in _TRAINING_OPTIONS if option.name in _SHARED),
    seconds("call_timeout", 0.1, "how long a call may wait for ranks that are alive (no limit)"),
)


@dataclass(frozen=True)
class GroupSettings:
    network: NetworkSettings = field(default_factory=NetworkSettings)
    join_timeout: float = 300.0
    peer_timeout: float = 10.0
    call_timeout: float | None = None
    shm: str = "on"

    @classmethod
    def read(cls, given: Mapping[str, object], *, as_flags: bool = False) -> "GroupSettings":
        """Check the options that were given, and fill the rest in from the environment."""
        values = read_options(given, as_flags=as_flags, options=OPTIONS)
        names = [each.name for each in fields(NetworkSettings) if each.name in values]
        return cls(NetworkSettings(**{name: values.pop(name) for name in names}), **values)

    @classmethod
    def for_training(
        cls, network: NetworkSettings, join_timeout: float, peer_timeout: float
    ) -> "GroupSettings":
        """A job's own settings, with the variables that only groups read."""
        rest = cls.read({"transport": "auto"})
        return cls(network, join_timeout, peer_timeout, rest.call_timeout, rest.shm)
