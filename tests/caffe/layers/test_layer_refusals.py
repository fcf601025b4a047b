"""Bad settings, shapes and values get an error that names the file, the line and the layer."""

import re

import pytest
import torch

from ibsync.errors import InputError

IMAGE = (2, 3, 4, 5)
LSTM = "recurrent_param { num_output: 3 }"
EXPOSED = "recurrent_param { num_output: 3 expose_hidden: true }"

# The type, its settings, its bottoms' shapes, its number of tops, and part of the message.
REFUSED = [
    ("Clip", "", [IMAGE], 1, "needs clip_param"),
    ("Clip", "clip_param { min: 2 max: 1 }", [IMAGE], 1, "min 2 above its max 1"),
    ("PReLU", "", [(3,)], 1, "needs a bottom with channels"),
    ("Exp", "exp_param { base: 0 }", [IMAGE], 1, "has base 0"),
    ("Log", "log_param { base: 1 }", [IMAGE], 1, "has base 1"),
    ("Dropout", "dropout_param { dropout_ratio: 1 }", [IMAGE], 1, "below 1"),
    ("Dropout", "dropout_param { dropout_ratio: -0.1 }", [IMAGE], 1, "at least 0"),
    ("LRN", "lrn_param { local_size: 4 }", [IMAGE], 1, "must be odd"),
    ("LRN", "", [(2, 3)], 1, "not of 2 x 3"),
    ("Softmax", "softmax_param { axis: 4 }", [IMAGE], 1, "has axis 4"),
    ("SPP", "", [IMAGE], 1, "needs spp_param"),
    ("SPP", "spp_param { pyramid_height: 2 }", [(2, 3)], 1, "not 2 x 3"),
    ("SPP", "spp_param { pyramid_height: 4000000000 }", [IMAGE], 1, "Lower pyramid_height to 2"),
    ("Scale", "scale_param { num_axes: 4 }", [IMAGE], 1, "allows 0 to 3"),
    ("Bias", "bias_param { num_axes: -2 }", [IMAGE], 1, "has num_axes -2"),
    ("Scale", "", [IMAGE, (2, 3)], 1, "array of 2 x 3 to a bottom of 2 x 3 x 4 x 5 from axis 1"),
    ("Eltwise", "", [IMAGE], 1, "at least 2"),
    ("Eltwise", "", [IMAGE, (1, 3, 4, 5)], 1, '"bottom1" is 1 x 3 x 4 x 5'),
    ("Eltwise", "eltwise_param { coeff: 1 }", [IMAGE] * 2, 1, "1 coeff for 2 bottoms"),
    ("Eltwise", "eltwise_param { operation: PROD coeff: [1, 2] }", [IMAGE] * 2, 1, "SUM"),
    ("Reduction", "reduction_param { axis: -5 }", [IMAGE], 1, "has axis -5"),
    ("ArgMax", "argmax_param { axis: 1 top_k: 4 }", [IMAGE], 1, "must be 1 to 3"),
    ("ArgMax", "argmax_param { top_k: 0 }", [IMAGE], 1, "must be 1 to 60"),
    ("Embed", "embed_param { num_output: 3 }", [(2,)], 1, "input_dim"),
    ("Parameter", "parameter_param { shape { dim: -1 } }", [], 1, "at least 1"),
    ("Concat", "", [IMAGE, (2, 3, 4, 6)], 1, "may differ only on axis 1"),
    ("Concat", "", [IMAGE, (2,)], 1, "cannot join"),
    ("Concat", "concat_param { axis: 1 concat_dim: 1 }", [IMAGE], 1, "Keep axis"),
    ("Slice", "", [IMAGE], 2, "into 2 equal parts"),
    ("Slice", "slice_param { slice_point: 1 }", [IMAGE], 3, "1 slice_point for 3 tops"),
    ("Slice", "slice_param { slice_point: [2, 1] }", [IMAGE], 3, "must rise"),
    ("Slice", "slice_param { slice_point: 3 }", [IMAGE], 2, "below 3"),
    ("Crop", "crop_param { offset: 2 }", [IMAGE, (2, 3, 3, 3)], 1, "offset [2, 2]"),
    ("Crop", "crop_param { offset: [0, 0, 0] }", [IMAGE] * 2, 1, "3 offset for 2 axes"),
    ("Crop", "", [IMAGE, (2, 3)], 1, "as many axes"),
    ("Reshape", "reshape_param { shape { dim: [-1, -1] } }", [IMAGE], 1, "One size may be -1"),
    ("Reshape", "reshape_param { shape { dim: [7, -1] } }", [IMAGE], 1, "the shape 7 x -1"),
    ("Reshape", "reshape_param { shape { dim: [0, 0, 0] } }", [(2, 3)], 1, "no axis to copy"),
    ("Reshape", "reshape_param { axis: 3 num_axes: 2 }", [IMAGE], 1, "do not lie within"),
    ("Flatten", "flatten_param { axis: 3 end_axis: 1 }", [IMAGE], 1, "before its axis"),
    ("Tile", "", [IMAGE], 1, "needs tile_param"),
    ("Filter", "", [IMAGE, (3,)], 1, "for each sample"),
    ("Filter", "", [IMAGE, (2,)], 2, "has 2 tops"),
    ("BatchReindex", "", [IMAGE, (2, 1)], 1, "with one axis"),
    ("EuclideanLoss", "", [(2, 3), (2, 1)], 1, "compares 2 x 3 with 2 x 1"),
    ("SigmoidCrossEntropyLoss", "", [(2, 3), (3, 2)], 1, "first axes"),
    ("HingeLoss", "", [(2, 3), (2, 3)], 1, "one label for each sample"),
    ("ContrastiveLoss", "", [IMAGE, IMAGE, (2,)], 1, "batch x features"),
    ("InfogainLoss", "", [(2, 3), (2,)], 1, "needs its matrix"),
    ("InfogainLoss", "", [(2, 3), (2,), (2, 2)], 1, "a matrix of 3 x 3"),
    ("InfogainLoss", "", [IMAGE, (2,), (3, 3)], 1, "needs 40 labels"),
    ("InfogainLoss", 'infogain_loss_param { source: "no" }', [(2, 3), (2,)], 1, "does not exist"),
    ("LSTM", "", [(3, 2, 4), (3, 2)], 1, "needs recurrent_param"),
    ("LSTM", LSTM, [(3,), (3,)], 1, "steps x streams"),
    ("LSTM", LSTM, [(3, 2, 4), (2, 3)], 1, "continuation flags, to be 3 x 2"),
    ("RNN", LSTM, [(3, 2, 4), (3, 2), (3, 5)], 1, "static input, to be 2 x 5"),
    ("RNN", EXPOSED, [(3, 2, 4), (3, 2), (2, 3)], 2, "first state, to be 1 x 2 x 3"),
    ("LSTM", EXPOSED, [(3, 2, 4), (3, 2)], 3, "takes 4 to 5"),
    ("LSTMUnit", "", [(1, 2, 3), (1, 2, 9), (1, 2)], 2, "1 x N x 4D"),
]


