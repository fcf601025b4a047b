from ibsync.engine._native import Channel

def forks_are_safe() -> bool: ...

class IBChannel(Channel):
    def __init__(
        self,
        device: str,
        port: int,
        gid_index: int,
        sl: int,
        traffic_class: int,
        pkey_index: int,
        receive_depth: int,
        send_depth: int,
        signals_all: bool,
    ) -> None: ...
    def count_incidents(self) -> dict[str, int]: ...
    def take_log_lines(self) -> list[str]: ...
    @property
    def qp_number(self) -> int: ...
    @property
    def mtu_bytes(self) -> int: ...
    def join(self, local_ip: str, group_ip: str, timeout_ns: int) -> None: ...
