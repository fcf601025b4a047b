"""Sealed channels over a network that the test holds: it sees, changes and repeats datagrams."""

import importlib
import platform
import random
from unittest import mock

import pytest

from ibsync.channels.sealed import SealedChannel
from ibsync.engine import _native, cipher

WORDS = b"weights that are nobody's business"
# Each cipher runs on any such processor, if more slowly.
WIDTHS = (512, 256, 128, 0) if platform.machine() == "x86_64" else (128, 0)


class End:
    """A sealed channel in a slot. What it sends stays in `sent`."""

    name = description = ""
    address, datagram_bytes, receive_capacity = b"", 1472, 100

    def __init__(self, slot, job=1, encrypt="on", aes_bits=None):
        self.slot, self.sent, self._arrivals = slot, [], []
        aes_bits = cipher.aes_bits() if aes_bits is None else aes_bits
        with mock.patch.object(cipher, "aes_bits", lambda: aes_bits):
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


def decrypt(bits, wire, sender, receiver):
    """By the libraries' own bindings, with the sender's key for the cipher of that width."""
    keys, addressee = sender.channel.address, receiver and receiver.channel.address[48:80]
    if not bits:
        return cipher.CHACHA.decrypt(wire[16:-16], addressee, wire[:16] + bytes(8), keys[48:80])
    if bits == 128:
        return cipher.AEGIS.decrypt(wire[16:], addressee, wire[:16], keys[32:48])
    aegis = importlib.import_module(f"aeg.aegis128x{bits // 128}")
    key = keys[:16] if bits == 512 else keys[16:32]
    return bytes(aegis.decrypt(key, wire[:16], wire[16:], addressee, maclen=32))


@pytest.mark.parametrize("own", WIDTHS)
@pytest.mark.parametrize("other", WIDTHS)
def test_a_datagram_is_its_envelope_and_the_output_of_a_cipher_that_its_receivers_are_fast_at(
    own, other
):
    first, alike, second = End(0, aes_bits=own), End(1, aes_bits=own), End(2, aes_bits=other)
    first.know(alike, second), second.know(first)
    wire = first.seal(1)
    assert len(wire) == len(WORDS) + first.channel.overhead_bytes and WORDS[:8] not in wire
    assert decrypt(own, wire, first, alike) == WORDS
    for to, receiver in ((2, second), (_native.EVERYONE, None)):
        assert decrypt(min(own, other), wire := first.seal(to), first, receiver) == WORDS
        assert second.take(wire) == [WORDS]
    first.know(End(2, aes_bits=own))
    assert decrypt(own, first.seal(_native.EVERYONE), first, None) == WORDS


@pytest.mark.parametrize("to", [3, _native.EVERYONE])
@pytest.mark.parametrize("aes_bits", WIDTHS)
def test_any_change_is_counted_and_does_not_keep_the_true_datagram_out(to, aes_bits):
    # No one bit makes it look like its own.
    first, second = End(0, aes_bits=WIDTHS[0]), End(3, aes_bits=aes_bits)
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
