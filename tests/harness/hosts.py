"""Several hosts on this machine: see tools/test-hosts, tools/router-hosts and tools/roce-vms."""

import contextlib
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from harness.processes import Process

TOOLS = Path(__file__).parent.parent / "tools"


class HostResult(NamedTuple):
    status: int
    output: str


class Hosts:
    """Test hosts, for a `with` block. Host n has the address 10.78.0.(n + 1)."""

    def __init__(self, count, rate="", loss="", mtu=9000, timeout_s=600):
        self.count = count
        link = {"LINK_RATE": rate, "LINK_LOSS": loss, "LINK_MTU": mtu, "HOSTS_TIMEOUT": timeout_s}
        idle = ["sh", "-c", "echo up $$; exec sleep 1d"]
        self._keeper = Process([TOOLS / "test-hosts", count, *idle], env=link)
        self._keeper.wait_for(r"up \d+", count)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        subprocess.run(["kill", *self._keeper.find(r"up (\d+)")], check=False)
        self._keeper.popen.wait()

    @staticmethod
    def address(host):
        return f"10.78.0.{host + 1}"

    def start(self, host, command, env=None, **options):
        env = {"NODE": host, "NODES": self.count, **(env or {})}
        return Process([*self.enter(host), *command], env=env, **options)

    def run(self, host, *command, stdin=None):
        subprocess.run([*self.enter(host), *command], input=stdin, text=True, check=True)

    def drop(self, host, *rules):
        """Have a host drop what arrives and matches any of these nftables rules."""
        body = "".join(f"{rule} drop; " for rule in rules)
        chain = f"chain arrival {{ type filter hook prerouting priority 0; {body}}}; "
        self.run(host, "nft", "-f", "-", stdin=f"table inet cut {{ {chain}}}\n")

    def dropped(self, host):
        """How many packets the rules that end in `counter` have dropped."""
        command = [*self.enter(host), "nft", "list", "table", "inet", "cut"]
        listed = subprocess.check_output(command, text=True)
        return sum(map(int, re.findall(r"counter packets (\d+)", listed)))

    def mend(self, host):
        self.run(host, "nft", "delete", "table", "inet", "cut")

    @contextlib.contextmanager
    def outage(self):
        """Have the switch drop all IP packets, so that all hosts are cut off at the same moment."""
        chain = "chain passage { type filter hook forward priority 0; ether type != arp drop; }; "
        self.run("switch", "nft", "-f", "-", stdin=f"table bridge cut {{ {chain}}}\n")
        yield
        self.run("switch", "nft", "delete", "table", "bridge", "cut")

    def enter(self, host):
        return ["ip", "netns", "exec", f"hosts{self._keeper.pid}-{host}"]


class RoutedHosts(Hosts):
    """Two test hosts with a router between them. Host 1 calls host 0 at `server`."""

    def __init__(self, network):
        self.count = 2
        idle = ["sh", "-c", "echo up $$ $SERVER; exec sleep 1d"]
        self._keeper = Process([TOOLS / "router-hosts", network, *idle], env={"HOSTS_TIMEOUT": 600})
        self.server = self._keeper.wait_for(r"up \d+ (\S+)\n", 2)

    @staticmethod
    def address(host):
        return f"10.{78 + host}.0.{host + 1}"

    def enter(self, host):
        return ["ip", "netns", "exec", f"router{self._keeper.pid}-{host}"]


def run_on_hosts(count, command, *, env=None, cwd=None, timeout_s=280, **link):
    """Run one command on every test host, with $NODE and $NODES set. `link` is as for `Hosts`."""
    with Hosts(count, **link) as hosts:
        runs = [hosts.start(host, command, env=env, cwd=cwd) for host in range(count)]
        return [HostResult(run.popen.wait(timeout_s), run.output) for run in runs]


def run_on_vms(count, command, *, env=None, cwd=None, out=None, mtu=4200, timeout_s=900):
    """The same on virtual hosts, at 10.77.0.(n + 1). They share the folder `out`, as $OUT."""
    env = {"ROCE_MTU": mtu, "ROCE_TIMEOUT": timeout_s, "ROCE_OUT": out or "", **(env or {})}
    run = Process([TOOLS / "roce-vms", count, *command], cwd=cwd, env=env)
    run.popen.wait()
    parts = re.split(r"^== node \d+: exit status (.*)\n", run.output, flags=re.MULTILINE)
    assert len(parts) == 1 + 2 * count, run.output
    pairs = zip(parts[1::2], parts[2::2], strict=True)
    return [HostResult(int(status) if status.isdecimal() else -1, text) for status, text in pairs]
