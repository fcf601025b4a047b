"""A rank's settings, once `options` has checked them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ibsync.errors import InputError

Merge = Literal["adaptive", "mean", "sum"]
Transport = Literal["auto", "verbs", "pyverbs", "udp"]
Multicast = Literal["auto", "on", "off"]


@dataclass(frozen=True)
class NetworkSettings:
    transport: Transport = "auto"
    multicast: Multicast = "auto"
    wire: Literal["fp32", "bf16"] = "fp32"
    adapter: str | None = None  # DEV[:PORT],...
    rails: int | None = None
    gid_index: int | None = None
    sl: int = 0
    pkey: int | None = None  # The partition key itself, not its index.
    interface: str | None = None


@dataclass(frozen=True)
class Settings:
    mode: Literal["async", "sync"] = "async"
    merge: Merge = "adaptive"
    max_staleness: int | None = None  # By default it depends on the number of solvers.
    join_timeout: float = 300.0
    peer_timeout: float = 10.0
    network: NetworkSettings = field(default_factory=NetworkSettings)

    def __post_init__(self) -> None:
        if self.mode == "sync" and self.network.wire != "fp32":
            raise InputError(
                f"The wire format {self.network.wire} is for async mode; sync mode sends gradients "
                "as they are. Leave out one of the two settings."
            )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Settings":
        rest = dict(options)
        network = {f.name: rest.pop(f.name) for f in fields(NetworkSettings) if f.name in rest}
        return cls(network=NetworkSettings(**network), **rest)

    def describe(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        return {
            "--mode": self.mode,
            "--merge": self.merge,
            "--peer-timeout": f"{self.peer_timeout:g}",
        }
