"""How much memory this process may lock. Each process has a limit of its own for RDMA."""

import math
import re
import resource
from pathlib import Path

HOW_TO_RAISE = (
    "Raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, or "
    "`docker run --ulimit memlock=-1`."
)

FULL_SLOT_BYTES, SMALLEST_SLOT_BYTES = 128 << 10, 4 << 10  # Of a collective's link to one rank.

_LINK_SLOTS = 32
# A process may be in several groups, and in a large group it links to only some of the ranks.
_FEWEST_LINKS, _MOST_LINKS = 8, 64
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


def link_slot_bytes(limit: int | None, ranks: int) -> int:
    """Return the largest slots with which a process's links in a group fit this limit."""
    slots, size = _LINK_SLOTS * min(max(ranks - 1, _FEWEST_LINKS), _MOST_LINKS), FULL_SLOT_BYTES
    while limit is not None and size > SMALLEST_SLOT_BYTES and needed_for(slots * size) > limit:
        size //= 2
    return size


def most_ranks_at_full_size(limit: int) -> float:
    """Return the size of the largest group whose links this limit does not cut down."""
    links = int(limit * _RINGS_PART) // (_LINK_SLOTS * FULL_SLOT_BYTES)
    return math.inf if links >= _MOST_LINKS else 1 + links * (links >= _FEWEST_LINKS)


def _is_exempt() -> bool:
    """Return whether this process has CAP_IPC_LOCK.

    Kubernetes pods get CAP_IPC_LOCK, not a higher limit. In a user namespace it is void.
    """
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    users = Path("/proc/self/uid_map")
    is_nested = users.exists() and users.read_text().split() != ["0", "0", str(2**32 - 1)]
    return bool(found and int(found[1], 16) >> _CAP_IPC_LOCK & 1) and not is_nested
