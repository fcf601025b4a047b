import pytest

from ibsync.cluster.control_pb2 import JoinRequest, Presence, View, Vote
from ibsync.cluster.membership import protocol
from ibsync.cluster.rendezvous import formation
from ibsync.cluster.rendezvous.duplicates import CONFIRM_S, DuplicateCheck
from simulator.checker import Violation
from simulator.outages.chaos import DEATHS, OUTAGES, Outages
from simulator.outages.process import Process


def test_a_paused_server_and_ranks_that_it_does_not_remember_form_a_job():
    assert Outages(50227).run() > 1


def test_ranks_that_the_server_has_dropped_form_no_job_without_it():
    Outages(85834).run()  # Its checker raises at two jobs.


def test_a_batch_of_seeds_never_has_two_jobs_and_always_ends_in_one():
    faults, formed_anew = set(), 0
    for seed in range(400):
        run = Outages(seed)
        try:
            formed_anew += run.run() > 1
        except Violation as violation:
            pytest.fail(f"{violation}. Replay: python -m simulator.outages --seed {seed}")
        faults.update(run.faults)
    assert faults == {*DEATHS, *OUTAGES, "turn_over"} and formed_anew > 100


def test_a_job_whose_ranks_lose_their_memory_may_become_two_but_ends_as_one():
    runs = [Outages(seed, forgets=True) for seed in range(100)]
    for seed, run in enumerate(runs):
        try:
            run.run()
        except Violation as violation:
            pytest.fail(f"{violation}. Replay: python -m simulator.outages --seed {seed} --forgets")
    assert any(run.has_given_way for run in runs)


def any_rank_is_a_quorum(patch):
    patch.setattr(formation, "_has_quorum", lambda view, present: True)


def silence_is_absence(patch):
    patch.setattr(formation.Search, "_lack_of_ranks", lambda *_: None)
    patch.setattr(formation.Search, "_unaccounted", lambda *_: [])


def nobody_remembers_or_calls(patch):
    patch.setattr(formation, "addresses_of", lambda view: [])
    patch.setattr(formation.Search, "_lack_of_news", lambda *_: None)
    patch.setattr(Process, "call_lost_addresses", lambda _: None)


def unknown_ranks_go_on(patch):
    for module in (formation, protocol):
        patch.setattr(module, "is_remembered", lambda *_: True)


@pytest.mark.parametrize(
    "break_rule",
    [any_rank_is_a_quorum, silence_is_absence, nobody_remembers_or_calls, unknown_ranks_go_on],
)
def test_the_checker_notices_a_broken_rule(break_rule, monkeypatch):
    break_rule(monkeypatch)
    broken = []
    for seed in range(400):
        try:
            Outages(seed).run()
        except Violation as violation:
            broken.append(str(violation))
            if "two jobs" in broken[-1]:
                return
    pytest.fail(f"No run has had two jobs, only {broken}")


@pytest.mark.parametrize(("formed_with", "may_form"), [((1, 2, 3), False), ((1, 3, 4), True)])
def test_a_job_that_may_have_started_needs_a_quorum_too(formed_with, may_form):
    """Of five ranks 3, 4 and 5 are together. 3 has accepted a job of which it heard no more."""

    def view(generation, processes):
        members = [{"host": f"10.0.0.{each}", "port": 1, "process": each} for each in processes]
        return View(generation=generation, epoch=1, members=members, founders=5)

    vote = formation.next_vote(Vote(), [view(1, range(1, 6))], has_trained=True)
    unsure = formation.next_vote(vote, [view(2, formed_with)], has_trained=False)
    others = [JoinRequest(process=3, vote=unsure), JoinRequest(process=4, vote=vote)]
    own = JoinRequest(process=5, vote=vote)
    search = formation.Search(own, [], [], 0, among_peers=False, heals=True)
    assert search.obstacle(others, 0)
    assert (search.obstacle(others, 2 * formation.GRACE_S) is None) == may_form


def test_a_server_that_remembers_a_job_waits_longer_for_its_call():
    remembered = View(generation=1, members=[{"host": "10.0.0.1", "port": 1, "listed": True}])
    for view, wait_s in ((None, formation.CALL_WAIT_S), (remembered, formation.LONG_CALL_WAIT_S)):
        own = JoinRequest(process=1, clients=0, place=0, remembered=view)
        search = formation.Search(own, [], [], 0, among_peers=False, heals=True)
        assert search.obstacle([], 0.9 * wait_s) and not search.obstacle([], wait_s)


def test_a_peer_that_asked_before_it_knew_its_place_gets_that_place():
    peers = [(f"10.0.0.{each}", 1) for each in (1, 2, 3)]
    own = JoinRequest(process=3, place=2, progress=[9])
    search = formation.Search(own, peers, [], 0, among_peers=True, heals=True)
    digest = formation.digest_of(own)
    for place, address in enumerate(peers):
        answer = Presence(process=1 + place, place=place, description_digest=digest)
        search.on_answer(address, answer)
    others = [JoinRequest(process=2, place=1), JoinRequest(process=1)]
    assert search.obstacle(others, 0) is None
    assert [each.process for each in formation.in_order(own, others)] == [3, 1, 2]


def test_a_paused_job_of_other_peers_is_not_heeded():
    own = JoinRequest(process=1, command_digest=b"ours")
    search = formation.Search(own, [("10.0.0.1", 1)], [], 0, among_peers=True, heals=True)
    for host, command in (("10.0.0.2", b"theirs"), ("10.0.0.3", b"ours")):
        caller = Presence(process=2, port=1, progress=[9], command_digest=command)
        caller.description_digest = formation.digest_of(own)
        search.on_call(caller, host)
    assert list(search.answers) == [("10.0.0.1", 1), ("10.0.0.3", 1)]


@pytest.mark.parametrize(
    ("difference", "gives_way"),
    [
        ({}, True),
        ({"founded_at": 2}, False),
        ({"founded_at": 3}, False),
        ({"command_digest": b"another"}, False),
        ({"description_digest": b"another"}, False),
        ({"is_steady": False}, False),
    ],
)
def test_a_job_gives_way_only_to_an_older_one_of_its_command(difference, gives_way):
    job = {"generation": 1, "command_digest": b"one", "is_steady": True, "founded_at": 1}
    own, other = Presence(**job | {"founded_at": 2}), Presence(**job | difference)
    check = DuplicateCheck()
    assert not check.must_give_way(own, other, 0)
    assert check.must_give_way(own, other, CONFIRM_S) == gives_way
