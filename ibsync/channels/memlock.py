"""How much memory this process may lock. Each process has a limit of its own for RDMA."""

import math
import re
import resource
from pathlib import Path

HOW_TO_RAISE = (
    "Raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, or "
    "`docker run --ulimit memlock=-1`."
)

CONNECTION_BYTES = 4 << 20  # What the link of a collective to one rank locks, at its full size.

_CAP_IPC_LOCK = 14
_RINGS_PART = 0.75  # The rest is for the adapter's own queues, short-lived channels, and NCCL.


def limit_bytes() -> int | None:
    """Return the locked-memory limit, or None if none binds this process."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit < 0 or _is_exempt() else limit


def fits(ring_bytes: int) -> bool:
    """Return whether rings of this size in all leave enough of the limit for other uses."""
    limit = limit_bytes()
    return limit is None or needed_for(ring_bytes) <= limit


def needed_for(ring_bytes: int) -> int:
    """Return the limit that rings of this size in all need."""
    return math.ceil(ring_bytes / _RINGS_PART)


def _is_exempt() -> bool:
    """Return whether this process has CAP_IPC_LOCK.

    Kubernetes pods get CAP_IPC_LOCK, not a higher limit. In a user namespace it is void.
    """
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    users = Path("/proc/self/uid_map")
    is_nested = users.exists() and users.read_text().split() != ["0", "0", str(2**32 - 1)]
    return bool(found and int(found[1], 16) >> _CAP_IPC_LOCK & 1) and not is_nested
