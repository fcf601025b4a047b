"""What shows on the network of two test hosts, and where their ranks listen."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from collectives.threads import make_connectors, run_ranks

from harness import Hosts, free_port
from ibsync import IBSync, InputError
from ibsync.collectives.group import connect_group
from ibsync.engine import cipher

# Counts the packets of its own host that hold a run of each value.
CAPTURE = """
import select, socket, struct, sys
capture = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
capture.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
print("Capturing", flush=True)
sys.stdin.readline()
packets = []
while select.select([capture], [], [], 0)[0]:
    packets.append(capture.recv(1 << 17))
runs = [4 * struct.pack("f", value) for value in (1.1, 2.2, 3.3, 4.4)] + [b"--min-ranks"]
print("Seen:", *(int(any(run in each for each in packets)) for run in runs))
"""

# Weights, deltas, a collective and a message, each with a value of its own.
RANK = """
import logging, os, sys, numpy as np, ibsync
from ibsync.collectives.group import communicator_of
logging.basicConfig()
node = int(os.environ["NODE"])
place = {"server": "10.78.0.1"} if node else {"clients": 1}
place |= {"port": 7000, **({"encrypt": sys.argv[1]} if sys.argv[1:] else {})}
weights = np.zeros(40_000, np.float32)
weights[:20_000] = 1.1
with ibsync.IBSync(weights, merge="sum", multicast="on", **place) as sync:
    weights[20_000:] += 2.2 * node
    sync.step()
assert (weights[20_000:] == np.float32(2.2)).all()
with ibsync.Group(**place) as group:
    assert (group.broadcast(np.full(99_999, 3.3 * (1 - node), np.float32)) == np.float32(3.3)).all()
    mailbox, sent = communicator_of(group).open_mailbox(), np.full(99_999, 4.4, np.float32)
    got = np.zeros_like(sent)
    mailbox.send(sent.view(np.uint8), 1 - node, 0).result()
    mailbox.receive(got.view(np.uint8), 1 - node, 0).result()
    assert (got == sent).all()
    group.barrier()
"""


@pytest.mark.hosts
@pytest.mark.parametrize(("words", "seen"), [([], "0 0 0 0 0"), (["off"], "1 1 1 1 0")])
def test_no_value_shows_on_the_network_unless_encryption_is_off(words, seen):
    with Hosts(2) as hosts:
        capture = hosts.start(0, [sys.executable, "-c", CAPTURE], stdin=subprocess.PIPE)
        capture.wait_for("Capturing")
        for rank in [hosts.start(n, [sys.executable, "-c", RANK, *words]) for n in range(2)]:
            assert rank.finish().count("Encryption is off") == 2 * len(words)
        capture.popen.stdin.close()
        assert f"Seen: {seen}" in capture.finish()


def test_processors_with_and_without_aes_work_together(make_pair, monkeypatch):
    """Each rank has a thread for its connections. The first that asks has no AES."""
    threads = {}
    monkeypatch.setattr(
        cipher, "has_aes", lambda: bool(threads.setdefault(threading.get_ident(), len(threads)))
    )
    make_pair().finish_whole()
    threads.clear()
    sums = run_ranks("abc", lambda group: group.all_reduce(np.ones(100_000)))
    assert all((each == 3).all() for each in sums) and len(threads) == 3


def test_one_rank_cannot_turn_encryption_off():
    options = {"port": free_port(), "join_timeout": 60}
    with ThreadPoolExecutor() as pool:
        ranks = [
            pool.submit(IBSync, np.zeros(9, np.float32), **place, **options)
            for place in ({"clients": 1}, {"server": "127.0.0.1", "encrypt": "off"})
        ]
    for each in ranks:
        assert "--encrypt is off there but on on the server" in str(each.exception())
    connectors = make_connectors("a") + make_connectors("b", encrypt="off")
    for rank, connector in enumerate(connectors):
        with pytest.raises(InputError, match=r"--encrypt is on on rank 0.* but off on rank 1"):
            connect_group(connector, rank, [each.address for each in connectors])


@pytest.mark.hosts
@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_rank_with_an_interface_listens_on_no_other(mode):
    with Hosts(2) as hosts:
        code = (
            "import sys, numpy, ibsync; place = eval(sys.argv[1]); "
            f"sync = ibsync.IBSync(numpy.zeros(9, 'f'), mode='{mode}', interface='eth0', **place); "
            "print('Started', flush=True); sys.stdin.read(); sync.close()"
        )
        place = {"peers": [hosts.address(0), hosts.address(1)], "port": 7000}
        command = [sys.executable, "-c", code, repr(place)]
        ranks = [hosts.start(n, command, stdin=subprocess.PIPE) for n in range(2)]
        for host, rank in enumerate(ranks):
            rank.wait_for("Started")
            listed = hosts.start(host, ["ss", "-Hlntu"]).finish().splitlines()
            bound = {line.split()[4].rpartition(":")[0] for line in listed}
            assert {each for each in bound if not each.startswith("239.")} == {hosts.address(host)}
        for rank in ranks:
            rank.popen.stdin.close()
        for rank in ranks:
            rank.finish()
