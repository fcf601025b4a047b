"""Opens the RDMA port for a group, and sets up reliable connections on it."""

import errno
import importlib
import resource
from typing import TYPE_CHECKING

from ibsync.channels import adapters
from ibsync.channels.settings import NetworkSettings
from ibsync.errors import ChannelError

if TYPE_CHECKING:
    from ibsync.engine._collective_verbs import RcLink

_FIX_LOCKED_MEMORY = (
    "Raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, or "
    "`docker run --ulimit memlock=-1`."
)


def largest_slot_bytes() -> int:
    """A link locks 32 slots, and the limit is for all the links of all this user's ranks."""
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit_bytes < 0:
        return 128 << 10
    return next((size for size in (128 << 10, 16 << 10) if size << 11 <= limit_bytes), 4 << 10)


class RdmaPort:
    def __init__(self, settings: NetworkSettings, host: str) -> None:
        self._port = port = adapters.choose_ports(settings, host)[0]
        gid = port.choose_gid(settings.gid_index, host)
        try:
            self._module = importlib.import_module("ibsync.engine._collective_verbs")
        except ModuleNotFoundError:
            raise ChannelError(
                "ibsync was built without the verbs headers. Install libibverbs-dev and "
                "librdmacm-dev, then install ibsync again."
            ) from None
        except ImportError as error:
            raise ChannelError(f"Verbs cannot be loaded ({error}). Install libibverbs1.") from None
        pkey_index = port.pkey_index(settings.pkey)
        try:
            self.device = self._module.Port(
                port.device, port.number, gid.index, settings.sl, pkey_index
            )
        except OSError as error:
            raise ChannelError(
                f"Cannot open {port}: {error.strerror}. Check that its provider is installed "
                "(ibverbs-providers) and that /dev/infiniband can be used."
            ) from None

    def __str__(self) -> str:
        return str(self._port)

    def open_link(self, slot_bytes: int) -> "RcLink":
        try:
            link: RcLink = self._module.RcLink(self.device, slot_bytes)
        except OSError as error:
            raise self.explain(error, self._module.RcLink.memory_bytes(slot_bytes)) from None
        return link

    def explain(self, error: OSError, needed_bytes: int) -> ChannelError:
        limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if error.errno in (errno.ENOMEM, errno.EPERM) and limit_bytes >= 0:
            return ChannelError(
                f"Each connection on {self} needs {needed_bytes} bytes of locked memory, and the "
                f"limit for all of them is {limit_bytes}. {_FIX_LOCKED_MEMORY}"
            )
        return ChannelError(f"Cannot make a connection on {self}: {error.strerror}.")
