"""The ciphers, for Python and for native code: two of PyNaCl's libsodium, and two of libaegis.

AEGIS-128L is the faster by far with AES instructions, and hundreds of times slower without. So two
ends use it only if both have them, and otherwise XChaCha20-Poly1305. Datagrams take AEGIS-128X2 or
AEGIS-128X4 where both ends have AES instructions for so many blocks at once.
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


def aes_bits() -> int:
    """The width of this processor's widest AES instructions, or 0."""
    return (_native.vector_aes_bits() or 128) if has_aes() else 0


def datagram_ciphers() -> tuple[_native.Ciphers, int]:
    """The ciphers that this processor can use, and the native `CipherKind` of its fastest."""
    widest = aes_bits()
    vector = [_vector_cipher(bits // 128) for bits in (512, 256) if bits <= widest]
    return _native.Ciphers(vector, [AEGIS.native, CHACHA.native]), (512, 256, 128, 0).index(widest)


@functools.cache
def _vector_cipher(lanes: int) -> _native.VectorCipher:
    from aeg._loader import ffi, lib  # It is installed only on x86-64.

    name = f"aegis128x{lanes}"
    calls = "state_init", "state_encrypt_update", "state_encrypt_final", "decrypt"
    begin, update, finish, decrypt = (
        int(ffi.cast("uintptr_t", ffi.addressof(lib, f"{name}_{each}"))) for each in calls
    )
    return _native.VectorCipher(begin, update, finish, decrypt, ffi.sizeof(f"{name}_state"))


@functools.cache
def _library() -> ctypes.CDLL:
    extension = importlib.util.find_spec("nacl._sodium")
    assert extension
    return ctypes.CDLL(extension.origin)
