"""Carries frozen tensors, which lie outside the flat buffer, from the leader to a rank.

A rank asks only for the pieces that differ from the job's, and for a few at a time.
"""

import itertools
import logging
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from ibsync.cluster.control_pb2 import View
from ibsync.engine import _native
from ibsync.sync.job.data_path import Send
from ibsync.sync.job_pb2 import FrozenPiece
from ibsync.sync.merge.context import Weights

log = logging.getLogger("ibsync")

Piece = tuple[int, int]  # A tensor's number, and a piece's within it.

_ASKED_PIECES = 4  # Each is copied several times on its way.
_RETRY_S = 0.05
_NOTABLE_WAIT_S = 30.0
_MINUS_ZERO = 1 << 31


class FrozenStore(Protocol):
    """A rank's frozen tensors. These calls are made on the job's thread."""

    @property
    def has_any(self) -> bool: ...

    def read_digests(self, buffer: _native.Buffer) -> None:
        """Learn which tensors the job keeps frozen, and which of their pieces this rank lacks."""

    def find_lacking(self, thawed: int) -> Iterator[Piece]:
        """Those of the tensors that have no bit in `thawed`."""

    def export(self, piece: Piece) -> bytes:
        """The job's values, or nothing if this rank does not hold them now."""

    def accept(self, piece: Piece, content: bytes) -> None: ...


def fill_checksum(parts: Iterable[Weights]) -> int:
    """The sign of a zero does not count, as a neighbour's delta in the same chunk may change it."""
    checksum = 0
    for part in parts:
        bits = part.view(np.uint32)
        checksum = zlib.crc32(np.where(bits == _MINUS_ZERO, np.uint32(0), bits).data, checksum)
    return checksum


class FrozenTransfer:
    """One rank's end, on the job's thread. `thawed` has a bit for each tensor that is no longer."""

    def __init__(self, store: FrozenStore, rank: int, send: Send) -> None:
        self._store, self._rank, self._send = store, rank, send
        self._leader = rank
        self._asked: set[Piece] = set()
        self._retry_at = 0.0
        self._refused_since: float | None = None

    @property
    def is_leader(self) -> bool:
        return self._leader == self._rank

    def on_view(self, view: View) -> None:
        self._leader, self._asked = view.members[0].rank, set()

    def fetch(self, thawed: int) -> bool:
        """Ask for what is lacking, and return whether nothing is. Call it until then."""
        lacking = list(itertools.islice(self._store.find_lacking(thawed), _ASKED_PIECES))
        if not self.is_leader and time.monotonic() >= self._retry_at:
            for tensor, piece in lacking:
                if (tensor, piece) not in self._asked:
                    self._asked.add((tensor, piece))
                    request = FrozenPiece(tensor=tensor, piece=piece)
                    self._send(self._leader, request.SerializeToString())
        return not lacking

    def on_payload(self, sender: int, payload: bytes, thawed: int) -> None:
        message = FrozenPiece.FromString(payload)
        piece = message.tensor, message.piece
        if not message.is_answer:
            message.is_answer, message.content = True, self._store.export(piece)
            self._send(sender, message.SerializeToString())
            return
        self._asked.discard(piece)
        if content := message.content:
            self._refused_since = None
            self._store.accept(piece, content)
            self.fetch(thawed)
            return
        now = time.monotonic()
        self._retry_at, self._refused_since = now + _RETRY_S, self._refused_since or now
        if now > self._refused_since + _NOTABLE_WAIT_S:
            self._refused_since = now
            log.info("Waiting for the next merge of the leader, which has written a frozen tensor")
