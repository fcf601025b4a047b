import asyncio
import random
import socket

import pytest
from spake2 import SPAKE2_B

from ibsync.cluster.control_pb2 import Envelope, Handshake, Member, View
from ibsync.cluster.tcp import connection as link_module
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.key_exchange import KeyExchange
from ibsync.cluster.tcp.session import TAG_BYTES, Session
from ibsync.engine import _native

KEY = Key(b"secret", "the test")
MESSAGE = Envelope(commit=View(epoch=3, members=[Member(rank=1, host="10.0.0.1")]))


def framed(data):
    return len(data).to_bytes(4, "big") + data


def handshake(**fields):
    return framed(Handshake(magic="ibsync", **fields).SerializeToString())


def sealed(*messages):
    """The frames by which the other end of `open_link` sends these."""
    records = Session(b"session", False, has_aes=False).records("control messages")
    return [framed(records.seal(each)) for each in messages]


[FRAME] = sealed(MESSAGE.SerializeToString())


async def open_link():
    """Return a link, and the bare socket at its other end."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = Connection(*await asyncio.open_connection(*listener.getsockname()))
        link.begin(Session(b"session", True, has_aes=False))
        return link, listener.accept()[0]


async def outcome(pieces, action=Connection.receive):
    link, other = await open_link()
    with other:
        task = asyncio.ensure_future(action(link))
        for piece in pieces:
            other.sendall(piece)
            await asyncio.sleep(0.001 if len(pieces) > 1 else 0)
        other.shutdown(socket.SHUT_WR)
        try:
            return await task
        except ConnectionLostError as error:
            return str(error)
        finally:
            link.close()


def test_one_version_covers_messages_and_datagrams():
    assert link_module.PROTOCOL_VERSION == _native.PROTOCOL_VERSION


def test_a_message_may_come_a_byte_at_a_time():
    assert asyncio.run(outcome([bytes([each]) for each in FRAME])) == MESSAGE


def test_a_cut_is_told_from_a_clean_close():
    assert asyncio.run(outcome([])) == "it closed its connection."
    for size in range(1, len(FRAME)):
        assert "cut in mid-message" in asyncio.run(outcome([FRAME[:size]]))


def test_an_oversized_message_is_refused_unread():
    size = link_module.MAX_MESSAGE_BYTES + TAG_BYTES + 1
    assert "does not speak" in asyncio.run(outcome([size.to_bytes(4, "big")]))


def test_a_message_that_is_changed_repeated_left_out_or_sent_back_is_refused():
    async def receive_two(link):
        return [await link.receive(), await link.receive()]

    first, second, third = sealed(*[MESSAGE.SerializeToString()] * 3)
    assert asyncio.run(outcome([first, second], receive_two)) == [MESSAGE] * 2
    own = Session(b"session", True, has_aes=False).records("control messages")
    cases = [[first, first], [first, third], [framed(own.seal(MESSAGE.SerializeToString()))]]
    cases += [
        [first[:at] + bytes([first[at] ^ 1]) + first[at + 1 :]] for at in range(4, len(first))
    ]
    for frames in cases:
        assert "forged" in asyncio.run(outcome(frames, receive_two))


def test_the_key_exchange_agrees_with_spake2_on_its_own_arithmetic():
    for key, agrees in ((b"a", True), (b"b", False)):
        ours = KeyExchange(b"a", is_caller=True)
        theirs = SPAKE2_B(key, idA=b"ibsync caller", idB=b"ibsync listener")
        share = theirs.start()
        assert (ours.finish(share) == theirs.finish(ours.share)) == agrees
    neutral, of_order_two = (1).to_bytes(32, "little"), (2**255 - 20).to_bytes(32, "little")
    for share in (b"", b"B", b"B" + neutral, b"B" + of_order_two, ours.share):
        assert KeyExchange(b"a", is_caller=True).finish(share) is None


@pytest.mark.parametrize("prove", [Connection.prove_as_caller, Connection.prove_as_listener])
def test_another_protocol_version_is_named(prove):
    theirs = handshake(protocol=99)
    said = asyncio.run(outcome([theirs], lambda link: prove(link, KEY)))
    assert f"protocol version 99, and this rank {link_module.PROTOCOL_VERSION}" in said


def test_whoever_relays_a_connection_can_neither_read_it_nor_add_to_it_nor_replay_it():
    async def record():
        (caller, callers_end), (listener, listeners_end) = await open_link(), await open_link()
        heard = {callers_end: b"", listeners_end: b""}

        def relay(source, target):
            heard[source] += (data := source.recv(4096))
            target.sendall(data)

        loop = asyncio.get_running_loop()
        loop.add_reader(callers_end, relay, callers_end, listeners_end)
        loop.add_reader(listeners_end, relay, listeners_end, callers_end)
        await asyncio.gather(caller.prove_as_caller(KEY), listener.prove_as_listener(KEY))
        caller.send(MESSAGE)
        assert await listener.receive() == MESSAGE
        listeners_end.sendall(framed(MESSAGE.SerializeToString() * 4))
        with pytest.raises(ConnectionLostError, match="forged"):
            await listener.receive()
        for link, end in ((caller, callers_end), (listener, listeners_end)):
            loop.remove_reader(end)
            end.close()
            link.close()
        return heard.values()

    recorded = list(asyncio.run(record()))
    assert KEY.secret not in b"".join(recorded) and b"10.0.0.1" not in b"".join(recorded)
    for said, prove in zip(
        recorded, (Connection.prove_as_listener, Connection.prove_as_caller), strict=True
    ):
        replayed = outcome([said], lambda link, prove=prove: prove(link, KEY))
        assert "different key" in asyncio.run(replayed)


def test_fuzzed_bytes_give_a_message_or_a_link_error():
    chance = random.Random(0)
    ours = link_module.PROTOCOL_VERSION
    share = KeyExchange(b"another", is_caller=True).share
    opening = handshake(protocol=ours, share=share, proof=bytes(32))

    def damage(data):
        data = bytearray(data)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(3, len(data) + 1)
            data[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 2))
        return [bytes(data)]

    async def fuzz():
        parsed = 0
        for _ in range(500):
            damaged = sealed(*damage(MESSAGE.SerializeToString()))
            parsed += isinstance(await outcome(damaged), Envelope)
            for prove in (Connection.prove_as_caller, Connection.prove_as_listener):
                said = await outcome(damage(2 * opening), lambda link, p=prove: p(link, KEY))
                assert isinstance(said, str)
        return parsed

    assert 20 < asyncio.run(fuzz()) < 480
