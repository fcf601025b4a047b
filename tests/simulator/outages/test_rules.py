import pytest

from ibsync.cluster.control_pb2 import JoinRequest, View, Vote
from ibsync.cluster.rendezvous import formation
from simulator.checker import Violation
from simulator.outages.chaos import DEATHS, OUTAGES, Outages
from simulator.outages.process import Process


def test_a_batch_of_seeds_never_has_two_jobs_and_always_ends_in_one():
    faults, formed_anew = set(), 0
    for seed in range(400):
        run = Outages(seed)
        try:
            formed_anew += run.run() > 1
        except Violation as violation:
            pytest.fail(f"{violation}. Replay: python -m simulator.outages --seed {seed}")
        faults.update(run.faults)
    assert faults == {*DEATHS, *OUTAGES} and formed_anew > 100


def any_rank_is_a_quorum(patch):
    patch.setattr(formation, "_has_quorum", lambda view, present: True)


def silence_is_absence(patch):
    patch.setattr(formation.Search, "_lack_of_ranks", lambda *_: None)
    patch.setattr(formation.Search, "_unaccounted", lambda *_: [])


def nobody_remembers_or_calls(patch):
    patch.setattr(formation, "addresses_of", lambda view: [])
    patch.setattr(formation.Search, "_lack_of_news", lambda *_: None)
    patch.setattr(Process, "call_lost_addresses", lambda _: None)


@pytest.mark.parametrize(
    "break_rule", [any_rank_is_a_quorum, silence_is_absence, nobody_remembers_or_calls]
)
def test_the_checker_notices_a_broken_rule(break_rule, monkeypatch):
    break_rule(monkeypatch)
    broken = []
    for seed in range(100):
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
