"""What real adapters do and Soft-RoCE does not, on the stand-in provider.

adapter_scenarios.py LIBRARY FOLDER NAME runs one. Each needs a process of its own, which
test_real_adapters.py gives it.
"""

import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)

from harness import free_port
from harness.processes import wait_until
from harness.stand_in import Event, Fabric
from ibsync.channels import adapters, memlock
from ibsync.channels.rdma import RdmaChannel
from ibsync.channels.sealed import SealedChannel
from ibsync.config.settings import NetworkSettings
from ibsync.engine import _native

RATE_40_GBIT = 7
SCENARIOS = {}
LOG = []


def scenario(*cases):
    """Register a function of the fabric, once for each of its further arguments."""

    def register(function):
        for case in cases or [None]:
            name = "-".join(filter(None, [function.__name__, case]))
            SCENARIOS[name] = function, [case] if case else []

    return register


class End:
    """A sealed channel on adapter `slot`, driven by hand."""

    def __init__(self, slot, **settings):
        inner = RdmaChannel(adapters.all_ports()[slot], NetworkSettings(**settings), None)
        self.channel, self.slot = SealedChannel(inner, 1, 0, "on"), slot
        self.channel.join(1)
        self.bare = _native.BareChannel(self.channel.native(slot))

    def meet(self, other):
        self.bare.set_peer(other.slot, self.channel.route("", other.channel.address))

    def receive(self):
        return [each for batch in iter(self.bare.receive, []) for each in batch]

    def passes(self, other, to=None):
        """Whether a datagram that is sent now arrives."""
        self.receive(), other.receive()
        self.bare.send(other.slot if to is None else to, datagram := os.urandom(100))
        return datagram in other.receive()

    def reaches(self, other, to=None):
        wait_until(lambda: self.passes(other, to))

    def count(self, incident):
        self.receive()
        return self.channel.counters().get(incident, 0)


def pair(fabric, kind, **settings):
    fabric.add(kind), fabric.add(kind)
    one, other = End(0, **settings), End(1, **settings)
    one.meet(other), other.meet(one)
    assert one.passes(other) and other.passes(one) and one.passes(other, _native.EVERYONE)
    return one, other


def all_ways_work(one, other):
    for to in (None, _native.EVERYONE):
        one.reaches(other, to), other.reaches(one, to)


def logged(words):
    return any(words in line for line in LOG)


@scenario("RoCE", "InfiniBand")
def unicasts_and_multicasts_carry_the_users_marks(fabric, kind):
    pair(fabric, kind, sl=3, traffic_class=106)
    own = fabric.adapters[0]
    assert (own.sl, own.traffic_class) == (own.group_sl, own.group_traffic_class) == (3, 106)
    assert own.relaxed_regions == 1


@scenario("RoCE", "InfiniBand")
def only_a_subnet_manager_sets_a_groups_rate_and_marks(fabric, kind):
    pair(fabric, kind)
    own = fabric.adapters[0]
    expected = (0, 0, 0) if kind == "RoCE" else (RATE_40_GBIT, 7, 99)
    assert (own.group_rate, own.group_sl, own.group_traffic_class) == expected


@scenario()
def one_send_in_64_is_signalled_and_none_is_lost(fabric):
    one, other = pair(fabric, "RoCE")
    for first in range(0, 5000, 500):
        sent = [b"%d" % number for number in range(first, first + 500)]
        for datagram in sent:
            one.bare.send(1, datagram)
        assert other.receive() == sent
    assert fabric.adapters[0].signalled == 5001 // 64


@scenario()
def a_stalled_link_loses_what_does_not_fit_and_overwrites_nothing(fabric):
    one, other = pair(fabric, "RoCE")
    fabric.adapters[0].holds_sends = True
    sent = [b"%d" % number for number in range(5000)]  # Each wait in vain would take 0.1 s.
    for datagram in sent:
        one.bare.send(1, datagram)
    fabric.release_sends(0)
    assert other.receive() == sent[:255] and one.count("send_stalls") == 1
    assert one.passes(other)


@scenario()
def a_route_that_failed_is_found_later_and_holds_up_no_other(fabric):
    one, other = pair(fabric, "RoCE")
    own = fabric.adapters[0]
    fabric.add("RoCE")
    late = End(2)
    own.failing_routes = 3
    one.meet(late), late.meet(one)
    assert not one.passes(late) and one.count("route_failures") >= 1
    assert logged("fake0:1 has no route to ::ffff:10.2.0.1 (ibv_create_ah: Connection timed out)")
    one.reaches(late)
    assert one.count("route_failures") == 3 and logged("has found a route to ::ffff:10.2.0.1")

    fabric.add("RoCE")
    dead, own.failing_routes = End(3), 1
    one.meet(dead)
    own.route_delay_us, tries = 10**9, own.route_tries
    wait_until(lambda: not one.passes(dead) and own.route_tries > tries)
    assert one.passes(other) and other.passes(one)
    os._exit(0)  # Closing would wait for that try.


