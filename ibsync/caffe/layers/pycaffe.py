"""The part of Caffe's Python package that Python layers use, offered to them as `caffe`."""

import math
import operator
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ibsync.caffe import caffe_pb2
from ibsync.caffe.formats import blobproto

Array = NDArray[np.float32]


class Blob:
    """Values and their gradient. As in Caffe, both outlast a `reshape` that needs no more room."""

    def __init__(self, *shape: int) -> None:
        self._storage = np.zeros((2, 0), np.float32)
        self.reshape(*shape)

    def reshape(self, *shape: int) -> None:
        self.shape = tuple(map(operator.index, shape))
        if min(self.shape, default=0) < 0:
            raise ValueError(f"a blob cannot have the shape {self.shape}")
        self.count = math.prod(self.shape)
        if self.count > self._storage.shape[1]:
            self._storage = np.zeros((2, self.count), np.float32)

    @property
    def data(self) -> Array:
        return self._storage[0, : self.count].reshape(self.shape)

    @property
    def diff(self) -> Array:
        return self._storage[1, : self.count].reshape(self.shape)

    def _size(self, axis: int) -> int:
        return self.shape[axis] if axis < len(self.shape) else 1

    num = property(lambda self: self._size(0))
    channels = property(lambda self: self._size(1))
    height = property(lambda self: self._size(2))
    width = property(lambda self: self._size(3))


class BlobVec(list[Blob]):
    """A list of blobs, as pycaffe passes bottoms, tops and weights."""

    def add_blob(self, *shape: int) -> None:
        self.append(Blob(*shape))


class Layer:
    """The base class of users' Python layers."""

    type = "Python"
    param_str: str
    phase: int
    blobs: BlobVec

    def __init__(self, param: object = None) -> None:
        pass

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        """Check the settings and add blobs. Called once."""

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        """Shape the tops. Called after `setup` and before each `forward`."""

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        raise NotImplementedError("the class has no forward method")

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        raise NotImplementedError("the class has no backward method")


def blobproto_to_array(blob: caffe_pb2.BlobProto) -> Array:
    return blobproto.decode(blob, "The BlobProto")


def datum_to_array(datum: caffe_pb2.Datum) -> NDArray[Any]:
    values = (
        np.frombuffer(datum.data, np.uint8).copy() if datum.data else np.array(datum.float_data)
    )
    return values.reshape(datum.channels, datum.height, datum.width)


def install() -> None:
    """Make `import caffe` give this interface, even where the real package is installed."""
    if getattr(sys.modules.get("caffe"), "Layer", None) is Layer:
        return
    sys.modules["caffe.proto.caffe_pb2"] = caffe_pb2
    # The command line chooses the device, so these calls are accepted and change nothing.
    device_choices = dict.fromkeys(("set_mode_cpu", "set_mode_gpu", "set_device"), lambda *_: None)
    _module(
        "caffe",
        Layer=Layer,
        TRAIN=caffe_pb2.TRAIN,
        TEST=caffe_pb2.TEST,
        io=_module(
            "caffe.io", blobproto_to_array=blobproto_to_array, datum_to_array=datum_to_array
        ),
        proto=_module("caffe.proto", caffe_pb2=caffe_pb2),
        **device_choices,
    )


def _module(name: str, **contents: object) -> ModuleType:
    def refuse(attribute: str) -> NoReturn:
        raise AttributeError(
            f"ibsync's stand-in for {name} has no {attribute}, only {', '.join(contents)}"
        )

    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __path__=[], __getattr__=refuse)
    return module
