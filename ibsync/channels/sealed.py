"""A channel whose datagrams are encrypted and authenticated."""

import secrets

from ibsync.channels.channel import OpenChannel, group_of
from ibsync.channels.udp import RANKS_PORT
from ibsync.config.settings import Switch
from ibsync.engine import _native, cipher

_CREDENTIAL_BYTES = _native.Keyring.CREDENTIAL_BYTES


class SealedChannel:
    """An `OpenChannel` over another, which it owns. Its peers have the same `job` and `rail`.

    Its `address` holds its keys: send that only on a `Connection`, and never log or store it.
    """

    def __init__(self, inner: OpenChannel, job: int, rail: int, encrypt: Switch) -> None:
        ciphers, first_kind = cipher.datagram_ciphers()
        credential = secrets.token_bytes(_CREDENTIAL_BYTES - 1) + bytes([first_kind])
        self._keys = _native.Keyring(
            ciphers if encrypt == "on" else None, group_of(job, rail) % 2**32, credential
        )
        self.inner = inner
        self.name, self.description = inner.name, inner.description
        self.address = credential + inner.address
        self.overhead_bytes = self._keys.overhead_bytes
        self.datagram_bytes = inner.datagram_bytes - self.overhead_bytes
        self.receive_capacity = inner.receive_capacity

    @property
    def near_cores(self) -> set[int]:
        return self.inner.near_cores

    def join(self, group: int) -> None:
        self.inner.join(group)

    def route(self, host: str, address: bytes) -> bytes:
        return address[:_CREDENTIAL_BYTES] + self.inner.route(host, inner_address(address))

    def native(self, slot: int) -> _native.Channel:
        return _native.SealedChannel(self.inner.native(slot), self._keys, slot)

    def counters(self) -> dict[str, int]:
        return self.inner.counters()

    def close(self) -> None:
        self.inner.close()


def inner_address(address: bytes) -> bytes:
    """A sealed channel's address, without its key."""
    return address[_CREDENTIAL_BYTES:]


def at_port(address: bytes, ranks_port: int) -> bytes:
    """A sealed channel's address for `route`, given the port by which its rank is reached."""
    if inner_address(address) == RANKS_PORT:
        return address[:_CREDENTIAL_BYTES] + str(ranks_port).encode()
    return address
