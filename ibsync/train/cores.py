"""Shares a machine's cores among the solvers that run on it."""

import hashlib
import math
import os

from ibsync.machine import boot_id, cpu_quotas, usable_cores


def machine_tag() -> bytes:
    """Return a tag that is equal for ranks that compete for the same cores."""
    boot = boot_id() or os.uname().nodename
    # Containers with a quota each have their share already.
    private = os.uname().nodename if _quota() < math.inf else ""
    return hashlib.sha256(f"{boot}{sorted(os.sched_getaffinity(0))}{private}".encode()).digest()[:8]


def threads_for_each(solvers: int) -> int:
    """Return each solver's threads, for so many on these cores. OMP_NUM_THREADS overrides it."""
    if (text := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(text):
        return int(text)
    return max(1, int(usable_cores() // solvers))


def _quota() -> float:
    """The cores' worth of time that the control groups allow."""
    return min(cpu_quotas(), default=math.inf)
