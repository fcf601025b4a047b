"""Single layers, with inputs, whose results in real Caffe are kept in recorded.npz.

Caffe's own Python 3.6 imports this file too, so it keeps to that version's syntax.
"""

import zlib

import numpy as np

IMAGE = (2, 3, 4, 5)
CASES = {}


def normal(*shape, scale=1.0):
    return lambda random: scale * random.standard_normal(shape)


def positive(*shape):
    return lambda random: random.uniform(0.2, 2, shape)


def whole(low, high, *shape):
    """Whole numbers from low to high, both included: labels, or values with many ties."""
    return lambda random: random.randint(low, high + 1, shape)


def given(values):
    return lambda random: np.array(values)


class Case:
    """A layer and its bottoms, of which the first `learning` get a gradient (default: all)."""

    def __init__(self, kind, settings, bottoms, tops, learning, passes, in_place):
        self.kind = kind
        self.bottoms = [normal(*each) if isinstance(each, tuple) else each for each in bottoms]
        self.bottom_names = [f"bottom{i}" for i in range(len(bottoms))]
        self.top_names = ["bottom0"] if in_place else [f"top{i}" for i in range(tops)]
        self.learning = list(range(len(bottoms) if learning is None else learning))
        if kind in ("LSTM", "RNN"):
            self.learning.remove(1)  # Caffe refuses to give the continuation flags a gradient.
        self.passes = passes
        self.layer = " ".join(
            [f'name: "layer" type: "{kind}"']
            + [f'bottom: "{name}"' for name in self.bottom_names]
            + [f'top: "{name}"' for name in self.top_names]
            + [settings]
        )
        described = repr([self.layer, [each.tolist() for each in self._draw(0)]])
        self.seed = zlib.crc32(described.encode())
        self.name = f"{kind}-{self.seed:08x}"

    def _draw(self, seed):
        random = np.random.RandomState(seed)
        return [np.asarray(make(random), np.float32) for make in self.bottoms]

    def inputs(self, number):
        return self._draw([self.seed, 0, number])

    def weights(self, index, shape):
        return self._normal(1, index, shape) * np.float32(0.5)

    def top_gradient(self, index, shape):
        return self._normal(2, index, shape)

    def _normal(self, purpose, index, shape):
        random = np.random.RandomState([self.seed, purpose, index])
        return np.asarray(random.standard_normal(tuple(shape)), np.float32)


def add(kind, settings, *bottoms, tops=1, learning=None, passes=1, in_place=False):
    """Adds a case for each of `settings`, the text inside the layer's own parameter block."""
    block = {"LSTM": "recurrent", "RNN": "recurrent"}.get(kind, kind.lower())
    block = {
        "contrastiveloss": "contrastive_loss",
        "hingeloss": "hinge_loss",
        "infogainloss": "infogain_loss",
        "sigmoidcrossentropyloss": "loss",
    }.get(block, block)
    for text in [settings] if isinstance(settings, str) else settings:
        if text and "_param" not in text:
            text = f"{block}_param {{ {text} }}"
        case = Case(kind, text, bottoms, tops, learning, passes, in_place)
        assert case.name not in CASES, case.layer
        CASES[case.name] = case


WITH_ZEROS = whole(-2, 2, *IMAGE)
EXTREME = given([[-100, -30, -1e-4, 0, 1e-4, 19, 21, 60, 100]])

# Activations
for kind in ("Sigmoid", "TanH", "AbsVal", "BNLL", "ELU"):
    add(kind, "", IMAGE)
    add(kind, "", EXTREME)
for kind in ("Sigmoid", "TanH", "ELU", "PReLU", "Exp"):
    add(kind, "", (3, 4), in_place=True)
