"""Data-parallel SGD in which nobody waits.

The names listed in `__all__` are the library's whole public interface; the subpackages are
private. Each name is imported when first used, so that the commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING

from ibsync.errors import (
    ChannelError,
    ClosedError,
    ClusterError,
    DivergedError,
    IBSyncError,
    InputError,
)

if TYPE_CHECKING:
    from ibsync.caffe.module import load_caffe
    from ibsync.collectives.group import Group
    from ibsync.sync.library import IBSync
    from ibsync.sync.sampler import Sampler

__version__ = "0.1.0"
__all__ = [
    "ChannelError",
    "ClosedError",
    "ClusterError",
    "DivergedError",
    "Group",
    "IBSync",
    "IBSyncError",
    "InputError",
    "Sampler",
    "load_caffe",
]

_LAZY = {
    "load_caffe": "ibsync.caffe.module",
    "Group": "ibsync.collectives.group",
    "IBSync": "ibsync.sync.library",
    "Sampler": "ibsync.sync.sampler",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'ibsync' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
