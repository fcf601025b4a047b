"""Solvers and nets as other people wrote them, read in place beside the repository."""

import csv
import dataclasses
import math
import re
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import torch

from ibsync.caffe.caffe_pb2 import DataParameter
from ibsync.caffe.datasets.mean import save_mean
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.solver.solver import Solver
from ibsync.caffe.tools.checking import check
from ibsync.errors import InputError

FOLDER = Path(__file__).resolve().parents[3] / "shared/caffe/public-files"
if not FOLDER.is_dir():
    pytest.skip("../shared/caffe/public-files is absent", allow_module_level=True)

with (FOLDER / "SOURCES.tsv").open() as table:
    KINDS = {row["file"]: row["kind"] for row in csv.DictReader(table, delimiter="\t")}
FORKS = {
    "forks/NVIDIA__caffe/solver_fp16.prototxt": "min_lr",
    "forks/NVIDIA__caffe/train_val_fp16.prototxt": "default_forward_type",
    "forks/chuanqi305__MobileNet-SSD/solver_train.prototxt": "eval_type",
    "forks/chuanqi305__MobileNet-SSD/train.prototxt": "resize_param",
    "forks/intel__caffe/solver.prototxt": "warmup_iter",
    "forks/s9xie__hed/train_val.prototxt": "ImageLabelmapData",
    "forks/yahoo__CaffeOnSpark/lenet_memory_train_test.prototxt": "source_class",
}
STOCK = [name for name in KINDS if name not in FORKS]
NETS = [name for name in STOCK if KINDS[name].startswith("net")]
NETS = [name for name in NETS if "python_param" not in (FOLDER / name).read_text()]
# The shape of a sample, where the net does not tell it.
SHAPES = {
    "cifar10_quick_train_test": (3, 32, 32),
    "lenet_train_test": (1, 28, 28),
    "mnist_autoencoder": (1, 28, 28),
    "mnist_siamese_train_test": (2, 28, 28),
    "VDSR_net": (1, 9, 9),
    "lrcn": (2,),
    "lstm_language_model": (2,),
}


@pytest.mark.parametrize("name", STOCK)
def test_check_accepts_a_stock_file(project, monkeypatch, name):
    monkeypatch.setattr("ibsync.caffe.ops.memory.capacity_bytes", lambda _: 8 << 30)
    lines = []
    check(FOLDER / name, lines.append)
    assert any(re.match(r"\d+ layers, ", line) for line in lines)


@pytest.mark.parametrize("name", FORKS)
def test_a_forks_file_is_refused_with_its_line_and_what_is_lacking(name):
    with pytest.raises(InputError, match=f'"{FORKS[name]}".*It comes from') as caught:
        check(FOLDER / name, print)
    line = int(str(caught.value).removeprefix(f"{FOLDER / name}:").split(":")[0])
    # For a layer, the line is that on which its block starts.
    assert FORKS[name] in "".join((FOLDER / name).read_text().splitlines()[line - 1 : line + 2])


def stand_in(project, layer, shape):
    """Point a layer at files made here, through its own type's reader, with a batch of two."""
    rng, transform = np.random.default_rng(0), layer.transform_param
    pixels = (3, transform.crop_size + 4, transform.crop_size + 4) if transform.crop_size else shape
    cv2.imwrite("image.png", rng.integers(0, 256, (240, 240, 3), np.uint8))
    if transform.mean_file:
        transform.mean_file = "mean"
        save_mean(Path("mean"), np.full(pixels, 128.0))
    if layer.type == "Data":
        project.write_lmdb("records", rng.integers(0, 256, (2, *pixels), np.uint8))
        layer.data_param.MergeFrom(DataParameter(source="records", backend="LMDB", batch_size=2))
    elif layer.type == "ImageData":
        Path("images.txt").write_text("image.png 1\n")
        settings = layer.image_data_param
        settings.source, settings.root_folder, settings.batch_size = "images.txt", "", 2
    elif layer.type == "WindowData":
        Path("windows.txt").write_text("# 0\nimage.png\n3 240 240 2\n1 1 5 5 99 99\n0 0 9 9 50 70")
        layer.window_data_param.source, layer.window_data_param.batch_size = "windows.txt", 4
    elif layer.type == "HDF5Data":
        with h5py.File("rows.h5", "w") as file:
            for top in layer.top:
                file[top] = rng.integers(0, 2, (2, *shape))
        Path("rows.txt").write_text("rows.h5\n")
        layer.hdf5_data_param.source, layer.hdf5_data_param.batch_size = "rows.txt", 2
    elif layer.type == "DummyData":
        for each in layer.dummy_data_param.shape:
            each.dim[0] = 1


@pytest.mark.parametrize("name", NETS)
def test_a_net_takes_a_training_step(project, name):
    path = FOLDER / name
    stages = ["factored", "2-layer"] if "jeffdonahue" in name else []
    spec = load_net(path, train=True, stages=stages)
    for layer in spec.layers:
        if not layer.param.bottom:
            stand_in(project, layer.param, SHAPES.get(path.stem))
    layers = [layer.param for layer in spec.layers]
    first, last = layers[0], layers[-1]
    if "waifu2x" in name:  # Its input is sized for use, and does not fit its target.
        first.input_param.shape[0].dim[2:] = [85, 85]
    elif "BEGAN" in name:  # Its batch is large, and a Reshape layer repeats the size.
        reshape = next(layer for layer in layers if layer.type == "Reshape")
        first.input_param.shape[0].dim[0] = reshape.reshape_param.shape.dim[0] = 1
    if last.type == "Accuracy" and layers[-2].type == "Softmax":
        last.type = "MultinomialLogisticLoss"
    if not any("Loss" in layer.type for layer in layers):
        # The sum of a softmax has no gradient.
        (layers[-2] if last.type == "Softmax" else last).loss_weight[:] = [1]
    config = load_solver("solver.prototxt", overrides=["base_lr=1e-4"])
    solver = Solver(dataclasses.replace(config, train_net=spec), seed=1)
    try:
        rng = np.random.default_rng(0)
        for node in solver.net.nodes:
            if node.layer.param.type == "MemoryData":
                node.layer.set_arrays(*(rng.random(top.shape) for top in node.tops))
            elif node.layer.param.type == "Input":  # It would give zeros.
                values = [torch.from_numpy(rng.random(x.shape, np.float32)) for x in node.tops]
                node.layer.forward = lambda _, values=values: values
            elif node.layer.param.batch_norm_param.use_global_stats:  # As if from --weights.
                for blob in node.layer.blobs[1:]:
                    blob.data.fill_(1)
        before = solver.weights[-4096:].clone()
        assert math.isfinite(solver.step(0).loss)
        assert solver.gradients.any() and not solver.weights[-4096:].equal(before)
    finally:
        solver.close()
