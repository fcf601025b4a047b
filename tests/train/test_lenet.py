"""The stock LeNet solver on Fashion-MNIST, from the README's commands."""

import signal
from pathlib import Path

import pytest

from harness import Hosts, Process, jobs

pytestmark = pytest.mark.timeout(900)

LENET = ["solvers/lenet/solver.prototxt", 1, "--set=random_seed=1", "--set=test_interval=3200"]
ONE_THREAD = {"OMP_NUM_THREADS": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lenet")
    (folder / "solvers").symlink_to(Path(__file__).parents[2] / "solvers")
    Process(["ibsync", "data", "fashion-mnist"], cwd=folder).finish()
    return folder


def start(hosts, folder):
    ranks = []
    for host in range(hosts.count):
        first = hosts.address(0) if host else hosts.count - 1
        command = ["ib-train", first, 7000, *LENET]
        ranks.append(hosts.start(host, command, env=ONE_THREAD, cwd=folder))
    return ranks


def check(ranks, folder):
    for rank in ranks:
        rank.popen.wait()
    logs = [rank.finish() for rank in ranks]
    digests = jobs.digests(*logs)
    assert len(digests) == len(ranks) and len(set(digests)) == 1
    assert jobs.accuracy(*logs) >= 0.875
    (folder / "snapshots/lenet_iter_3200.solverstate").unlink()


@pytest.mark.hosts
def test_two_hosts(folder):
    with Hosts(2, timeout_s=900) as hosts:
        check(start(hosts, folder), folder)


@pytest.mark.hosts
def test_three_hosts_at_10_percent_loss_outlive_rank_0(folder):
    with Hosts(3, loss=10, timeout_s=900) as hosts:
        leader, *others = start(hosts, folder)
        leader.wait_for(r"Iteration 500 \(")
        leader.signal(signal.SIGKILL)
        check(others, folder)
