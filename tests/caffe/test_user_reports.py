"""Faults that users of Caffe have reported with files and training, each in several forms."""

import errno
import os
import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from ibsync.caffe.datasets.mean import save_mean
from ibsync.caffe.formats import saved_files
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.solver import snapshot
from ibsync.errors import DivergedError, IBSyncError, InputError

DATA = """type: "Data" top: "data" top: "label"
        data_param { source: "train_lmdb" backend: LMDB batch_size: 3 }
        transform_param { scale: 0.01 }"""
FORMATS = ["snapshot_format=BINARYPROTO", "snapshot_format=HDF5"]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("solver", "max_iter", "warmup_iter: 10 max_iter", ':5: .*"warmup_iter".*Intel Caffe'),
        ("solver", "momentum", "momentun", ':3: .*"momentun".*Did you mean "momentum"'),
        ("solver", "max_iter", "zzz { a: 1 } max_iter", ':5: .*"zzz".*Remove it'),
        ("solver", "max_iter", "base_lr: 1 max_iter", ':5: "base_lr" is given twice'),
        ("solver", "CPU", "TPU", ":8: TPU is not a value.*CPU, GPU"),
        ("net", "scale:", "resize_param {} scale:", ':4: .*"resize_param".*SSD'),
        ("net", '"SoftmaxWithLoss"', '"SmoothL1Loss"', ':7: layer "loss".*Fast R-CNN'),
        ("net", 'layer { name: "l', 'layers { name: "l', ":7: .*layers.* line 7.* line 2"),
        ("net", 'layer { name: "d', 'layers { name: "d', ":5: .*layers.* line 2.* line 5"),
        ("net", 'top: "fc"', 'top: "fc" blobs_lr: 1', ':5: "blobs_lr" belongs to the old'),
        ("net", '"train_lmdb"', r'"data\train_lmdb"', ":2: .*backslashes"),
        ("net", '"train_lmdb"', r'"C:\\data\\lmdb"', ":2: .*backslashes"),
        ("net", '"train_lmdb"', r'"D:\Users\me\lmdb"', r":\d: .*backslashes"),
        ("net", '"train_lmdb"', r'"data\xyz"', r":\d: .*backslashes"),
        ("solver", '"net.prototxt"', r'"models\net.prototxt"', ":1: .*backslashes"),
        ("solver", '"out"', r'"runs\out"', ":7: .*backslashes"),
    ],
)
def test_what_is_not_understood_is_named_with_its_line(project, file, old, new, message):
    project.edit(old, new, f"{file}.prototxt")
    with pytest.raises(InputError, match=f"^{file}.prototxt{message}"):
        project.solver()


def test_two_readers_neither_lock_nor_write_a_database(project):
    Path("train_lmdb/lock.mdb").unlink()
    before = Path("train_lmdb/data.mdb").stat()
    for path in (Path("train_lmdb/data.mdb"), Path("train_lmdb")):
        path.chmod(0o555)
    first, second = project.solver(), project.solver()
    assert project.train(first) == project.train(second)
    # Root may write anyway, so look at how the file was opened.
    opened = [
        Path(f"/proc/self/fdinfo/{each.name}").read_text()
        for each in Path("/proc/self/fd").iterdir()
        if each.exists() and each.samefile("train_lmdb/data.mdb")
    ]
    assert len(opened) == 2 and not any("lock:" in text for text in opened)
    assert {int(x.split("flags:")[1].split()[0], 8) & os.O_ACCMODE for x in opened} == {os.O_RDONLY}
    assert [path.name for path in Path("train_lmdb").iterdir()] == ["data.mdb"]
    assert Path("train_lmdb/data.mdb").stat().st_mtime_ns == before.st_mtime_ns
    Path("train_lmdb").chmod(0o755)


