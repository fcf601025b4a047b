"""A paced job whose weight n adds up the steps on batch n, so that lost and repeated ones show."""

import signal
from pathlib import Path

import lmdb
import numpy as np

from harness import jobs
from harness.processes import wait_until
from ibsync.caffe.caffe_pb2 import Datum, NetParameter
from ibsync.caffe.solver import snapshot

BATCHES = 50_000

NET = f"""name: "Counting"
layer {{ name: "data" type: "Data" top: "data" top: "label"
  data_param {{ source: "records" backend: LMDB batch_size: 1 }} }}
layer {{ name: "unused" type: "Silence" bottom: "data" }}
{jobs.PACED}
layer {{ name: "counts" type: "Embed" bottom: "label" top: "count" loss_weight: -1
  embed_param {{ input_dim: {BATCHES} num_output: 1 bias_term: false }} }}
"""
SOLVER = """net: "net.prototxt"
base_lr: 1 lr_policy: "fixed" max_iter: 100000000 display: 10
snapshot_prefix: "out/counting" solver_mode: CPU
"""


def write_job(folder):
    """Return the solver's path. The job must run in `folder`."""
    folder = Path(folder)
    with lmdb.open(str(folder / "records")) as records, records.begin(write=True) as writer:
        for index in range(BATCHES):
            datum = Datum(channels=1, height=1, width=1, data=b"\0", label=index)
            writer.put(b"%08d" % index, datum.SerializeToString())
    for name, text in {
        "net.prototxt": NET,
        "pace.py": jobs.PACE,
        "solver.prototxt": SOLVER,
    }.items():
        (folder / name).write_text(text)
    return folder / "solver.prototxt"


def counts(prefix):
    """The latest snapshot's, up to the last batch that was read. One of N solvers adds 1/N."""
    return counts_of(snapshot.find_latest(str(prefix)))


def counts_of(state):
    layers = NetParameter.FromString(state.with_suffix(".caffemodel").read_bytes()).layer
    [values] = [blob.data for layer in layers if layer.name == "counts" for blob in layer.blobs]
    return np.trim_zeros(np.array(values), "b")


def more_steps(*ranks):
    """Wait until the leader, which is among these, has logged two more lines."""
    before = len(jobs.iterations_shown(*(rank.output for rank in ranks)))
    wait_until(
        lambda: len(jobs.iterations_shown(*(rank.output for rank in ranks))) >= before + 2,
        lambda: "\n".join(rank.output for rank in ranks),
    )


def stop(*job):
    """Stop the job through the first of these ranks. All must end with the same bits."""
    job[0].signal(signal.SIGINT)
    digests = jobs.digests(*(rank.finish(130) for rank in job))
    assert len(digests) == len(job) and len(set(digests)) == 1
