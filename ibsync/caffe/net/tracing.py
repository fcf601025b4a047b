"""Lets torch record a net's forward pass, for `jit.trace`, `export` and ONNX.

Sizes are then symbols or tensors, and the layers keep what they work out from them. None of that
may outlast the recording.
"""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ibsync.caffe.net.net import Net

Run = Callable[[list[Tensor], list[Tensor]], list[Tensor]]
"""A module's method that records a pass, from its inputs and its blobs to its outputs."""

runs: dict[int, weakref.WeakMethod[Run]] = {}
_keys = itertools.count()


def register(run: Run) -> int:
    """Return a key to `runs`, as a node of Dynamo's graph takes only tensors and constants."""
    key = next(_keys)
    runs[key] = weakref.WeakMethod(run, lambda _: runs.pop(key))
    return key


def is_tracing() -> bool:
    """Tell whether this pass is being recorded. Under `torch.compile` it is not: layers run."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.jit.is_tracing() or torch.compiler.is_compiling()  # type: ignore[attr-defined, no-untyped-call]


@contextlib.contextmanager
def traced(net: Net) -> Iterator[None]:
    """Prepare a net for a recorded pass, with no recurrent state, and restore it afterwards."""
    blobs = [blob for layer in net.layers for blob in layer.blobs]
    saved = [(each, vars(each).copy()) for each in (net.context, *net.nodes, *net.layers, *blobs)]
    net.context.tracing = True
    for layer in net.layers:
        layer.bottom_shapes, layer.state = None, {}
    try:
        with warnings.catch_warnings():
            # Each check of a shape would warn that the trace does not repeat it.
            warnings.filterwarnings("ignore", "Converting a tensor to a Python boolean")
            yield
    finally:
        for each, attributes in saved:
            vars(each).clear()
            vars(each).update(attributes)
