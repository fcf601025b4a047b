"""Runs every case in real Caffe and saves what it computes.

    $IBSYNC_CAFFE/bin/python tests/caffe/layers/layer_reference/record.py [OUTPUT.npz]

A case's results are the tops of every pass, then the last pass's gradients for the bottoms and the
weights. They lie end to end in the array "values"; "index" has their names and shapes, as JSON.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from cases import CASES

os.environ.setdefault("GLOG_minloglevel", "2")
import caffe


def build(case):
    """A net in which Caffe runs the layer's backward: it has a loss above and weights below."""
    lines = []
    for index, values in enumerate(case.inputs(0)):
        name = case.bottom_names[index]
        kind = "Parameter" if index in case.learning else "Input"
        shape = " ".join(f"dim: {size}" for size in values.shape)
        lines.append(
            f'layer {{ name: "{name}" type: "{kind}" top: "{name}" '
            f"{kind.lower()}_param {{ shape {{ {shape} }} }} }}"
        )
    lines.append(f"layer {{ {case.layer} {'loss_weight: 1 ' * len(case.top_names)} }}")
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("\n".join(lines))
        file.flush()
        return caffe.Net(file.name, caffe.TRAIN)


def run(case):
    net = build(case)
    weights = net.layers[len(net.layers) - 1].blobs
    for index, blob in enumerate(weights):
        blob.data[...] = case.weights(index, blob.shape)
    for number in range(case.passes):
        for index, values in enumerate(case.inputs(number)):
            name = case.bottom_names[index]
            blob = net.params[name][0] if index in case.learning else net.blobs[name]
            blob.data[...] = values
        net.forward()
        for index, name in enumerate(case.top_names):
            yield f"top {index} of pass {number}", net.blobs[name].data.copy()
    if not case.learning and not len(weights):
        return
    for index, name in enumerate(case.top_names):
        net.blobs[name].diff[...] = case.top_gradient(index, net.blobs[name].shape)
    net.backward()
    for index in case.learning:
        yield f"gradient of bottom {index}", net.blobs[case.bottom_names[index]].diff.copy()
    for index, blob in enumerate(weights):
        yield f"gradient of weight {index}", blob.diff.copy()


def main():
    index, values = {}, []
    for name, case in CASES.items():
        results = list(run(case))
        index[name] = [(what, array.shape) for what, array in results]
        values += [array.ravel() for _, array in results]
    output = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("recorded.npz")
    np.savez_compressed(str(output), index=json.dumps(index), values=np.concatenate(values))


if __name__ == "__main__":
    main()
