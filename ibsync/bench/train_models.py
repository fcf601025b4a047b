"""The ready-made nets, with random images in place of their data."""

from pathlib import Path

from google.protobuf import text_format

from ibsync.caffe.caffe_pb2 import LayerParameter, NetParameter

# A link to the project's, and a copy once installed.
_SOLVERS = Path(__file__).with_name("solvers")
_IMAGES = {
    "lenet": (1, 28, 28),
    "resnet20": (3, 32, 32),
    "alexnet": (3, 227, 227),
    "vgg16": (3, 224, 224),
    "resnet50": (3, 224, 224),
    "inception3": (3, 299, 299),
}


def _read(model: str) -> NetParameter:
    return text_format.Parse((_SOLVERS / model / "net.prototxt").read_text(), NetParameter())


def default_batch(model: str) -> int:
    """Return the batch size of the model's own net."""
    return _read(model).layer[0].data_param.batch_size


def default_steps(model: str, on_gpu: bool) -> int:
    """Return how many steps to time if the user does not say."""
    if on_gpu:
        return {"lenet": 2000, "resnet20": 400}.get(model, 100)
    return {"lenet": 300, "resnet20": 30}.get(model, 8)


def write_net(model: str, batch: int, folder: Path) -> Path:
    """Write the model's net with random data, and return its path."""
    net, data = _read(model), LayerParameter(name="data", type="DummyData", top=["data", "label"])
    data.dummy_data_param.shape.add(dim=[batch, *_IMAGES[model]])
    data.dummy_data_param.data_filler.add(type="uniform", min=-1, max=1)
    data.dummy_data_param.shape.add(dim=[batch])
    data.dummy_data_param.data_filler.add(type="uniform", max=9)
    rest = [layer for layer in net.layer if layer.type not in ("Data", "DummyData", "Accuracy")]
    path = folder / "net.prototxt"
    path.write_text(str(NetParameter(name=net.name, layer=[data, *rest])))
    return path


def write_solver(net: Path, iterations: int, display: int) -> Path:
    """Write a solver beside the net, and return its path."""
    path = net.with_name("solver.prototxt")
    path.write_text(
        f'net: "{net}" max_iter: {iterations} base_lr: 0.0001 lr_policy: "fixed" momentum: 0.9 '
        f"weight_decay: 0.0001 display: {display} snapshot_after_train: false"
    )
    return path
