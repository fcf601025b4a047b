"""The doctor, EFA and the choice of rails, on the virtual hosts. test_fabrics.py reads the logs."""

import contextlib
import ctypes
import itertools
import json
import os
import resource
import subprocess
from pathlib import Path

import numpy as np

from harness import adder, efa
from harness.processes import wait_until
from ibsync import Group
from ibsync.cli.main import main
from ibsync.monitor.glog import log_as_caffe

NODE, NODES = int(os.environ.get("NODE", 0)), int(os.environ.get("NODES", 1))
PATIENCE_S = 12  # What never arrives is waited for a third as long.


def shell(command):
    subprocess.run(["sh", "-ec", command], check=True)


@contextlib.contextmanager
def changed(nodes, change, undo):
    if NODE in nodes:
        shell(change)
    try:
        yield
    finally:
        if NODE in nodes:
            shell(undo)


def load(*modules):
    return f"modprobe -d {os.environ['ROCE_KERNEL']} -a {' '.join(modules)}"


def doctor(port, *options):
    first = "node0" if NODE else str(NODES - 1)
    return main(["doctor", first, str(port), "--json", *options])


def doctor_passes(port):
    return main(["doctor", "--json"]) or doctor(port)


def doctor_finds_a_port_down(port):
    add = f"{load('dummy')}; ip link add off type dummy; rdma link add rxe1 type rxe netdev off"
    with changed([2], add, "rdma link delete rxe1; ip link delete off"):
        return doctor(port, f"--adapter=rxe{int(NODE == 2)}")


def doctor_finds_mtus_that_differ_and_blocked_multicast(port):
    rule = "chain c { type filter hook prerouting priority 0; ip daddr 239.0.0.0/8 drop; }; "
    block = f"{load('nf_tables')}; echo 'table ip cut {{ {rule} }}' | nft -f -"
    with (
        changed([1], "ip link set eth0 mtu 1500", "ip link set eth0 mtu 4200"),
        changed([2], block, "nft delete table ip cut"),
    ):
        return doctor(port, f"--peer-timeout={PATIENCE_S}")


def doctor_finds_little_locked_memory(port):
    if NODE == 1:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0  # Root is exempt.
    return doctor(port)


def add(port, clients=NODES - 1, **keywords):
    log_as_caffe()
    place = {"server": "node0"} if NODE else {"clients": clients}
    print(json.dumps(adder.add(NODE, 8, 70_001, port=port, **place, **keywords)))


def efa_carries_sums_and_passes_the_doctor(port):
    with efa.limits():
        add(port)
        return doctor(port + 100)


def rails_are_found(port):
    """Each host gets two more ports: rxe1 leads nowhere, and rxe2 to the others. Host 2 is late."""
    ports = f"""
        {load("dummy", "macvlan")}; sysctl -q net.ipv4.conf.all.arp_ignore=1
        ip link add net1 mtu 1500 up type dummy; ip link add net2 link eth0 up type macvlan
        for n in 1 2; do
          ip addr add 10.8$n.0.{NODE + 1}/24 dev net$n; rdma link add rxe$n type rxe netdev net$n
        done"""
    # Deleting these devices after use hangs. Ports that are down are passed over.
    remove = "for n in 1 2; do ip addr flush dev net$n; ip link set net$n down; done"
    started = [Path(os.environ["OUT"], f"rails_started.{node}") for node in range(NODES)]

    def wait_for_everyone():
        started[NODE].touch()
        wait_until(started[2].exists)

    with changed(range(NODES), ports, remove):
        if NODE == 2:
            wait_until(started[0].exists)
        add(port, clients=1, between_steps=wait_for_everyone, peer_timeout=PATIENCE_S)


def marked_sums_outlive_a_link_that_goes_down(port):
    """Host 1 is on pyverbs. Host 2's link goes down, which takes its GIDs away for a while."""
    marked = "udp dport 4791 ip dscp 26 ip ecn ect0"  # 106
    rules = [
        f"ip saddr 10.77.0.{n + 1} ip daddr {to} {marked} counter accept"
        for n in range(NODES)
        for to in ("239.0.0.0/8", "10.77.0.0/24")
        if n != NODE or to.startswith("239")  # A host hears its own multicasts.
    ]
    rules = "; ".join([*rules, "udp dport 4791 counter"])
    chain = f"chain c {{ type filter hook prerouting priority 0; {rules}; }}; "
    count = f"{load('nf_tables')}; echo 'table ip marks {{ {chain} }}' | nft -f -"
    flap = "ip link set eth0 down; sleep 2; ip link set eth0 up; ip route add 224.0.0.0/4 dev eth0"
    steps = itertools.count()
    with changed(range(NODES), count, "nft list table ip marks; nft delete table ip marks"):
        add(
            port,
            between_steps=lambda: NODE == 2 and next(steps) == 2 and shell(flap),
            transport="pyverbs" if NODE == 1 else "verbs",
            multicast="on",
            traffic_class=106,
        )
        os.environ["NCCL_IB_TC"] = "106"
        place = {"server": "node0"} if NODE else {"clients": NODES - 1}
        with Group(port=port + 100, **place) as group:
            group.all_reduce(np.ones(10_000, np.float32))
            print(group.transport)


FABRICS = [
    marked_sums_outlive_a_link_that_goes_down,
    doctor_passes,
    doctor_finds_a_port_down,
    doctor_finds_mtus_that_differ_and_blocked_multicast,
    doctor_finds_little_locked_memory,
    efa_carries_sums_and_passes_the_doctor,
    rails_are_found,
]