@scenario()
def a_failed_send_costs_no_restart_though_few_follow(fabric):
    one, other = pair(fabric, "InfiniBand")
    fabric.adapters[0].failing_sends = 1
    assert not one.passes(other)
    wait_until(lambda: one.count("send_errors"))
    assert one.passes(other) and not one.count("queue_restarts")
    assert logged("a send failed (local QP operation error)")
    assert all(one.passes(other) for _ in range(600))  # No slot has been lost.


@scenario("harmless", "fatal")
def a_failed_receive_loses_only_datagrams(fabric, harm):
    one, other = pair(fabric, "InfiniBand")
    fabric.adapters[1].receive_is_fatal = harm == "fatal"
    for _ in range(3):
        fabric.adapters[1].failing_receives = 1
        assert not one.passes(other)
        all_ways_work(one, other)
    assert other.count("receive_errors") == 3
    assert other.count("queue_restarts") == 3 * (harm == "fatal")
    for _ in range(2048):  # All its receives are posted again.
        one.bare.send(1, b"x")
    assert len(other.receive()) == 2048


@scenario("announced", "unannounced")
def a_port_that_is_down_drops_datagrams_and_comes_back(fabric, how):
    one, other = pair(fabric, "RoCE")
    own = fabric.adapters[0]
    own.is_down, own.in_group = True, False
    fabric.raise_event(0, Event.PORT_ERR)
    wait_until(lambda: one.count("port_downs"))
    sends = own.sends
    assert not one.passes(other) and own.sends == sends and logged("fake0:1 is down")
    own.is_down = False
    if how == "announced":
        fabric.raise_event(0, Event.PORT_ACTIVE)
    all_ways_work(one, other)
    assert one.count("port_downs") == 1 and logged("fake0:1 is up again")


@scenario()
def a_gid_is_followed_to_its_new_index(fabric):
    one, other = pair(fabric, "RoCE")
    own = fabric.adapters[0]
    fabric.raise_event(0, Event.GID_CHANGE)  # As for another interface's address.
    time.sleep(0.03)
    assert one.passes(other) and not one.count("queue_restarts")
    own.holds_sends = True  # So that a send still names the old handle.
    one.bare.send(1, b"x")
    own.gid_index = -1
    fabric.raise_event(0, Event.GID_CHANGE)
    wait_until(lambda: one.count("port_downs"))
    own.gid_index = 9
    fabric.raise_event(0, Event.GID_CHANGE)
    wait_until(lambda: one.count("queue_restarts"))
    fabric.release_sends(0)
    all_ways_work(one, other)
    assert logged("has lost its IP address")


@scenario()
def peers_learn_a_new_lid_from_authentic_datagrams(fabric):
    one, other = pair(fabric, "InfiniBand")
    fabric.adapters[0].lid = 77
    fabric.raise_event(0, Event.LID_CHANGE)
    assert not other.passes(one)
    all_ways_work(one, other)
    other.meet(one)  # Each epoch brings the old address again.
    assert other.passes(one)
    wait_until(lambda: one.count("group_rejoins") and logged("fake0:1 now has LID 77"))

    fabric.add("InfiniBand")
    stranger = End(2)
    stranger.bare = _native.BareChannel(stranger.channel.native(0))  # In the other's slot.
    stranger.meet(other)
    assert not stranger.passes(other) and other.passes(one)


@scenario("CLIENT_REREGISTER", "SM_CHANGE")
def a_new_subnet_manager_is_told_of_the_group(fabric, event):
    one, other = pair(fabric, "InfiniBand")
    fabric.adapters[1].in_group = False
    assert not one.passes(other, _native.EVERYONE)
    fabric.raise_event(1, Event[event])
    all_ways_work(one, other)
    assert [adapter.joins for adapter in fabric.adapters] == [1, 2]


@scenario()
def a_partition_is_followed_to_its_new_index(fabric):
    one, other = pair(fabric, "InfiniBand")
    fabric.adapters[0].pkey_index = 5
    assert not one.passes(other)
    fabric.raise_event(0, Event.PKEY_CHANGE)
    all_ways_work(one, other)


@scenario()
def an_adapter_that_is_gone_is_an_error(fabric):
    one, _ = pair(fabric, "RoCE")
    fabric.raise_event(0, Event.DEVICE_FATAL)
    try:
        wait_until(lambda: one.receive())
    except RuntimeError as error:
        assert "the adapter reports" in str(error)