add("ELU", ["alpha: 0", "alpha: 0.3", "alpha: -0.5"], WITH_ZEROS)
add("PReLU", ["", "channel_shared: true"], WITH_ZEROS)
add("PReLU", ["", "channel_shared: true"], (2, 3, 2))
add("PReLU", "", (4, 1))
add("Power", ["", "power: 2", "power: 2 scale: -1.5 shift: 0.3", "scale: -1", "shift: 2"], IMAGE)
add("Power", ["power: 0", "scale: 0 shift: 3 power: 2", "power: 0 scale: 0"], (2, 3))
add("Power", ["power: 0.5", "power: -1", "power: -0.75 scale: 2 shift: 1"], positive(2, 6))
add("Power", ["power: 3", "power: 3 shift: 0.5"], (2, 6))
add("Exp", ["", "base: 2", "base: 0.5 scale: -2 shift: 1", "shift: 1", "scale: 0"], IMAGE)
add("Log", ["", "base: 10", "base: 0.5 scale: 2 shift: 1", "scale: -1 shift: 3"], positive(*IMAGE))
add("Threshold", ["", "threshold: 1", "threshold: -0.5"], WITH_ZEROS, learning=0)
add("Softmax", ["", "axis: 0", "axis: 2", "axis: -1"], IMAGE)
add("Softmax", "", EXTREME)
add("Dropout", "dropout_ratio: 0", IMAGE)

# A kernel that is larger than the padded image, by less than a stride
for kind in ("Convolution", "Im2col"):
    for shape in ((16, 2, 2, 7), (1, 2, 6, 1)):
        window = "kernel_size: [3, 5] stride: [2, 3] pad: [0, 1]"
        add(kind, f"convolution_param {{ num_output: 3 {window} }}", shape)

# Normalization
WITHIN = "norm_region: WITHIN_CHANNEL "
for shape in ((2, 7, 3, 2), (3, 2, 1, 1), (1, 1, 4, 5)):
    add("LRN", ["", "local_size: 1", "local_size: 3 alpha: 0.3 beta: 0.4 k: 2"], shape)
    add("LRN", ["local_size: 15 beta: 0.5", "beta: 1 k: 0.5", "beta: 0"], shape)
    add("LRN", [WITHIN, WITHIN + "local_size: 3 alpha: 2 beta: 0.6 k: 5"], shape)
for shape in (IMAGE, (2, 3, 4)):
    add("MVN", ["", "across_channels: true", "normalize_variance: false", "eps: 0.5"], shape)
add("MVN", ["across_channels: true eps: 0.1", "normalize_variance: false"], (3, 5))
add("MVN", "across_channels: true normalize_variance: false", IMAGE)
add("MVN", "eps: 0.01", given(np.ones((1, 2, 2, 2))))
for shape in ((2, 2, 8, 8), (1, 2, 7, 10), (1, 2, 13, 11)):
    for method in ("MAX", "AVE"):
        add("SPP", [f"pyramid_height: {height} pool: {method}" for height in (1, 2, 3)], shape)

# Arithmetic
SPANS = ["", "axis: 0", "axis: 1 num_axes: 2", "axis: -1", "num_axes: 0", "axis: 2 num_axes: -1"]
add("Bias", SPANS, IMAGE)
add("Scale", SPANS + [span + " bias_term: true" for span in SPANS], IMAGE)
for shape in ((4, 3), (1, 3), (2, 3, 4), (1, 3, 1, 1), (2, 1, 3, 3), (2, 3, 2, 2, 2)):
    add("Scale", ["", "bias_term: true"], shape)
add("Scale", "bias_term: true", IMAGE, in_place=True)
for axis, shape in ((1, (3,)), (0, (2, 3)), (-2, (4, 5)), (0, IMAGE), (3, ())):
    add("Bias", f"axis: {axis}", IMAGE, shape)
    add("Scale", f"axis: {axis}", IMAGE, shape)
    add("Scale", f"axis: {axis} bias_term: true", IMAGE, shape)
add("Eltwise", ["", "coeff: [1, -1]", "coeff: [0.5, 0]", "operation: PROD"], IMAGE, IMAGE)
add("Eltwise", ["", "coeff: [-2, 1, 3]", "operation: MAX"], (2, 3), (2, 3), (2, 3))
add("Eltwise", "operation: PROD stable_prod_grad: false", (2, 3), (2, 3), (2, 3))
for count in (2, 3, 4):
    add("Eltwise", ["operation: MAX", "operation: PROD"], *[whole(-1, 1, 2, 2, 3, 3)] * count)
