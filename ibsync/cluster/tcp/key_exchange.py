"""SPAKE2: two ends that hold the same key, however short, agree on a fresh secret.

What they send is of no use for guessing the key offline. The protocol is the spake2 package's. Its
curve arithmetic is done by libsodium, which takes constant time and a small part of Python's.
"""

import copy
from dataclasses import dataclass

from nacl import bindings as sodium
from nacl.exceptions import CryptoError
from spake2 import SPAKE2_A, SPAKE2_B, SPAKEError
from spake2.parameters.ed25519 import ParamsEd25519

_ORDER: int = ParamsEd25519.group.order()
_CALLER, _LISTENER = b"ibsync caller", b"ibsync listener"


@dataclass(frozen=True)
class _Point:
    """A point of Ed25519, with the methods that spake2 calls.

    libsodium multiplies only points of the prime-order subgroup.
    """

    encoded: bytes

    @classmethod
    def checked(cls, encoded: bytes) -> "_Point":
        if not sodium.crypto_core_ed25519_is_valid_point(encoded):
            raise ValueError("not a point of the group")
        return cls(encoded)

    def add(self, other: "_Point") -> "_Point":
        return _Point(sodium.crypto_core_ed25519_add(self.encoded, other.encoded))

    def scalarmult(self, scalar: int) -> "_Point":
        reduced = (scalar % _ORDER).to_bytes(32, "little")
        return _Point(sodium.crypto_scalarmult_ed25519_noclamp(reduced, self.encoded))

    def to_bytes(self) -> bytes:
        return self.encoded


_PARAMS = copy.copy(ParamsEd25519)
_PARAMS.M, _PARAMS.N = _Point(_PARAMS.M.to_bytes()), _Point(_PARAMS.N.to_bytes())
_PARAMS.group = copy.copy(_PARAMS.group)
_PARAMS.group.Base = _Point(_PARAMS.group.Base.to_bytes())
_PARAMS.group.bytes_to_element = _Point.checked


class KeyExchange:
    """One end of one exchange. Each end gives the other's `share` to `finish`."""

    def __init__(self, key: bytes, *, is_caller: bool) -> None:
        side = SPAKE2_A if is_caller else SPAKE2_B
        self._spake = side(key, idA=_CALLER, idB=_LISTENER, params=_PARAMS)
        self.share: bytes = self._spake.start()

    def finish(self, share: bytes) -> bytes | None:
        """Return a secret that is the same at both ends if their keys are. None: a bad share."""
        try:
            return bytes(self._spake.finish(share))
        except (SPAKEError, CryptoError, ValueError):
            return None
