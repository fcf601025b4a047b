"""Adapters that exist only in this process: a stand-in provider, and a made-up sysfs to match."""

import ctypes
import enum
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from harness.sysfs import Sysfs

_LIBRARY = "stand-in-verbs.so"


class Event(enum.IntEnum):
    """As in ibv_event_type."""

    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


class Adapter(ctypes.Structure):
    """An adapter's state and counts, which a test may read and write."""

    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            *("is_roce", "is_down", "is_isolated", "lid"),
            "gid_index",  # -1 if it has none.
            *("pkey_index", "inline_bytes", "holds_sends"),
            "failing_routes",  # So many of the next time out.
            *("route_delay_us", "failing_sends", "failing_receives", "receive_is_fatal"),
            "in_group",  # Whether the fabric brings it multicasts. A join sets it.
            *("route_tries", "joins", "relaxed_regions"),
            "first_touch_cores",  # On how many the last registration could run.
            "inline_sends",
            *("sl", "traffic_class"),  # Of the last unicast or connection.
            *("group_sl", "group_traffic_class", "group_rate"),  # Of the last multicast.
            *("sends", "sent_bytes", "signalled"),
            *("post_sends", "post_receives", "polls", "notifies"),  # Calls.
            *("is_timed", "own_ns"),  # The processor time spent in the stand-in's data path.
        )
    ]


def build(folder):
    source, library = Path(__file__).with_name("stand_in_verbs.c"), Path(folder, _LIBRARY)
    flags = ["-O2", "-shared", "-fPIC", "-pthread", "-fno-builtin-bcopy"]
    subprocess.run(["cc", *flags, "-o", library, source], check=True)
    return library


class Fabric:
    """Replaces verbs and sysfs for the rest of this process, which must not have loaded verbs."""

    def __init__(self, library, folder):
        assert not [name for name in sys.modules if name.endswith("._verbs")]
        self._library = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        self.adapters = []
        self.sysfs = Sysfs(Path(folder), SimpleNamespace(setattr=setattr))
        self.sysfs.interface("lo", "127.0.0.1/8")

    def add(self, kind, rate=100):
        """Add the adapter fakeN, of the kind "InfiniBand" or "RoCE"."""
        n = len(self.adapters)
        adapter = (Adapter * (n + 1)).in_dll(self._library, "adapters")[n]
        self.adapters.append(adapter)
        if kind == "RoCE":
            adapter.is_roce, adapter.gid_index = True, 3
            self.sysfs.roce(f"fake{n}", f"10.{n}.0.1/24", rate=rate)
        else:
            adapter.lid = n + 1
            ipoib = {0xFFFF: f"10.{n}.0.1/24"}
            self.sysfs.infiniband(f"fake{n}", ipoib, rate=rate, lid=adapter.lid)
        return adapter

    def raise_event(self, n, event):
        self._library.raise_event(n, int(event))

    def release_sends(self, n):
        self._library.release_sends(n)
