import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import HostResult, efa, jobs, run_on_vms

HOSTS = 3


@pytest.fixture(scope="session")
def scenario(tmp_path_factory):
    folder, out = tmp_path_factory.mktemp("job"), tmp_path_factory.mktemp("out")
    jobs.write_job(folder)
    efa.build(folder)
    # So that the hosts find the bytecode, which they would be slow to make.
    subprocess.run([sys.executable, "-c", "import ibsync.train.rank, ibsync.cli.train"], check=True)
    only = os.environ.get("IBSYNC_TEST_SCENARIOS", "").split()
    command = [sys.executable, Path(__file__).with_name("guest.py"), *only]
    for host in run_on_vms(HOSTS, command, cwd=folder, out=out, timeout_s=2900):
        assert host.status == 0, host.output
        print(host.output)

    def read(name, statuses=(0,) * HOSTS):
        files = [(out / f"{name}.{n}.status", out / f"{name}.{n}.log") for n in range(HOSTS)]
        results = [HostResult(int(status.read_text()), log.read_text()) for status, log in files]
        assert tuple(each.status for each in results) == statuses, results
        return [each.output for each in results]

    return read
