import asyncio
import random
import socket

import pytest

from ibsync.cluster.control_pb2 import Envelope, Handshake, Member, View
from ibsync.cluster.tcp import connection as link_module
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError
from ibsync.cluster.tcp.key import Key
from ibsync.engine import _native

KEY = Key(b"secret", "the test")
MESSAGE = Envelope(commit=View(epoch=3, members=[Member(rank=1, host="10.0.0.1")]))


def framed(message):
    return message.ByteSize().to_bytes(4, "big") + message.SerializeToString()


async def open_link():
    """Return a link, and the bare socket at its other end."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = Connection(*await asyncio.open_connection(*listener.getsockname()))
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
    assert asyncio.run(outcome([bytes([each]) for each in framed(MESSAGE)])) == MESSAGE


def test_a_cut_is_told_from_a_clean_close():
    assert asyncio.run(outcome([])) == "it closed its connection."
    for size in range(1, len(framed(MESSAGE))):
        assert "cut in mid-message" in asyncio.run(outcome([framed(MESSAGE)[:size]]))


def test_an_oversized_message_is_refused_unread():
    size = link_module.MAX_MESSAGE_BYTES + 1
    assert "does not speak" in asyncio.run(outcome([size.to_bytes(4, "big")]))


@pytest.mark.parametrize("prove", [Connection.prove_as_caller, Connection.prove_as_listener])
def test_another_protocol_version_is_named(prove):
    theirs = framed(Handshake(magic="ibsync", protocol=99))
    said = asyncio.run(outcome([theirs], lambda link: prove(link, KEY)))
    assert f"protocol version 99, and this rank {link_module.PROTOCOL_VERSION}" in said


def test_the_key_is_never_sent_and_a_proof_cannot_be_replayed():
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
        for link, end in ((caller, callers_end), (listener, listeners_end)):
            loop.remove_reader(end)
            end.close()
            link.close()
        return heard.values()

    recorded = list(asyncio.run(record()))
    assert KEY.secret not in b"".join(recorded)
    for said, prove in zip(
        recorded, (Connection.prove_as_listener, Connection.prove_as_caller), strict=True
    ):
        replayed = outcome([said], lambda link, prove=prove: prove(link, KEY))
        assert "different key" in asyncio.run(replayed)


def test_fuzzed_bytes_give_a_message_or_a_link_error():
    chance = random.Random(0)
    ours = link_module.PROTOCOL_VERSION
    handshake = framed(Handshake(magic="ibsync", protocol=ours, nonce=bytes(32), proof=bytes(32)))

    def damage(data):
        data = bytearray(data)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(3, len(data) + 1)
            data[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 2))
        return [bytes(data)]

    async def fuzz():
        parsed = 0
        for _ in range(500):
            parsed += isinstance(await outcome(damage(framed(MESSAGE))), Envelope)
            for prove in (Connection.prove_as_caller, Connection.prove_as_listener):
                said = await outcome(damage(2 * handshake), lambda link, p=prove: p(link, KEY))
                assert isinstance(said, str)
        return parsed

    assert 20 < asyncio.run(fuzz()) < 480
