"""The manual's checkpoint recipe, run as it is printed."""

import re
import sys
from pathlib import Path

import pytest
import torch
from library.problems import loss_of, make_net

from harness import Hosts

pytestmark = pytest.mark.hosts

TESTS = Path(__file__).parents[1]
PREAMBLE = """
import functools, os, sys, time, torch, ibsync
from ibsync import ClusterError
from library.problems import loss_of, make_net

node = int(os.environ["NODE"])
place = {"server": "10.78.0.1"} if node else {"clients": 1}
IBSync = functools.partial(ibsync.IBSync, port=7000, peer_timeout=3, **place)
model, data, epochs = make_net(node), 32, 10**6
optimizer = torch.optim.SGD(model.parameters(), 0.05)

def train_one_epoch(sampler):
    for batch in sampler:
        optimizer.zero_grad()
        loss_of(model, slice(16 * batch, 16 * batch + 16)).backward()
        optimizer.step()
        time.sleep(0.005)
    print("Epoch", sampler.epoch, "among", sync.size, flush=True)
"""


def test_a_rank_that_is_cut_off_saves_its_work_beside_the_leaders(tmp_path):
    manual = (TESTS.parent / "docs/library.md").read_text()
    [recipe] = re.findall(r"## Checkpoints\n+```python\n(.*?)```", manual, re.DOTALL)
    command, env = [sys.executable, "-c", PREAMBLE + recipe], {"PYTHONPATH": TESTS}
    with Hosts(2) as hosts:
        leader, other = (hosts.start(host, command, env, cwd=tmp_path) for host in range(2))
        other.wait_for("Epoch 8 among 2")
        for host in range(2):
            hosts.drop(host, f"ip saddr {hosts.address(1 - host)}")
        assert "ClusterError" in other.finish(status=1, traceback="During handling")
        leader.wait_for("among 1", 2)
    cut_off, last = (torch.load(tmp_path / name) for name in ("cut-off-1.pt", "last.pt"))
    for saved in (cut_off, last):
        (net := make_net()).load_state_dict(saved["model"])
        assert loss_of(net) < 0.15 < loss_of(make_net()) and saved["sync"]["steps"] > 7 * 16
