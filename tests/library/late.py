"""A job of threads that ranks leave and join while it runs."""

from concurrent.futures import ThreadPoolExecutor

from harness import free_port
from harness.processes import PATIENCE_S, wait_until
from ibsync import IBSync


class Killed(BaseException):
    """Takes a rank out of its job at once."""


def run_with_joiners(first, late, work, may_join, **common):
    """Return `work(index, join)` for each rank, or None for one that was `Killed`.

    The last `late` ranks start once the event `may_join` is set, and call the server.
    """
    options = {"port": free_port(), "interface": "lo", "transport": "udp", "multicast": "off"}
    options |= {"join_timeout": PATIENCE_S, "peer_timeout": 60} | common

    def run(index):
        assert index < first or may_join.wait(PATIENCE_S)
        place = {"server": "127.0.0.1"} if index else {"clients": first - 1}
        try:
            return work(index, lambda *given, **own: IBSync(*given, **(options | place | own)))
        except Killed:
            return None

    with ThreadPoolExecutor(first + late) as threads:
        return list(threads.map(run, range(first + late)))


def wait_for_joiner(sync, has_a_batch):
    """In sync mode a joiner waits outside the group until this rank's next step."""
    wait_until(lambda: has_a_batch.is_set() or getattr(sync._rank, "_joiners_waiting", False))


def run_with_deaths(count, work, **common):
    return run_with_joiners(count, 0, work, None, **common)
