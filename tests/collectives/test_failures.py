"""A dead peer or a mismatched call is an error on every rank, and never a hang."""

import gc
import inspect
import signal
import socket
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from collectives.threads import make_connectors, run_ranks, start_ranks

from harness import Hosts, Process, free_port
from harness.processes import wait_until
from ibsync import ChannelError, ClosedError, ClusterError, InputError
from ibsync.collectives.group import Group, communicator_of, connect_group
from ibsync.collectives.transport import connector
from ibsync.config.settings import GROUP_OPTIONS, GroupSettings

LOOP = """
import os, signal, sys, time
import numpy as np
from ibsync import ClusterError
from ibsync.collectives.group import Group

signal.signal(signal.SIGUSR1, lambda _, frame: print("in", frame.f_code.co_name, flush=True))
place = {"clients": int(sys.argv[1])} if sys.argv[1].isdecimal() else {"server": sys.argv[1]}
try:
    with Group(**place, port=int(sys.argv[2])) as group:
        data = np.zeros(300000, np.float32)
        group.all_reduce(data)
        if os.environ.get("FORK") and os.fork() == 0:
            time.sleep(600)
        print("running as rank", group.rank, flush=True)
        while True:
            group.all_reduce(data)
            time.sleep(0.01)
except ClusterError as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(130)
"""


def start_loops(count, **env):
    port = free_port()
    places = [count - 1] + ["127.0.0.1"] * (count - 1)
    ranks = [Process([sys.executable, "-c", LOOP, place, port], env=env) for place in places]
    return sorted(ranks, key=lambda each: each.wait_for(r"running as rank (\d+)"))


@pytest.mark.parametrize("shm", ["on", "off"])
def test_a_killed_rank_is_named_by_all(shm):
    ranks = start_loops(4, IBSYNC_SHM=shm, IBSYNC_PEER_TIMEOUT=3600)
    ranks.pop(2).signal(signal.SIGKILL)
    for rank in ranks:
        assert "rank 2 on 127.0.0.1 has ended without closing the group" in rank.finish(1)


def test_a_forked_child_does_not_hide_its_parents_death():
    first, second = start_loops(2, IBSYNC_PEER_TIMEOUT=3600, FORK=1)
    second.signal(signal.SIGKILL)
    first.wait_for("rank 1 on 127.0.0.1 has ended")


def test_a_stopped_rank_is_named_by_all():
    ranks = start_loops(3, IBSYNC_PEER_TIMEOUT=2)
    ranks.pop(1).signal(signal.SIGSTOP)
    for rank in ranks:
        assert "rank 1 on 127.0.0.1 has been silent for 2 s" in rank.finish(1)


def test_ctrl_c_ends_a_wait():
    first, second = start_loops(2, IBSYNC_PEER_TIMEOUT=3600)
    second.signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(second.pid).status() == psutil.STATUS_STOPPED)
    wait_until(lambda: first.signal(signal.SIGUSR1) or first.find("in _on_stall"))
    first.signal(signal.SIGINT)
    first.finish(130)
    second.signal(signal.SIGCONT)
    assert "rank 0 on 127.0.0.1" in second.finish(1)


@pytest.mark.hosts
def test_a_cut_cable():
    with Hosts(2) as hosts:
        env = {"IBSYNC_PEER_TIMEOUT": 2}
        ranks = [
            hosts.start(host, [sys.executable, "-c", LOOP, place, 7000], env=env)
            for host, place in enumerate([1, hosts.address(0)])
        ]
        for rank in ranks:
            rank.wait_for("running")
        hosts.drop(1, 'iifname "eth0"')
        for rank in ranks:
            assert "has been silent for 2 s" in rank.finish(1)


def ones(count=4, dtype="float32"):
    return np.ones(count, dtype)


MISMATCHES = {
    "size": (lambda group: group.all_reduce(ones(5)), "all_reduce(5 float32, sum)"),
    "algorithm": (lambda group: group.all_reduce(ones(10**6)), "all_reduce(1000000 float32, sum)"),
    "nothing": (lambda group: group.all_reduce(ones(0)), "all_reduce(0 float32, sum)"),
    "type": (lambda group: group.all_reduce(ones(4, "int32")), "all_reduce(4 int32, sum)"),
    "operation": (lambda group: group.all_reduce(ones(), "max"), "all_reduce(4 float32, max)"),
    "collective": (lambda group: group.broadcast(ones(), 3), "broadcast(4 float32, root 3)"),
    "barrier": (lambda group: group.barrier(), "barrier()"),
}


@pytest.mark.parametrize("odd", MISMATCHES)
def test_mismatched_calls_are_shown_to_all(odd):
    call, words = MISMATCHES[odd]

    def work(group):
        with pytest.raises(ClusterError, match="calls do not match") as caught:
            call(group) if group.rank == 3 else group.all_reduce(ones())
        assert words in str(caught.value)
        assert "all_reduce(4 float32, sum)" in str(caught.value)
        with pytest.raises(ClusterError, match="calls do not match"):
            group.barrier()

    run_ranks("aabbc", work)


