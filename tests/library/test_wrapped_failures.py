"""A host of several processes fails as one, and rejoins as one."""

import os
import re
import signal

import pytest
import torch
from library.wrapped import Net, start_hosts, take_step, whole, wrap
from torch.utils.data import DataLoader

from harness.processes import PATIENCE_S, wait_until
from ibsync import IBSync

SAMPLES = 10**7  # More than any test trains on.


def train(host, kind, has_trained, may_stop, is_last=False):
    """Train until told, or a host that `is_last` has three steps. Say when both have five.

    The signs are files, since a process that is killed may hold the lock of an event.
    """
    net = wrap(Net(host + is_last), kind)
    optimizer = torch.optim.AdamW(net.parameters(), 0.001)
    with IBSync(net, optimizer, rejoin_timeout=PATIENCE_S) as sync:
        loader = DataLoader(range(SAMPLES), 2, sampler=sync.sampler(SAMPLES))
        at_start = whole(optimizer.state_dict()["state"])
        for step, rows in enumerate(loader, 1):
            take_step(net, optimizer, rows)
            sync.barrier() if step == 5 and not is_last else None
            if (host, step) == (1, 6):
                has_trained.touch()
            if (is_last and step == 3) or (may_stop and may_stop.exists()):
                sync.stop()
    return whole(net), at_start, sync.rank, sync.size


def wait_for(mark, host):
    wait_until(lambda: mark.exists() or not all(each.is_alive() for each in host.children))
    assert mark.exists(), host.outcomes()


@pytest.mark.parametrize(("kind", "victim"), [("fsdp", 1), ("ddp", 0)])
def test_a_host_dies_with_any_process_and_rejoins_with_the_optimizers_state(kind, victim, tmp_path):
    has_trained = tmp_path / "trained"
    start, (survivor, dying) = start_hosts([2, 2], train, kind, has_trained, None)
    wait_for(has_trained, dying)
    dying.children[victim].kill()
    outcomes = dying.outcomes()
    assert outcomes[victim] is None and "error" in outcomes[1 - victim]
    dying.end()
    joined = start(1, kind, has_trained, None, True).results()
    results = survivor.results() + joined
    assert all(weights == results[0][0] and size == 2 for weights, _, _, size in results)
    for _, state, rank, _ in joined:
        assert rank == 2 and state == joined[0][1] and len(state) == 9
        assert all(
            each["step"] >= 5 and torch.tensor(each["exp_avg_sq"]).any() for each in state.values()
        )


def test_one_silent_process_costs_its_host_its_place_until_it_wakes(tmp_path):
    has_trained, may_stop, log = tmp_path / "trained", tmp_path / "stop", tmp_path / "log"
    # The start must also prove each link within this time, on a loaded machine too.
    variables = {"IBSYNC_PEER_TIMEOUT": 15, "TEST_LOG": log}
    hosts = start_hosts([2, 2], train, "ddp", has_trained, may_stop, **variables)[1]
    wait_for(has_trained, hosts[1])
    os.kill(hosts[1].children[1].pid, signal.SIGSTOP)
    wait_until(lambda: "is gone" in (text := log.read_text()) or "Training pauses" in text)
    os.kill(hosts[1].children[1].pid, signal.SIGCONT)
    wait_until(
        lambda: re.search(r"Training goes on, as rank \d+ of 2", log.read_text()), log.read_text
    )
    may_stop.touch()
    results = hosts[0].results() + hosts[1].results()
    assert all(weights == results[0][0] and size == 2 for weights, _, _, size in results)


def test_a_host_leaves_at_sigterm_and_the_other_goes_on(tmp_path):
    has_trained, may_stop = tmp_path / "trained", tmp_path / "stop"
    survivor, ended = start_hosts([2, 2], train, "ddp", has_trained, may_stop)[1]
    wait_for(has_trained, ended)
    for each in ended.children:
        each.terminate()
    assert any(each and each["error"] == "SystemExit: 143" for each in ended.outcomes())
    may_stop.touch()
    (one, *_), (other, _, _, size) = survivor.results()
    assert one == other and size == 1
