import contextlib
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.records import write_lmdb
from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.solver.solver import Solver

NET = """name: "small"
layer { name: "data" type: "Data" top: "data" top: "label"
        data_param { source: "train_lmdb" backend: LMDB batch_size: 3 }
        transform_param { scale: 0.01 } }
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
        inner_product_param { num_output: 8 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""
SOLVER = """net: "net.prototxt"
base_lr: 0.01
momentum: 0.9
lr_policy: "fixed"
max_iter: 6
snapshot: 3
snapshot_prefix: "out"
solver_mode: CPU
"""


class Project:
    """The working folder, with a solver, a small net and eight records with labels 0 to 7."""

    def __init__(self, cleanup):
        self._cleanup = cleanup
        self.images = np.random.default_rng(0).integers(0, 256, (8, 3, 6, 6), np.uint8)
        self.write_lmdb("train_lmdb", self.images)
        Path("net.prototxt").write_text(NET)
        Path("solver.prototxt").write_text(SOLVER)

    @staticmethod
    def write_lmdb(path, samples):
        """Each sample is an array or an image file's bytes. Its label is its position."""
        records = []
        for label, sample in enumerate(samples):
            if isinstance(sample, bytes):
                records.append(Datum(data=sample, encoded=True, label=label))
            else:
                size = dict(zip(("channels", "height", "width"), sample.shape, strict=True))
                records.append(Datum(data=sample.tobytes(), label=label, **size))
        write_lmdb(Path(path), [each.SerializeToString() for each in records])

    @staticmethod
    def edit(old, new, file="net.prototxt"):
        text = Path(file).read_text()
        assert old in text
        Path(file).write_text(text.replace(old, new, 1))

    def insert(self, kind, settings="", name=None):
        """Put a layer before "fc"."""
        name = name or kind.lower()
        last = Path("net.prototxt").read_text().split('"InnerProduct" bottom: "')[1].split('"')[0]
        self.edit(
            f'layer {{ name: "fc" type: "InnerProduct" bottom: "{last}"',
            f'layer {{ name: "{name}" type: "{kind}" bottom: "{last}" top: "{name}" {settings} }}\n'
            f'layer {{ name: "fc" type: "InnerProduct" bottom: "{name}"',
        )

    def solver(self, *overrides, seed=1, path="solver.prototxt", **options):
        solver = Solver(load_solver(path, overrides=overrides), seed=seed, **options)
        self._cleanup.callback(solver.close)
        return solver

    @staticmethod
    def train(solver, start=0, stop=6):
        return [solver.step(iteration).loss for iteration in range(start, stop)]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as cleanup:
        yield Project(cleanup)


@pytest.fixture(autouse=True)
def one_thread():
    """These nets are tiny, and on a busy machine torch's threads would only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def logged(caplog, monkeypatch):
    """ibsync's log, whatever a command that ran earlier in this process made of the logger."""
    log = logging.getLogger("ibsync")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, "ibsync")
    return caplog


@pytest.fixture
def user_modules(monkeypatch):
    """Lets Python layers find user_layers.py, and undoes what they do to the import system."""
    folder = Path(__file__).parent / "layers/layer_reference"
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    names = ("caffe", "caffe.io", "caffe.proto", "caffe.proto.caffe_pb2", "user_layers", "mine")
    before = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    yield
    for name in names:
        sys.modules.pop(name, None)
    sys.modules.update(before)


@pytest.fixture
def real_caffe():
    """Runs a program of real Caffe's installation, and returns all that it printed."""
    if "IBSYNC_CAFFE" not in os.environ:
        pytest.skip("IBSYNC_CAFFE is not set")

    def run(program, *arguments):
        command = [Path(os.environ["IBSYNC_CAFFE"], "bin", program), *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout + result.stderr

    return run
