"""Runs the recorded Caffe cases in this process. `conformance/check.py` runs them by command."""

import json
import runpy
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest

from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.solver.solver import Solver

FOLDER = Path(__file__).parent / "conformance"
check = SimpleNamespace(**runpy.run_path(str(FOLDER / "check.py")))
CASES = check.find_cases(FOLDER / "cases", "*")


def train_as_caffe_does(solver: Solver, start: int) -> str:
    """Run to the end, and return the lines of Caffe's log that the checker reads."""
    param, losses, lines = solver.config.param, [], []

    def log_loss(iteration, loss):
        losses.append(loss)
        mean = statistics.fmean(losses[-param.average_loss :])
        lines.append(f"Iteration {iteration}, loss = {mean}")

    def test_if_due(iteration):
        due = param.test_interval and iteration % param.test_interval == 0
        if due and (iteration or param.test_initialization):
            for result in solver.test():
                lines.extend(f"Test net output #0: {x.name} = {x.value}" for x in result.outputs)

    for iteration in range(start, param.max_iter):
        test_if_due(iteration)
        log_loss(iteration, solver.step(iteration).loss)
    solver.snapshot(param.max_iter)
    log_loss(param.max_iter, solver.forward(param.max_iter).loss)
    test_if_due(param.max_iter)
    return "\n".join(lines)


def test_all_cases_are_here():
    assert len(CASES) == 79


@pytest.mark.parametrize("way", ["native", "torch", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, way, tmp_path, monkeypatch, request):
    """The `torch` runs take the paths that a GPU takes."""
    expected = json.loads((case / "expected.json").read_text())
    monkeypatch.chdir(case)
    config = load_solver("solver.prototxt", overrides=[f"snapshot_prefix={tmp_path}/out"])
    solver = Solver(config, seed=1, device=request.getfixturevalue(way) if way == "gpu" else "cpu")
    solver.net.context.native = way == "native"
    try:
        start = 0
        if "resume" in expected:
            start = solver.restore(expected["resume"])
        else:
            solver.load_weights(["init.caffemodel"])
        log = train_as_caffe_does(solver, start)
    finally:
        solver.close()
    model = check.read_model(tmp_path / f"out_iter_{expected['iter']}.caffemodel")
    check.compare_weights(model, expected["weights"])
    check.compare_losses(log, expected["loss"], expected["iter"])
    check.compare_tests(log, expected["test"])