def test_two_roots_do_not_both_succeed():
    def work(group):
        group.broadcast(ones(), 0), group.broadcast(ones(), 1)  # Both ways are connected now.
        with pytest.raises(ClusterError, match="root 0"):
            group.broadcast(ones(), group.rank)

    run_ranks(2, work)


@pytest.mark.parametrize("shm", ["on", "off"])
def test_a_rank_that_makes_too_few_calls(shm):
    futures = start_ranks(3, lambda group: group.rank == 1 or group.barrier(), shm=shm)
    assert futures[1].result()
    for rank in (0, 2):
        assert "rank 1 on 127.0.0.1 has closed the group" in str(futures[rank].exception())


def test_an_exception_on_one_rank_reaches_the_others():
    futures = start_ranks(3, lambda group: group.barrier() if group.rank else 1 / 0)
    for future in futures[1:]:
        assert "rank 0 on 127.0.0.1 raised ZeroDivisionError" in str(future.exception())


def test_a_slow_rank_is_not_taken_for_dead():
    def work(group):
        time.sleep(3 * group.rank)
        return group.all_reduce(ones(1))[0]

    assert run_ranks(2, work, peer_timeout=2) == [2, 2]


def test_a_limit_on_waiting_for_a_live_rank():
    given_up = threading.Event()

    def work(group):
        if group.rank:
            given_up.wait(60)
        with pytest.raises(ClusterError, match=r"waited \S+ s in all_gather.* for rank 1"):
            try:
                group.all_gather(ones())
            finally:
                given_up.set()

    run_ranks(2, work, call_timeout=1.5)


@pytest.mark.parametrize("gone", [0, 1])
def test_a_rank_that_ends_before_it_connects(gone):
    connectors = make_connectors("ab")
    connectors[gone].close()
    with pytest.raises(ClusterError, match=f"cannot connect to rank {gone}"):
        connect_group(connectors[1 - gone], 1 - gone, [each.address for each in connectors])


def test_a_rank_with_another_key_gets_no_link(monkeypatch):
    (ours,) = make_connectors("a")
    monkeypatch.setenv("IBSYNC_KEY", "another key")
    (theirs,) = make_connectors("a")
    with pytest.raises(ClusterError, match="different key"):
        connect_group(theirs, 1, [ours.address, theirs.address])
    ours.close()


def test_stray_connections_disturb_nothing():
    def work(group):
        port = communicator_of(group).peer_table.addresses[group.rank].port
        with (
            socket.create_connection(("127.0.0.1", port)),
            socket.create_connection(("127.0.0.1", port)) as talkative,
        ):
            talkative.sendall(b"GET / HTTP/1.1\r\n\r\n")
            return group.all_reduce(ones(10**5))[0]  # This needs new links.

    assert run_ranks(5, work) == [5] * 5


def test_verbs_is_never_dropped_silently(caplog):
    if connector.adapters.all_ports():
        pytest.skip("this machine has an RDMA device")
    futures = start_ranks("ab", lambda group: None, transport="verbs")
    for future in futures:
        assert isinstance(future.exception(), ChannelError)
        assert "is to be verbs, but rank 0" in str(future.exception())


def test_an_unused_adapter_is_warned_of(monkeypatch, caplog):
    def refuse(*_):
        raise ChannelError("Its port is down.")

    monkeypatch.setattr(connector.adapters, "all_ports", lambda: ["one"])
    monkeypatch.setattr(connector, "open_ports", refuse)
    assert run_ranks("ab", lambda group: group.transport, transport="auto") == ["TCP", "TCP"]
    assert "RDMA device unused and go by TCP" in caplog.text
    assert "Its port is down." in caplog.text


def test_another_version_is_refused():
    (ours,) = make_connectors("a")
    with pytest.raises(ClusterError, match="same ibsync"):
        connect_group(ours, 0, [ours.address, b'{"version": 0}'])


def test_closing_leaves_nothing_behind():
    def held():
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    def work(group):
        group.all_reduce(ones(10**5))
        return group

    run_ranks("aab", work)
    gc.collect()  # Of what earlier tests have left.
    before = held()
    groups = [group for _ in range(5) for group in run_ranks("aab", work)]
    wait_until(lambda: np.less_equal(held(), before).all(), lambda: f"{before} to {held()}")
    with pytest.raises(ClosedError):
        groups[0].barrier()


def test_options(monkeypatch):
    monkeypatch.setenv("IBSYNC_TRANSPORT", " TCP ")
    assert GroupSettings.read({}).network.transport == "udp"
    with pytest.raises(InputError, match="must be auto, verbs or tcp"):
        Group(transport="ib")
    with pytest.raises(InputError, match="give port="):
        Group(clients=1)
    with Group() as alone:
        assert (alone.rank, alone.size) == (0, 1)


def test_every_option_of_a_group_is_a_keyword():
    keywords = set(inspect.signature(Group).parameters) - {"clients", "server", "port"}
    assert keywords == set(GROUP_OPTIONS)
