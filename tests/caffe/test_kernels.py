"""The native kernels and the fused steps give what the layers give one by one, on torch."""

import threading

import numpy as np
import pytest
import torch

from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.net import Net
from ibsync.caffe.ops import kernels, threads, winograd
from ibsync.engine import _compute

FILLERS = 'weight_filler { type: "gaussian" std: 0.3 } bias_filler { type: "gaussian" }'


@pytest.fixture
def compare(tmp_path):
    """Runs a chain of layers both ways, and returns the names of the native run's functions."""

    def run(shape, *layers):
        lines = [f'input: "0" input_shape {{ dim: {list(shape)} }}']
        for index, (kind, settings) in enumerate(layers, 1):
            blobs = f'bottom: "{index - 1}" top: "{index}"'
            lines.append(f'layer {{ name: "{index}" type: "{kind}" {blobs} {settings} }}')
        (tmp_path / "net.prototxt").write_text("\n".join(lines))
        found, functions = [], set()
        for native in (True, False):
            net = Net(load_net(tmp_path / "net.prototxt", train=True)).build()
            net.context.native = native
            if not native:
                for node in net.nodes:
                    node.fused, node.may_overwrite = None, False
            random = torch.Generator().manual_seed(1)
            images = torch.randn(shape, generator=random, requires_grad=True)
            (top,) = net.forward(0, {"0": images}).tops.values()
            leaves = [images, *(blob.data for blob in net.parameters.blobs if blob.lr_mult)]
            above = torch.randn(top.shape, generator=random)
            found.append([top, net.weights, *torch.autograd.grad(top, leaves, above)])
            step = top.grad_fn if native else None
            while step is not None:
                functions.add(type(step).__name__.removesuffix("Backward"))
                step = step.next_functions[0][0] if step.next_functions else None
        for ours, expected in zip(*found, strict=True):
            tolerance = 2e-4 + 2e-5 * np.abs(expected.detach().numpy()).max(initial=0)
            torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance, msg="\n".join(lines))
        return functions

    return run


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def thread_count(request, monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(threads, "_VALUES_PER_THREAD", 1)
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def draw_window(rng, largest):
    kernel = rng.integers(1, largest + 1, 2)
    fields = {"kernel": kernel, "stride": rng.integers(1, 4, 2), "pad": rng.integers(0, kernel)}
    return " ".join(f"{name}_h: {h} {name}_w: {w}" for name, (h, w) in fields.items())


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("pooled", [False, True], ids=["alone", "with pooling"])
def test_convolution(compare, thread_count, monkeypatch, lanes, pooled):
    if not _compute.can_convolve(lanes):
        pytest.skip(f"this processor has no vectors of {lanes} floats")
    monkeypatch.setattr(kernels, "LANES", lanes)
    rng = np.random.default_rng(lanes + pooled)
    for _ in range(25):
        shape = (rng.choice([15, 16, 29, 48]), rng.choice([1, 3, 20]), *rng.integers(11, 17, 2))
        settings = f"num_output: {rng.choice([1, 7, 16, 21])} {draw_window(rng, 5)} {FILLERS}"
        settings += f" bias_term: {rng.integers(2)}"
        layers = [("Convolution", f"convolution_param {{ {settings} }}")]
        if pooled:
            layers.append(("Pooling", f"pooling_param {{ pool: MAX {draw_window(rng, 3)} }}"))
        functions = compare([int(size) for size in shape], *layers)
        assert "Convolve" in functions and "MaxPool" not in functions


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("kernel", [3, 5])
def test_winograd(compare, thread_count, monkeypatch, lanes, kernel):
    if not _compute.can_convolve(lanes):
        pytest.skip(f"this processor has no vectors of {lanes} floats")
    monkeypatch.setattr(kernels, "LANES", lanes)
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    rng = np.random.default_rng(lanes + kernel)
    for _ in range(15):
        groups, (channels, outputs) = rng.choice([1, 1, 2, 3]), rng.choice([8, 20, 32, 37, 80], 2)
        shape = (rng.choice([1, 2, 11]), groups * channels, *rng.integers(5, 15, 2))
        settings = f"num_output: {groups * outputs} group: {groups} kernel_size: {kernel} {FILLERS}"
        settings += f" pad: {rng.integers(0, 6, 2).tolist()} bias_term: {rng.integers(2)}"
        layer = ("Convolution", f"convolution_param {{ {settings} }}")
        assert "Winograd" in compare([int(size) for size in shape], layer)


@pytest.mark.skipif(not kernels.LANES, reason="this processor has no AVX2")
@pytest.mark.parametrize(
    ("count", "settings", "is_used"),
    [
        (16, "", True),
        (1, "", False),
        (16, "engine: CAFFE", False),
        (16, "stride: [1, 2]", False),
        (16, "dilation: 2", False),
        (16, "group: 8", False),
    ],
)
def test_which_layers_take_winograd(compare, count, settings, is_used):
    layer = f"convolution_param {{ num_output: 32 kernel_size: 3 pad: 1 {settings} {FILLERS} }}"
    assert ("Winograd" in compare([count, 32, 16, 16], ("Convolution", layer))) == is_used


@pytest.mark.parametrize(
    ("kind", "shape", "outputs", "kernel", "stride", "pad"),
    [
        ("Convolution", [16, 3, 12, 16], 16, [1, 1], [2, 2], [0, 0]),
        ("Convolution", [3, 32, 16, 1], 16, [1, 1], [1, 2], [6, 9]),
        ("Convolution", [2, 32, 5, 5], 16, [2, 1], [1, 3], [1, 4]),
        ("Convolution", [8, 1, 12, 7], 7, [3, 5], [1, 3], [1, 0]),
        ("Deconvolution", [3, 3, 7, 1], 1, [2, 5], [1, 2], [1, 2]),
        ("Deconvolution", [3, 3, 7, 9], 4, [2, 2], [3, 2], [4, 2]),
    ],
)
def test_shapes_that_onednn_gets_wrong(
    tmp_path, thread_count, kind, shape, outputs, kernel, stride, pad
):
    (tmp_path / "net.prototxt").write_text(f"""
        input: "x" input_shape {{ dim: {shape} }}
        layer {{ name: "y" type: "{kind}" bottom: "x" top: "y" convolution_param {{
            num_output: {outputs} kernel_size: {kernel} stride: {stride} pad: {pad} {FILLERS} }} }}
    """)
    net = Net(load_net(tmp_path / "net.prototxt", train=True)).build()
    net.context.native = False
    leaves = [torch.randn(shape, requires_grad=True), *(b.data for b in net.parameters.blobs)]
    convolve = torch.conv2d if kind == "Convolution" else torch.conv_transpose2d
    exact = convolve(*(leaf.double().contiguous() for leaf in leaves), stride, pad).float()
    top, above = net.forward(0, {"x": leaves[0]}).tops["y"], torch.randn(exact.shape)
    found, expected = ([y, *torch.autograd.grad(y, leaves, above)] for y in (top, exact))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("method", "function"), [("MAX", "MaxPool"), ("AVE", "AveragePool")])
