import json

import pytest

from harness import Process
from harness.processes import free_port
from ibsync.bench import train_models
from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.net import Net

BENCH = ["ibsync", "bench", "train", "--model=lenet"]


def test_a_sweep_beside_ddp():
    sweep = ["--local=2", "--batch=8", "--steps=20", "--against=ddp", "--wire=bf16"]
    sweep.append("--precision=bf16")
    bench = Process([*BENCH, *sweep, "--transport=tcp", "--shm=off", "--json"])
    report = json.loads(bench.finish().splitlines()[-1])
    rows = {(row["system"], row["ranks"]): row for row in report["results"]}
    assert list(rows) == [("ibsync", 1), ("DDP", 1), ("ibsync", 2), ("DDP", 2)]
    for system, link in (("ibsync", "UDP on lo"), ("DDP", "Gloo")):
        one, two = rows[system, 1], rows[system, 2]
        assert two["efficiency"] == pytest.approx(two["images_per_s"] / 2 / one["images_per_s"])
        assert link in two["link"]
    assert report["threads"] >= 1 and report["ranks_on_machine"] == 2


def test_only_the_server_prints_figures():
    words = [free_port(), "--batch=4", "--steps=4", "--ranks=1", "--interface=lo", "--json"]
    server, client = (Process([*BENCH, first, *words]) for first in (1, "127.0.0.1"))
    assert client.finish().splitlines()[-1] == "The server prints the figures."
    assert "images_per_s" in server.finish() and "images_per_s" not in client.output


def test_sync_mode_has_no_bf16():
    output = Process([*BENCH, "--mode=sync", "--wire=bf16"]).finish(2)
    assert "The wire format bf16 is for async mode" in output


def test_more_ranks_than_were_started():
    assert "--ranks goes up to 2, but the benchmark has 1" in Process([*BENCH, "--ranks=2"]).finish(
        2
    )


@pytest.mark.parametrize("model", ["vgg16", "inception3", "resnet50", "alexnet", "resnet20"])
def test_the_random_images_fit_each_net(model, tmp_path):
    written = load_net(train_models.write_net(model, 3, tmp_path))
    stock = load_net(train_models._SOLVERS / model / "net.prototxt", stages=["synthetic"])
    ours, theirs = (
        next(each.param for each in net.layers if each.param.type == "DummyData")
        for net in (written, stock)
    )
    assert ours.dummy_data_param.shape[0].dim == [3, *theirs.dummy_data_param.shape[0].dim[1:]]
    assert "loss" in Net(written).tops
