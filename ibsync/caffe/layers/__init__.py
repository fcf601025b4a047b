"""The layer types. It imports `formats`, `ops` and `readers`.

Every module here is imported on first use, so a new one needs no listing.
"""

import functools
import importlib
import pkgutil

from ibsync.caffe.formats import forks
from ibsync.caffe.formats.netspec import LayerSpec
from ibsync.caffe.layers.base import REGISTRY, Context, Layer
from ibsync.errors import InputError


@functools.cache
def layer_types() -> dict[str, type[Layer]]:
    """Return the class of each type name."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return REGISTRY


def create_layer(spec: LayerSpec, context: Context) -> Layer:
    """Make a layer and check its settings, without reading any data."""
    types = layer_types()
    if spec.param.type not in types:
        raise InputError(f"{spec.label} {forks.explain_layer(spec.param.type, sorted(types))}")
    layer = types[spec.param.type](spec, context)
    layer.configure()
    layer.check_connections()
    return layer
