"""Carries state of any size at a job's end: a last load to the leader, and its result to all."""

from collections.abc import Callable

from ibsync.cluster.control_pb2 import View
from ibsync.sync.job_pb2 import JobMessage, ResultPiece

# Each rank has one piece on its way at a time, so no connection's queue grows with the result.
_PIECE_BYTES = 4 << 20


class LoadedStateTransfer:
    """One rank's end of the leader's fetch of the part of a load that the data path lacks."""

    def __init__(self, send: Callable[[int, JobMessage], None]) -> None:
        self.own = b""
        self._send = send
        self.on_view()

    def on_view(self) -> None:
        self.fetched = bytearray()
        self._asked_offset: int | None = None

    def fetch(self, rank: int, size: int) -> bool:
        """On the leader: ask for the next piece, if that is due. Return whether all has come."""
        offset = len(self.fetched)
        if offset < size and offset != self._asked_offset:
            self._asked_offset = offset
            self._send(rank, JobMessage(loaded_offset=offset))
        return offset == size

    def on_message(self, sender: int, message: JobMessage) -> None:
        if message.HasField("loaded_piece"):
            self.fetched += message.loaded_piece
        else:
            piece = self.own[message.loaded_offset : message.loaded_offset + _PIECE_BYTES]
            self._send(sender, JobMessage(loaded_piece=piece))


class ResultTransfer:
    """One rank's end of the result's transfer. A new leader starts it again with its own."""

    def __init__(self, send: Callable[[int, JobMessage], None]) -> None:
        self._send = send
        self._content: bytes | bytearray = b""
        self._lacking: set[int] = set()  # On the leader: the ranks that do not have all of it.

    @property
    def content(self) -> bytes:
        return bytes(self._content)

    @property
    def is_delivered(self) -> bool:
        return not self._lacking

    def offer(self, content: bytes, view: View) -> None:
        self._content = content
        self._lacking = {member.rank for member in view.members[1:]}
        for rank in self._lacking:
            self._send_piece(rank, 0)

    def on_view(self, view: View) -> None:
        self._lacking &= {member.rank for member in view.members}

    def on_message(self, sender: int, message: JobMessage) -> None:
        if message.HasField("result_piece"):
            if not message.result_piece.offset:
                self._content = bytearray()
            self._content += message.result_piece.content
            self._send(sender, JobMessage(result_bytes=len(self._content)))
        elif message.result_bytes < len(self._content):
            self._send_piece(sender, message.result_bytes)
        else:
            self._lacking.discard(sender)

    def _send_piece(self, rank: int, offset: int) -> None:
        content = bytes(self._content[offset : offset + _PIECE_BYTES])
        self._send(rank, JobMessage(result_piece=ResultPiece(offset=offset, content=content)))
