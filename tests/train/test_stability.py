"""The adaptive rule holds the rate down where gradients are too old for it."""

import json
import re

import pytest

from harness import jobs


def rank_events(path):
    events = map(json.loads, path.read_text().splitlines())
    return [each for each in events if each["event"] == "rank"]


def test_a_cautious_job_runs_at_the_full_rate_and_says_so(train, paced):
    output = train(paced, 4, max_iter=601, base_lr=1e-5).finish()  # Past the warm-up.
    assert re.findall(r"Merge rate: .*", output)[-1] == "Merge rate: 100%, worth 4.0 solvers"


def test_many_solvers_bear_a_bold_rate(train, paced, tmp_path):
    metrics = tmp_path / "run.jsonl"
    job = train(
        paced, 20, "--metrics", metrics, env={"TRAIN_PAUSE": 0.1}, max_iter=801, base_lr=0.2
    )
    assert jobs.accuracy(job.finish()) > 0.9
    lowest = min(rank_events(metrics), key=lambda each: each["merge_rate"])
    assert lowest["merge_rate"] < 0.5
    assert lowest["effective_solvers"] == pytest.approx(20 * lowest["merge_rate"], abs=0.01)


@pytest.mark.parametrize(("options", "bound"), [([], "4"), (["--max-staleness", 9], "9")])
def test_the_log_gives_the_staleness_bound_in_force(train, solver, options, bound):
    output = train(solver, 3, "--local", 2, "--merge", "mean", *options).finish()
    assert re.findall(r"Staleness: .* at the bound of (\d+)", output)[-1] == bound
