"""What Linux says about this machine, and about this process's share of it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def boot_id() -> str | None:
    """Return an id that all processes under one running kernel share, also across containers."""
    try:
        return (PROC / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def memory_limits_bytes() -> Iterator[int]:
    """Yield the memory limit of each control group that this process is in."""
    for (limit,) in _limits(["memory.max"], "memory", ["memory.limit_in_bytes"]):
        yield limit


def cpu_quotas() -> Iterator[float]:
    """Yield the CPU quota of each control group that this process is in, in cores."""
    for quota, period in _limits(["cpu.max"], "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        if quota > 0:
            yield quota / period


def _limits(files: list[str], v1_controller: str, v1_files: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each of this process's control groups and their parents."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            groups |= {group, *group.parents}
    for group in groups:
        for folder, names in ((CGROUPS, files), (CGROUPS / v1_controller, v1_files)):
            with contextlib.suppress(OSError, ValueError):  # "max" stands for no limit.
                texts = [(folder / group / name).read_text() for name in names]
                yield [int(word) for text in texts for word in text.split()]
