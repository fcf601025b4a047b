"""One command for every rank, and ranks that are restarted with it, on loopback."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import free_port
from harness.members import command, finish, kill, memories, place, remembered_by, together
from harness.processes import Process, wait_until
from ibsync import Group, InputError
from ibsync.config.launch import launch_from_environment, launch_from_keywords


def start(**keywords):
    return Process(command(**keywords))


@pytest.fixture
def ports():
    found = set()
    while len(found) < 3:
        found.add(free_port())
    return list(found)


@pytest.fixture
def peer(ports):
    """Starts the listed peer with this index."""
    peers = [f"127.0.0.1:{port}" for port in ports]
    return lambda index, **keywords: start(peers=peers, port=ports[index], **keywords)


def test_a_job_forms_only_with_every_peer_and_from_the_most_advanced(peer, ports):
    first, second = peer(0, progress=3), peer(1, progress=9)
    first.wait_for(rf"That rank is waiting for 127.0.0.1:{ports[2]} \(Connection refused\)")
    assert not place(first) and not place(second)
    third = peer(2, progress=5)
    assert [each[1:] for each in together(first, second, third)] == [
        (1, 3, 9),
        (0, 3, 9),
        (2, 3, 9),
    ]
    wait_until(memories)
    finish(first, second, third)
    assert not memories()


def test_restarted_peers_join_the_running_job_whatever_they_bring(peer):
    ranks = [peer(index, progress=1) for index in range(3)]
    assert [each.rank for each in together(*ranks)] == [0, 1, 2]
    for index in (0, 1, 2):
        kill(ranks[index])
        ranks[index] = peer(index, progress=7)
        assert {each.source for each in together(*ranks)} == {1}
    kill(*ranks)
    ranks = [peer(index, progress=progress) for index, progress in enumerate((7, 7, 8))]
    assert {each.source for each in together(*ranks)} == {8}


def test_the_same_command_takes_each_listed_port_and_then_only_joins(ports):
    peers = f"localhost:{ports[0]}, 127.0.0.1:{ports[1]}"
    listed = [Process(command(), env={"IBSYNC_PEERS": peers}) for _ in range(2)]
    together(*listed)
    extra = start(peers=peers)
    together(*listed, extra)
    assert extra.find("none of the listed peers")
    kill(*listed)
    together(extra)
    listed = [start(peers=peers, progress=5) for _ in range(2)]
    assert {each.source for each in together(*listed, extra)} == {0}


def test_a_peer_that_dies_while_the_job_forms_is_waited_for_again(peer):
    first, second = peer(0), peer(1)
    second.wait_for("That rank is waiting for")
    second.signal(signal.SIGSTOP)
    third = peer(2)
    first.wait_for("Forming a job of 3")
    kill(second)
    first.wait_for("left while joining.*Trying again")
    together(first, peer(1), third)


def test_a_frozen_rank_that_holds_a_request_is_dropped(peer):
    first, second = peer(0, peer_timeout=2), peer(1, peer_timeout=2, progress=1)
    first.wait_for("That rank is waiting for")
    second.signal(signal.SIGSTOP)
    first.wait_for(r"Waiting for .*\(it says nothing on its connection\)")


def test_a_suspended_rank_neither_departs_nor_refuses_a_probe(ports):
    """Or the other would not count it, and would go on alone."""
    ranks = [start(peers=[f"127.0.0.1:{port}" for port in ports[:2]], port=p) for p in ports[:2]]
    assert [each.rank for each in together(*ranks)] == [0, 1]
    ranks[0].signal(signal.SIGUSR2)
    ranks[1].wait_for("Suspended|as rank 1 of 1")
    assert ranks[1].find(r"Suspended: Too few ranks .*\(1 of 2\)")


def test_a_job_takes_no_peers_of_another_list_unless_they_list_a_member(ports):
    a, b, c = (f"127.0.0.1:{port}" for port in ports)
    old = [start(peers=[a, b], port=port, progress=1) for port in ports[:2]]
    together(*old)
    kill(old[1])
    before = together(old[0])
    new = [start(peers=[b, c], port=ports[1], progress=5)]
    new[0].wait_for(rf"Waiting for {c} \(Connection refused|In view")
    new.append(start(peers=[b, c], port=ports[2], progress=5))
    assert not old[0].find("has joined")
    assert {each.source for each in together(*new)} == {5} and together(old[0]) == before
    kill(*new)
    assert {each.source for each in together(old[0], start(peers=[a, c], port=ports[2]))} == {1}


def test_a_stranger_at_a_listed_address_ends_a_peer_only_if_there_is_no_job(peer, ports):
    ranks = [peer(index) for index in range(3)]
    together(*ranks)
    kill(*ranks[1:])
    together(ranks[0])
    together(
        Process(command(clients=0, port=ports[2]), env={"IBSYNC_KEY": "the key of a stranger"})
    )
    ranks[1] = peer(1)
    together(*ranks[:2])
    kill(*ranks[:2])
    assert f"127.0.0.1:{ports[2]}: it has a different key" in peer(1).finish(1)


def test_of_two_jobs_of_one_server_the_younger_gives_way():
    port = free_port()
    server, old = start(clients=0, port=port, progress=1), start(server="127.0.0.1", port=port)
    together(server, old)
    kill(server)
    together(old)
    old.signal(signal.SIGSTOP)
    for memory in memories("server"):
        memory.unlink()
    young = [start(clients=0, port=port, progress=7), start(server="127.0.0.1", port=port)]
    assert {each.source for each in together(*young)} == {7}
    old.signal(signal.SIGCONT)
    assert {each.source for each in together(old, *young)} == {1}
    assert all(each.find("Suspended: An older job") for each in young) and not old.find("Suspended")


def test_peers_with_different_nets_do_not_start(ports):
    peers = [f"127.0.0.1:{port}" for port in ports[:2]]
    for rank in [start(peers=peers, net=net) for net in "ab"]:
        assert "different net or settings" in rank.finish(1)


def test_a_peer_that_is_listed_under_two_names_is_told(ports):
    rank = start(peers=["127.0.0.1", "localhost"], port=ports[0])
    assert "are one rank. List each once" in rank.finish(1)


def test_at_the_deadline_the_missing_peer_is_named(peer, ports):
    output = peer(0, join_timeout=1).finish(1)
    assert f"127.0.0.1:{ports[2]} (Connection refused)" in output and "--join-timeout" in output


def test_a_client_that_is_further_on_than_its_server_becomes_rank_0():
    port = free_port()
    clients = [start(server="127.0.0.1", port=port, progress=progress) for progress in (1, 6, 4)]
    places = together(start(clients=3, port=port, progress=2), *clients)
    assert places[2].rank == 0 and {each.source for each in places} == {6}


@pytest.mark.parametrize("clients", [0, 2])
def test_a_restarted_server_and_its_restarted_client_rejoin(clients):
    port = free_port()
    server = start(clients=clients, port=port, progress=1)
    stays, dies = (start(server="127.0.0.1", port=port) for _ in range(2))
    together(server, stays, dies)
    wait_until(lambda: remembered_by("server") == 3)
    kill(server, dies)
    together(stays)
    client, server = start(server="127.0.0.1", port=port), start(clients=clients, port=port)
    assert {each.source for each in together(server, stays, client)} == {1}


@pytest.mark.parametrize("trouble", ["damaged", "unwritable"])
def test_a_server_without_its_memory_is_found_by_the_leaders_calls(trouble, monkeypatch):
    if trouble == "unwritable":
        monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    port = free_port()
    server, client = start(clients=1, port=port, progress=1), start(server="127.0.0.1", port=port)
    together(server, client)
    if trouble == "damaged":
        (memory,) = wait_until(lambda: memories("server"))
    kill(server)
    together(client)
    if trouble == "damaged":
        memory.write_text(memory.read_text()[:100])
    server = start(clients=1, port=port)
    assert {each.source for each in together(server, client)} == {1}
    server.wait_for("members cannot be read" if trouble == "damaged" else "cannot be written")


def test_a_restarted_client_finds_the_job_without_its_server():
    port = free_port()
    server = start(clients=2, port=port)
    stays, dies = (start(server="127.0.0.1", port=port) for _ in range(2))
    together(server, stays, dies)
    wait_until(lambda: remembered_by("client"))
    kill(server, dies)
    together(stays, start(server="127.0.0.1", port=port))


def test_a_job_of_ranks_that_the_server_does_not_know_waits_for_it(ports):
    server = start(clients=0, port=ports[0])
    known = start(server="127.0.0.1", port=ports[0])
    together(server, known)
    own_port = int(known.find(r"of 2, on port (\d+)")[0])
    kill(server)
    together(known, unknown := start(server="127.0.0.1", port=own_port, progress=9))
    kill(known)
    unknown.wait_for("Suspended: All ranks that the server or the listed peers know of have gone")
    assert {each.source for each in together(start(clients=0, port=ports[0]), unknown)} == {9}


def test_a_group_forms_among_peers(ports, monkeypatch):
    monkeypatch.setenv("IBSYNC_PEERS", ",".join(f"127.0.0.1:{port}" for port in ports))

    def rank_on(port):
        with Group(port=port) as group:
            group.barrier()
            return group.rank

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(rank_on, ports)) == [0, 1, 2]
    assert not memories()


def test_the_forms_of_a_list_of_peers():
    launch = launch_from_keywords(None, None, 70, ["Node0", " a.b:71", "::1", "[fd00::2]:72"])
    assert launch.peers == (("node0", 70), ("a.b", 71), ("::1", 70), ("fd00::2", 72))
    launch = launch_from_environment({"IBSYNC_PEERS": "a,b", "IBSYNC_PORT": "9"})
    assert launch.peers == (("a", 9), ("b", 9)) and not launch.alone


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None, None, 7, []), "must list 1 to"),
        ((None, None, 7, 3), "must list 1 to"),
        ((None, None, 7, "a,,b"), "has the entry ''"),
        ((None, None, 7, ["a b"]), "has the entry 'a b'"),
        ((None, None, 7, [("a", 7)]), "Write each as host or host:port"),
        ((None, None, 7, "a:70000"), "has the entry 'a:70000'"),
        ((None, None, 7, "a,A:7"), "lists A twice"),
        ((None, None, None, "a:7,b"), "no port for b"),
        ((None, None, "7", "a"), "The port is '7'"),
        ((2, None, 7, "a,b"), "without clients="),
    ],
)
def test_a_bad_list_of_peers_is_explained(arguments, words):
    with pytest.raises(InputError, match=words):
        launch_from_keywords(*arguments)
