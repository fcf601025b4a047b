"""A batch of the simulation of leases, and broken rules that its checker must notice."""

import pytest

from ibsync.library.coordination.leases import LeaseHolder
from simulator.checker import Violation
from simulator.leases import CountsUnsettledSteps, Run


def run_seeds(kind):
    for seed in range(400):
        kind(seed).run()


def test_each_sample_is_trained_on_once():
    run_seeds(Run)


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