@scenario()
def channels_share_the_processs_locked_memory(fabric):
    fabric.add("RoCE")
    memlock.limit_bytes = lambda: 32 << 20
    channels = [
        RdmaChannel(adapters.all_ports()[0], NetworkSettings(), None, among=n) for n in (1, 8)
    ]
    assert [each.receive_capacity for each in channels] == [2048, 256]


def connect(fabric, **settings):
    from ibsync.engine._collective_verbs import Port, Writer

    (port,) = adapters.all_ports()
    where = port.addressing(NetworkSettings(**settings), port.choose_gid(None, None))
    writer = Writer(Port(*where), 4096, 4)
    writer.connection.connect(writer.connection.address)
    return writer


@scenario()
def a_connection_tries_its_route_again(fabric):
    own = fabric.add("RoCE")
    own.failing_routes = 2
    connect(fabric, sl=3, traffic_class=106)
    assert (own.route_tries, own.sl, own.traffic_class, own.relaxed_regions) == (3, 3, 106, 1)
    own.failing_routes = 100
    try:
        connect(fabric)
    except TimeoutError:
        return
    raise AssertionError("it connected")


@scenario()
def a_connection_sends_inline_only_what_was_granted(fabric):
    own = fabric.add("RoCE")
    own.inline_bytes = 32
    writer = connect(fabric)
    writer.send(32, 1), writer.send(33, 1)
    assert (own.sends, own.inline_sends) == (2, 1)


def add(cores, between_steps=lambda: None, late=False, **keywords):
    """Two ranks on this machine add exactly. Return the adapter of each rail."""
    from harness import adder
    from ibsync.sync.engines import rails

    rails.usable_cores = lambda among: cores / among
    port = free_port()
    options = {"port": port, "transport": "verbs", "interface": "lo", "peer_timeout": 60}
    options |= keywords

    def run(lane):
        place = {"server": "127.0.0.1"} if lane else {"clients": 1 - late}
        wait_until(lambda: not (lane and late) or logged("Channel 0"))

        def between():
            wait_until(lambda: lane or not late or logged("has joined"))
            between_steps()

        return adder.add(lane, 3, 1_100_003, between_steps=between, **place, **options)

    LOG.clear()
    with ThreadPoolExecutor(2) as threads:
        adder.check(json.loads(json.dumps(list(threads.map(run, range(2))))))
    channels = sorted(line.split(":")[:2] for line in LOG if line.startswith("Channel "))
    assert channels[::2] == channels[1::2]
    return [description.split()[-1] for _, description in channels[::2]]


@scenario()
def a_job_passes_over_ports_that_lead_nowhere_and_fills_the_others(fabric):
    fabric.add("InfiniBand", rate=400).is_isolated = True
    fabric.add("RoCE", rate=50), fabric.add("RoCE", rate=50), fabric.add("RoCE", rate=10)
    assert add(64, peer_timeout=4) == ["fake1", "fake2"] * 2
    assert logged("fake0 goes unused: rank") and logged("fake3 goes unused: at 10 Gbit/s")


@scenario()
def the_engines_are_bounded_by_the_cores_and_by_the_user(fabric):
    fabric.add("InfiniBand", rate=400)
    assert add(12) == ["fake0"] * 3  # Half of each rank's six.
    assert add(12, adapter="fake0") == ["fake0"] * 3 and not logged("as the other ranks do")
    assert add(12, rails=2) == ["fake0"] * 2
    assert add(4, late=True) == ["fake0"] * 2  # The first rank had the machine to itself.


@scenario()
def engines_and_rings_are_near_their_adapter(fabric):
    own, cores, seen = fabric.add("RoCE"), os.sched_getaffinity(0), []
    fabric.sysfs.write("infiniband/fake0/device", {"local_cpulist": f"{max(cores)}-4000"})

    def look():
        assert os.sched_getaffinity(0) == cores
        if not seen:
            for task in Path("/proc/self/task").iterdir():
                if adapters.read_attribute(task / "comm") == "ibsync-engine":
                    seen.append(os.sched_getaffinity(int(task.name)))

    add(2, look)
    assert seen and all(each == {max(cores)} for each in seen) and own.first_touch_cores == 1


class _Handler(logging.Handler):
    def emit(self, record):
        LOG.append(record.getMessage())
        print(LOG[-1], flush=True)


if __name__ == "__main__":
    logging.getLogger("ibsync").addHandler(_Handler())
    logging.getLogger("ibsync").setLevel(logging.INFO)
    library, folder, name = sys.argv[1:]
    function, arguments = SCENARIOS[name]
    function(Fabric(library, folder), *arguments)
