"""Rate policies and test nets in a job. tests/train has the update rules and other policies."""

import math
import re

import pytest

from harness import Process, jobs

POLICIES = {
    "multistep": ({"gamma": 0.5, "stepvalue": "50,130"}, lambda i: 0.5 ** ((i >= 50) + (i >= 130))),
    "inv": ({"gamma": 0.01, "power": 0.75}, lambda i: (1 + 0.01 * i) ** -0.75),
    "sigmoid": ({"gamma": -0.03, "stepsize": 150}, lambda i: 1 / (1 + math.exp(0.03 * (i - 150)))),
}


@pytest.mark.parametrize(
    ("policy", "option"),
    [("multistep", "--merge=mean"), ("inv", "--mode=sync"), ("sigmoid", "--merge=sum")],
)
def test_the_rate_follows_the_jobs_iteration_and_each_test_net_runs(tmp_path, policy, option):
    fields, factor = POLICIES[policy]
    settings = jobs.settings(lr_policy=policy, max_iter=200, display=1, **fields)
    settings += jobs.settings(test_iter="16,4", test_interval=200)
    command = ["ib-train", jobs.write_job(tmp_path), "--local", 2, option, *settings]
    output = Process(command, cwd=tmp_path, env={"OMP_NUM_THREADS": 1}).finish()
    rates = {int(i): float(rate) for i, rate in re.findall(r"Iteration (\d+), lr = (\S+)", output)}
    assert rates == pytest.approx({i: 0.02 * factor(i) for i in range(200)}, rel=1e-4)
    assert re.findall(r"Iteration 200, Testing net \(#(\d)\)", output) == ["0", "1"]
    assert jobs.accuracy(output) > 0.9 and len(set(jobs.digests(output))) == 1
