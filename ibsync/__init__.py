"""Data-parallel SGD in which nobody waits.

The names listed in `__all__` are the library's whole public interface; the subpackages are
private, but for the schedule language in `collectives.language` and `collectives.topologies`. Each
name is imported when first used, so that the commands start quickly.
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
    from ibsync.caffe.net.module import load_caffe
    from ibsync.channels.raw import RawChannel
    from ibsync.collectives.backend import register_backend
    from ibsync.collectives.group import Group
    from ibsync.collectives.schedule import Schedule
    from ibsync.library.data.sampler import Sampler
    from ibsync.library.host.group import host_group
    from ibsync.library.interface import IBSync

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
    "RawChannel",
    "Sampler",
    "Schedule",
    "host_group",
    "load_caffe",
    "register_backend",
]

_LAZY = {
    "load_caffe": "ibsync.caffe.net.module",
    "Group": "ibsync.collectives.group",
    "Schedule": "ibsync.collectives.schedule",
    "register_backend": "ibsync.collectives.backend",
    "host_group": "ibsync.library.host.group",
    "IBSync": "ibsync.library.interface",
    "RawChannel": "ibsync.channels.raw",
    "Sampler": "ibsync.library.data.sampler",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'ibsync' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
