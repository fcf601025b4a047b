"""Rewrites nets in Caffe's older syntaxes, from text or from weights, in the current one."""

import logging
from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from ibsync.caffe.caffe_pb2 import LayerParameter, NetParameter, V1LayerParameter
from ibsync.errors import InputError
from ibsync.text import printable

log = logging.getLogger("ibsync")

# The type names that are not simply the old name in camel case.
_IRREGULAR_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "NONE": "",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_V0_TYPES = {
    "conv": "CONVOLUTION",
    "images": "IMAGE_DATA",
    "innerproduct": "INNER_PRODUCT",
    "pool": "POOLING",
}
# For each V0 type, the block that takes its settings.
_V0_BLOCKS = {
    "concat": "concat_param",
    "conv": "convolution_param",
    "data": "data_param",
    "dropout": "dropout_param",
    "hdf5_data": "hdf5_data_param",
    "images": "image_data_param",
    "infogain_loss": "infogain_loss_param",
    "innerproduct": "inner_product_param",
    "lrn": "lrn_param",
    "pool": "pooling_param",
    "window_data": "window_data_param",
}
_V0_FIELDS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")


def upgrade_layers(net: NetParameter, where: Callable[[int], str]) -> list[int]:
    """Move `net.layers` into `net.layer`. Return each layer's index as it was in the file."""
    origins = list(range(len(net.layer)))
    paddings: dict[str, V1LayerParameter] = {}
    for index, old in enumerate(net.layers):
        if old.layer.type == "padding":
            paddings.update(dict.fromkeys(old.top, old))
            continue
        if old.HasField("layer"):
            _absorb_padding(old, paddings, where(index))
            _upgrade_v0(old, where(index))
        _upgrade_v1(old, net.layer.add())
        _move_transform(net.layer[-1])
        origins.append(index)
    del net.layers[:]
    return origins


def _absorb_padding(old: V1LayerParameter, paddings: dict[str, V1LayerParameter], at: str) -> None:
    for index, name in enumerate(old.bottom):
        if padding := paddings.get(name):
            if old.layer.type not in ("conv", "pool") or len(padding.bottom) != 1:
                raise InputError(
                    f'{at}: layer "{old.layer.name}" follows a padding layer, which must have '
                    "one bottom and be followed by conv or pool."
                )
            old.layer.pad = padding.layer.pad
            old.bottom[index] = padding.bottom[0]
    for name in old.top:
        paddings.pop(name, None)


def _upgrade_v0(old: V1LayerParameter, at: str) -> None:
    kind = old.layer.type
    type_name = _V0_TYPES.get(kind, kind.upper())
    if type_name not in V1LayerParameter.LayerType.keys():  # noqa: SIM118 (not a dict)
        raise InputError(f'{at}: layer "{old.layer.name}" has the unknown V0 type "{kind}".')
    old.type = V1LayerParameter.LayerType.Value(type_name)
    block = getattr(old, _V0_BLOCKS[kind]) if kind in _V0_BLOCKS else None
    for field, value in old.layer.ListFields():
        name = _V0_FIELDS.get(field.name, field.name.removeprefix("det_"))
        if name in ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param"):
            _put(old, name, value)
        elif name in _TRANSFORM_FIELDS:
            _put(old.transform_param, name, value)
        elif block is not None and name in block.DESCRIPTOR.fields_by_name:
            _put(block, name, value)
        elif name != "type":
            message = '%s: layer "%s" sets %s, which has no effect on type "%s", as in Caffe'
            log.warning(message, printable(at), printable(old.layer.name), field.name, kind)
    old.ClearField("layer")


def _upgrade_v1(old: V1LayerParameter, new: LayerParameter) -> None:
    per_blob = {
        "param": "name",
        "blob_share_mode": "share_mode",
        "blobs_lr": "lr_mult",
        "weight_decay": "decay_mult",
    }
    for field, value in old.ListFields():
        if field.name == "type":
            name = V1LayerParameter.LayerType.Name(value)
            new.type = _IRREGULAR_TYPES.get(name, name.title().replace("_", ""))
        elif field.name in per_blob:
            for index, each in enumerate(value):
                spec = new.param[index] if index < len(new.param) else new.param.add()
                setattr(spec, per_blob[field.name], each)
        else:
            _put(new, field.name, value)


def _move_transform(layer: LayerParameter) -> None:
    """Data layers once held the settings that are now in `transform_param`."""
    for block in (layer.data_param, layer.image_data_param, layer.window_data_param):
        for field, value in block.ListFields():
            if field.name in _TRANSFORM_FIELDS:
                _put(layer.transform_param, field.name, value)
                block.ClearField(field.name)  # type: ignore[arg-type]


def _put(message: Message, name: str, value: Any) -> None:
    current = getattr(message, name)
    if isinstance(current, Message):
        current.CopyFrom(value)
    elif hasattr(current, "extend"):
        current.extend([value] if isinstance(value, int) else value)
    else:
        setattr(message, name, value)
