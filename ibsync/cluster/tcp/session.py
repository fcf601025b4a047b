"""The keys of one connection, and the sealed records that it carries."""

import hmac
import itertools
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nacl.exceptions import CryptoError

from ibsync.engine.cipher import AEGIS, CHACHA, Cipher

TAG_BYTES = 32  # A shorter tag is followed by zeros.

_PIECE_BYTES = 256 << 10


class ForgeryError(ConnectionError):
    """A record is not the one that the other end sealed next."""

    def __init__(self) -> None:
        super().__init__("a message on its connection was forged, or changed on its way.")


class Records:
    """Seals and opens a stream's records. A record's nonce is its number."""

    def __init__(self, cipher: Cipher, send_key: bytes, receive_key: bytes) -> None:
        self._cipher, self._zeros = cipher, bytes(TAG_BYTES - cipher.tag_bytes)
        self._send_key = send_key[: cipher.key_bytes]
        self._receive_key = receive_key[: cipher.key_bytes]
        self._sent = itertools.count()  # No two threads can draw the same number.
        self._received = 0

    def seal(self, plain: bytes) -> bytes:
        nonce = next(self._sent).to_bytes(self._cipher.nonce_bytes, "little")
        return self._cipher.encrypt(plain, None, nonce, self._send_key) + self._zeros

    def open(self, record: bytes) -> bytes:
        nonce = self._received.to_bytes(self._cipher.nonce_bytes, "little")
        if len(record) < TAG_BYTES or not record.endswith(self._zeros):
            raise ForgeryError
        try:
            sealed = record.removesuffix(self._zeros)
            plain = self._cipher.decrypt(sealed, None, nonce, self._receive_key)
        except CryptoError:
            raise ForgeryError from None
        self._received += 1
        return plain


@dataclass(frozen=True)
class Session:
    """One end's view of a secret that two ends share, for one connection only."""

    secret: bytes = field(repr=False)
    is_caller: bool
    has_aes: bool  # At both ends.

    @property
    def cipher(self) -> Cipher:
        return AEGIS if self.has_aes else CHACHA

    def records(self, purpose: str) -> Records:
        return Records(self.cipher, *self.keys(purpose))

    def proofs(self) -> tuple[bytes, bytes]:
        """What this end sends to show that it has the secret, and what it expects."""
        return self._derive("proof")

    def keys(self, purpose: str) -> tuple[bytes, bytes]:
        """The keys to send and to receive with. Take those of a purpose for one stream only."""
        return self._derive(f"key for {purpose}")

    def _derive(self, label: str) -> tuple[bytes, bytes]:
        caller, listener = (
            hmac.digest(self.secret, f"{end}'s {label}, {self.cipher.name}".encode(), "sha256")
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
