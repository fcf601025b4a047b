"""Refuses, before training, a solver whose data, snapshots or tests would go wrong later."""

from ibsync import extras
from ibsync.caffe.caffe_pb2 import SolverParameter
from ibsync.caffe.formats import blobproto, files
from ibsync.caffe.formats.config import SolverConfig
from ibsync.caffe.layers.base import Layer
from ibsync.caffe.layers.database import holds_encoded_images
from ibsync.caffe.net.net import Net
from ibsync.caffe.solver.update import history_rows
from ibsync.errors import InputError


def require_extras(config: SolverConfig) -> None:
    """Refuse nets that decode images, if OpenCV is absent.

    The test nets count on every rank, as any rank may come to run them.
    """
    if extras.is_installed("images"):
        return
    for net in (config.train_net, *config.test_nets):
        for layer in net.layers:
            kind, source = layer.param.type, layer.param.data_param.source
            path = files.search(source, net.path.parent) if kind == "Data" else None
            if kind in ("ImageData", "WindowData") or (path and holds_encoded_images(path)):
                extras.require("images", f"{layer.label} decodes images, and so")


def require_saveable(config: SolverConfig, net: Net) -> None:
    """Refuse a train net, with its shapes inferred, that a snapshot could not hold."""
    param = config.param
    is_saved = param.snapshot or param.snapshot_after_train
    if is_saved or config.test_nets:
        _require_own_names(net)
    if is_saved and param.snapshot_format == SolverParameter.HDF5:
        _require_hdf5_names(net)
    elif is_saved:
        copies = max(history_rows(param.type), 1 + param.snapshot_diff)
        size = sum(blob.size for blob in net.parameters.blobs)
        if 4 * copies * size > blobproto.MAX_MESSAGE_BYTES:
            raise InputError(
                f"{config.path}: a snapshot of this net would pass the 2 GiB that the binary "
                "format can hold. Set snapshot_format: HDF5."
            )


def _require_own_names(net: Net) -> None:
    owner = net.parameters.owner
    named: dict[str, Layer] = {}
    for layer in net.layers:
        if layer.blobs:
            first = named.setdefault(layer.name, layer)
            if [owner[blob] for blob in first.blobs] != [owner[blob] for blob in layer.blobs]:
                raise layer.error(
                    f"has the same name as the layer at {first.spec.where}, but other weights. "
                    "Snapshots and test nets find weights by name, so rename one."
                )


def _require_hdf5_names(net: Net) -> None:
    for layer in net.layers:
        if layer.blobs and layer.name and not {"", "."}.isdisjoint(layer.name.split("/")):
            raise layer.error(
                "has a name that HDF5 cannot keep, as it reads names as paths. Rename the layer, "
                "or set snapshot_format: BINARYPROTO."
            )
