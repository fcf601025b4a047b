"""The cipher that native code seals with: libsodium's AEGIS-128L, as PyNaCl ships it."""

import ctypes
import functools
import importlib.util

from nacl import bindings as sodium

from ibsync.engine import _native


@functools.cache
def native_cipher() -> _native.Cipher:
    """Engines run without the GIL, so they call libsodium's own C functions."""
    sodium.sodium_init()  # Chooses the code for this processor.
    extension = importlib.util.find_spec("nacl._sodium")
    assert extension
    library = ctypes.CDLL(extension.origin)
    functions = library.crypto_aead_aegis128l_encrypt, library.crypto_aead_aegis128l_decrypt
    return _native.Cipher(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))
