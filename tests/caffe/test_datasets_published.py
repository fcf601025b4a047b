"""`ibsync data NAME`, with small stand-ins for the publishers' files and servers."""

import argparse
import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import os
import shutil
import socket
import struct
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
import pytest

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.datasets import catalog, fetch, published
from ibsync.caffe.formats import blobproto
from ibsync.cli import data
from ibsync.errors import IBSyncError, InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (7, 4, 5), np.uint8)
LABELS = np.array([3, 0, 9, 1, 1, 4, 2], np.uint8)
OUTPUTS = ["mean.binaryproto", "test_lmdb", "train_lmdb"]
INSTALLED = fetch.DEBIAN_FOLDER / "fashion-mnist"

needs_caffe = pytest.mark.skipif("IBSYNC_CAFFE" not in os.environ, reason="IBSYNC_CAFFE is not set")


def ibsync_data(*arguments):
    parser = argparse.ArgumentParser()
    data.add_arguments(parser)
    return data.run(parser.parse_args(map(str, arguments)))


def caffe_tool(name, *arguments):
    tool = Path(os.environ["IBSYNC_CAFFE"], "bin", name)
    subprocess.run([tool, *arguments], check=True, capture_output=True)


def records(path):
    with lmdb.open(str(path), readonly=True, lock=False) as database, database.begin() as reader:
        return list(reader.cursor())


def stand_in(monkeypatch, name, contents, **changes):
    """Makes the catalogue expect these files, and know of no server."""
    real = catalog.DATASETS[name]
    files = tuple(
        dataclasses.replace(file, size_bytes=len(each), sha256=hashlib.sha256(each).hexdigest())
        for file, each in zip(real.files, contents, strict=True)
    )
    monkeypatch.setitem(catalog.DATASETS, name, dataclasses.replace(real, files=files, **changes))


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test may reach a publisher or a package mirror, even by falling back to one."""
    for name, dataset in catalog.DATASETS.items():
        monkeypatch.setitem(catalog.DATASETS, name, dataclasses.replace(dataset, urls=("unset",)))
    monkeypatch.setattr(fetch, "DEBIAN_FOLDER", tmp_path / "no-debian")
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def source(monkeypatch, offline, tmp_path):
    """A folder with five training and two test images in Fashion-MNIST's files."""
    contents = [
        struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
        for array in (PIXELS[:5], LABELS[:5], PIXELS[5:], LABELS[5:])
    ]
    stand_in(monkeypatch, "fashion-mnist", contents)
    folder = tmp_path / "source"
    folder.mkdir()
    for file, content in zip(catalog.DATASETS["fashion-mnist"].files, contents, strict=True):
        (folder / file.published_name).write_bytes(gzip.compress(content))
    return folder


@pytest.fixture
def cifar(monkeypatch, offline, tmp_path):
    """An archive like CIFAR-10's, with its members out of order, and its rows in order."""

    def make(rows_per_batch):
        rows = np.random.default_rng(0).integers(0, 10, (6, rows_per_batch, 3073), np.uint8)
        names = [f"data_batch_{number}.bin" for number in range(1, 6)] + ["test_batch.bin"]
        path = tmp_path / "cifar-10-binary.tar.gz"
        with tarfile.open(path, "w:gz", compresslevel=0) as archive:
            members = [("readme.html", b"<html>"), *zip(names, map(bytes, rows), strict=True)]
            for name, content in reversed(members):
                member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        stand_in(monkeypatch, "cifar10", [path.read_bytes()])
        return path, rows.reshape(-1, 3073)

    return make


@pytest.fixture
def server(source):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=source)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def use_urls(monkeypatch, *urls):
    dataset = dataclasses.replace(catalog.DATASETS["fashion-mnist"], urls=urls)
    monkeypatch.setitem(catalog.DATASETS, dataset.name, dataset)


