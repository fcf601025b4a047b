"""Carries a job's result, of any size, from the leader to every other rank."""

from collections.abc import Callable

from ibsync.cluster.control_pb2 import View
from ibsync.sync.job_pb2 import JobMessage, ResultPiece

# Each rank has one piece on its way at a time, so no connection's queue grows with the result.
PIECE_BYTES = 4 << 20


class ResultTransfer:
    """One rank's end of the transfer. A new leader starts it again with a result of its own."""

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
        content = bytes(self._content[offset : offset + PIECE_BYTES])
        self._send(rank, JobMessage(result_piece=ResultPiece(offset=offset, content=content)))
