"""The keys of one connection, and the sealed records that it carries."""

import hmac
import itertools
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nacl import bindings as sodium
from nacl.exceptions import CryptoError

TAG_BYTES: int = sodium.crypto_aead_aegis128l_ABYTES

_KEY_BYTES = _NONCE_BYTES = 16
_PIECE_BYTES = 256 << 10


class ForgeryError(ConnectionError):
    """A record is not the one that the other end sealed next."""

    def __init__(self) -> None:
        super().__init__("a message on its connection was forged, or changed on its way.")


class Records:
    """Seals and opens a stream's records with AEGIS-128L. A record's nonce is its number."""

    def __init__(self, send_key: bytes, receive_key: bytes) -> None:
        self._send_key, self._receive_key = send_key, receive_key
        self._sent = itertools.count()  # No two threads can draw the same number.
        self._received = 0

    def seal(self, plain: bytes) -> bytes:
        nonce = next(self._sent).to_bytes(_NONCE_BYTES, "little")
        return sodium.crypto_aead_aegis128l_encrypt(plain, None, nonce, self._send_key)

    def open(self, record: bytes) -> bytes:
        nonce = self._received.to_bytes(_NONCE_BYTES, "little")
        if len(record) < TAG_BYTES:
            raise ForgeryError
        try:
            plain = sodium.crypto_aead_aegis128l_decrypt(record, None, nonce, self._receive_key)
        except CryptoError:
            raise ForgeryError from None
        self._received += 1
        return plain


@dataclass(frozen=True)
class Session:
    """One end's view of a secret that two ends share, for one connection only."""

    secret: bytes = field(repr=False)
    is_caller: bool

    def proofs(self) -> tuple[bytes, bytes]:
        """What this end sends to show that it has the secret, and what it expects."""
        return self._derive("proof")

    def keys(self, purpose: str) -> tuple[bytes, bytes]:
        """The keys to send and to receive with. Take those of a purpose for one stream only."""
        own, other = self._derive(f"key for {purpose}")
        return own[:_KEY_BYTES], other[:_KEY_BYTES]

    def _derive(self, label: str) -> tuple[bytes, bytes]:
        caller, listener = (
            hmac.digest(self.secret, f"{end}'s {label}".encode(), "sha256")
            for end in ("caller", "listener")
        )
        return (caller, listener) if self.is_caller else (listener, caller)


class KeyedSocket(NamedTuple):
    """A connected socket, and the session from which its user takes keys."""

    socket: socket.socket
    session: Session


def pieces(memory: memoryview) -> Iterator[memoryview]:
    """Cut a long message into records, in a way that both ends know from its size."""
    return (memory[start : start + _PIECE_BYTES] for start in range(0, len(memory), _PIECE_BYTES))