def assert_complete(folder=Path("data/fashion-mnist")):
    assert sorted(path.name for path in folder.iterdir()) == OUTPUTS
    for name, part in (("train_lmdb", slice(5)), ("test_lmdb", slice(5, 7))):
        assert [(key, Datum.FromString(value)) for key, value in records(folder / name)] == [
            (b"%08d" % index, Datum(channels=1, height=4, width=5, data=bytes(image), label=label))
            for index, (image, label) in enumerate(zip(PIXELS[part], LABELS[part], strict=True))
        ]
    mean = blobproto.read(folder / "mean.binaryproto")
    np.testing.assert_allclose(mean, PIXELS[:5].mean(0)[None, None], rtol=1e-6)


def test_from_a_folder_with_plain_progress_in_a_pipe(source, capsys):
    assert ibsync_data("fashion-mnist", "--from", source) == 0
    assert_complete()
    output = capsys.readouterr()
    assert output.out == "fashion-mnist is ready in data/fashion-mnist\n"
    assert "Writing 5 records to train_lmdb\n" in output.err
    assert not {"\x1b", "\r"} & set(output.err)


def test_a_terminal_gets_a_bar(source, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    ibsync_data("fashion-mnist", "--from", source)
    assert "100%" in capsys.readouterr().err


def test_from_unpacked_files(source):
    for path in list(source.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    ibsync_data("fashion-mnist", "--from", source, "-o", "some whére")
    assert_complete(Path("some whére"))


def test_from_debians_installed_package(source):
    shutil.copytree(source, fetch.DEBIAN_FOLDER / "fashion-mnist")
    ibsync_data("fashion-mnist")
    assert_complete()


def fake_command(name, script):
    path = Path("bin", name)
    path.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\nset -e\n{script}\n")
    path.chmod(0o755)


def test_from_debians_package_without_installing_it(source):
    fake_command("apt-get", '[ "$*" = "download dataset-fashion-mnist" ]; touch a.deb')
    inside = "usr/share/datasets"
    fake_command(
        "dpkg-deb",
        f'[ "$*" = "-x a.deb ." ]; mkdir -p {inside}; cp -r "{source}" {inside}/fashion-mnist',
    )
    ibsync_data("fashion-mnist")
    assert_complete()


def test_each_failed_source_is_reported_and_the_next_one_tried(server, monkeypatch, capsys):
    fake_command("apt-get", "echo 'E: Unable to locate package' >&2; exit 100")
    fake_command("dpkg-deb", "exit 1")
    use_urls(monkeypatch, f"{server}/moved", server)
    ibsync_data("fashion-mnist")
    assert_complete()
    log = capsys.readouterr().err
    assert "failed: E: Unable to locate package" in log
    assert f"Cannot download {server}/moved/train-images-idx3-ubyte.gz" in log


def test_when_no_source_works_the_error_says_what_to_do(server, monkeypatch):
    use_urls(monkeypatch, f"{server}/moved")
    with pytest.raises(IBSyncError, match=r"t10k-labels-idx1-ubyte\.gz from http.*--from"):
        ibsync_data("fashion-mnist")
    assert not list(Path("data/fashion-mnist").iterdir())


def test_a_silent_server_is_given_up(monkeypatch):
    monkeypatch.setattr(fetch, "SILENCE_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(IBSyncError, match=f"Cannot download {url}/.*timed out"):
            ibsync_data("mnist", "--from", url)


@pytest.mark.parametrize("from_server", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-12], "cut or corrupt"),
        (lambda content: gzip.compress(gzip.decompress(content)[:-1] + b"\7"), "SHA-256"),
        (lambda content: b"<html>Sign in to this network</html>", "SHA-256"),
        (lambda content: gzip.compress(bytes(10**7)), "SHA-256"),
    ],
)
def test_a_wrong_file_is_named_and_nothing_is_written(source, server, from_server, spoil, message):
    path = source / "t10k-labels-idx1-ubyte.gz"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name} .*{message}"):
        ibsync_data("fashion-mnist", "--from", server if from_server else source)
    assert not list(Path("data/fashion-mnist").iterdir())


