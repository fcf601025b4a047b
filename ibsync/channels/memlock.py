"""How much memory this process may lock. Every RDMA queue counts against it."""

import re
import resource
from pathlib import Path

HOW_TO_RAISE = (
    "Raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, or "
    "`docker run --ulimit memlock=-1`."
)

_CAP_IPC_LOCK = 14


def limit_bytes() -> int | None:
    """Return the locked-memory limit, or None if none binds this process."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit < 0 or _is_exempt() else limit


def _is_exempt() -> bool:
    """Return whether this process has CAP_IPC_LOCK.

    Kubernetes pods get CAP_IPC_LOCK, not a higher limit. In a user namespace it is void.
    """
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    users = Path("/proc/self/uid_map")
    is_nested = users.exists() and users.read_text().split() != ["0", "0", str(2**32 - 1)]
    return bool(found and int(found[1], 16) >> _CAP_IPC_LOCK & 1) and not is_nested
