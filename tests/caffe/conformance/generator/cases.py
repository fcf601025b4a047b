"""The vocabulary in which cases are defined: cases, nets and layers as prototxt."""

from typing import NamedTuple

SGD = 'base_lr: 0.05 momentum: 0.9 lr_policy: "fixed"'
TESTED = " test_iter: 2 test_interval: 2"


class Case(NamedTuple):
    name: str
    net: str | None  # Written to net.prototxt; None if `solver` names its own nets.
    solver: str = SGD
    iterations: int = 4
    files: dict = {}  # Further text files, by name.
    zeroed: tuple = ()  # Layers whose initial blobs are zero instead of random.
    v1_weights: bool = False  # Write init.caffemodel in the V1 format.
    resume_at: int = 0  # Start from a solver state saved at this iteration.
    resume_format: str = "BINARYPROTO"


class Layer(NamedTuple):
    kind: str
    name: str
    settings: str = ""  # The body of the layer type's own *_param message.
    bottom: str | None = None  # Space-separated; default: the previous layer's first top.
    top: str | None = None  # Space-separated; default: the layer's name.
    extra: str = ""  # Any other LayerParameter fields.
    in_place: bool = False


# Layer types whose settings message is not simply the lower-case type + "_param".
SETTINGS_PREFIX = {
    "BatchNorm": "batch_norm",
    "ContrastiveLoss": "contrastive_loss",
    "Deconvolution": "convolution",
    "DummyData": "dummy_data",
    "HDF5Data": "hdf5_data",
    "HingeLoss": "hinge_loss",
    "Im2col": "convolution",
    "ImageData": "image_data",
    "InfogainLoss": "infogain_loss",
    "InnerProduct": "inner_product",
    "LSTM": "recurrent",
    "RNN": "recurrent",
    "SigmoidCrossEntropyLoss": "loss",
    "SoftmaxWithLoss": "loss",
}


def net(*layers, header=""):
    """Render layers, and lists of layers, as a NetParameter."""
    blocks = [header + "\n"] if header else []
    previous_top = ""
    for layer in flatten(layers):
        layer = connect(layer, previous_top)
        blocks.append(render_layer(layer))
        previous_top = layer.top.partition(" ")[0]
    return "".join(blocks)


def flatten(items):
    for item in items:
        yield from [item] if isinstance(item, Layer) else flatten(item)


def connect(layer, previous_top):
    """Fill in the default bottom and top; "^" stands for the previous top."""
    bottom = ("^" if layer.bottom is None else layer.bottom).replace("^", previous_top)
    default_top = bottom.partition(" ")[0] if layer.in_place else layer.name
    return layer._replace(bottom=bottom, top=default_top if layer.top is None else layer.top)


def render_layer(layer):
    lines = [f'name: "{layer.name}"', f'type: "{layer.kind}"']
    lines += [f'bottom: "{name}"' for name in layer.bottom.split()]
    lines += [f'top: "{name}"' for name in layer.top.split()]
    if layer.extra:
        lines.append(layer.extra)
    if layer.settings:
        prefix = SETTINGS_PREFIX.get(layer.kind, layer.kind.lower())
        lines.append(f"{prefix}_param {{ {layer.settings} }}")
    return "layer {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def only(phase):
    return f"include {{ phase: {phase} }}"


def hdf5(source, top="data label", batch=4, extra="", name="input"):
    settings = f'source: "../_data/{source}.txt" batch_size: {batch}'
    return Layer("HDF5Data", name, settings, "", top, extra)


def database(source, transform, batch=3, extra=""):
    backend = " backend: LMDB" if source.endswith("lmdb") else ""  # The default is LEVELDB.
    settings = f'source: "../_data/{source}" batch_size: {batch}{backend}'
    return Layer(
        "Data",
        "input",
        settings,
        "",
        "data label",
        f"transform_param {{ {transform} }} {extra}".strip(),
    )


def image_list(source, transform, settings="batch_size: 3", extra=""):
    settings = f'source: "../_data/{source}.txt" root_folder: "../_data/" {settings}'
    return Layer(
        "ImageData",
        "input",
        settings,
        "",
        "data label",
        f"transform_param {{ {transform} }} {extra}".strip(),
    )


def conv(name="conv", outputs=3, settings="kernel_size: 1", **fields):
    return Layer("Convolution", name, f"num_output: {outputs} {settings}", **fields)


def deconv(name, outputs, settings, **fields):
    return Layer("Deconvolution", name, f"num_output: {outputs} {settings}", **fields)


def dense(name="fc", outputs=4, settings="", **fields):
    return Layer("InnerProduct", name, f"num_output: {outputs} {settings}".strip(), **fields)


def pool(name, settings, **fields):
    return Layer("Pooling", name, settings, **fields)


def in_place(kind, name, settings="", **fields):
    return Layer(kind, name, settings, in_place=True, **fields)


def softmax_loss(name="loss", settings="", bottom="^ label", **fields):
    return Layer("SoftmaxWithLoss", name, settings, bottom, **fields)


def accuracy(name="accuracy", settings="", bottom="score label", **fields):
    return Layer("Accuracy", name, settings, bottom, **{"extra": only("TEST"), **fields})


def classifier(bottom=None):
    return [dense("score", 3, bottom=bottom), softmax_loss()]


def image_net(*layers, channels=3):
    """`layers` between a 1x1 convolution of 2x7x6 images and a classifier."""
    return net(hdf5("images"), conv(outputs=channels), layers, classifier())


def vector_net(*layers):
    """`layers` between an inner product with 4 outputs and a classifier."""
    return net(hdf5("vectors"), dense(), layers, classifier())


def data_net(*inputs, kernel="kernel_size: 3 stride: 2"):
    """A small convolutional classifier that reads the given data layers."""
    return net(inputs, conv("conv", 2, kernel), in_place("TanH", "tanh"), classifier())