def test_a_missing_file_is_named(source):
    (source / "train-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(InputError, match=r"train-labels-idx1-ubyte\.gz does not exist"):
        ibsync_data("fashion-mnist", "--from", source)


def test_a_second_run_needs_no_source_and_a_third_fills_a_gap(source, capsys):
    ibsync_data("fashion-mnist", "--from", source)
    ibsync_data("fashion-mnist", "--from", "nowhere")
    assert "already in" in capsys.readouterr().out
    shutil.rmtree("data/fashion-mnist/test_lmdb")
    ibsync_data("fashion-mnist", "--from", source)
    assert_complete()


def test_an_interrupted_run_leaves_nothing(source, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(published, "save_mean", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ibsync_data("fashion-mnist", "--from", source)
    assert not list(Path("data/fashion-mnist").iterdir())


def test_what_a_killed_run_left_is_cleared_away(source):
    killed = (
        "import os, pathlib; from ibsync.caffe.datasets.staging import staging_folder\n"
        "with staging_folder(pathlib.Path('data/fashion-mnist')): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", killed])
    assert len(list(Path("data/fashion-mnist").iterdir())) == 1
    ibsync_data("fashion-mnist", "--from", source)
    assert_complete()


def test_two_runs_at_once(source, monkeypatch):
    both_about_to_publish, publish = threading.Barrier(2, timeout=30), published.publish

    def publish_together(staged, destination):
        if staged.name == "train_lmdb":
            both_about_to_publish.wait()
        return publish(staged, destination)

    monkeypatch.setattr(published, "publish", publish_together)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(ibsync_data, "fashion-mnist", "--from", source) for _ in range(2)]
    assert [run.result() for run in runs] == [0, 0]
    assert_complete()


def test_an_output_that_cannot_be_written_or_is_in_the_way(source):
    Path("file").touch()
    with pytest.raises(InputError, match="Cannot write in file/data: Not a directory"):
        ibsync_data("fashion-mnist", "--from", source, "-o", "file/data")
    Path("taken/train_lmdb/photos").mkdir(parents=True)
    with pytest.raises(InputError, match="taken/train_lmdb is in the way"):
        ibsync_data("fashion-mnist", "--from", source, "-o", "taken")


def test_cifar10(cifar):
    archive, rows = cifar(rows_per_batch=2)
    ibsync_data("cifar10", "--from", archive)
    found = records("data/cifar10/train_lmdb") + records("data/cifar10/test_lmdb")
    assert [key for key, _ in found] == [b"%05d" % index for index in [*range(10), 0, 1]]
    assert [Datum.FromString(value) for _, value in found] == [
        Datum(channels=3, height=32, width=32, label=row[0], data=bytes(row[1:])) for row in rows
    ]


@pytest.mark.real_caffe
@needs_caffe
def test_idx_records_are_caffes_byte_for_byte(source):
    ibsync_data("fashion-mnist", "--from", source)
    for kind in ("images-idx3", "labels-idx1"):
        Path(kind).write_bytes(gzip.decompress((source / f"train-{kind}-ubyte.gz").read_bytes()))
    caffe_tool("convert_mnist_data", "images-idx3", "labels-idx1", "theirs")
    assert records("data/fashion-mnist/train_lmdb") == records("theirs")


@pytest.mark.skipif(not INSTALLED.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_the_real_fashion_mnist_without_torch():
    program = (
        "import argparse, sys; from ibsync.cli import data\n"
        "parser = argparse.ArgumentParser(); data.add_arguments(parser)\n"
        "data.run(parser.parse_args()); sys.exit('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, "fashion-mnist", "--from", INSTALLED]
    subprocess.run(command, check=True)
    for name, each in (("train_lmdb", 6000), ("test_lmdb", 1000)):
        found = records(f"data/fashion-mnist/{name}")
        assert np.bincount([Datum.FromString(value).label for _, value in found]).tolist() == (
            [each] * 10
        )
    mean = blobproto.read(Path("data/fashion-mnist/mean.binaryproto"))
    assert mean.mean() / 255 == pytest.approx(0.2860, abs=1e-4)
