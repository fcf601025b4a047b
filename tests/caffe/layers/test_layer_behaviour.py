"""What a recording from Caffe 1.0 cannot show: later layers, chance, memory order and size."""

import math

import numpy as np
import pytest
import torch

from ibsync.caffe import caffe_pb2
from ibsync.caffe.formats import blobproto
from ibsync.caffe.layers import layer_types


def forward(net, *bottoms, batch=0):
    inputs = {f"bottom{index}": bottom for index, bottom in enumerate(bottoms)}
    return net.forward(batch, inputs).tops["top0"]


def image(*shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return values.contiguous(memory_format=torch.channels_last).requires_grad_()


def test_every_layer_type_of_caffe_exists():
    names = """
        AbsVal Accuracy ArgMax BNLL BatchNorm BatchReindex Bias Clip Concat ContrastiveLoss
        Convolution Crop Data Deconvolution Dropout DummyData ELU Eltwise Embed EuclideanLoss Exp
        Filter Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData InfogainLoss InnerProduct
        Input LRN LSTM LSTMUnit Log MVN MemoryData MultinomialLogisticLoss PReLU Parameter Pooling
        Power Python RNN ReLU Reduction Reshape SPP Scale Sigmoid SigmoidCrossEntropyLoss Silence
        Slice Softmax SoftmaxWithLoss Split Swish TanH Threshold Tile WindowData
    """
    assert set(names.split()) - set(layer_types()) == set()


@pytest.mark.parametrize("beta", [1, 0.25, -2])
def test_swish(simple, beta):
    x = torch.tensor([-3.0, 0, 0.5], requires_grad=True)
    y = forward(simple("Swish", f"swish_param {{ beta: {beta} }}", (3,)), x)
    y.sum().backward()
    values = x.detach().numpy()
    gate = 1 / (1 + np.exp(-beta * values))
    assert y.tolist() == pytest.approx(values * gate, abs=1e-6)
    assert x.grad.tolist() == pytest.approx(gate + beta * values * gate * (1 - gate), abs=1e-6)


def test_clip_passes_the_gradient_at_its_bounds_but_not_beyond(simple):
    x = torch.tensor([-2.0, -1, 0, 3, 4], requires_grad=True)
    y = forward(simple("Clip", "clip_param { min: -1 max: 3 }", (5,)), x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([-1, -1, 0, 3, 3], [0, 1, 1, 1, 0])


@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(simple, ratio):
    x = image(20, 50, 10, 10)
    net = simple("Dropout", f"dropout_param {{ dropout_ratio: {ratio} }}", x.shape)
    y = forward(net, x)
    y.sum().backward()
    kept = y != 0
    torch.testing.assert_close(y, x * kept / (1 - ratio))
    torch.testing.assert_close(x.grad, kept / (1 - ratio))

    def assert_share(events, probability):
        deviation = math.sqrt(probability * (1 - probability) / events.numel())
        assert abs(events.float().mean() - probability) < 4.5 * deviation

    assert_share(kept, 1 - ratio)
    assert_share(kept & (forward(net, x, batch=1) != 0), (1 - ratio) ** 2)
    for axis in range(4):
        along = kept.movedim(axis, 0)
        assert_share(along[0::2] & along[1::2], (1 - ratio) ** 2)


def test_dropouts_mask_depends_on_the_seed_and_the_batch_alone(simple):
    x = torch.ones(200)
    first, again, other = (simple("Dropout", "", x.shape, seed=seed) for seed in (1, 1, 2))
    forward(first, x, batch=6)
    assert torch.equal(forward(first, x, batch=7), forward(again, x, batch=7))
    assert not torch.equal(forward(first, x, batch=7), forward(other, x, batch=7))


def test_dropout_does_nothing_in_a_test(simple):
    x = torch.ones(200)
    assert torch.equal(forward(simple("Dropout", "", x.shape, train=False), x), x)


def test_stochastic_pyramid_picks_values_in_proportion_to_their_size(simple):
    x = torch.tensor([[1.0, 0], [3, 0]]).repeat(100, 20, 2, 2)
    net = simple("SPP", "spp_param { pyramid_height: 2 pool: STOCHASTIC }", x.shape)
    y = forward(net, x)
    assert y.unique().tolist() == [1, 3]
    assert abs((y == 3).float().mean() - 0.75) < 4.5 * math.sqrt(0.75 * 0.25 / y.numel())


@pytest.mark.parametrize(
    ("kind", "settings", "bottoms"),
    [
        *[(kind, "", 1) for kind in ("Sigmoid", "PReLU", "BNLL", "Swish", "Dropout", "LRN")],
        *[(kind, "", 1) for kind in ("MVN", "Softmax", "Bias", "Scale", "Split")],
        ("Scale", "scale_param { bias_term: true }", 1),
        ("LRN", "lrn_param { norm_region: WITHIN_CHANNEL }", 1),
        ("Tile", "tile_param { tiles: 2 }", 1),
        ("Eltwise", "", 2),
        ("Eltwise", "eltwise_param { operation: MAX }", 2),
        ("Concat", "", 2),
        ("Concat", "concat_param { axis: 2 }", 2),
    ],
)
def test_channels_last_stays_channels_last(simple, kind, settings, bottoms):
    x = image(2, 4, 5, 6)
    y = forward(simple(kind, settings, *[x.shape] * bottoms), *[x] * bottoms)
    (gradient,) = torch.autograd.grad(y, x, image(*y.shape))
    assert (y.stride(1), gradient.stride(1)) == (1, 1)


@pytest.mark.parametrize("shape", [(2, 64, 41, 43), (90, 16, 9, 9), (1, 450, 2, 230)])
def test_lrn_is_right_where_it_works_in_pieces(simple, shape):
    x, weights = image(*shape), image(*shape).detach().flip(2)
    found = forward(simple("LRN", "lrn_param { alpha: 0.3 k: 2 }", shape), x)
    expected = torch.nn.functional.local_response_norm(x, 5, alpha=0.3, k=2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (found, expected)))


def test_default_fillers(simple):
    def first_values(kind, settings):
        return [blob.data.tolist() for blob in simple(kind, settings, (1, 2)).layers[-1].blobs]

    assert first_values("PReLU", "") == [[0.25, 0.25]]
    assert first_values("PReLU", "prelu_param { filler {} }") == [[0, 0]]
    assert first_values("Scale", "scale_param { bias_term: true }") == [[1, 1], [0, 0]]
    assert first_values("Scale", "scale_param { filler { value: 3 } }") == [[3, 3]]
    assert first_values("Bias", "bias_param { filler { value: 2 } }") == [[2, 2]]


def test_infogain_reads_its_matrix_from_a_file(simple, tmp_path):
    matrix = caffe_pb2.BlobProto()
    blobproto.encode(np.array([[[[1, 0], [2, 4]]]], np.float32), matrix)
    (tmp_path / "gains").write_bytes(matrix.SerializeToString())
    net = simple("InfogainLoss", 'infogain_loss_param { source: "gains" }', (1, 2), (1,))
    loss = forward(net, torch.zeros(1, 2), torch.ones(1))
    assert loss.item() == pytest.approx(6 * math.log(2))


def test_a_filter_may_keep_nothing(simple):
    y = forward(simple("Filter", "", (2, 3, 2, 2), (2,)), image(2, 3, 2, 2), torch.zeros(2))
    assert y.shape == (0, 3, 2, 2)


@pytest.mark.parametrize(
    "kind", ["EuclideanLoss", "SigmoidCrossEntropyLoss", "HingeLoss", "MultinomialLogisticLoss"]
)
def test_an_empty_batch_has_no_loss(simple, kind):
    net = simple(kind, "", (2, 1), (2, 1))
    assert forward(net, torch.zeros(0, 1), torch.zeros(0, 1)).item() == 0


def test_silence_keeps_a_top_out_of_the_outputs(simple):
    assert simple("Silence", "", (2,), (3,), tops=0).forward().tops == {}


def test_an_lstm_continues_from_a_restored_state(simple):
    settings = 'recurrent_param { num_output: 3 weight_filler { type: "gaussian" } }'
    running, restored = (simple("LSTM", settings, (2, 1, 2), (2, 1)) for _ in range(2))
    bottoms = torch.ones(2, 1, 2), torch.ones(2, 1)
    first = forward(running, *bottoms)
    restored.layers[-1].state = dict(running.layers[-1].state)
    second = forward(running, *bottoms)
    assert not torch.equal(first, second)
    assert torch.equal(forward(restored, *bottoms), second)
