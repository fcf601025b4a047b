"""The address that each rank publishes, and the transports that follow from all of them."""

import dataclasses
import hashlib
import itertools
import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ibsync.channels import memlock
from ibsync.collectives.transport.lanes import PortOffer
from ibsync.config.settings import Switch
from ibsync.errors import ChannelError, ClusterError, InputError
from ibsync.machine import boot_id

# Covers addresses, the bytes on links, and the built-in algorithms with the choice among them.
VERSION = 3

Medium = Literal["shm", "tcp", "rc", "datagrams"]

_IN_WORDS = {
    "shm": "shared memory",
    "tcp": "TCP",
    "rc": "verbs (RC)",
    "datagrams": "verbs (datagrams, made reliable)",
}


@dataclass(frozen=True)
class Address:
    """Where a rank listens, and which transports it can use."""

    host: str
    port: int
    label: str  # What errors call it, if not "rank N on HOST".
    machine: str
    shm: bool
    encrypt: Switch
    peer_timeout: float
    transport: str  # As the user asked for it.
    no_verbs: str  # Why it cannot use verbs; empty if it can.
    has_adapter: bool
    has_rc: bool
    memlock_bytes: int | None  # Its limit on locked memory.
    ports: Sequence[PortOffer] = ()
    names_ports: bool = False  # The user has chosen them.
    rank: int = 0  # In a job: the rank through whose port its inner listener is called.
    listener: str = ""
    nonce: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Address":
        try:
            fields = json.loads(data)
            if fields.pop("version") == VERSION:
                ports = [PortOffer(*each) for each in fields.pop("ports")]
                return cls(**fields, ports=ports)
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise ClusterError(
            f"A rank does not speak version {VERSION} of the collectives' protocol. "
            "Install the same ibsync on every machine."
        )


def this_machine() -> str:
    """Return an id that processes share if they can share memory: boot and network namespace."""
    try:
        return f"{boot_id() or secrets.token_hex(16)} {Path('/proc/self/ns/net').readlink()}"
    except OSError:
        return secrets.token_hex(16)


class PeerTable:
    """The peers' addresses and the transport to each. Identical on all ranks."""

    def __init__(self, encoded: Sequence[bytes]) -> None:
        self.addresses = addresses = [Address.decode(each) for each in encoded]
        self.tag = hashlib.sha256(b"".join(encoded)).hexdigest()
        self.names = [a.label or f"rank {rank} on {a.host}" for rank, a in enumerate(addresses)]
        self.job = int(self.tag[:16], 16)
        self.encrypt = addresses[0].encrypt
        if odd := next((r for r, a in enumerate(addresses) if a.encrypt != self.encrypt), None):
            raise InputError(
                f"--encrypt is {self.encrypt} on {self.names[0]}, but {addresses[odd].encrypt} on "
                f"{self.names[odd]}. Give every rank the same."
            )
        self.slot_bytes = min(
            memlock.link_slot_bytes(each.memlock_bytes, len(addresses)) for each in addresses
        )
        self.peer_timeout = max(each.peer_timeout for each in addresses)
        shm = all(each.shm for each in addresses)
        machines: dict[object, list[int]] = {}
        for rank, each in enumerate(addresses):
            machines.setdefault(each.machine if shm else rank, []).append(rank)
        self.machines = list(machines.values())
        self._machine_of = {rank: machine[0] for machine in self.machines for rank in machine}
        turns = defaultdict[str, Iterator[int]](itertools.count)
        self.local_ranks = [next(turns[each.machine]) for each in addresses]
        self.warning = ""
        self.network: Medium = self._choose_network() if len(self.machines) > 1 else "shm"
        order = [rank for machine in self.machines for rank in machine]
        self._rings = {
            rank: (order[(place + 1) % len(order)], order[place - 1])
            for place, rank in enumerate(order)
        }

    def medium(self, rank: int, peer: int) -> Medium:
        return "shm" if self._machine_of[rank] == self._machine_of[peer] else self.network

    def ring(self, rank: int) -> tuple[int, int]:
        """The next rank and the previous one."""
        return self._rings[rank] if len(self.addresses) > 1 else (-1, -1)

    def describe(self) -> str:
        if len(self.machines) in (1, len(self.addresses)):
            return _IN_WORDS[self.network]
        return f"{_IN_WORDS[self.network]} between machines, shared memory within them"

    def _choose_network(self) -> Medium:
        asked = {each.transport for each in self.addresses}
        unable = [
            f"{name} cannot use verbs. {each.no_verbs}"
            for each, name in zip(self.addresses, self.names, strict=True)
            if each.no_verbs
        ]
        if not unable:
            return "rc" if all(each.has_rc for each in self.addresses) else "datagrams"
        if asked & {"verbs", "pyverbs"}:
            raise ChannelError(f"The transport is to be verbs, but {unable[0]}")
        if "udp" not in asked and any(each.has_adapter for each in self.addresses):
            self.warning = f"Collectives leave an RDMA device unused and go by TCP: {unable[0]}"
        return "tcp"
