from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from ibsync.engine._native import Channel, Cipher

_Slot = tuple[int, int] | None

class GroupFailure(Exception): ...
class Link: ...

class Records:
    def __init__(self, cipher: Cipher, send_key: bytes, receive_key: bytes, /) -> None: ...

# Links and `add_link` take their descriptors over.
class TcpLink(Link):
    def __init__(self, fd: int, /) -> None: ...

class SealedTcpLink(Link):
    def __init__(self, fd: int, records: Records, /) -> None: ...

class ShmLink(Link):
    def __init__(
        self, memory: int, own_doorbell: int, peer_doorbell: int, side: int, /
    ) -> None: ...
    @staticmethod
    def memory_bytes() -> int: ...

class StripedLink(Link):
    def __init__(self, lanes: Sequence[Link], home: int, peer_home: int, /) -> None: ...
    def seal_with(self, records: Records, /) -> None: ...

class DatagramMux:
    def __init__(self, channel: Channel, tag: int, rank: int, timeout_ns: int, /) -> None: ...
    def open_link(self, peer: int, route: bytes, datagram_bytes: int, capacity: int, /) -> Link: ...
    def stop(self) -> None: ...

class Plan:
    # A step is its peer, source, target and addend, and the earlier steps that it waits for.
    def __init__(
        self,
        steps: Sequence[tuple[int, _Slot, _Slot, _Slot, Sequence[int]]],
        next_rank: int,
        previous_rank: int,
        /,
    ) -> None: ...

class Call:
    def __init__(
        self,
        plan: Plan,
        signature: str,
        type: str,
        operation: str,
        chunk_bytes: int,
        tile_bytes: int,
        burst: int,
        /,
    ) -> None: ...

class Communicator:
    def __init__(self, rank: int, names: Sequence[str], peer_timeout_ns: int, /) -> None: ...
    def add_link(self, peer: int, link: Link, control_fd: int, records: Records, /) -> None: ...
    def run(
        self,
        call: Call,
        input: NDArray[Any],
        output: NDArray[Any],
        on_stall: Callable[[float, list[int]], None],
        /,
    ) -> None: ...
    def set_spin(self, spin_ns: int, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def check(self) -> None: ...
    def close(self) -> None: ...
