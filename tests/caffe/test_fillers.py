"""Each filler draws from Caffe's distribution."""

import math
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from ibsync.caffe.caffe_pb2 import FillerParameter
from ibsync.caffe.formats import fillers, saved_files

SHAPE = (200, 12, 3, 3)
FANS = {"FAN_IN": 108, "FAN_OUT": 1800, "AVERAGE": 954}


def uniform(low, high):
    return lambda x: (x - low) / (high - low)


def normal(mean, deviation):
    return lambda x: (1 + np.vectorize(math.erf)((x - mean) / deviation / math.sqrt(2))) / 2


DISTRIBUTIONS = {
    'type: "uniform" min: -2 max: 5': uniform(-2, 5),
    'type: "gaussian" mean: 3 std: 0.1': normal(3, 0.1),
}
for norm, fan in FANS.items():
    bound = math.sqrt(3 / fan)
    DISTRIBUTIONS[f'type: "xavier" variance_norm: {norm}'] = uniform(-bound, bound)
    DISTRIBUTIONS[f'type: "msra" variance_norm: {norm}'] = normal(0, math.sqrt(2 / fan))
OTHERS = ['type: "gaussian" sparse: 20', 'type: "positive_unitball"', "value: 3"]


def fill(text, shape=SHAPE):
    filler = text_format.Parse(text, FillerParameter())
    return fillers.fill(filler, shape, np.random.default_rng(0))


@pytest.mark.parametrize("text", DISTRIBUTIONS)
def test_distribution(text):
    """Kolmogorov's test, which chance fails once in a million times."""
    chances = DISTRIBUTIONS[text](np.sort(fill(text), None).astype(float))
    assert np.abs(chances - np.linspace(0, 1, chances.size)).max() < 2.7 / math.sqrt(chances.size)


def test_sparse_keeps_so_many_outputs_of_each_input():
    assert np.count_nonzero(fill(OTHERS[0]), 0).mean() == pytest.approx(20, abs=2)


def test_positive_unitball():
    values = fill(OTHERS[1])
    assert values.min() > 0 and values.sum((1, 2, 3)) == pytest.approx(1)


@pytest.mark.real_caffe
def test_caffe_draws_alike(project, real_caffe):
    kernels = [(text, 3) for text in (*DISTRIBUTIONS, *OTHERS)]
    kernels += [('type: "bilinear"', size) for size in range(1, 9)]
    lines = ['input: "x" input_shape { dim: [1, 12, 8, 8] }']
    for index, (text, size) in enumerate(kernels):
        settings = f"num_output: 200 kernel_size: {size} weight_filler {{ {text} }}"
        blobs = f'name: "{index}" bottom: "x" top: "{index}"'
        lines.append(f'layer {{ type: "Convolution" {blobs} convolution_param {{ {settings} }} }}')
    Path("net.prototxt").write_text("\n".join(lines))
    project.edit("max_iter: 6\nsnapshot: 3", "max_iter: 0 random_seed: 1", "solver.prototxt")
    real_caffe("caffe", "train", "-solver", "solver.prototxt")
    drawn = saved_files.read_model(Path("out_iter_0.caffemodel"))
    for index, (text, _) in enumerate(kernels):
        theirs = drawn[str(index)][0]
        ours = fill(text, theirs.shape)
        if "bilinear" in text:
            np.testing.assert_allclose(ours, theirs, atol=1e-6)
            continue
        # The two-sample form of the test above.
        ours, theirs = np.sort(ours, None), np.sort(theirs, None)
        gaps = ours.searchsorted(ours, "right") - theirs.searchsorted(ours, "right")
        assert np.abs(gaps).max() < 2.7 * math.sqrt(2 * ours.size), text


def test_the_seed_alone_decides_the_first_weights(project):
    project.insert("Bias", 'bias_param { filler { type: "gaussian" } }', "a")
    project.insert("Bias", 'bias_param { filler { type: "gaussian" } }', "b")
    first = project.solver()
    assert first.digest() == project.solver(index=1).digest() != project.solver(seed=2).digest()
    assert not first.net.layers[1].blobs[0].data.equal(first.net.layers[2].blobs[0].data)


def test_dummy_data_draws_anew_for_each_batch(project):
    Path("net.prototxt").write_text("""
        layer { name: "noise" type: "DummyData" top: "a" top: "b"
                dummy_data_param { shape { dim: 10000 } data_filler { type: "gaussian" } } }
    """)
    net = project.solver().net
    draws = np.array([top for batch in (0, 1) for top in net.forward(batch).tops.values()])
    np.testing.assert_allclose(np.cov(draws), np.eye(4), atol=0.07)
