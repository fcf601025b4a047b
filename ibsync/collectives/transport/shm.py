"""Sets up a shared-memory link: one end makes the memory and passes it to the other.

The memory is a memfd, so the size of /dev/shm does not matter and nothing is left behind.
"""

import hmac
import os
import secrets
import socket
from contextlib import ExitStack

from ibsync import forks
from ibsync.engine._collective import ShmLink

_TOKEN_BYTES = 16


class LinkReceiver:
    """Receives a link's descriptors. Anyone may send to it, but only the peer has the token."""

    def __init__(self) -> None:
        name = secrets.token_hex(16)
        self._token = secrets.token_bytes(_TOKEN_BYTES)
        self._socket = forks.Socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(f"\0ibsync-{name}")
        self.endpoint = f"{name} {self._token.hex()}"

    def receive(self) -> ShmLink:
        """Return the link. Call this once the peer has said that it has sent it."""
        while True:
            token, fds, _, _ = socket.recv_fds(self._socket, _TOKEN_BYTES, 3)
            if len(fds) == 3 and hmac.compare_digest(token, self._token):
                memory, peer_doorbell, own_doorbell = fds
                for fd in fds:
                    os.set_inheritable(fd, False)
                return ShmLink(memory, own_doorbell, peer_doorbell, 1)
            for fd in fds:
                os.close(fd)

    def close(self) -> None:
        self._socket.close()


def send_link(endpoint: str) -> ShmLink:
    """Make a link, send its descriptors to the peer's `LinkReceiver`, and return this end."""
    name, token = endpoint.split()
    with (
        forks.blocked(),
        ExitStack() as undo,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
    ):
        undo.callback(os.close, memory := forks.close_on_fork(os.memfd_create("ibsync-link")))
        os.ftruncate(memory, ShmLink.memory_bytes())
        doorbells = []
        for _ in range(2):
            doorbells.append(forks.close_on_fork(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)))
            undo.callback(os.close, doorbells[-1])
        sender.setblocking(False)
        sender.connect(f"\0ibsync-{name}")
        socket.send_fds(sender, [bytes.fromhex(token)], [memory, *doorbells])
        undo.pop_all()
    return ShmLink(memory, doorbells[0], doorbells[1], 0)
