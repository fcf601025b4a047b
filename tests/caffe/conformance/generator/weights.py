"""Make initial weights, and read the weights that Caffe saved."""

import zlib

import numpy as np
from caffe.proto import caffe_pb2

BATCH_NORM_RANGES = [(-0.5, 0.5), (1.5, 3.5), (2.0, 3.0)]  # Mean sum, variance sum, divisor.


def read_model(path):
    model = caffe_pb2.NetParameter()
    model.ParseFromString(path.read_bytes())
    return model


def arrays_of(model):
    """Return {layer name: [float32 array]} for the layers that have blobs."""
    return {
        layer.name: [
            np.array(blob.data, np.float32).reshape(tuple(blob.shape.dim)) for blob in layer.blobs
        ]
        for layer in model.layer
        if layer.blobs
    }


def value_range(layer, index):
    """An interval of initial values that keeps activations near unit size."""
    shape = list(layer.blobs[index].shape.dim)
    if layer.type == "BatchNorm":
        return BATCH_NORM_RANGES[index]
    if layer.type == "PReLU":
        return 0.1, 0.5
    if layer.type == "Scale" and index == 0:
        return 0.5, 1.5
    if len(shape) < 2:
        return -0.3, 0.3
    limit = min(1.0, np.sqrt(3 / np.prod(shape[1:])))
    return -limit, limit


def random_model(template, case):
    """A model with the blob shapes of `template` and values seeded by the case's name."""
    rng = np.random.RandomState(zlib.crc32(case.name.encode()))
    model = caffe_pb2.NetParameter()
    shared = {}
    for source in (layer for layer in template.layer if layer.blobs):
        layer = model.layer.add(name=source.name, type=source.type)
        for index, blob in enumerate(source.blobs):
            values = rng.uniform(*value_range(source, index), size=len(blob.data))
            if source.name in case.zeroed:
                values[:] = 0
            if index < len(source.param) and source.param[index].name:
                values = shared.setdefault(source.param[index].name, values)
            layer.blobs.add(shape=blob.shape, data=values.tolist())
    return model


def as_v1(model):
    """The same weights as V1 `layers` with num/channels/height/width shapes."""
    types = {"Convolution": "CONVOLUTION", "InnerProduct": "INNER_PRODUCT"}
    old = caffe_pb2.NetParameter()
    for source in model.layer:
        layer = old.layers.add(name=source.name, type=types[source.type])
        for blob in source.blobs:
            num, channels, height, width = ([1] * 4 + list(blob.shape.dim))[-4:]
            layer.blobs.add(num=num, channels=channels, height=height, width=width, data=blob.data)
    return old
