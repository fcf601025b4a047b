"""The manual's main recipe, run as it is printed, on hosts that are killed and cut off."""

import re
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from library.problems import loss_of, make_net

from harness import Hosts

pytestmark = pytest.mark.hosts

ROOT = Path(__file__).parents[2]
SAMPLES, EPOCHS = 2560, 12
# A loop waits at its first batch of an epoch while there is a file for that epoch, and takes
# its time while a rank is on its way back.
PREAMBLE = f"""
import hashlib, logging, os, time, torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset
from library.problems import INPUTS, TARGETS, loss_of, make_net

logging.basicConfig(level=logging.INFO, format="%(message)s")
numbers = torch.arange({SAMPLES})
data, epochs = TensorDataset(INPUTS[numbers % 512], numbers), {EPOCHS}
model = make_net(int(os.environ["NODE"]))
optimizer = torch.optim.SGD(model.parameters(), 0.05)

def loss(outputs, numbers):
    time.sleep(1 if os.path.exists("../slow") else 0.01)
    while os.path.exists(f"../hold-{{epoch}}"):
        print("Held in epoch", epoch, flush=True)
        time.sleep(0.1)
    print("Batch of", *numbers.tolist(), ".", flush=True)
    return (outputs - TARGETS[numbers % 512]).square().mean()
"""
ENDING = """
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print("Digest", hashlib.sha256(weights).hexdigest(), "loss", loss_of(model).item())
"""


def recipe():
    manual = (ROOT / "docs/library.md").read_text()
    printed = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    return re.sub(r"node(\d)", lambda found: Hosts.address(int(found[1])), printed)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_kills_an_outage_and_a_restart_of_all_lose_no_sample(tmp_path, mode):
    processes = []

    def start(host):
        (disk := tmp_path / f"disk{host}").mkdir(exist_ok=True)
        env = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "IBSYNC_MODE": mode}
        env |= {"IBSYNC_PEER_TIMEOUT": 4, "XDG_STATE_HOME": disk}
        command = [sys.executable, "-c", PREAMBLE + recipe() + ENDING]
        processes.append(hosts.start(host, command, env, cwd=disk))
        return processes[-1]

    for name in ("hold-1", "hold-3", "hold-6", "hold-9"):
        (tmp_path / name).touch()
    with Hosts(3) as hosts:
        ranks = [start(host) for host in range(3)]
        [each.wait_for("Held in epoch 1") for each in ranks]
        ranks[0].signal(signal.SIGKILL)
        (tmp_path / "hold-1").unlink()
        ranks[0] = start(0)
        ranks[1].wait_for("Rank 3 on .* has joined")
        (tmp_path / "hold-3").rename(tmp_path / "slow")
        ranks[0].wait_for("Batch of")
        (tmp_path / "slow").unlink()

        [each.wait_for("Held in epoch 6") for each in ranks]
        for host in range(3):
            hosts.drop(host, "iifname eth0")
        (tmp_path / "hold-6").rename(tmp_path / "slow")
        [each.wait_for(r"Saved .*last\.cut-off-\d\.pt") for each in ranks]
        for host in range(3):
            [path] = (tmp_path / f"disk{host}").glob("last.cut-off-*.pt")
            saved = torch.load(path)
            (net := make_net()).load_state_dict(saved["model"])
            assert loss_of(net) < 0.15 < loss_of(make_net())
            assert saved["sync"]["steps"] >= 6 * SAMPLES // (3 * 64)  # Three batches at most.
        for host in range(3):
            hosts.mend(host)
        [each.wait_for("Training goes on") for each in ranks]
        (tmp_path / "slow").unlink()

        [each.wait_for("Held in epoch 9") for each in ranks]
        for each in ranks:
            each.signal(signal.SIGKILL)
        (tmp_path / "hold-9").unlink()
        outputs = [each.finish() for each in [start(host) for host in range(3)]]

    [(_, loss)] = {re.search(r"Digest (\w+) loss (\S+)", each).groups() for each in outputs}
    assert float(loss) < 0.05
    batches = (found for each in processes for found in each.find(r"Batch of (.*) \."))
    counts = Counter(number for batch in batches for number in batch.split())
    assert len(counts) == SAMPLES and min(counts.values()) == EPOCHS
    assert counts.total() <= (EPOCHS + 1) * SAMPLES
    places = [torch.load(each)["sync"]["samplers"][0] for each in tmp_path.glob("*/last.pt")]
    assert [[0, EPOCHS * SAMPLES]] in [each["done"] for each in places]
