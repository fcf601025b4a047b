"""A small Caffe job that trains in a moment, and ways to read its log."""

import re
from pathlib import Path

import numpy as np

from harness.records import write_lmdb
from ibsync.caffe.caffe_pb2 import Datum

RECORDS, BATCH, CLASSES = 256, 8, 4

NET = """name: "Tiny"
layer {{ name: "data" type: "Data" top: "data" top: "label" transform_param {{ scale: 0.004 }}
  data_param {{ source: "{folder}/records" backend: LMDB batch_size: {batch} }} }}
{paced}
layer {{ name: "hidden" type: "InnerProduct" bottom: "data" top: "hidden"
  inner_product_param {{ num_output: {width} weight_filler {{ type: "xavier" }} }} }}
{middle}
layer {{ name: "relu" type: "ReLU" bottom: "hidden" top: "hidden" }}
layer {{ name: "scores" type: "InnerProduct" bottom: "hidden" top: "scores"
  inner_product_param {{ num_output: {outputs} weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }}
layer {{ name: "accuracy" type: "Accuracy" bottom: "scores" bottom: "label" top: "accuracy"
  include {{ phase: TEST }} }}
"""
PACED = """layer { name: "pace" type: "Python" bottom: "label" top: "label"
  python_param { module: "pace" layer: "Pace" } }"""
# Steps then take a known time and next to no CPU, which leaves a test time to interfere.
PACE = """
import os, time
import caffe

class Pace(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): pass
    def backward(self, top, down, bottom): pass
    def forward(self, bottom, top):
        name = "TRAIN_PAUSE" if self.phase == caffe.TRAIN else "TEST_PAUSE"
        time.sleep(float(os.environ.get(name, 0.005)))
"""
SOLVER = """net: "{folder}/net.prototxt"
base_lr: 0.02 momentum: 0.9 lr_policy: "fixed" random_seed: 7
max_iter: 600 display: 50 test_interval: 300 test_iter: 16 test_initialization: false
snapshot_prefix: "{folder}/out/tiny" solver_mode: CPU
"""


def write_job(folder, *, paced=False, width=64, outputs=CLASSES, batch=BATCH, middle=""):
    """Return the solver's path. A paced job must run in `folder`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    patterns = random.integers(0, 160, (CLASSES, 64))
    records = []
    for _ in range(RECORDS):
        label = int(random.integers(CLASSES))
        pixels = (patterns[label] + random.integers(0, 96, 64)).astype(np.uint8)
        records.append(Datum(channels=1, height=8, width=8, data=pixels.tobytes(), label=label))
    write_lmdb(folder / "records", [each.SerializeToString() for each in records])
    sizes = {"width": width, "outputs": outputs, "batch": batch}
    net = NET.format(folder=folder, paced=PACED if paced else "", middle=middle, **sizes)
    (folder / "net.prototxt").write_text(net)
    (folder / "pace.py").write_text(PACE)
    (folder / "solver.prototxt").write_text(SOLVER.format(folder=folder))
    return folder / "solver.prototxt"


def settings(**fields):
    return [f"--set={name}={value}" for name, value in fields.items()]


def digests(*outputs):
    return [each for text in outputs for each in re.findall(r"Weights digest: (\w{64})", text)]


def accuracy(*outputs):
    """At the last test."""
    found = re.findall(r"Test net output #\d+: accuracy = (\S+)", "".join(outputs))
    assert found, outputs
    return float(found[-1])


def iterations_shown(*outputs):
    return [int(each) for each in re.findall(r"Iteration (\d+) \(", "".join(outputs))]


# In training, at its $FAULT_AT-th batch, it runs the statement $FAULT. With $FAULT_ONCE, only
# in the first process that gets there.
FAULTY = """layer { name: "fault" type: "Python" bottom: "hidden" top: "hidden"
  python_param { module: "fault" layer: "Fault" } }"""
FAULT = """
import os, time
import caffe, pace

class Fault(pace.Pace):
    calls = 0
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
    def forward(self, bottom, top):
        self.calls += self.phase == caffe.TRAIN
        if self.calls == int(os.environ.get("FAULT_AT", -1)):
            if "FAULT_ONCE" in os.environ:
                try: os.mkdir("fault-taken")
                except FileExistsError: return
            print("Fault in process", os.getpid(), flush=True)
            exec(os.environ["FAULT"])
"""


def signal_own_rank(number):
    """The environment of a faulty rank that signals all its processes at its second step.

    Every solver's first lease has two steps, so the job cannot end before that.
    """
    return {"FAULT": f"os.killpg(0, {number:d})", "FAULT_AT": 2, "FAULT_ONCE": 1}


def write_faulty_job(folder):
    """A paced job whose solvers go wrong as the environment says: see `FAULTY`."""
    (Path(folder) / "fault.py").write_text(FAULT)
    return write_job(folder, paced=True, middle=FAULTY)


def emergency_snapshot(output):
    """Return the state that a failed rank names, and its iteration."""
    found = re.search(r"weights are saved in (\S+_iter_(\d+)\.solverstate)", output)
    assert found, output
    return Path(found[1]), int(found[2])
