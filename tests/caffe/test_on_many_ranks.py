"""Rate policies, test nets and statistics in a job. tests/train has the update rules."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

from harness import jobs
from harness.forked import ForkedTrain
from ibsync.caffe.formats import saved_files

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
    command = [jobs.write_job(tmp_path), "--local", 2, option, *settings]
    output = ForkedTrain(command, cwd=tmp_path, env={"OMP_NUM_THREADS": 1}).finish()
    rates = {int(i): float(rate) for i, rate in re.findall(r"Iteration (\d+), lr = (\S+)", output)}
    assert rates == pytest.approx({i: 0.02 * factor(i) for i in range(200)}, rel=1e-4)
    assert re.findall(r"Iteration 200, Testing net \(#(\d)\)", output) == ["0", "1"]
    assert jobs.accuracy(output) > 0.9 and len(set(jobs.digests(output))) == 1


def test_statistics_of_solvers_fed_all_0_and_all_10_are_averaged(project):
    project.write_lmdb("two", np.repeat(np.uint8([0, 10]), 3 * 4).reshape(6, 1, 2, 2))
    project.edit("train_lmdb", "two")
    project.edit("scale: 0.01", "")
    project.insert("BatchNorm")
    command = ["solver.prototxt", "--local", 2, "--mode=sync"]
    output = ForkedTrain(command, cwd=Path.cwd(), env={"OMP_NUM_THREADS": 1}).finish()
    blobs = saved_files.read_model(Path("out_iter_6.caffemodel"))["batchnorm"]
    assert blobs[0] / blobs[2] == pytest.approx([5], rel=1e-4)
    assert "on a batch of 6" in output
