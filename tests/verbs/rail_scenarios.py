"""Hosts with several adapters, one of them dead. test_several_adapters.py reads the logs."""

import contextlib
import json
import logging
import os
from pathlib import Path

import numpy as np
from collectives import battery
from verbs.collective_scenarios import compare_with_numpy, join
from verbs.fabric_scenarios import NODE, NODES, PATIENCE_S, changed, doctor, load, shell

from harness import adder
from harness.processes import wait_until
from ibsync.monitor.glog import log_as_caffe

OUT = Path(os.environ.get("OUT", ""))
TO_THE_OTHERS, TO_NOWHERE = "link eth0 type macvlan", "mtu 4200 type dummy"


def meet(name):
    (OUT / f"{name}.{NODE}.here").touch()
    wait_until(lambda: all((OUT / f"{name}.{node}.here").exists() for node in range(NODES)))


@contextlib.contextmanager
def more_ports(name, kinds):
    """Each host gets rxeN for each N in `kinds`. They are left down, as deleting them hangs."""
    up, down = f"{load('dummy', 'macvlan')}; sysctl -q net.ipv4.conf.all.arp_ignore=1", "true"
    for n, kind in kinds.items():
        if not Path(f"/sys/class/net/net{n}").exists():
            up += f"; ip link add net{n} {kind}; rdma link add rxe{n} type rxe netdev net{n}"
        up += f"; ip link set net{n} up; ip addr add 10.8{n}.0.{NODE + 1}/24 dev net{n}"
        down += f"; ip addr flush dev net{n}; ip link set net{n} down"
    with changed(range(NODES), up, down):
        meet(name)
        yield


def sent_packets(device):
    return int(Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts").read_text())


def collectives_are_striped(port):
    log_as_caffe()
    with (
        more_ports("striped", {3: TO_THE_OTHERS, 4: TO_NOWHERE}),
        join(port, peer_timeout=PATIENCE_S) as group,
    ):
        assert group.transport == "verbs (RC)"
        compare_with_numpy(group, (0, 1009))
        before = {device: sent_packets(device) for device in ("rxe0", "rxe3", "rxe4")}
        battery.check_reductions(group, 600_011, "float32", "mean")
        group.all_reduce(np.ones(1))
        print(json.dumps({name: sent_packets(name) - sent for name, sent in before.items()}))


class Heard(logging.Handler):
    text = ""

    def emit(self, record):
        self.text += record.getMessage() + "\n"


def a_rail_dies_and_comes_back(port):
    """Host 1 takes its second link down. Hosts go on until all have logged each change."""
    log_as_caffe()
    logging.getLogger("ibsync").addHandler(heard := Heard())
    stages = [("", "down"), ("(rxe3) does not reach", "up"), ("(rxe3) reaches", "")]
    steps = 0

    def is_done():
        nonlocal steps
        words, change = stages[0]
        steps += words in heard.text
        if steps == 4:  # More than the bound on staleness lets a rank take without its peers.
            (OUT / f"rail stage {len(stages)}.{NODE}.here").touch()
        if len(list(OUT.glob(f"rail stage {len(stages)}.*.here"))) == NODES:
            if NODE == 1 and change:
                shell(f"ip link set net3 {change}")
            del stages[0]
            steps = 0
        return not stages

    place = {"server": "node0"} if NODE else {"clients": NODES - 1}
    with more_ports("dying", {3: TO_THE_OTHERS}):
        options = {"port": port, "max_staleness": 1, "adapter": "rxe0,rxe3", **place}
        print(json.dumps(adder.add(NODE, floats=80_003, pause_s=0.05, until=is_done, **options)))


def the_full_doctor(port):
    status = doctor(port, "--full", "--output=full.json")
    if NODE == 0:
        print(json.dumps(json.loads(Path("full.json").read_text())), flush=True)
    return status


RAILS = [collectives_are_striped, a_rail_dies_and_comes_back, the_full_doctor]
