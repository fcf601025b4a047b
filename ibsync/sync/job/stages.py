"""The stages through which every rank passes, from its start to the agreement on the last weights.

A rank reports each to the leader, whose summary gives the lowest stage of any rank:

    STARTING -> READY      the data path reaches all ranks, and has brought the weights
             -> FLUSHED    after `converge`: this rank's changes have reached their owners
             -> DRAINED    once all are flushed: what this rank owns has reached every rank
             -> HASHED     once all are drained: it has reported a digest of the weights

A new view takes a rank back to FLUSHED at most.
"""

import asyncio

from ibsync.cluster.control_pb2 import View
from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job_pb2 import DRAINED, FLUSHED, HASHED, READY, STARTING


class Stages:
    """A rank's `own` stage, and the `lowest` of any rank in this view."""

    def __init__(self, path: DataPath) -> None:
        self.own = self.lowest = STARTING
        self.digest = b""
        self.is_converging = False  # The rank has made its last merge.
        self._path, self._view = path, View()

    def on_view(self, view: View, *, has_changes: bool) -> None:
        """If it `has_changes`, as when a load is taken back, the rank must flush again."""
        self._view, self.lowest = view, STARTING
        self.own = min(self.own, READY if has_changes else FLUSHED)

    async def advance(self) -> bool:
        """Go as far as is possible now. Return True while that waits for the data path."""
        if self.own == STARTING:
            if not self._path.is_ready(self._view):
                return True
            self.own = READY
        if self.own == READY and self.is_converging:
            if not self._path.is_settled():
                return True
            self.own = FLUSHED
        if self.own == self.lowest == FLUSHED:
            if not self._path.is_drained():
                return True
            self.own = DRAINED
        if self.own == self.lowest == DRAINED:
            epoch = self._view.epoch
            if len(self._view.members) > 1:
                self.digest = await asyncio.to_thread(self._path.digest)
            if epoch == self._view.epoch:
                self.own = HASHED
        return False
