"""A batch of the simulation of leases, and broken rules that its checker must notice."""

import pytest

from ibsync.library.coordination.leases import LeaseHolder, LeaseTable
from ibsync.library.library_pb2 import LeaseReport, LeaseRequest, LedgerId, Span
from simulator.checker import Violation
from simulator.leases import CountsUnsettledSteps, Run


def run_seeds(kind):
    for seed in range(400):
        kind(seed).run()


def test_each_sample_is_trained_on_once():
    run_seeds(Run)


def test_samples_that_were_given_back_go_only_to_a_rank_that_waits():
    """One that asks ahead may have come to the end of its stream, and would not take them."""
    table = LeaseTable(LeaseReport(ledger=LedgerId(samples=100)))

    def ask(rank, least, **report):
        request = LeaseRequest(ticket=1, least=least, most=4, batch=1)
        table.add(rank, LeaseReport(request=request, **report))
        granted = table.updates([0, 1], to_all=False)[rank].granted
        return [(each.start, each.stop) for each in granted]

    assert [ask(0, 1), ask(1, 1)] == [[(0, 4)], [(4, 8)]]
    table.add(0, LeaseReport(returned=[Span(start=1, stop=4)]))
    assert ask(1, 0) == []
    assert ask(0, 1) == [(1, 4), (8, 9)]
    assert ask(1, 0) == [(9, 13)]


def test_a_dead_ranks_samples_come_before_those_that_a_survivor_had_leased():
    """A stream may end among the survivor's, which would then never ask for more."""
    survivor = LeaseHolder((100, 0, 0), "")

    def take(table):
        while (taken := survivor.take(1, None, 0)) is None:
            table.add(0, survivor.report())
            survivor.on_update(table.updates([0], to_all=False)[0], 0)
        return taken[0][0]

    (table := LeaseTable(survivor.report())).add(1, LeaseReport(held=[Span(start=0, stop=4)]))
    assert [take(table) for _ in range(20)] == list(range(4, 24))
    survivor.on_view()
    (table := LeaseTable(report := survivor.report())).add(0, report)
    assert [take(table) for _ in range(5)] == [0, 1, 2, 3, 24]


def test_the_checker_notices_a_lost_sample():
    with pytest.raises(Violation, match="is lost"):
        run_seeds(CountsUnsettledSteps)


def test_the_checker_notices_a_repeat(monkeypatch):
    report = LeaseHolder.report

    def forget_what_is_held(holder):
        if lease := report(holder):
            del lease.held[:]
        return lease

    monkeypatch.setattr(LeaseHolder, "report", forget_what_is_held)
    with pytest.raises(Violation, match="times"):
        run_seeds(Run)
