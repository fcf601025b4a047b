"""Sealed channels over a network that the test holds: it sees, changes and repeats datagrams."""

import random
from unittest import mock

import pytest

from ibsync.channels.sealed import SealedChannel
from ibsync.engine import _native, cipher

WORDS = b"weights that are nobody's business"


class End:
    """A sealed channel in a slot. What it sends stays in `sent`."""

    name = description = ""
    address, datagram_bytes, receive_capacity = b"", 1472, 100

    def __init__(self, slot, job=1, encrypt="on", has_aes=True):
        self.slot, self.sent, self._arrivals = slot, [], []
        with mock.patch.object(cipher, "has_aes", lambda: has_aes):
            self.channel = SealedChannel(self, job, 0, encrypt)
        self.reopen()

    def reopen(self):
        self.bare = _native.BareChannel(self.channel.native(self.slot))

    def know(self, *others):
        for other in others:
            self.bare.set_peer(other.slot, self.channel.route("", other.channel.address))

    def seal(self, to, data=WORDS):
        self.bare.send(to, data)
        return self.sent[-1]

    def take(self, *datagrams):
        self._arrivals = list(datagrams)
        return self.bare.receive()

    # As the channel below.

    def native(self, slot):
        return _native.PythonChannel(self)

    def route(self, host, address):
        return address

    def set_peer(self, slot, address):
        pass

    def send(self, datagrams):
        self.sent += [data for _, data in datagrams]

    def receive(self):
        return self._arrivals


def ends(count, **options):
    made = [End(slot, **options) for slot in range(count)]
    for each in made:
        each.know(*(other for other in made if other is not each))
    return made


def test_a_datagram_is_its_envelope_and_the_output_of_a_cipher_that_its_receivers_are_fast_at():
    first, second, old = End(0), End(1), End(2, has_aes=False)
    first.know(second, old)
    keys = first.channel.address
    wire, addressee = first.seal(1), second.channel.address[16:48]
    assert len(wire) == len(WORDS) + first.channel.overhead_bytes and WORDS[:8] not in wire
    assert cipher.AEGIS.decrypt(wire[16:], addressee, wire[:16], keys[:16]) == WORDS
    for to, addressee in ((2, old.channel.address[16:48]), (_native.EVERYONE, None)):
        wire = first.seal(to)
        nonce = wire[:16] + bytes(8)
        assert cipher.CHACHA.decrypt(wire[16:-16], addressee, nonce, keys[16:48]) == WORDS
    first.know(End(2))
    wire = first.seal(_native.EVERYONE)
    assert cipher.AEGIS.decrypt(wire[16:], None, wire[:16], keys[:16]) == WORDS


@pytest.mark.parametrize("to", [3, _native.EVERYONE])
@pytest.mark.parametrize("has_aes", [True, False])
def test_any_change_is_counted_and_does_not_keep_the_true_datagram_out(to, has_aes):
    first, second = End(0), End(3, has_aes=has_aes)  # No one bit makes it look like its own.
    first.know(second), second.know(first)
    wire = first.seal(to)
    number = int.from_bytes(wire, "little")
    changed = [(number ^ 1 << bit).to_bytes(len(wire), "little") for bit in range(8 * len(wire))]
    changed += [wire[:size] for size in range(len(wire))] + [wire + b"\0"]
    assert second.take(*changed) == [] and sum(second.bare.refusals()) == len(changed)
    assert second.take(wire) == [WORDS]


def test_disorder_passes_and_replays_do_not():
    first, second = ends(2)
    messages = [str(index).encode() for index in range(30_000)]
    wires = [first.seal(random.choice([1, _native.EVERYONE]), each) for each in messages]
    for start in range(0, len(wires), 5000):
        part = random.sample(wires[start : start + 5000], 5000)
        assert sorted(second.take(*part, *part)) == sorted(messages[start : start + 5000])
    assert second.bare.refusals() == (len(wires), 0)
    second.reopen()
    second.know(first)  # As in a new view.
    assert second.take(*wires) == []


def test_a_unicast_opens_for_no_other_rank_not_even_the_next_in_its_slot():
    first, _, third = ends(3)
    wire, successor = first.seal(1), End(1)
    successor.know(first)
    assert successor.take(wire) == third.take(wire, wire[:6] + b"\2\0" + wire[8:]) == []
    first.know(successor)
    assert successor.take(first.seal(1)) == [WORDS]


def test_no_nonce_comes_twice_under_one_key():
    first, *_ = others = ends(3)
    for _ in range(3):
        for to in (1, 1, 2, _native.EVERYONE):
            first.seal(to)
        first.reopen()  # As when an engine takes over from a probe.
        first.know(End(1), others[2])
    assert len({wire[:16] for wire in first.sent}) == len(first.sent) == 12
    assert len({End(0).channel.address for _ in range(100)}) == 100


def test_without_encryption_other_jobs_are_still_kept_apart():
    (first, second), (foreign, _) = ends(2, encrypt="off"), ends(2, job=2, encrypt="off")
    assert first.seal(1)[16:] == WORDS
    assert second.take(foreign.seal(1), first.seal(1)) == [WORDS]
    assert second.bare.refusals() == (1, 0)
