"""Decides whether a rank may start: its links are proved and it holds the job's weights."""

import logging
import time

from ibsync.cluster.control_pb2 import View
from ibsync.config.settings import Settings
from ibsync.errors import ChannelError, ClusterError
from ibsync.sync.engines.detours import name_numbered
from ibsync.sync.engines.engines import Engines
from ibsync.sync.engines.rails import Rails

log = logging.getLogger("ibsync")

# Multicast that comes up later is still used; this only bounds the wait before saying so.
_MULTICAST_WAIT_S = 1.0
_JOINER_MULTICAST_WAIT_S = 0.25  # The others have joined the group already.


class ReadinessCheck:
    """Watches the engines until this rank may start."""

    def __init__(self, rails: Rails, engines: Engines, settings: Settings, is_late: bool) -> None:
        self._multicast_wait_s = _JOINER_MULTICAST_WAIT_S if is_late else _MULTICAST_WAIT_S
        self._rails, self._engines = rails, engines
        self._settings = settings
        self._reached_at: float | None = None
        self._taken, self._taken_at = 0, time.monotonic()

    def holds(self, view: View, paths_are_chosen: bool) -> bool:
        """Raise once it is clear that it never will."""
        statuses = self._engines.statuses()
        links = self._engines.links(statuses)
        hosts = {member.rank: member.host for member in view.members}
        timeout_s, now = self._settings.peer_timeout, time.monotonic()
        for rank, link in links.items():
            if link.silent_s > timeout_s:
                peer = f"rank {rank} on {hosts[rank]}"
                raise ChannelError(self._rails.describe_silence(peer, link.heard, timeout_s))
        if not (paths_are_chosen and all(link.reached for link in links.values())):
            return False
        self._reached_at = self._reached_at or now

        if not all(status.has_weights for status in statuses):
            taken = sum(status.counters["chunks_exchanged"] for status in statuses)
            if taken > self._taken:
                self._taken, self._taken_at = taken, now
            # Rank 0 always has them. Without it, nobody may.
            if 0 not in hosts and (not links or now > self._taken_at + 6 * timeout_s):
                raise ClusterError("The job lost its weights before they had reached this rank.")
            return False

        missed = [rank for rank, link in links.items() if not link.multicast]
        insisting = self._settings.network.multicast == "on"
        if missed and not self._rails.no_multicast:
            if now < self._reached_at + (timeout_s if insisting else self._multicast_wait_s):
                return False
            if insisting:
                ranks = name_numbered("rank", missed)
                raise ChannelError(
                    f"--multicast is on, but multicast does not reach {ranks}. Let the "
                    "switches and firewalls pass it, or use --multicast auto."
                )
        if links:
            self._log_multicast(missed)
        return True

    def _log_multicast(self, missed: list[int]) -> None:
        if self._rails.no_multicast:
            log.info("Positions go by unicast: %s", self._rails.no_multicast)
        elif missed:
            log.info(
                "Positions go by unicast to %s, which multicast has not reached",
                name_numbered("rank", missed),
            )
        else:
            log.info("Positions go by multicast, which reaches every rank")
