"""Times a training step of ibsync's solver beside BVLC Caffe's, data included.

    IBSYNC_CAFFE=PREFIX python benchmarks/caffe_step.py [lenet cifar10_quick resnet20 alexnet]

Both train the net of solvers/ from the same LMDB of random images, on the same cores with the same
number of threads. They take turns, so that a change in the machine's load hits both.
"""

# ruff: noqa: E402

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from ibsync.caffe.ops import openmp

CALLERS_ENV = dict(os.environ)
openmp.limit_spinning()  # As ib-train does, before torch is loaded.

import numpy as np
import torch
from google.protobuf import text_format
from torch import nn

from ibsync.caffe import caffe_pb2
from ibsync.caffe.datasets.database import write_lmdb
from ibsync.caffe.formats import blobproto
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.solver.solver import Solver

from results import Result, table

SOLVERS = Path(__file__).resolve().parent.parent / "solvers"
# The stored images' shape, and the steps in one turn.
NETS = {
    "lenet": ((1, 28, 28), 40),
    "cifar10_quick": ((3, 32, 32), 4),
    "resnet20": ((3, 32, 32), 1),
    "alexnet": ((3, 256, 256), 1),
}
RECORDS = 256
SETTLE_S = 0.25  # For the last contender's threads to stop spinning and prefetching.
CAFFE_LOOP = """
import sys, time, caffe
caffe.set_mode_cpu()
solver = caffe.get_solver(sys.argv[1])
clock = time.perf_counter
for line in sys.stdin:
    start = clock()
    solver.step(int(line))
    print(clock() - start, flush=True)
"""


def write_solver(name: str, folder: Path, batch_size: int | None) -> Path:
    """Write the net's solver with stand-in data, and with no tests, log or snapshots."""
    os.chdir(SOLVERS.parent)
    config = load_solver(SOLVERS / name / "solver.prototxt", overrides=["test_interval=0"])
    param, shape = config.param, NETS[name][0]
    for field in ("net", "test_iter", "test_state", "display", "snapshot"):
        param.ClearField(field)
    param.solver_mode = param.CPU
    param.net_param.layer.extend(layer.param for layer in config.train_net.layers)
    data = param.net_param.layer[0]
    data.data_param.source = str(folder / "lmdb")
    data.data_param.batch_size = batch_size or data.data_param.batch_size
    crop = data.transform_param.crop_size
    if crop >= shape[1]:
        shape = (shape[0], crop + 8, crop + 8)
    rng = np.random.default_rng(0)
    sizes = dict(zip(("channels", "height", "width"), shape, strict=True))
    records = (
        (
            b"%08d" % index,
            caffe_pb2.Datum(**sizes, data=rng.bytes(np.prod(shape)), label=index % 10),
        )
        for index in range(RECORDS)
    )
    write_lmdb(folder / "lmdb", records, RECORDS)
    if data.transform_param.mean_file:
        mean = caffe_pb2.BlobProto()
        blobproto.encode(np.full((1, *shape), 127.5, np.float32), mean)
        (folder / "mean").write_bytes(mean.SerializeToString())
        data.transform_param.mean_file = str(folder / "mean")
    (folder / "solver.prototxt").write_text(text_format.MessageToString(param))
    return folder / "solver.prototxt"


def eager_lenet(batch_size: int) -> Callable[[int], None]:
    """The step of a LeNet that is tuned by hand: channels-last, fused SGD, data already loaded."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(inplace=True), nn.Linear(500, 10)),
    ).to(memory_format=torch.channels_last)
    sgd = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4, fused=True)
    images = torch.rand(batch_size, 1, 28, 28).to(memory_format=torch.channels_last)
    labels = torch.arange(batch_size) % 10

    def step(_: int) -> None:
        sgd.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        sgd.step()

    return step


def compare(name: str, caffe: Path, arguments: argparse.Namespace) -> Result:
    steps = NETS[name][1]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(arguments.threads))
    with tempfile.TemporaryDirectory() as scratch:
        path = write_solver(name, Path(scratch), arguments.batch_size)
        solver = Solver(load_solver(path), seed=1)
        work = f"A step of {name}, batch {solver.batch_size}, {arguments.threads} thread(s)"
        result, here = Result(work, "ms"), {"ibsync": solver.step}
        if name == "lenet":
            here["torch, channels-last"] = eager_lenet(solver.batch_size)
        with subprocess.Popen(
            [caffe / "bin/python", "-c", CAFFE_LOOP, path],
            env=CALLERS_ENV | threads | {"GLOG_minloglevel": "2", "MKL_DYNAMIC": "FALSE"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as peer:
            for turn in range(arguments.turns + 1):
                for contender, step in here.items():
                    time.sleep(SETTLE_S)
                    start = time.perf_counter()
                    for iteration in range(turn * steps, (turn + 1) * steps):
                        step(iteration)
                    result.add(contender, 1000 * (time.perf_counter() - start) / steps)
                time.sleep(SETTLE_S)
                print(steps, file=peer.stdin, flush=True)
                if not (answer := peer.stdout.readline()):
                    sys.exit(f"Caffe could not train {name}.")
                result.add("Caffe", 1000 * float(answer) / steps)
        solver.close()
    for samples in result.samples.values():
        del samples[0]  # The first turn warms up.
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nets", nargs="*", default=list(NETS), help=", ".join(NETS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=5, help="the median turn is reported")
    parser.add_argument("--batch-size", type=int, help="in place of each net's own")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.nets) - set(NETS):
        parser.error(f"no net is called {unknown.pop()}")
    if "IBSYNC_CAFFE" not in os.environ:
        parser.error("set IBSYNC_CAFFE to the prefix that tests/tools/real-caffe installed into")
    caffe = Path(os.environ["IBSYNC_CAFFE"]).resolve()
    output = arguments.json and arguments.json.resolve()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-arguments.threads :])
    torch.set_num_threads(arguments.threads)

    results = [compare(name, caffe, arguments) for name in arguments.nets]
    print(table(results))
    mean = statistics.geometric_mean(
        statistics.median(each.samples["Caffe"]) / statistics.median(each.samples["ibsync"])
        for each in results
    )
    print(f"In the geometric mean, ibsync is {mean:.2f} times as fast as Caffe.")
    if output:
        output.write_text(json.dumps([asdict(each) for each in results], indent=2) + "\n")


if __name__ == "__main__":
    main()
