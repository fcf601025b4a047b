"""Each layer gives real Caffe's tops and gradients. layer_reference/ has cases and results."""

import importlib.util
import json
import math
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

REFERENCE = Path(__file__).with_name("layer_reference")


def load_cases():
    spec = importlib.util.spec_from_file_location("layer_cases", REFERENCE / "cases.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CASES


def load_results(path):
    with np.load(path) as file:
        values, index = file["values"], json.loads(str(file["index"]))
    results, start = {name: {} for name in index}, 0
    for name, arrays in index.items():
        for what, shape in arrays:
            results[name][what] = values[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
    return results


CASES = load_cases()
RECORDED = load_results(REFERENCE / "recorded.npz")


def as_tensor(values, channels_last, device):
    tensor = torch.tensor(values, device=device)
    if channels_last and tensor.dim() > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor


def run(build, case, channels_last=False, device="cpu"):
    net = build(case.layer, *(values.shape for values in case.inputs(0)), device=device)
    layer, results = net.layers[-1], {}
    for index, blob in enumerate(layer.blobs):
        blob.assign(case.weights(index, blob.shape))
    for number in range(case.passes):
        bottoms = [as_tensor(values, channels_last, device) for values in case.inputs(number)]
        for index in case.learning:
            bottoms[index].requires_grad_()
        named = dict(zip(case.bottom_names, bottoms, strict=True))
        found = net.forward(number, named, keep=case.top_names).tops
        tops = [found[name] for name in case.top_names]
        results.update({f"top {index} of pass {number}": top for index, top in enumerate(tops)})
        for name, top in zip(case.top_names, tops, strict=True):
            assert case.kind == "Filter" or net.tops[name].shape == top.shape
        for bottom, values in zip(bottoms, case.inputs(number), strict=True):
            np.testing.assert_array_equal(bottom.detach().cpu(), values, "a bottom was changed")

    leaves = {f"gradient of bottom {index}": bottoms[index] for index in case.learning}
    leaves |= {f"gradient of weight {index}": blob.data for index, blob in enumerate(layer.blobs)}
    if leaves:
        total = sum(
            (top * as_tensor(case.top_gradient(index, top.shape), channels_last, device)).sum()
            for index, top in enumerate(tops)
        )
        gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        results.update(zip(leaves, gradients, strict=True))
    return {what: tensor.detach().cpu().numpy() for what, tensor in results.items()}


def compare(found, expected, case):
    assert found.keys() == expected.keys(), case.layer
    for what, values in expected.items():
        np.testing.assert_allclose(
            found[what], values, 1e-4, 1e-5, equal_nan=False, err_msg=f"{what}: {case.layer}"
        )
        assert found[what].shape == values.shape, f"{what}: {case.layer}"


@pytest.mark.parametrize("name", CASES)
def test_layer_gives_caffes_results_in_both_memory_orders(build, name):
    for channels_last in (False, True):
        compare(run(build, CASES[name], channels_last), RECORDED[name], CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_layer_gives_caffes_results_on_a_gpu(build, gpu, name):
    for channels_last in (False, True):
        compare(run(build, CASES[name], channels_last, gpu), RECORDED[name], CASES[name])


@pytest.mark.real_caffe
@pytest.mark.skipif("IBSYNC_CAFFE" not in os.environ, reason="IBSYNC_CAFFE is not set")
def test_the_recording_is_what_caffe_computes(tmp_path):
    python = Path(os.environ["IBSYNC_CAFFE"], "bin/python")
    subprocess.run([python, "-B", REFERENCE / "record.py", tmp_path / "fresh.npz"], check=True)
    fresh = load_results(tmp_path / "fresh.npz")
    assert fresh.keys() == RECORDED.keys()
    for name, case in CASES.items():
        compare(fresh[name], RECORDED[name], case)
