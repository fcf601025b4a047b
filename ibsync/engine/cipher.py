"""The two ciphers of libsodium, as PyNaCl ships it, for Python and for native code.

AEGIS-128L is the faster by far with AES instructions, and hundreds of times slower without. So two
ends use it only if both have them, and otherwise XChaCha20-Poly1305.
"""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from nacl import bindings as sodium

from ibsync.engine import _native

_Call = Callable[[bytes, bytes | None, bytes, bytes], bytes]  # Text, associated data, nonce, key.


@dataclass(frozen=True)
class Cipher:
    """One of libsodium's constructions for authenticated encryption."""

    name: str
    key_bytes: int
    nonce_bytes: int
    tag_bytes: int

    @functools.cached_property
    def encrypt(self) -> _Call:
        return getattr(sodium, f"crypto_aead_{self.name}_encrypt")  # type: ignore[no-any-return]

    @functools.cached_property
    def decrypt(self) -> _Call:
        return getattr(sodium, f"crypto_aead_{self.name}_decrypt")  # type: ignore[no-any-return]

    @functools.cached_property
    def native(self) -> _native.Cipher:
        """Native code runs without the GIL, so it calls libsodium's own C functions."""
        encrypt, decrypt = (
            ctypes.cast(_library()[f"crypto_aead_{self.name}_{way}"], ctypes.c_void_p).value or 0
            for way in ("encrypt", "decrypt")
        )
        return _native.Cipher(encrypt, decrypt, self.tag_bytes)


AEGIS = Cipher("aegis128l", 16, 16, 32)
CHACHA = Cipher("xchacha20poly1305_ietf", 32, 24, 16)


def has_aes() -> bool:
    """Whether libsodium uses AES instructions on this processor."""
    return bool(_library().crypto_aead_aes256gcm_is_available())


@functools.cache
def _library() -> ctypes.CDLL:
    extension = importlib.util.find_spec("nacl._sodium")
    assert extension
    return ctypes.CDLL(extension.origin)
