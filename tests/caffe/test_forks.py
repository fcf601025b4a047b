"""Files from Caffe's forks: what is read, and the advice on what is not."""

from pathlib import Path

import numpy as np
import pytest
import torch

from ibsync.caffe.caffe_pb2 import BlobProto, NetParameter, SolverState
from ibsync.caffe.formats import blobproto, saved_files
from ibsync.caffe.net.module import load_caffe
from ibsync.errors import InputError

pytestmark = pytest.mark.usefixtures("project")


def raw_blob(values, kind=1, dtype="<f4"):
    """As NVCaffe writes it: the type in field 10, and the bytes in field 12."""
    content = np.array(values, dtype).tobytes()
    blob = BlobProto.FromString(bytes([10 << 3, kind, 12 << 3 | 2, len(content)]) + content)
    blob.shape.dim.extend(np.shape(values))
    return blob


def load(layers, shape=(1, 1, 112, 112), **blobs):
    Path("net.prototxt").write_text(f'input: "x" input_shape {{ dim: {list(shape)} }}\n{layers}')
    stored = NetParameter(layer=[{"name": name, "blobs": each} for name, each in blobs.items()])
    Path("model").write_bytes(stored.SerializeToString())
    return load_caffe("net.prototxt", "model" if blobs else None)


def layer(kind, settings="", bottom="x", top="y"):
    return f'layer {{ name: "{top}" type: "{kind}" bottom: "{bottom}" top: "{top}" {settings} }}\n'


@pytest.mark.parametrize(("kind", "dtype"), list(enumerate(["<f8", "<f4", "<f2", "<i4", "<u4"])))
def test_nvcaffes_values_are_read_from_weights_means_and_states(kind, dtype):
    blob = raw_blob([[1, 2, 3, 4]], kind, dtype)
    product = layer("InnerProduct", "inner_product_param { num_output: 1 bias_term: false }")
    assert load(product, (1, 4), y=[blob])(torch.tensor([[1.0, 10, 100, 1000]])) == 4321
    Path("mean").write_bytes(blob.SerializeToString())
    Path("state").write_bytes(SolverState(iter=5, history=[blob]).SerializeToString())
    for values in (blobproto.read(Path("mean")), *saved_files.read_state(Path("state")).history):
        np.testing.assert_array_equal(values, np.float32([[1, 2, 3, 4]]), strict=True)


@pytest.mark.parametrize(
    ("blob", "message"),
    [
        (raw_blob([1], 9), "raw_data_type is absent or unknown"),
        (raw_blob([1], 0), "4 bytes are not all float64"),
        (raw_blob([1], 2), "2 values for a shape of"),
    ],
)
def test_raw_data_that_does_not_fit_is_named(blob, message):
    with pytest.raises(InputError, match=f"^mean .*{message}"):
        blobproto.decode(blob, "mean")


def test_nvcaffes_batch_norm_fills_the_scale_layer_that_is_advised():
    blobs = [raw_blob(each) for each in ([1, 2], [4, 16], [1], [3, 5], [10, 20])]
    with pytest.raises(InputError, match="put a Scale layer with bias_term: true right after"):
        load(layer("BatchNorm", "batch_norm_param { scale_bias: true }"))
    with pytest.raises(InputError, match=r"as in NVCaffe. Put a new Scale layer"):
        load(layer("BatchNorm"), (1, 2), y=blobs)
    layers = layer("BatchNorm") + layer("Scale", "scale_param { bias_term: true }", "y", "z")
    found = load(layers, (1, 2), y=blobs)(torch.tensor([[3.0, 10]]))
    torch.testing.assert_close(found, torch.tensor([[13.0, 30]]))


