"""The precision of changes: where the engines may choose it, and what the log says of it."""

import logging
from collections.abc import Sequence

from ibsync.config.settings import Settings, Wire
from ibsync.engine import _native

log = logging.getLogger("ibsync")


def choose_wire(settings: Settings, loopback_only: bool) -> Wire:
    """The engines' format. `auto` is float32 where sums must be exact, or there is no link."""
    if settings.network.wire == "auto" and (settings.merge == "sum" or loopback_only):
        return "fp32"
    return settings.network.wire


class PrecisionLog:
    """Logs each change of the precision that the engines have chosen."""

    def __init__(self) -> None:
        self._bits = 32.0

    def note(self, statuses: Sequence[_native.Status]) -> None:
        bits = min((status.bits_per_weight for status in statuses), default=self._bits)
        if bits != self._bits:
            log.info(
                "Changes now travel %s, since %s",
                "in float32" if bits == 32 else f"at about {bits:g} bits a weight",
                "a link does not keep up with more" if bits < self._bits else "the links have room",
            )
        self._bits = bits
