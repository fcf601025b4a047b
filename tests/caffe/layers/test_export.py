"""A fresh `load_caffe` model can be traced and exported, and then takes any batch size."""

import copy
import io
import runpy
from pathlib import Path

import onnxruntime
import pytest
import torch

from ibsync.caffe.net.module import load_caffe

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore:Constant folding",
    "ignore:.*dynamic_axes",
)

CASES = runpy.run_path(str(Path(__file__).with_name("layer_reference") / "cases.py"))["CASES"]
CHOSEN = {case.kind: case for case in reversed(CASES.values()) if case.bottoms}
del CHOSEN["Python"]  # That leaves the first case of each other type.
CHOSEN |= {"ties": CASES["ArgMax-b72935b7"], "large": CASES["SigmoidCrossEntropyLoss-f8f323a1"]}
NET = """input: "data" input_shape { dim: [1, 3, 13, 13] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "a" convolution_param {
        num_output: 4 kernel_size: 3 pad: 1 stride: 2 weight_filler { type: "xavier" } } }
layer { name: "bn" type: "BatchNorm" bottom: "a" top: "a" batch_norm_param { eps: 1 } }
layer { name: "scale" type: "Scale" bottom: "a" top: "a" scale_param { bias_term: true } }
layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
layer { name: "lrn" type: "LRN" bottom: "a" top: "b" }
layer { name: "both" type: "Concat" bottom: "a" bottom: "b" top: "c" }
layer { name: "pool" type: "Pooling" bottom: "c" top: "d"
        pooling_param { kernel_size: 2 stride: 2 } }
layer { name: "drop" type: "Dropout" bottom: "d" top: "d" }
layer { name: "fc" type: "InnerProduct" bottom: "d" top: "e" inner_product_param {
        num_output: 5 weight_filler { type: "xavier" } } }
layer { name: "prob" type: "Softmax" bottom: "e" top: "prob" }
"""


def load(case, folder):
    lines = [
        f'input: "{name}" input_shape {{ dim: {list(values.shape)} }}'
        for name, values in zip(case.bottom_names, case.inputs(0), strict=True)
    ]
    (folder / "net.prototxt").write_text("\n".join([*lines, f"layer {{ {case.layer} }}"]))
    model = load_caffe(folder / "net.prototxt", outputs=case.top_names[:1])
    for index, tensor in enumerate(model.parameters()):
        tensor.data.copy_(torch.tensor(case.weights(index, tensor.shape)))
    return model


def trace(model, inputs, dynamic):
    torch.jit.save(torch.jit.trace(model, inputs), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def shapes(inputs, dynamic):
    batch = torch.export.Dim("batch")
    return tuple({0: batch} if dynamic else None for _ in inputs)


def export(model, inputs, dynamic, strict=False):
    return torch.export.export(
        model, inputs, dynamic_shapes=shapes(inputs, dynamic), strict=strict
    ).module()


def strict_export(model, inputs, dynamic):
    return export(model, inputs, dynamic, strict=True)


def run_onnx(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options)

    def run(*inputs):
        feed = {each.name: inputs[int(each.name[1:])].numpy() for each in session.get_inputs()}
        return torch.tensor(session.run(None, feed)[0])

    return run


def onnx_by_trace(model, inputs, dynamic):
    names, file = [f"x{index}" for index in range(len(inputs))], io.BytesIO()
    axes = {name: {0: "batch"} for name in names if dynamic}
    torch.onnx.export(model, inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
    return run_onnx(file.getvalue())


def onnx_by_export(model, inputs, dynamic):
    names = [f"x{index}" for index in range(len(inputs))]
    program = torch.onnx.export(
        model,
        inputs,
        input_names=names,
        dynamic_axes={name: {0: "batch"} for name in names if dynamic},
        dynamo=True,
        verbose=False,
    )
    return run_onnx(program.model_proto.SerializeToString())


@pytest.fixture
def model(tmp_path):
    (tmp_path / "net.prototxt").write_text(NET)
    model = load_caffe(tmp_path / "net.prototxt")
    for statistic in model.buffers():
        statistic.uniform_(0.5, 1)
    return model


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("convert", [trace, export, strict_export, onnx_by_trace, onnx_by_export])
def test_a_fresh_net_is_converted_and_stays_usable(model, convert):
    converted = convert(model, (torch.rand(2, 3, 13, 13),), dynamic=True)
    torch.save(model, io.BytesIO())
    for batch in (1, 2, 5):
        images = torch.rand(batch, 3, 13, 13)
        torch.testing.assert_close(converted(images), copy.deepcopy(model)(images))


@pytest.mark.parametrize("strict", [False, True])
def test_an_input_is_exported_by_its_name(model, strict):
    shapes = {"data": {0: torch.export.Dim("batch")}}
    example, images = torch.rand(2, 3, 13, 13), torch.rand(5, 3, 13, 13)
    program = torch.export.export(
        model, (), {"data": example}, dynamic_shapes=shapes, strict=strict
    )
    torch.testing.assert_close(program.module()(data=images), model(images))


def test_a_strict_export_holds_the_weights_and_needs_no_ibsync(model):
    images = torch.rand(2, 3, 13, 13)
    program = torch.export.export(copy.deepcopy(model), (images,), strict=True)
    assert program.state_dict.keys() == model.state_dict().keys()
    assert "ibsync" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(loaded.module()(images), model(images))


def test_a_compiled_net_is_not_traced_and_so_keeps_its_state(tmp_path):
    case = CHOSEN["RNN"]
    model = load(case, tmp_path)
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    inputs = [torch.tensor(each) for each in case.inputs(0)]
    inputs[1].fill_(1)  # Each sequence goes on from the last batch.
    first, second = model(*inputs), model(*inputs)
    assert not torch.allclose(first, second)
    torch.testing.assert_close([compiled(*inputs), compiled(*inputs)], [first, second])


@pytest.mark.parametrize("name", ["in", "self", "data/1"])
def test_an_input_may_have_any_name(tmp_path, name):
    (tmp_path / "net.prototxt").write_text(NET.replace('"data"', f'"{name}"'))
    model, images = load_caffe(tmp_path / "net.prototxt"), torch.rand(2, 3, 13, 13)
    expected = model.forward(**{name: images})
    torch.testing.assert_close(export(model, (images,), dynamic=True)(images), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # That its runs differ.
@pytest.mark.parametrize("convert", [trace, export, strict_export])
def test_dropout_stays_random(model, convert):
    images = torch.rand(2, 3, 13, 13)
    converted = convert(model.train(), (images,), dynamic=True)
    assert not torch.equal(converted(images), converted(images))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", CHOSEN)
def test_each_type_of_layer_is_converted(kind, tmp_path):
    case = CHOSEN[kind]
    model = load(case, tmp_path)
    example, other = (tuple(map(torch.tensor, case.inputs(number))) for number in (0, 1))
    has_batch = case.kind not in ("LSTM", "RNN")
    dynamic = has_batch and {len(each) for each in example} == {max(len(example[0]), 2)}
    if dynamic:
        other = tuple(torch.cat([each, each[:1]]) for each in other)
    expected = copy.deepcopy(model)(*other)
    for convert in (trace, export, strict_export, onnx_by_trace):
        found = convert(copy.deepcopy(model), example, dynamic)(*other)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
