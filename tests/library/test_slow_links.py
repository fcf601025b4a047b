"""Real ranks on test hosts with slow links."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import Hosts
from harness.delay import DelayedHosts

pytestmark = pytest.mark.hosts

# Each rank adds noise until the log says that the engines compress, and then a few times more.
NOISE = """
import hashlib, json, logging, os, sys, time, numpy as np
from ibsync import IBSync
messages = []
logging.basicConfig(level=logging.INFO)
logging.getLogger("ibsync").addFilter(lambda record: messages.append(record.getMessage()) or True)
weights, total = np.zeros(100_000, np.float32), np.zeros(100_000)
rng = np.random.default_rng(int(os.environ["NODE"]))
with IBSync(weights, peers=["10.78.0.1:7000", "10.78.0.2:7000"], **json.loads(sys.argv[1])) as sync:
    left = 12
    while left:
        weights += (change := rng.standard_normal(weights.size, np.float32))
        total += change
        sync.step()
        left -= sys.argv[2] == "fixed" or any("bits a weight" in each for each in messages)
print("Result", json.dumps([hashlib.sha256(weights).hexdigest(), total[::999].tolist(),
                            weights[::999].tolist()]))
"""


def add_noise(hosts, steps, **keywords):
    command = [sys.executable, "-c", NOISE, json.dumps(keywords | {"peer_timeout": 60}), steps]
    ranks = [hosts.start(host, command) for host in range(2)]
    logs = [rank.finish() for rank in ranks]
    digests, totals, ends = zip(*(json.loads(r.find("Result (.*)")[0]) for r in ranks), strict=True)
    assert digests[0] == digests[1]
    return logs, [one + other for one, other in zip(*totals, strict=True)], ends[0]


def test_a_slow_link_is_compressed_by_default_and_nothing_is_lost():
    with DelayedHosts(2, 50, "5mbit") as hosts:
        logs, total, end = add_noise(hosts, "until compressed", merge="mean")
    assert all("since a link does not keep up" in log for log in logs)
    assert end == pytest.approx([each / 2 for each in total], abs=1e-3)


def test_sums_stay_in_float32_on_a_slow_link():
    with DelayedHosts(2, 50, "5mbit") as hosts:
        logs, total, end = add_noise(hosts, "fixed", merge="sum", max_staleness=2)
    assert not any("Changes now travel" in log for log in logs)
    assert end == pytest.approx(total, abs=1e-4)


# Rank 1 makes one change and gets SIGTERM. Rank 0 makes one and saves, and saves again when alone.
PREEMPTED = """
import os, shutil, signal, sys, time, numpy as np
from ibsync import IBSync
weights, node, path = np.zeros(20_000, np.float32), int(os.environ["NODE"]), sys.argv[1]
peers = ["10.78.0.1:7000", "10.78.0.2:7000"]
with IBSync(weights, peers=peers, wire="sparse", merge="sum", checkpoint=path) as sync:
    weights[node::2] += np.random.default_rng(0).standard_normal(10_000, np.float32)
    sync.step()
    if node:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)
    sync.save()
    shutil.copy(path, path + ".first")
    while sync.size > 1:
        time.sleep(0.05)
    sync.step()
"""


def test_a_checkpoint_has_what_its_writer_holds_back_and_sigterm_hands_that_over(tmp_path):
    with DelayedHosts(2, 50, "5mbit") as hosts:
        command = [sys.executable, "-c", PREEMPTED, tmp_path / "last.pt"]
        leader, preempted = (hosts.start(host, command) for host in range(2))
        preempted.finish(143)
        leader.finish()
    change = np.random.default_rng(0).standard_normal(10_000, np.float32)
    [first], [last] = (
        torch.load(tmp_path / name)["model"].values() for name in ("last.pt.first", "last.pt")
    )
    assert np.array_equal(first[::2], change) and np.array_equal(last, change.repeat(2))


# Each sample adds noise to a row of its own. The leader saves thrice while the other trains on.
COUNTED = """
import os, shutil, sys, time, numpy as np, torch
from ibsync import IBSync
weights, path, way = np.zeros((1000, 50), np.float32), sys.argv[1], sys.argv[2]
rows = np.random.default_rng(0).standard_normal(weights.shape, np.float32)
peers = ["10.78.0.1:7000", "10.78.0.2:7000"]
with IBSync(weights, peers=peers, wire="sparse", merge="sum", checkpoint=path) as sync:
    for step, index in enumerate(sync.sampler(len(rows), shuffle=False), 1):
        weights[index] += rows[index]
        sync.step()
        if sync.is_leader and step in (10, 20, 30):
            if way == "save":
                sync.save()
                shutil.copy(path, f"{path}.{step}")
            else:
                place = sync.state_dict()
                sync.flush()
                torch.save({"model": {"": torch.tensor(weights)}, "sync": place}, f"{path}.{step}")
        if sync.is_leader and step == 30:
            sync.stop()
"""


@pytest.mark.parametrize("way", ["save", "state_dict and flush"])
def test_a_checkpoint_in_mid_run_has_all_of_each_sample_that_it_counts(tmp_path, way):
    with DelayedHosts(2, 50, "5mbit", loss="5") as hosts:
        command = [sys.executable, "-c", COUNTED, tmp_path / "last.pt", way]
        for rank in [hosts.start(host, command) for host in range(2)]:
            rank.finish()
    rows = np.random.default_rng(0).standard_normal((1000, 50), np.float32)
    for step in (10, 20, 30):
        saved = torch.load(tmp_path / f"last.pt.{step}")
        [weights], [place] = saved["model"].values(), saved["sync"]["samplers"]
        done = [index for span in place["done"] for index in range(*span)]
        assert weights.numpy()[done] == pytest.approx(rows[done], abs=1e-5)
    assert len(done) > step


def test_two_sites_of_two_machines_talk_only_through_their_gateways():
    example = Path(__file__).parents[2] / "examples" / "sites.py"
    with Hosts(4) as hosts:
        gateways = [f"{hosts.address(host)}:7000" for host in (0, 2)]
        runs = []
        for host in range(4):
            site, index = divmod(host, 2)
            cut = [hosts.address(2 - 2 * site + each) for each in (0, 1) if index or each]
            hosts.drop(host, *(f"ip saddr {each} counter" for each in cut))
            env = {"MASTER_ADDR": hosts.address(2 * site), "MASTER_PORT": 29500, "WORLD_SIZE": 2}
            env |= {"RANK": index, "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": 1}
            env |= {"IBSYNC_MULTICAST": "off", "IBSYNC_PEER_TIMEOUT": 60}
            command = [sys.executable, example, f"--site={site}", *gateways]
            runs.append(hosts.start(host, command, env))
        assert all(run.finish() for run in runs)
        assert [hosts.dropped(host) for host in range(4)] == [0] * 4
    [(error, _)] = {run.find(r"error is (\S+), .* up to (\S+)\.")[0] for run in runs}
    assert float(error) < 0.01
