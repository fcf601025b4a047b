"""The adaptive rule holds the rate down where gradients are too old for it."""

import re

import pytest

from harness import jobs


def rates(output):
    return [float(each) for each in re.findall(r"Iteration \d+, lr = (\S+)", output)]


def test_few_solvers_reach_the_full_rate(train, paced):
    output = train(paced, 4, max_iter=501).finish()
    assert max(rates(output)) == 0.02 and "costing accuracy" not in output


def test_many_solvers_are_braked_and_the_log_says_so(train, paced):
    output = train(paced, 20, env={"TRAIN_PAUSE": 0.1}, max_iter=801).finish()
    assert max(rates(output)) == pytest.approx(0.02 * 8 / 14, 1e-4) and jobs.accuracy(output) > 0.9
    assert output.count("Staleness is costing accuracy: with 20 solvers") == 1


@pytest.mark.parametrize(("options", "bound"), [([], "2"), (["--max-staleness", 9], "9")])
def test_the_log_gives_the_staleness_bound_in_force(train, solver, options, bound):
    output = train(solver, 3, "--local", 2, *options).finish()
    assert re.findall(r"Staleness: .* at the bound of (\d+)", output)[-1] == bound
