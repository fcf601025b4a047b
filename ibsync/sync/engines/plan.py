"""Chooses a job's transport and rails from what its first ranks can use. It does no I/O."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ibsync.channels import pairing
from ibsync.engine import _native
from ibsync.errors import InputError

log = logging.getLogger("ibsync")

# What one engine should carry each way, by the model in docs/performance.md.
_ENGINE_GBIT, _ENCRYPTING_ENGINE_GBIT = 25, 15
_LEAST_RAIL_FLOATS = 1 << 18  # For less, waking another thread costs about as much as it saves.


@dataclass(frozen=True)
class Capabilities:
    """What one rank can use."""

    transport: str  # As the user asked for it.
    rails: int  # Likewise; 0 leaves it open.
    no_rdma: str  # Why it cannot use RDMA; empty if it can.
    networks: Sequence[str]  # Of its RDMA ports, unless the user has named them.


@dataclass
class Plan:
    """What all of a job's ranks use."""

    rdma: bool = False
    rails: int = 1
    rails_per_port: int = 1  # `rails` counts them all.
    networks: Sequence[str] = ()  # Of each possible rail, if ports are found automatically.
    kept_rails: Sequence[int] = field(default_factory=list)  # Those that were tried and kept.
    datagram_bytes: int = 0  # Known once the first ranks have opened their channels.

    @property
    def first_rails(self) -> Sequence[int]:
        """Each port's first rail: all that are possible, until some have been kept."""
        return self.kept_rails or range(len(self.networks) or self.rails // self.rails_per_port)

    @property
    def rail_numbers(self) -> Sequence[int]:
        """The rails to open: each port's first, then each one's second, and so on."""
        turns = range(self.rails_per_port)
        return [
            turn * pairing.MOST_CANDIDATES + rail for turn in turns for rail in self.first_rails
        ]


def count_rails_per_port(
    rates_gbit: Sequence[float], cores: float, floats: int, *, encrypts: bool
) -> int:
    """Return as many engines as fill the slowest of these ports, on at most half of `cores`."""
    most = min(cores / 2, floats / _LEAST_RAIL_FLOATS, _native.MAX_RAILS) // len(rates_gbit)
    engine_gbit = _ENCRYPTING_ENGINE_GBIT if encrypts else _ENGINE_GBIT
    return max(1, min(math.ceil(min(rates_gbit) / engine_gbit), int(most)))


def choose_plan(ranks: Mapping[str, Capabilities], one_machine: bool) -> Plan:
    """`ranks` has the first ranks, by the names that errors give them."""
    plan = Plan()
    insisting = [name for name, each in ranks.items() if "verbs" in each.transport]
    lacking = [(name, each.no_rdma) for name, each in ranks.items() if each.no_rdma]
    if insisting and lacking:
        raise InputError(
            f"RDMA was asked for by {insisting[0]}, but {lacking[0][0]} cannot use it. "
            f"{lacking[0][1]}"
        )
    plan.rdma = bool(insisting) or not (lacking or one_machine)
    wish = min((each.rails for each in ranks.values() if each.rails), default=0)
    plan.rails = wish or 1
    if plan.rdma and len(ranks) > 1:
        networks = pairing.common_networks([each.networks for each in ranks.values()])
        if networks:
            count = max(len(networks), wish)
            plan.networks = [networks[rail % len(networks)] for rail in range(count)]
            plan.rails = wish or min(count, _native.MAX_RAILS)  # The most that may be kept.
    if lacking and len(lacking) < len(ranks):
        log.warning("Using UDP, since %s cannot use RDMA. %s", *lacking[0])
    return plan


def check_joinable(plan: Plan, own: Capabilities) -> None:
    """Raise if this rank cannot join a running job."""
    if plan.rdma and own.no_rdma:
        raise InputError(f"The job runs over RDMA, and the new rank cannot. {own.no_rdma}")
    if not plan.rdma and "verbs" in own.transport:
        raise InputError("The job runs over UDP. Join it with --transport udp.")