for operation in ("SUM", "ASUM", "SUMSQ", "MEAN"):
    rest = ["", "axis: 1 coeff: -2.5", "axis: 2", "axis: -1"]
    add("Reduction", [f"operation: {operation} {text}" for text in rest], WITH_ZEROS)
for bottom in (whole(0, 2, 3, 6), whole(0, 3, 2, 3, 4), WITH_ZEROS):
    for value in ("", " out_max_val: true"):
        choices = ["top_k: 1", "top_k: 3", "axis: 1", "axis: -1 top_k: 2", "axis: 0 top_k: 2"]
        add("ArgMax", [choice + value for choice in choices], bottom, learning=0)
for shape in ((6,), (2, 3), (2, 1, 2, 2)):
    sizes = "input_dim: 4 num_output: 3"
    add("Embed", [sizes, sizes + " bias_term: false"], whole(0, 3, *shape), learning=0)
add("Parameter", ["shape { dim: [2, 3] }", "shape { dim: [2, 3, 2, 2] }"])

# Shapes
add("Concat", ["", "axis: -3", "concat_dim: 1"], IMAGE, (2, 1, 4, 5), (2, 2, 4, 5))
add("Concat", ["axis: 0", "concat_dim: 0"], IMAGE, (1, 3, 4, 5))
add("Concat", "axis: 3", IMAGE, (2, 3, 4, 2))
add("Concat", "", (2, 3))
add("Slice", ["", "slice_point: [1, 2]", "axis: -1 slice_point: [2, 3]"], IMAGE, tops=3)
add("Slice", ["axis: 0", "slice_dim: 2", "slice_dim: 3 slice_point: 4"], IMAGE, tops=2)
add("Slice", "", IMAGE)
add("Split", "", IMAGE, tops=3)
CROPS = ["", "offset: 1", "offset: [2, 0]", "axis: -1 offset: 2", "axis: 0 offset: [1, 0, 2, 1]"]
add("Crop", CROPS, IMAGE, (1, 2, 2, 3), learning=1)
add("Crop", "axis: 1 offset: 1", (2, 3, 3, 3, 3), (1, 2, 2, 2, 2), learning=1)
for dims, span in (
    ("0, -1", ""),
    ("0, 0, -1, 2", ""),
    ("-1", ""),
    ("5, 4, 3, 2", ""),
    ("-1, 2", "axis: 2"),
    ("0, 2, -1", "axis: 1"),
    ("1", "axis: -1"),
    ("1, 1", "axis: 1 num_axes: 0"),
    ("6, 2", "axis: 1 num_axes: 2"),
    ("-1", "axis: -3"),
):
    add("Reshape", f"shape {{ dim: [{dims}] }} {span}", IMAGE)
add("Reshape", "shape {}", (1, 1))
add("Flatten", ["", "axis: 0", "axis: 2", "end_axis: 2", "axis: -2 end_axis: -2"], IMAGE)
add("Tile", ["tiles: 1", "tiles: 3", "axis: 0 tiles: 2", "axis: -1 tiles: 2"], IMAGE)
add("Filter", "", (4, 2, 2, 2), (4,), given([1, 0, -2, 0.5]), tops=2, learning=2)
add("Filter", "", (3, 2), given([[[[0]]], [[[1]]], [[[0]]]]), learning=1)
add("BatchReindex", "", (3, 2, 2, 2), given([2, 0, 2, 2, 1]), learning=1)
add("BatchReindex", "", (4,), given([3]), learning=1)

