"""The accuracy that many solvers reach with the samples that one is given."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Hosts, Process, jobs

import lenet
from results import Result, repeats


def _train(ranks: int, *options: str, **settings: Any) -> float:
    return 100 * jobs.accuracy(_run(ranks, *options, **settings))


def _run(ranks: int, *options: str, slow: int = 0, loss: str = "", **fields: Any) -> str:
    with Hosts(ranks, loss=loss, timeout_s=3600) as hosts:
        started = lenet.start(hosts, *options, **{"test_interval": 3200, **fields})
        solvers = [rank.family()[-1] for rank in started[ranks - slow :]]
        with lenet.slowed(solvers, 20, 0.02) if slow else contextlib.nullcontext():
            started[0].popen.wait()
        return lenet.finish(started)


def _train_local(ranks: int) -> float:
    fields = jobs.settings(test_interval=3200, random_seed=0, snapshot_after_train="false")
    job = Process(["ib-train", lenet.SOLVER, f"--local={ranks}", *fields])
    return 100 * jobs.accuracy(lenet.finish([job]))


def many_ranks() -> Iterator[Result]:
    result = Result("LeNet's stock solver, 3,200 iterations in all", "% accuracy")
    for seed in repeats(3):
        result.add("1 solver", _train(1, random_seed=seed))
        for ranks in (4, 8):
            result.add(f"{ranks} ranks", _train(ranks, random_seed=seed))
        for ranks, slow in ((4, 1), (8, 3)):
            accuracy = _train(ranks, slow=slow, random_seed=seed)
            result.add(f"{ranks} ranks, {slow} of them 20 times slower", accuracy)
    yield result


def settings() -> Iterator[Result]:
    result = Result("LeNet's stock solver, 3,200 iterations, other settings", "% accuracy")
    result.add("--local 4", _train_local(4))
    result.add("4 solvers in 1 rank", _train(1, solvers=4, random_seed=0))
    result.add("4 ranks, --wire bf16", _train(4, "--wire=bf16", random_seed=0))
    result.add("3 ranks, 10% loss", _train(3, loss="10", random_seed=0))
    yield result


def limits() -> Iterator[Result]:
    result = Result("LeNet's stock solver, 3,200 iterations, many solvers", "% accuracy")
    result.add("4 ranks of 8 solvers", _train(4, solvers=8, random_seed=0))
    yield result

    result = Result("ResNet-20 on Fashion-MNIST, 600 iterations of 32", "% accuracy")
    with tempfile.TemporaryDirectory() as scratch:
        solver = _write_resnet(Path(scratch))
        for ranks in (1, 4):
            accuracy = _train(ranks, solver=solver, test_interval=600, random_seed=0)
            result.add("4 ranks" if ranks > 1 else "1 solver", accuracy)
    yield result


def _write_resnet(folder: Path) -> str:
    """The stock net, with LeNet's data in place of CIFAR-10."""
    from google.protobuf import text_format

    from ibsync.caffe.caffe_pb2 import NetParameter

    net, small = (
        text_format.Parse(Path(f"solvers/{name}/net.prototxt").read_text(), NetParameter())
        for name in ("resnet20", "lenet")
    )
    small.layer[0].data_param.batch_size = 32
    layers = [*small.layer[:2], *(each for each in net.layer if "Data" not in each.type)]
    (folder / "net.prototxt").write_text(str(NetParameter(name=net.name, layer=layers)))
    (folder / "solver.prototxt").write_text(
        f'net: "{folder}/net.prototxt" max_iter: 600 base_lr: 0.05 momentum: 0.9 '
        'weight_decay: 0.0001 lr_policy: "poly" power: 1 test_iter: 30 test_initialization: false '
        "test_interval: 600 solver_mode: CPU"
    )
    return str(folder / "solver.prototxt")