@pytest.mark.parametrize("shape", [(3, 5, 6), (3, 8, 8), (1, 6, 6)])
@pytest.mark.parametrize("crop", ["", "crop_size: 4"])
def test_a_mean_of_another_size(project, shape, crop):
    save_mean(Path("mean"), np.zeros(shape))
    project.edit("scale:", f'mean_file: "mean" {crop} scale:')
    shown = " x ".join(map(str, shape))
    with pytest.raises(
        InputError, match=f"mean of {shown}, but record 0+ of train_lmdb is 3 x 6 x 6"
    ):
        project.solver()


def test_a_later_record_of_another_size_than_the_mean(project):
    project.write_lmdb("train_lmdb", [*project.images[:4], np.zeros((3, 7, 7), np.uint8)])
    save_mean(Path("mean"), np.zeros((3, 6, 6)))
    project.edit("scale:", 'mean_file: "mean" crop_size: 4 scale:')
    with pytest.raises(InputError, match="record 00000004 of train_lmdb is 3 x 7 x 7"):
        project.train(project.solver())


@pytest.mark.parametrize("shuffle", ["false", "true"])
def test_a_huge_hdf5_file_is_read_by_rows(project, shuffle):
    with h5py.File("huge.h5", "w") as file:  # Chunks that were never written take no room.
        file.create_dataset("data", (2_200_000, 1000), "f", chunks=(8, 1000), fillvalue=0.01)
        file.create_dataset("label", (2_200_000,), "f", chunks=(1000,))
    Path("list.txt").write_text("huge.h5\n")
    settings = f'hdf5_data_param {{ source: "list.txt" batch_size: 3 shuffle: {shuffle} }}'
    project.edit(DATA, f'type: "HDF5Data" top: "data" top: "label" {settings}')
    tracemalloc.start()
    try:
        solver = project.solver()
        losses = [*project.train(solver), solver.step(733_333).loss]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert losses[-1] < losses[0] and peak_bytes < 100 << 20


@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "HingeLoss", "Accuracy"])
@pytest.mark.parametrize("outputs", [2, 7])
def test_a_label_beyond_the_outputs(project, kind, outputs):
    project.edit("num_output: 8", f"num_output: {outputs}")
    project.edit("SoftmaxWithLoss", kind)
    message = (
        f'net.prototxt:7: layer "loss" gets {outputs} outputs from layer "fc", but record '
        f"0000000{outputs} of train_lmdb has label {outputs}. Labels must be 0 to {outputs - 1}"
    )
    with pytest.raises(InputError, match=message):
        project.train(project.solver())


@pytest.mark.parametrize("setting", FORMATS)
def test_weights_and_states_are_told_apart_by_their_content(project, setting):
    solver = project.solver(setting)
    model, state = solver.snapshot(3)
    with pytest.raises(InputError, match=f"{model} holds weights.*--snapshot {state};"):
        solver.restore(model)
    with pytest.raises(InputError, match=f"{state} is a solver state.*give {model} to --weights"):
        solver.load_weights([state])
    with pytest.raises(InputError, match=r"best holds weights.*its .solverstate"):
        solver.restore(model.rename("best"))


@pytest.mark.parametrize(
    ("prefix", "reason"),
    [("net.prototxt/out", "Not a directory"), ("/proc/out", ""), ("x" * 250, "too long")],
)
def test_a_snapshot_folder_that_cannot_be_written_shows_at_the_start(project, prefix, reason):
    with pytest.raises(InputError, match=f'"{prefix}" cannot be written in .*{reason}'):
        snapshot.check_writable(prefix)


@pytest.mark.parametrize("setting", FORMATS)
@pytest.mark.parametrize("iteration", [3, 6], ids=["over the last", "after the last"])
def test_a_full_disk_costs_no_earlier_snapshot(project, monkeypatch, setting, iteration):
    def fill_up(path, *_, **__):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "write failed")

    solver = project.solver(setting)
    good = solver.snapshot(3)
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    project.train(solver, 3, 6)
    monkeypatch.setattr(saved_files, "write_state", fill_up)
    with pytest.raises(IBSyncError, match=f"out_iter_{iteration}.caffemodel.*No space left"):
        solver.snapshot(iteration)
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before
    assert snapshot.find_latest("out") == good.state