# Losses
add("EuclideanLoss", "", IMAGE, IMAGE)
add("EuclideanLoss", "", IMAGE, (2, 60))
add("EuclideanLoss", "", (4, 1), (4,))
add("HingeLoss", ["", "norm: L2"], (5, 4), whole(0, 3, 5), learning=1)
add("HingeLoss", ["", "norm: L2"], whole(-2, 2, 3, 2, 2, 2), whole(0, 7, 3, 1, 1, 1), learning=1)
NORMALIZATIONS = ["", "normalize: true", "normalize: false", "normalize: false normalization: FULL"]
NORMALIZATIONS += [f"normalization: {mode}" for mode in ("VALID", "BATCH_SIZE", "NONE")]
IGNORING = [f"{text} ignore_label: -1" for text in NORMALIZATIONS]
add("SigmoidCrossEntropyLoss", NORMALIZATIONS, IMAGE, whole(0, 1, 2, 60), learning=1)
add("SigmoidCrossEntropyLoss", IGNORING, (3, 4), whole(-1, 1, 3, 4), learning=1)
add("SigmoidCrossEntropyLoss", IGNORING[1], (1, 2), given([[-1, -1]]), learning=1)
add("SigmoidCrossEntropyLoss", "", EXTREME, given([[0.1, 0.9, 0.5] * 3]), learning=1)
MARGINS = ["", "margin: 3", "legacy_version: true", "margin: 5 legacy_version: true"]
add("ContrastiveLoss", MARGINS, *[normal(8, 3, scale=0.5)] * 2, whole(0, 1, 8), learning=2)
add("ContrastiveLoss", MARGINS, *[whole(0, 1, 8, 1, 1, 1)] * 2, whole(0, 1, 8, 1), learning=2)
add("ContrastiveLoss", "", *[normal(4, 2, scale=1e-4)] * 2, given([0, 0, 1, 0]), learning=2)
add("MultinomialLogisticLoss", "", positive(5, 3), whole(0, 2, 5), learning=1)
add("MultinomialLogisticLoss", "", positive(2, 2, 2, 2), whole(0, 7, 2, 1), learning=1)
add("MultinomialLogisticLoss", "", given([[0, 1], [0.5, 0.5]]), given([0, 1]), learning=1)
LOSS_PARAMS = [f"loss_param {{ {text} }}" for text in IGNORING if "normalize" not in text]
add("InfogainLoss", LOSS_PARAMS, IMAGE, whole(-1, 2, 2, 4, 5), positive(3, 3), learning=1)
add("InfogainLoss", ["axis: 2"], IMAGE, whole(0, 3, 2, 15), positive(1, 1, 4, 4), learning=1)
add("InfogainLoss", "", EXTREME, given([4]), positive(9, 9), learning=1)
add("InfogainLoss", "", (4, 3), whole(0, 2, 4), positive(3, 3), tops=2, learning=1)

# Sequences: the second pass shows what state the first one left.
CONTINUES = given([[1, 0], [1, 1], [0, 1]])
for kind, states in (("LSTM", 2), ("RNN", 1)):
    add(kind, "num_output: 3", (3, 2, 4), CONTINUES, passes=2)
    add(kind, "num_output: 2", (3, 2, 2, 3), CONTINUES, passes=2)
    add(kind, "num_output: 2", (1, 3, 2), given([[1, 1, 0]]), passes=3)
    add(kind, "num_output: 3", (3, 2, 4), CONTINUES, (2, 2, 2), passes=2)
    for static in ([], [(2, 5)]):
        bottoms = [(3, 2, 4), CONTINUES, *static] + [(1, 2, 3)] * states
        exposed = "num_output: 3 expose_hidden: true"
        add(kind, exposed, *bottoms, tops=1 + states, passes=2)
add("LSTMUnit", "", (1, 3, 2), (1, 3, 8), given([[1, 0, 1]]), tops=2, learning=2)

# The classes of user_layers.py
USER = 'module: "user_layers" layer: '
add("Python", USER + """"Counter" param_str: "{'start': 5}" """, tops=2, passes=3)
add("Python", USER + '"SquaredError"', IMAGE, IMAGE)
add("Python", USER + '"Shift"', (4, 3), passes=2)
add("Python", USER + '"Shift"', (4, 3), in_place=True)
