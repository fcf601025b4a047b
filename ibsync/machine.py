"""What Linux says about this machine, and about this process's share of it."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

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


def usable_cores(among: int = 1) -> float:
    """Return how many physical cores' worth of time this process may have, as one `among` many."""
    physical = psutil.cpu_count(logical=False) or math.inf
    return min(len(os.sched_getaffinity(0)), *(each / among for each in (physical, *cpu_quotas())))


def own_cores_among(listed: str) -> set[int]:
    """Return this thread's cores among those of a list in sysfs, such as `0-2,8`."""
    spans = [span.split("-") for span in listed.strip().split(",") if span]
    cores = {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
    return cores & os.sched_getaffinity(0)


@contextlib.contextmanager
def running_on(cores: set[int]) -> Iterator[None]:
    """Keep this thread on these cores, if there are any, while the block lasts.

    Threads that it starts stay on them, and pages that it first touches lie on their NUMA node.
    """
    before = os.sched_getaffinity(0)
    moves = bool(cores & before) and not before <= cores
    if moves:
        os.sched_setaffinity(0, cores & before)
    try:
        yield
    finally:
        if moves:
            os.sched_setaffinity(0, before)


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
