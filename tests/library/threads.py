"""Ranks as threads of the test's own process, joined by real sockets on loopback."""

from concurrent.futures import ThreadPoolExecutor

from harness import free_port
from harness.processes import PATIENCE_S
from ibsync import IBSync


def start_ranks(count, work, **common):
    """Return the finished future of `work(index, join)` for each. Index 0 is rank 0.

    `join` is `IBSync` with the address filled in.
    """
    port = free_port()
    patience = {"join_timeout": PATIENCE_S, "peer_timeout": 60}

    def run(index):
        place = {"server": "127.0.0.1"} if index else {"clients": count - 1}
        options = {"port": port, "interface": "lo", "transport": "udp"} | patience | place | common
        return work(index, lambda *given, **own: IBSync(*given, **(options | own)))

    with ThreadPoolExecutor(count) as threads:
        return [threads.submit(run, index) for index in range(count)]


def run_ranks(count, work, **common):
    return [each.result() for each in start_ranks(count, work, **common)]
