"""Limits that control groups set, on a made-up file system."""

import pytest

from ibsync import machine

VERSION_2 = {
    "self/cgroup": "0::/jobs/7\n",
    "cpu.max": "max 100000\n",
    "jobs/cpu.max": "800000 100000\n",
    "jobs/memory.max": "4096\n",
    "jobs/7/cpu.max": "150000 100000\n",
    "jobs/7/memory.max": "max\n",
    "other/cpu.max": "1000 100000\n",
}
VERSION_1 = {
    "self/cgroup": "3:memory:/jobs\n2:cpu,cpuacct:/jobs/7\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/jobs/7/cpu.cfs_quota_us": "150000\n",
    "cpu/jobs/7/cpu.cfs_period_us": "100000\n",
    "memory/jobs/memory.limit_in_bytes": "4096\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_the_limits_are_those_of_this_processs_groups(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    assert min(machine.cpu_quotas()) == 1.5
    assert list(machine.memory_limits_bytes()) == [4096]
