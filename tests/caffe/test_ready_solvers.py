"""The solvers in solvers/ are the published architectures, and run here and in real Caffe."""

import math
import os
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.datasets.database import write_lmdb
from ibsync.caffe.datasets.mean import save_mean
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.net.net import Net
from ibsync.caffe.solver.solver import Solver

ROOT = Path(__file__).parents[2]
# Learnt values, without BatchNorm's statistics. The last three are torchvision's counts too.
PARAMETERS = {
    "lenet": 431_080,
    "cifar10_quick": 145_578,
    "resnet20": 272_474,
    "alexnet": 60_965_224,
    "vgg16": 138_357_544,
    "inception3": 27_161_264,
    "resnet50": 25_557_032,
}
# The shape of an image, and how many test images there are.
DATA = {
    "fashion-mnist": ((1, 28, 28), 10_000),
    "cifar10": ((3, 32, 32), 10_000),
    "imagenet": ((3, 320, 320), 50_000),
}
SOLVERS = sorted(
    str(path.relative_to(ROOT))
    for path in ROOT.glob("solvers/*/*.prototxt")
    if path.name != "net.prototxt"
)


@pytest.fixture(scope="module")
def small_copy(tmp_path_factory):
    """The solvers with batches of two, beside a few random records of each data set."""
    folder, random = tmp_path_factory.mktemp("ready"), np.random.default_rng(0)
    for path in ROOT.glob("solvers/*/*.prototxt"):
        copy = folder / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"(batch_size: |dim: \[?)\d+", r"\g<1>2", path.read_text()))
    for name, ((channels, height, width), _) in DATA.items():
        (folder / "data" / name).mkdir(parents=True)
        images = random.integers(0, 256, (2, channels, height, width), np.uint8)
        size = {"channels": channels, "height": height, "width": width}
        records = [
            (b"%d" % label, Datum(data=image.tobytes(), label=label, **size))
            for label, image in enumerate(images)
        ]
        for split in ("train", "test"):
            write_lmdb(folder / "data" / name / f"{split}_lmdb", records, len(records))
        save_mean(folder / "data" / name / "mean.binaryproto", images.mean(axis=0))
    return folder


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_net_has_the_published_number_of_parameters(small_copy, monkeypatch, solver):
    monkeypatch.chdir(small_copy)
    config = load_solver(solver)
    for spec in (config.train_net, *config.test_nets):
        net = Net(spec, shapes_only=True)
        net.infer_shapes()
        net.close()
        learnt = sum(blob.size for blob in net.parameters.blobs if not blob.statistic)
        assert learnt == PARAMETERS[Path(solver).parent.name]


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_test_covers_the_test_images_once_and_the_run_ends_with_one(monkeypatch, name):
    monkeypatch.chdir(ROOT)
    config = load_solver(f"solvers/{name}/solver.prototxt")
    data = config.test_nets[0].layers[0].param.data_param
    assert config.param.test_iter[0] * data.batch_size == DATA[Path(data.source).parent.name][1]
    assert config.param.max_iter % config.param.test_interval == 0


@pytest.mark.parametrize(
    "solver", ["lenet/solver", "cifar10_quick/solver", "resnet20/solver", "resnet20/synthetic"]
)
def test_the_small_nets_learn(small_copy, monkeypatch, solver):
    monkeypatch.chdir(small_copy)
    running = Solver(load_solver(f"solvers/{solver}.prototxt", overrides=["base_lr=0.001"]), seed=1)
    try:
        before = running.step(0).loss
        assert running.compute_gradients(0).loss < before < 3 * math.log(10)
    finally:
        running.close()


def test_the_generated_nets_are_up_to_date():
    for make in runpy.run_path(str(ROOT / "solvers/generate.py"))["NETS"]:
        assert (ROOT / "solvers" / make.__name__ / "net.prototxt").read_text() == make().text()


@pytest.mark.real_caffe
@pytest.mark.skipif("IBSYNC_CAFFE" not in os.environ, reason="IBSYNC_CAFFE is not set")
def test_real_caffe_loads_each_solver(small_copy, tmp_path):
    (tmp_path / "data").symlink_to(small_copy / "data")
    (tmp_path / "snapshots").mkdir()
    for path in small_copy.glob("solvers/*/*"):
        copy = tmp_path / path.relative_to(small_copy)
        copy.parent.mkdir(parents=True, exist_ok=True)
        # Drawing half a billion random weights would take most of the time.
        copy.write_text(re.sub('"(msra|gaussian)"', '"constant"', path.read_text()))
    program = (
        "import caffe, sys\n"
        "for path in sys.argv[1:]:\n"
        "    solver = caffe.get_solver(path)\n"
        "    layers = [layer for layer in solver.net.layers if layer.type != 'BatchNorm']\n"
        "    print(sum(blob.count for layer in layers for blob in layer.blobs))\n"
        "    del solver, layers\n"
    )
    python = Path(os.environ["IBSYNC_CAFFE"], "bin/python")
    result = subprocess.run(
        [python, "-c", program, *SOLVERS], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    expected = [PARAMETERS[Path(solver).parent.name] for solver in SOLVERS]
    assert list(map(int, result.stdout.split())) == expected
