"""Every option of a job and of a group, each with its range, its help and its default."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from ibsync.config.launch import MAX_RANKS, parse_address
from ibsync.config.options import Values, choice, options_of, read_options, seconds, whole
from ibsync.errors import InputError

Mode = Literal["async", "sync"]
Merge = Literal["adaptive", "mean", "sum"]
Wire = Literal["auto", "fp32", "bf16", "int8", "int4", "sparse"]
Transport = Literal["auto", "verbs", "pyverbs", "udp"]
Multicast = Literal["auto", "on", "off"]
Switch = Literal["on", "off"]

UNENCRYPTED = "Encryption is off: whoever can reach this network can read and change the data"


@dataclass(frozen=True)
class NetworkSettings:
    """Which devices carry the data, and how."""

    transport: Annotated[Transport, choice(Transport), "auto takes RDMA if every rank has it"] = (
        "auto"
    )
    multicast: Annotated[
        Multicast, choice(Multicast), "auto sends by unicast where multicast does not reach"
    ] = "auto"
    wire: Annotated[Wire, choice(Wire), "auto compresses changes where the link is slow"] = "auto"
    adapter: Annotated[str | None, Values("DEV[:PORT],..."), "the RDMA ports to use"] = None
    rails: Annotated[
        int | None,
        whole(1, 8),
        "channel pairs, each with a thread (default: by the RDMA ports' speed, and the cores)",
    ] = None
    gid_index: Annotated[int | None, whole(0, 255), "the RDMA port's GID to use"] = None
    sl: Annotated[int | None, whole(0, 15), "InfiniBand service level (default 0)"] = None
    traffic_class: Annotated[
        int | None, whole(0, 255), "RoCE's type-of-service byte: 4 * DSCP + ECN (default 0)"
    ] = None
    # The partition key itself, not its index.
    pkey: Annotated[int | None, whole(1, 0xFFFF), "InfiniBand partition key, such as 0x8001"] = None
    interface: Annotated[
        str | None, Values("NAME"), "the network interface whose address to use and to listen on"
    ] = None
    advertise: Annotated[
        tuple[str, int] | None,
        Values("HOST[:PORT]", "host or host:port, or [address]:port for IPv6", parse_address),
        "where other ranks reach this rank's port (default: where it is seen)",
    ] = None
    encrypt: Annotated[
        Switch, choice(Switch), "off is for a trusted network, and all ranks must ask for it"
    ] = "on"


@dataclass(frozen=True, kw_only=True)
class _CommonSettings:
    """The settings that jobs and groups both have."""

    network: NetworkSettings = field(default_factory=NetworkSettings)
    join_timeout: Annotated[float, seconds(0.1), "how long to wait for ranks to come"] = 300.0
    peer_timeout: Annotated[float, seconds(1), "how long a rank may be silent"] = 10.0


@dataclass(frozen=True, kw_only=True)
class Settings(_CommonSettings):
    """The settings of one rank of a training job."""

    mode: Annotated[Mode, choice(Mode), "sync averages all gradients in each step"] = "async"
    merge: Annotated[Merge, choice(Merge), "how solvers' changes combine"] = "adaptive"
    max_staleness: Annotated[
        int | None, whole(0, 10**6), "steps a solver may run unmerged (default: measured)"
    ] = None
    min_ranks: Annotated[int, whole(1, MAX_RANKS), "stop when fewer ranks are left"] = 1
    rejoin_timeout: Annotated[
        float, seconds(0), "how long a rank that has lost its job tries to rejoin; 0 does not try"
    ] = 600.0

    def __post_init__(self) -> None:
        if self.mode == "sync" and self.network.wire not in ("auto", "fp32"):
            raise InputError(
                f"The wire format {self.network.wire} is for async mode; sync mode sends gradients "
                "as they are. Leave out one of the two settings."
            )

    @classmethod
    def read(cls, given: Mapping[str, object], *, as_flags: bool = False) -> "Settings":
        """Check the options that were given, and fill the rest in from the environment."""
        return cls(**_nest_network(read_options(OPTIONS.values(), given, as_flags=as_flags)))

    def describe(self) -> dict[str, str]:
        """Return the settings that must be the same on all ranks."""
        return {
            "--mode": self.mode,
            "--encrypt": self.network.encrypt,
            "--merge": self.merge,
            "--min-ranks": str(self.min_ranks),
            "--peer-timeout": f"{self.peer_timeout:g}",
        }


@dataclass(frozen=True, kw_only=True)
class GroupSettings(_CommonSettings):
    """The settings of one rank of a `Group`."""

    shm: Annotated[Switch, choice(Switch), "shared memory between the ranks of a machine"] = "on"
    call_timeout: Annotated[
        float | None, seconds(0.1), "how long a call may wait for ranks that are alive (no limit)"
    ] = None

    @classmethod
    def read(cls, given: Mapping[str, object], *, as_flags: bool = False) -> "GroupSettings":
        """Check the options that were given, and fill the rest in from the environment."""
        return cls(**_nest_network(read_options(GROUP_OPTIONS.values(), given, as_flags=as_flags)))

    @classmethod
    def for_training(
        cls, network: NetworkSettings, join_timeout: float, peer_timeout: float
    ) -> "GroupSettings":
        """Return a job's own settings, with the variables that only groups read."""
        rest = cls.read({"transport": "auto"})
        return replace(rest, network=network, join_timeout=join_timeout, peer_timeout=peer_timeout)


_NETWORK = options_of(NetworkSettings)
OPTIONS = options_of(Settings, NetworkSettings)

# A group has no rails and no multicast. One variable gives the transport for both modes of
# training, so `tcp` and `udp` both mean "not RDMA".
GROUP_OPTIONS = {
    name: each
    for name, each in options_of(NetworkSettings, GroupSettings).items()
    if name not in ("multicast", "wire", "rails", "advertise")
}
GROUP_OPTIONS["transport"] = replace(
    _NETWORK["transport"],
    help=f"between machines; {_NETWORK['transport'].help}",
    values=choice(
        Literal["auto", "verbs", "tcp"], {"tcp": "udp", "udp": "udp", "pyverbs": "pyverbs"}
    ),
)


def _nest_network(values: dict[str, Any]) -> dict[str, Any]:
    network = {name: values.pop(name) for name in _NETWORK if name in values}
    return values | {"network": NetworkSettings(**network)}