@pytest.mark.parametrize(
    ("setting", "side"),
    [
        ("ceil_mode: false", 56),
        ("ceil_mode:\n0", 56),
        ("ceil_mode : True", 57),
        ("# ceil_mode: false\n", 57),
    ],
)
def test_ceil_mode_is_round_mode(setting, side):
    window = f"pooling_param: {{ kernel_size: 3 stride: 2 pad: 1 {setting} }}"
    model = load(layer("Pooling", window, top="ceil_mode: false"))
    assert model.outputs == ("ceil_mode: false",)
    assert model(torch.ones(1, 1, 112, 112)).shape == (1, 1, side, side)


@pytest.mark.parametrize(
    ("kind", "settings", "advice"),
    [
        ("ReLU6", "", "clip_param { min: 0 max: 6 }"),
        ("ConvolutionDepthwise", "", "a group equal to its input channels"),
        ("ConvolutionDepthwise", "", "a num_output and a group"),
        ("ReLU6", "relu_param { negative_slope: 0.1 }", "With one, write it as a Python layer"),
        ("Interp", "", "DeepLab"),
        ("Lstm", "", "caffe-lstm"),
        *[
            (kind, "", "If it is a fork's")
            for kind in ("RReLU", "PELU", "EELU", "PSP", "SSwish", "SoftmaxWithFLoss", "ImageSData")
        ],
        *[
            ("ReLU", f"{stem}_param {{}}", "would differ without it")
            for stem in ("rrelu", "pelu", "selu", "psp")
        ],
        ("Pooling", "pooling_param { hole: 2 }", "would differ without it"),
        ("BatchNorm", "batch_norm_param { scale_filler { value: 2 } }", "Scale layer's filler"),
        ("BatchNorm", "batch_norm_param { bias_filler { value: 2 } }", "Scale layer's bias_filler"),
        *[
            (kind, "", "If it is a fork's")
            for kind in ("SELU", "GELU", "CReLU", "Mish", "Pooling3D", "NdPooling", "SoftmaxFocal")
        ],
        ("Convolution", "convolution_param { hole: 2 }", "dilation"),
        ("Convolution", "convolution_param { kernel_d: 2 }", "would differ without it"),
        ("Convolution", "convolution_param { stride_d: 2 }", "would differ without it"),
        ("Data", "transform_param { resize_param {} }", "would differ without it"),
        ("ReLU", "forward_type: FLOAT16", "Remove it: it only chooses the speed"),
        ("Pooling", "ceil_mode: false", "belongs in a pooling_param"),
        (
            "Pooling",
            "pooling_param { ceil_mode: 0 round_mode: CEIL }",
            r"ceil_mode\) is given twice",
        ),
    ],
)
def test_a_forks_name_is_no_typo(kind, settings, advice):
    with pytest.raises(InputError, match=advice) as caught:
        load(layer(kind, settings))
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "settings", "meant"),
    [
        ("Relu", "", "ReLU"),
        ("INNER_PRODUCT", "", "InnerProduct"),
        ("Convolutoin", "", "Convolution"),
        ("Poolling", "", "Pooling"),
        ("Sigmod", "", "Sigmoid"),
        ("Convolution", "convolution_param { num_outputs: 2 }", "num_output"),
        ("Convolution", "convolution_param { kernal_size: 2 }", "kernel_size"),
    ],
)
def test_a_typo_is_corrected(kind, settings, meant):
    with pytest.raises(InputError, match=f'Did you mean "{meant}"'):
        load(layer(kind, settings))


@pytest.mark.parametrize("value", ["false", "0", "False", "# true\n f"])
def test_a_batch_norm_without_scale_and_bias_is_advised_none(value):
    with pytest.raises(InputError, match="Remove it") as caught:
        load(layer("BatchNorm", f"batch_norm_param {{ eps: 1 scale_bias: {value} }}"))
    assert "Scale" not in str(caught.value)


def test_a_forks_solver_is_no_typo(project):
    with pytest.raises(InputError, match="AdamW") as caught:
        project.solver("type=AdamW")
    assert "Did you mean" not in str(caught.value)
