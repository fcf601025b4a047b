"""Test hosts whose links have delay: see tools/delay-hosts."""

from harness.hosts import TOOLS, Hosts
from harness.processes import Process


class DelayedHosts(Hosts):
    """Hosts with a round trip of `round_trip_ms` between any two."""

    def __init__(self, count, round_trip_ms, rate="", jitter_ms=0, loss="", timeout_s=600):
        self.count = count
        link = {"LINK_RATE": rate, "LINK_LOSS": loss, "LINK_MTU": 1500, "HOSTS_TIMEOUT": timeout_s}
        link |= {"LINK_DELAY_MS": round_trip_ms / 2, "LINK_JITTER_MS": jitter_ms}
        idle = ["sh", "-c", "echo up $$; exec sleep 1d"]
        self._keeper = Process([TOOLS / "delay-hosts", count, *idle], env=link)
        self._keeper.wait_for(r"up \d+", count)

    def enter(self, host):
        return ["ip", "netns", "exec", f"delay{self._keeper.pid}-{host}"]