def test_pooling(compare, thread_count, method, function):
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = [3, int(rng.choice([1, 5, 16, 37])), *rng.integers(4, 12, 2).tolist()]
        settings = f"pool: {method} {draw_window(rng, 4)} round_mode: {rng.integers(2)}"
        assert function in compare(shape, ("Pooling", f"pooling_param {{ {settings} }}"))


@pytest.mark.parametrize("channels", [1, 2, 19, 96])
@pytest.mark.parametrize("size", [1, 5, 9])
def test_rectifier_and_lrn(compare, thread_count, channels, size):
    lrn = ("LRN", f"lrn_param {{ local_size: {size} alpha: 0.4 beta: 0.75 k: 2 }}")
    assert "RectifiedLrn" in compare([3, channels, 4, 5], ("ReLU", ""), lrn)


@pytest.mark.parametrize("shape", [[6, 5], [6, 5, 7], [6, 5, 3, 4]])
@pytest.mark.parametrize("bias", ["true", "false"])
def test_batch_norm_and_scale(compare, shape, bias):
    scale = f'bias_term: {bias} filler {{ type: "gaussian" }} bias_filler {{ type: "gaussian" }}'
    compare(shape, ("BatchNorm", ""), ("Scale", f"scale_param {{ {scale} }}"), ("ReLU", ""))


def test_a_top_that_is_asked_for_is_neither_fused_away_nor_overwritten(tmp_path):
    (tmp_path / "net.prototxt").write_text(f"""
        input: "x" input_shape {{ dim: [16, 1, 8, 8] }}
        layer {{ name: "a" type: "Convolution" bottom: "x" top: "a"
                 convolution_param {{ num_output: 3 kernel_size: 3 {FILLERS} }} }}
        layer {{ name: "b" type: "Pooling" bottom: "a" top: "b"
                 pooling_param {{ kernel_size: 2 }} }}
        layer {{ name: "c" type: "InnerProduct" bottom: "b" top: "c"
                 inner_product_param {{ num_output: 9 {FILLERS} }} }}
        layer {{ name: "d" type: "ReLU" bottom: "c" top: "d" }}
    """)
    net = Net(load_net(tmp_path / "net.prototxt")).build()
    tops = net.forward(0, {"x": torch.randn(16, 1, 8, 8)}, keep="abc").tops
    assert torch.equal(tops["b"], torch.max_pool2d(tops["a"], 2, 1))
    assert tops["c"].min() < 0 and torch.equal(tops["d"], tops["c"].relu())


def test_parts_run_side_by_side_and_their_errors_reach_the_caller():
    torch.set_num_threads(2)
    both = threading.Barrier(2, timeout=60)

    def work(start, stop):
        both.wait()
        return start, stop

    assert threads.split(work, 5, 1 << 30) == [(0, 2), (2, 5)]
    with pytest.raises(ZeroDivisionError):
        threads.split(lambda start, stop: 1 / (start - 2), 5, 1 << 30)