def test_weights_report_copied_fresh_and_unused_layers(project, logged):
    project.insert("Bias")
    model = project.solver().snapshot(0).model
    project.edit('name: "fc"', 'name: "head"')
    project.solver().load_weights([model])
    assert f"Layers copied from {model}: bias" in logged.messages
    assert "Layers that start fresh, from their fillers: head" in logged.messages
    assert f"Layers of {model} that are unused: fc" in logged.messages
    assert "WARNING" not in logged.text
    project.edit('name: "bias"', 'name: "shift"')
    project.solver().load_weights([model])
    assert logged.records[-1].levelname == "WARNING" and "No layer was copied" in logged.text


def test_weights_of_another_shape_change_nothing(project):
    project.insert("Bias", "bias_param { filler { value: 1 } }")
    model = project.solver().snapshot(0).model
    project.edit("num_output: 8", "num_output: 9")
    project.edit("value: 1", "value: 2")
    solver = project.solver()
    before = solver.digest()
    with pytest.raises(InputError, match=r'"fc" has a blob of 9 x 108, but one of 8 x 108.*Rename'):
        solver.load_weights([model])
    assert solver.digest() == before


@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "Adam"])
@pytest.mark.parametrize("native", [True, False])
def test_divergence_stops_training_before_any_snapshot_holds_it(project, kind, native):
    solver = project.solver("base_lr=1e38", f"type={kind}")
    solver.net.context.native = native
    with pytest.raises(DivergedError, match=r"diverged at iteration.*Lower base_lr"):
        for iteration in range(6):
            solver.step(iteration)
            solver.snapshot(iteration + 1)
    solver.weights[0] = torch.inf
    with pytest.raises(DivergedError):
        solver.snapshot(7)
    for path in Path().glob("*.caffemodel"):
        assert all(np.isfinite(x).all() for x in saved_files.read_model(path)["fc"].values())
    assert not list(Path().glob("*iter_7*"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lr_policy=cosine", 'lr_policy is "cosine". Use one of'),
        ("lr_policy=", "lr_policy is not set"),
        ("lr_policy=step gamma=0.1", "stepsize is needed"),
        ("lr_policy=step gamma=0.1 stepsize=0", "stepsize must be at least 1"),
        ("type=adam", 'Did you mean "Adam"'),
        ("type=AdaGrad", "momentum is not for AdaGrad"),
        ("momentum=1", "below 1"),
        ("base_lr=nan", "must be finite"),
        ("base_lr=-1", "at least 0"),
        ("iter_size=0", "at least 1"),
        ("average_loss=0", "at least 1"),
        ("max_iter=-1", "at least 0"),
        ("max_iter=1.5", "max_iter=1.5"),
        ("regularization_type=L3", "L1, L2"),
        ("test_iter=1", "test_interval must be at least 1"),
        ("test_iter=0 test_interval=1", "test_iter must be at least 1"),
        ("test_net=net.prototxt test_interval=1", "given 0 times for 1 test nets"),
        ("train_net=net.prototxt", "both name the net"),
        ("net=", "names no net"),
    ],
)
def test_solver_settings_that_cannot_work_are_refused_without_data(project, overrides, message):
    shutil.rmtree("train_lmdb")
    with pytest.raises(InputError, match=message):
        load_solver("solver.prototxt", overrides=overrides.split())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Convolution", "convolution_param { num_output: 3 }", "kernel_size"),
        ("Pooling", "pooling_param { kernel_size: 2 stride: 0 }", "stride of at least 1"),
        ("Dropout", "dropout_param { dropout_ratio: 1 }", "dropout_ratio 1"),
        ("Scale", 'scale_param { filler { type: "he" } }', 'unknown type "he"'),
        ("Eltwise", "", "takes at least 2"),
        ("LRN", "lrn_param { local_size: 4 }", "must be odd"),
    ],
)
def test_layer_settings_that_cannot_work_are_refused_without_data(project, kind, settings, message):
    shutil.rmtree("train_lmdb")
    project.insert(kind, settings)
    with pytest.raises(InputError, match=message):
        project.solver()
