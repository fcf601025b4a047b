"""What comes to a job's ports from outside it changes nothing, and holds up nobody."""

import asyncio
import contextlib
import random
import socket
import struct

import numpy as np
import pytest

from harness.processes import wait_until
from ibsync import ClusterError, IBSync
from ibsync.cluster.control_pb2 import Envelope, Greeting, JoinRequest, View
from ibsync.cluster.event_loop import within
from ibsync.cluster.tcp.connection import ConnectionLostError, dial
from ibsync.cluster.tcp.key import load_key
from ibsync.sync.engines.rails import Endpoint


@pytest.fixture
def pester():
    """Opens connections to a port: silent ones, and ones that speak something else."""
    held = []

    def connect(port):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    def open_many(port):
        for words in [b""] * 300 + [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 5000, b"\0\0\0\x40half"]:
            held.append(wait_until(lambda: connect(port)))
            held[-1].sendall(words)

    yield open_many
    for each in held:
        each.close()


def test_idle_and_foreign_connections_before_and_after_the_start(make_pair, pester):
    pair = make_pair(meanwhile=pester)
    pester(pair.port)
    with pytest.raises(RuntimeError, match="Done"):  # noqa: SIM117
        with IBSync(
            np.ones(5000, np.float32), server="127.0.0.1", port=pair.port, merge="sum"
        ) as s:
            assert s.size == 3
            raise RuntimeError("Done")
    wait_until(lambda: all(sync.size == 2 for sync in pair.syncs))
    pair.finish_whole()


def test_a_wrong_key_is_refused_by_a_running_job(make_pair, monkeypatch):
    pair = make_pair()
    monkeypatch.setenv("IBSYNC_KEY", "another")
    with pytest.raises(ClusterError, match=r"different key.*IBSYNC_KEY"):
        IBSync(np.ones(5000, np.float32), server="127.0.0.1", port=pair.port, merge="sum")
    pair.finish_whole()


def test_datagrams_of_other_jobs_are_counted_and_dropped(make_pair):
    pair, chance = make_pair(), random.Random(0)
    job = pair.syncs[0]._rank._job
    target = ("127.0.0.1", pair.port)
    peer = job.view.members[1]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for index in range(100):
            # A delta that is right in all but its job's tag.
            head = struct.pack("<QBBHIIIIQ", index, 1, 1, 1, peer.incarnation, 1, index, 0, 1 << 40)
            sender.sendto(head + bytes(4) + np.ones(2224, np.float32).tobytes(), target)
            sender.sendto(chance.randbytes(chance.randint(1, 200)), target)
            pair.step()
            wait_until(lambda sent=2 * index + 2: pair.syncs[0].stats()["rejected"] == sent)
    pair.finish_whole()


def test_fuzzed_messages_from_a_key_holder_that_is_no_member(make_pair):
    """Such as a rank of an earlier job on the same port, or a faulty build."""
    pair, chance = make_pair(multicast="off"), random.Random(0)
    cluster = pair.syncs[0]._rank._job._cluster
    ours = cluster._client.own
    hosts = ["", "no address", "::1", "127.0.0.1", "\0", "é" * 300]

    def first_message():
        request = JoinRequest(
            description=ours.description if chance.random() < 0.8 else {"launch": "x" * 999},
            host=chance.choice(hosts),
            port=chance.choice((0, 1, 70_000)),
            solvers=chance.choice((0, 1, 2**32 - 1)),
            job=chance.choice((None, 0, cluster.job.id)),
            endpoint=endpoint(),
        )
        greeting = Greeting(job=chance.getrandbits(64), rank=1, callee=0)
        others = [{"greeting": greeting}, {"commit": View(epoch=9)}, {"expulsion": "x"}, {}]
        others += [{"path_check": request}] * 3
        return Envelope(**chance.choice([{"join_request": request}] * 6 + others))

    def endpoint():
        addresses = chance.choice(([], [b""], [b"\xff"], [b"port"], [b"1", b"2"]))
        addresses = [bytes(51) + each for each in addresses]  # After a key.
        sizes = {
            "datagram_bytes": chance.choice((0, 9000)),
            "receive_capacity": chance.randrange(3),
        }
        whole = Endpoint(addresses, **sizes).encode().encode()
        return chance.choice((whole, whole, whole[:-1], b"[1, 2, 3]", b"\xff"))

    async def fuzz():
        answers = set()
        for _ in range(400):
            link = await dial("127.0.0.1", pair.port, load_key(), 60)
            link.send(first_message())
            with contextlib.suppress(ConnectionLostError):
                while True:
                    answers.add((await within(link.receive(), 60)).WhichOneof("body"))
            link.close()
            pair.step()
        return answers

    assert asyncio.run(fuzz()) == {"refusal", "welcome"}
    pair.finish_whole()
