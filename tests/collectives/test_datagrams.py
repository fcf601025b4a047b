"""Collectives over datagrams that are lost, repeated and reordered. tests/verbs has real ones."""

import contextlib
import random
import select
import socket
import time

import numpy as np
import pytest
from collectives import battery
from collectives.threads import run_ranks, start_ranks

from ibsync.channels.udp import UdpChannel
from ibsync.collectives.transport import connector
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
        port = type("Port", (), {"has_rc": False, "open_channel": lambda _: open_channel()})
        monkeypatch.setattr(connector, "RdmaPort", lambda *_: port())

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
