"""A Caffe solver that queues its steps as it does on a GPU, here on CPU tensors."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness import jobs
from ibsync import DivergedError, InputError
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.solver.solver import Solver

LAYERS = """
layer { name: "norm" type: "BatchNorm" bottom: "hidden" top: "hidden" }
layer { name: "drop" type: "Dropout" bottom: "hidden" top: "hidden" }"""


class Readings(TorchDispatchMode):
    """Counts the operations for which the host would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero")
        return function(*args, **(kwargs or {}))


@pytest.fixture
def make_solver(tmp_path):
    def make(ahead, *overrides, **net):
        config = load_solver(jobs.write_job(tmp_path, **net), overrides=overrides)
        solver = stack.enter_context(contextlib.closing(Solver(config, seed=1)))
        solver.net.context.native, solver.net.context.runs_ahead = False, ahead
        return solver

    with contextlib.ExitStack() as stack:
        yield make


def test_queued_steps_read_nothing_back_and_give_the_same_bits(make_solver):
    counts, weights = [], []
    for ahead in (False, True):
        solver = make_solver(ahead, "iter_size=2", middle=LAYERS)
        with Readings() as readings:
            for iteration in range(5):
                (solver.queue_step if ahead else solver.step)(iteration)
        counts.append(readings.count)
        weights.append(solver.weights.clone())
        solver.close()
    assert counts[0] > 0 and counts[1] == 0 and torch.equal(*weights)


def test_divergence_is_named_one_step_late(make_solver):
    solver = make_solver(True)
    solver.queue_step(0)
    solver.weights.data[0] = torch.nan
    solver.queue_step(1)
    with pytest.raises(DivergedError, match="at iteration 1"):
        solver.queue_step(2)


def test_a_wrong_label_is_still_named(make_solver):
    with pytest.raises(InputError, match="Labels must be 0 to 1"):
        make_solver(True, outputs=2).queue_step(0)
