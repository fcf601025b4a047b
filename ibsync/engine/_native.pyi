import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, type_check_only

import numpy as np
from numpy.typing import NDArray

PROTOCOL_VERSION: int
EVERYONE: int
MAX_RAILS: int
BLOCK_FLOATS: int

def chunk_floats(datagram_bytes: int, slots: int, floats: int) -> int: ...

class Buffer:
    solvers: int
    step_ns: int
    alone: bool
    def __init__(self, floats: int, chunk_floats: int, rails: int) -> None: ...
    @staticmethod
    def attach(fds: Sequence[int]) -> Buffer: ...
    @property
    def fds(self) -> list[int]: ...
    @property
    def floats(self) -> int: ...
    @property
    def tickets(self) -> int: ...
    @property
    def settled(self) -> int: ...
    @property
    def roster(self) -> int: ...
    def rail_chunks(self, rail: int) -> tuple[int, int]: ...
    def load(self, weights: NDArray[np.float32]) -> None: ...
    def read(self, weights: NDArray[np.float32]) -> None: ...
    def wait_settled(self, ticket: int, timeout_ns: int) -> bool: ...

class Rule(enum.Enum):
    ADAPTIVE = 0
    MEAN = 1
    SUM = 2
    ALONE = 3

class Format(enum.Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2

class Segments:
    # A row is a place in the buffer, a count, an address and a format. The caller keeps the memory.
    def __init__(self, rows: Sequence[tuple[int, int, int, Format]]) -> None: ...

class Merger:
    def __init__(self, buffer: Buffer, averaged: Sequence[tuple[int, int]]) -> None: ...
    @property
    def ticket(self) -> int: ...
    def take(self, weights: NDArray[np.float32] | Segments) -> None: ...
    def merge(
        self,
        weights: NDArray[np.float32] | Segments,
        rule: Rule,
        solvers: int,
        *,
        rate: float = 1.0,
        look_ahead: int = 0,
        threads: int = 1,
    ) -> int | None: ...

class Link:
    slot: int
    heard: bool
    reached: bool
    multicast: bool
    silent_ns: int
    round_trip_ns: int
    window: int

class Status:
    epoch: int
    has_weights: bool
    drained: bool
    chunks: int
    links: list[Link]
    counters: dict[str, int]

class Identity:
    def __init__(
        self,
        job: int,
        slot: int,
        incarnation: int,
        slots: int,
        datagram_bytes: int,
        seeded: bool,
        multicast: bool,
        bf16: bool = False,
    ) -> None: ...

class Epoch:
    # A member is its slot, its incarnation, and the first and the end of the chunks it owns.
    def __init__(
        self,
        number: int,
        members: Sequence[tuple[int, int, int, int]],
        receive_capacity: int,
        first_sequence: int = 0,
    ) -> None: ...

class Core:
    def __init__(self, buffer: Buffer, rail: int, identity: Identity) -> None: ...
    def begin_epoch(self, epoch: Epoch, now_ns: int) -> None: ...
    def retire(self) -> None: ...
    def status(self, now_ns: int) -> Status: ...
    def receive(self, datagram: bytes, now_ns: int) -> None: ...
    def poll(self, now_ns: int) -> tuple[list[tuple[int, bytes]], int]: ...

class Channel: ...

class UdpChannel(Channel):
    def __init__(self, ucast_fd: int, mcast_fd: int, group: str, slot: int) -> None: ...

@type_check_only
class DatagramMover(Protocol):
    def set_peer(self, slot: int, address: bytes) -> None: ...
    def send(self, datagrams: list[tuple[int, bytes]]) -> None: ...
    def receive(self) -> list[bytes]: ...
    def wait(self, doorbell_fd: int, timeout_s: float) -> None: ...

class PythonChannel(Channel):
    def __init__(self, mover: DatagramMover) -> None: ...

class Engine:
    def __init__(self, buffer: Buffer, rail: int, identity: Identity, channel: Channel) -> None: ...
    def begin_epoch(self, epoch: Epoch, addresses: Mapping[int, bytes]) -> None: ...
    def retire(self) -> None: ...
    def stand_still(self, work: Callable[[], object]) -> None: ...
    def status(self) -> Status: ...
    def stop(self) -> None: ...
