"""A net that runs as a CUDA graph computes what it does layer by layer."""

import contextlib
import logging

import lmdb
import pytest
import torch

from harness import jobs
from ibsync import InputError
from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.config import load_solver
from ibsync.caffe.solver import Solver

pytestmark = pytest.mark.gpu

LAYERS = """
layer { name: "norm" type: "BatchNorm" bottom: "hidden" top: "hidden" }
layer { name: "drop" type: "Dropout" bottom: "hidden" top: "hidden" }
layer { name: "again" type: "Dropout" bottom: "hidden" top: "hidden" }"""
COMPUTED_LABELS = 'layer { name: "same" type: "AbsVal" bottom: "label" top: "label" }'


@pytest.fixture
def open_solver(gpu):
    def make(path, *overrides):
        return contextlib.closing(
            Solver(load_solver(path, overrides=overrides), seed=1, device=gpu)
        )

    return make


@pytest.mark.parametrize("iter_size", [1, 3])
def test_replays_give_the_same_bits(open_solver, tmp_path, iter_size):
    path, found = jobs.write_job(tmp_path, middle=LAYERS), []
    for replaying in (False, True):
        with open_solver(path, f"iter_size={iter_size}") as solver:
            solver.replayer = solver.replayer if replaying else None
            losses = [solver.step(iteration).loss for iteration in (0, 1, 2, 3, 9, 5)]
            scores = solver.test()
            for iteration in range(10, 14):
                solver.queue_step(iteration)
            found.append((losses, scores, solver.weights.tolist()))
    assert found[0] == found[1]
    assert solver.replayer.replays == 10 * iter_size - 2


def test_a_wrong_label_is_named_among_replays(open_solver, tmp_path):
    path = jobs.write_job(tmp_path)
    with lmdb.open(str(tmp_path / "records")) as records, records.begin(write=True) as writer:
        datum = Datum(channels=1, height=8, width=8, data=bytes(64), label=12)
        writer.put(b"%08d" % (6 * jobs.BATCH), datum.SerializeToString())
    with open_solver(path) as solver:
        for iteration in range(6):
            solver.queue_step(iteration)
        with pytest.raises(InputError, match=r"record 00000048 .* has label 12"):
            solver.queue_step(6)
    assert solver.replayer.replays == 4


def test_the_log_names_a_layer_that_needs_the_host(open_solver, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ibsync")
    with open_solver(jobs.write_job(tmp_path, middle=COMPUTED_LABELS)) as solver:
        for iteration in range(4):
            solver.step(iteration)
    assert not solver.replayer.replays
    assert 'not as a CUDA graph: layer "loss" needs the host' in caplog.text


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ('type: "uniform" min: 1 max: 4', 2.5, 0.866),
        ('type: "gaussian" mean: 2 std: 3', 2, 3),
        ('type: "constant" value: 7', 7, 0),
        ('type: "xavier"', 0, 0.01),
    ],
)
def test_dummy_data_has_its_distribution(open_solver, tmp_path, filler, mean, deviation):
    (path := tmp_path / "solver.prototxt").write_text(
        'base_lr: 1 lr_policy: "fixed" max_iter: 1 snapshot_after_train: false net_param { layer { '
        'name: "data" type: "DummyData" top: "data" dummy_data_param { '
        f"shape {{ dim: 20 dim: 4 dim: 50 dim: 50 }} data_filler {{ {filler} }} }} }} }}"
    )
    with open_solver(path) as solver:
        first, second, again = (solver.net.read(batch)["data"] for batch in (0, 1, 0))
    assert torch.equal(first, again) and torch.equal(first, second) == (not deviation)
    assert float(first.mean()) == pytest.approx(mean, abs=0.02 * deviation + 1e-5)
    assert float(first.std()) == pytest.approx(deviation, rel=0.02)