def naming_the_layer(message):
    return r'net.prototxt:\d+: layer "layer" .*' + re.escape(message)


@pytest.mark.parametrize(("kind", "settings", "shapes", "tops", "message"), REFUSED)
def test_bad_settings_and_shapes(simple, kind, settings, shapes, tops, message):
    with pytest.raises(InputError, match=naming_the_layer(message)):
        simple(kind, settings, *shapes, tops=tops)


@pytest.mark.parametrize("value", [3, -1, float("nan")])
@pytest.mark.parametrize(
    ("kind", "settings", "shapes", "bottom"),
    [
        ("Embed", "embed_param { input_dim: 3 num_output: 2 }", [(3,)], "bottom0"),
        ("BatchReindex", "", [(3, 3), (3,)], "bottom1"),
        ("HingeLoss", "", [(3, 3), (3,)], "bottom1"),
        ("MultinomialLogisticLoss", "", [(3, 3), (3,)], "bottom1"),
        ("InfogainLoss", "", [(3, 3), (3,), (3, 3)], "bottom1"),
    ],
)
def test_an_index_or_label_out_of_range(simple, kind, settings, shapes, bottom, value):
    net = simple(kind, settings, *shapes)
    with pytest.raises(InputError, match=naming_the_layer(f" {value}") + ".*must be 0 to 2"):
        net.forward(0, {bottom: torch.tensor([0.0, value, 2])})


@pytest.mark.parametrize("kind", ["PReLU", "Scale", "Bias"])
def test_a_later_batch_with_other_channels(simple, kind):
    net = simple(kind, "", IMAGE)
    with pytest.raises(InputError, match=naming_the_layer("2 x 1 x 4 x 5")):
        net.forward(0, {"bottom0": torch.zeros(2, 1, 4, 5)})
