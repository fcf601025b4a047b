"""Collectives over datagrams that are lost, repeated and reordered. tests/verbs has real ones."""

import contextlib
import random
import select
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest
from collectives import battery
from collectives.test_elastic import enter, run_job
from collectives.threads import run_ranks, start_ranks

from ibsync.channels.udp import UdpChannel
from ibsync.collectives.transport import connector
from ibsync.collectives.transport.lanes import PortOffer
from ibsync.engine import _native


class Faulty(UdpChannel):
    """UDP on loopback. `copies` says how often to send each datagram."""

    def __init__(self, copies, datagram_bytes):
        super().__init__("127.0.0.1", 0, only_host=True, route_known=True)
        self.datagram_bytes, self._copies = datagram_bytes, copies
        self._peers, self._late, self._random = {}, [], random.Random(0)

    def native(self, slot):
        return _native.PythonChannel(self)

    def set_peer(self, slot, address):
        host, port = address.split()
        self._peers[slot] = host, int(port)

    def send(self, datagrams):
        self._late += [each for each in datagrams for _ in range(self._copies(self._random))]
        self._pass_on(self._random.randrange(3))

    def _pass_on(self, kept):
        self._random.shuffle(self._late)
        while len(self._late) > kept:
            slot, data = self._late.pop()
            assert len(data) <= self.datagram_bytes
            self._ucast.sendto(data, self._peers[slot])

    def receive(self):
        batch = []
        with contextlib.suppress(BlockingIOError):
            while len(batch) < 64:
                batch.append(self._ucast.recv(9000, socket.MSG_DONTWAIT))
        return batch

    def wait(self, doorbell_fd, timeout_s):
        self._pass_on(0)
        select.select([self._ucast, doorbell_fd], [], [], timeout_s)


@pytest.fixture
def fabric(monkeypatch):
    """Gives each rank a port that has only datagrams, from the function that it is called with."""

    def use(open_channel):
        offer = PortOffer("loopback", 100, 0)
        port = SimpleNamespace(has_rc=False, offer=offer, open_channel=lambda among: open_channel())
        monkeypatch.setattr(connector, "open_ports", lambda *_: [port])

    return use


@pytest.mark.parametrize("machines", ["ab", "aabcd"])
def test_agrees_with_numpy(fabric, machines):
    fabric(lambda: UdpChannel("127.0.0.1", 0, only_host=True, route_known=True))

    def work(group):
        assert group.transport.startswith("verbs (datagrams, made reliable)")
        return battery.check_everything(group)

    assert len(set(run_ranks(machines, work, transport="verbs"))) == 1


def test_loss_repeats_disorder_and_different_mtus(fabric):
    sizes = iter([1024, 4096, 2048])
    fabric(lambda: Faulty(lambda dice: dice.choice([0, 2] + [1] * 8), next(sizes)))

    def work(group):
        for count in (0, 1, 1009, 100_003):
            battery.check_reductions(group, count, "float64", "sum")

    run_ranks("abc", work, transport="verbs")


def test_a_sender_waits_for_a_slow_receiver_beyond_the_peer_timeout(fabric):
    fabric(lambda: Faulty(lambda dice: dice.random() > 0.1, 1024))

    def work(group):
        group.broadcast(np.zeros(100_000))
        time.sleep(4 * group.rank)
        return group.broadcast(np.full(100_000, 7.0 - group.rank)).mean()

    assert run_ranks("ab", work, transport="verbs", peer_timeout=3) == [7, 7]


def test_datagrams_that_one_rank_cannot_send_are_an_error_on_all(fabric):
    copies = iter([0, 1, 1])
    fabric(lambda: Faulty(lambda _, each=next(copies): each, 1024))  # noqa: B008
    for future in start_ranks(
        "abc", lambda group: group.barrier(), transport="verbs", peer_timeout=3
    ):
        assert "its datagrams get no answer" in str(future.exception())
        assert "security group" in str(future.exception())


class Port:
    """One of several ports, with a count of what it has sent. A dead one sends nothing."""

    has_rc = False

    def __init__(self, name, rate_gbit, is_dead=False):
        self.name, self.offer = name, PortOffer(name, rate_gbit, 0)
        self.sent, self.is_dead = 0, is_dead

    def __str__(self):
        return self.name

    def open_channel(self, shallow=False, among=1):
        def copies(dice):
            self.sent += not shallow
            return not self.is_dead and dice.random() > 0.02

        return Faulty(copies, 4096)


def give_ports(monkeypatch, ranks):
    each_ranks = iter(ranks)
    monkeypatch.setattr(connector, "open_ports", lambda *_: next(each_ranks))


def test_large_calls_are_striped_over_the_fast_ports_that_work(monkeypatch, caplog):
    ranks = [
        [Port("a", 400), Port("b", 400, is_dead=rank == 1), Port("c", 400), Port("slow", 25)]
        for rank in range(2)
    ]
    give_ports(monkeypatch, ranks)

    def work(group):
        for count in (0, 1, 100_003, 1009, 7680, 250_000):
            battery.check_reductions(group, count, "float64", "sum")
            battery.check_copies(group, count // 3, "int8")

    run_ranks("ab", work, transport="verbs", peer_timeout=3)
    for a, b, c, slow in ranks:
        assert b.sent == slow.sent == 0
        assert 0.7 < a.sent / c.sent < 1.4
    assert caplog.text.count("leave the RDMA port b unused: it does not reach rank") == 2


def test_a_slow_port_serves_if_no_fast_one_works(monkeypatch):
    give_ports(monkeypatch, [[Port("fast", 400, is_dead=True), Port("slow", 25)] for _ in "abc"])
    sums = run_ranks(
        "abc", lambda g: g.all_reduce(np.ones(9)).sum(), transport="verbs", peer_timeout=3
    )
    assert sums == [27] * 3


def test_small_calls_of_local_ranks_keep_to_different_ports(monkeypatch):
    ranks = [[Port("a", 400), Port("b", 400)] for _ in range(2)]
    give_ports(monkeypatch, ranks)

    def work(group):
        for _ in range(20):
            group.broadcast(np.ones(5000), 0)
            group.broadcast(np.ones(5000), 1)

    run_ranks("aa", work, transport="verbs", shm="off")
    (first_a, first_b), (second_a, second_b) = ranks
    assert first_a.sent > first_b.sent and second_b.sent > second_a.sent  # The rest are acks.


def test_sync_mode_repeats_the_step_without_a_port_that_has_died(monkeypatch, caplog):
    ports = [Port("a", 400), Port("b", 400)]
    monkeypatch.setattr(connector, "open_ports", lambda *_: ports)

    def add(group):
        return set(group.all_reduce(np.ones(100_000)))

    def work(group, _):
        enter(group)
        first = group.run(add)
        ports[1].is_dead = True
        return first, group.run(add), group.size

    of_groups = {"transport": "verbs", "shm": "off", "peer_timeout": 3}
    assert run_job(2, work, of_groups=of_groups) == [({2}, {2}, 2)] * 2
    assert "leave the RDMA port b unused" in caplog.text
