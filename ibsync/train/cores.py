"""How many threads each solver gets."""

import contextlib
import hashlib
import math
import os
from pathlib import Path

import psutil


def machine_tag() -> bytes:
    """The same for ranks that compete for the same cores, whatever their addresses."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        boot = os.uname().nodename
    # Containers with a quota each have their share already.
    private = os.uname().nodename if _quota() < math.inf else ""
    return hashlib.sha256(f"{boot}{sorted(os.sched_getaffinity(0))}{private}".encode()).digest()[:8]


def threads_for_each(solvers: int) -> int:
    """For so many solvers on this process's cores. OMP_NUM_THREADS overrides it."""
    if (text := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(text):
        return int(text)
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or math.inf, _quota())
    return max(1, int(cores // solvers))


def _quota() -> float:
    """The cores' worth of time that the control group allows."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return quota / period
    return math.inf
