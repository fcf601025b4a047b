from ibsync.engine._native import Channel

class Reach:
    unicast: int
    multicast: int

class Traffic:
    def __init__(
        self,
        datagram_bytes: int,
        window: int,
        timeout_ns: int,
        duration_ns: int = 0,
        messages: int = 0,
        message_datagrams: int = 1,
    ) -> None: ...

class Measurement:
    timed_out: bool
    sent: int
    arrived: int
    elapsed_ns: int
    round_trip_ns: int
    posted_ns: list[int]
    completed_ns: list[int]

class Prober:
    def __init__(self, channel: Channel, job: int, slot: int) -> None: ...
    def set_peer(self, slot: int, address: bytes) -> None: ...
    def ping(self, to: int, size_bytes: int) -> None: ...
    def serve(self, duration_ns: int) -> None: ...
    def measure(self, to: int, traffic: Traffic) -> Measurement: ...
    def reached_by(self) -> dict[int, Reach]: ...
