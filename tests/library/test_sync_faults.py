"""Sync mode's processes are killed, frozen and cut off, and still compute what one process does."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch
from library.sync_trainer import replay

from harness import free_port
from harness.hosts import Hosts
from harness.processes import Process


class Job:
    """Trainers by name. The first three form the job, and later ones have other first weights."""

    def __init__(self, folder, hosts=None, **options):
        self.ranks, self._folder, self._hosts, self._options = {}, folder, hosts, options
        self._peers = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        if hosts:
            self._peers = [f"{hosts.address(host)}:7000" for host in range(3)]
        for name in range(3):
            self.start(name, name)
        self.await_step_of(0, 1, 2)

    def start(self, name, place):
        options = {"peers": self._peers, "seed": 0 if name < 3 else name, "transport": "udp"}
        if not self._hosts:
            options["port"] = int(self._peers[place].split(":")[1])
        script = Path(__file__).with_name("sync_trainer.py")
        command = [sys.executable, script, name, self._folder, json.dumps(options | self._options)]
        env = {"OMP_NUM_THREADS": 1}
        self.ranks[name] = (
            self._hosts.start(place, command, env) if self._hosts else Process(command, env=env)
        )

    def await_step_of(self, *names, count=1):
        for name in names:
            self.ranks[name].wait_for(f"with {' '.join(map(str, names))} now", count)

    def finish(self, *names):
        (self._folder / "end").touch()
        for name in names:
            self.ranks[name].finish()
        first, *others = (torch.load(self._folder / f"{name}.pt") for name in names)
        weights, history, steps = first
        assert len(history) == steps
        torch.testing.assert_close(weights, replay(history), rtol=1e-8, atol=1e-8)
        for each in others:
            torch.testing.assert_close(each[0], weights, rtol=0, atol=0)


def test_every_first_rank_is_killed_in_turn_and_started_again(tmp_path):
    job, alive = Job(tmp_path, peer_timeout=60), [0, 1, 2]
    for name, number in ((0, signal.SIGKILL), (2, signal.SIGTERM), (1, signal.SIGKILL)):
        job.ranks[name].signal(number)
        alive.remove(name)
        job.await_step_of(*alive)
        if number == signal.SIGTERM:
            job.ranks[name].finish(143)
        job.start(max(job.ranks) + 1, name)
        alive.append(max(job.ranks))
        job.await_step_of(*alive)
    job.finish(*alive)


def test_a_frozen_rank_is_given_up_and_one_that_holds_the_gil_is_not(tmp_path):
    job = Job(tmp_path, peer_timeout=2)
    job.ranks[1].signal(signal.SIGUSR1)
    job.ranks[1].wait_for("holding")
    job.ranks[2].signal(signal.SIGSTOP)
    job.await_step_of(0, 1)
    job.ranks[2].signal(signal.SIGCONT)
    job.await_step_of(0, 1, 2, count=2)
    job.finish(0, 1, 2)
    assert not job.ranks[1].find("Training pauses")


@pytest.mark.hosts
def test_the_leader_is_cut_off_and_then_all_are(tmp_path):
    with Hosts(3) as hosts:
        job = Job(tmp_path, hosts, peer_timeout=2)
        hosts.drop(0, "iif eth0")
        job.await_step_of(1, 2)
        job.ranks[0].wait_for("Training pauses")
        hosts.mend(0)
        job.await_step_of(0, 1, 2, count=2)
        pauses = {each: len(each.find("Training pauses")) for each in job.ranks.values()}
        for host in range(3):
            hosts.drop(host, "iif eth0")
        for each, count in pauses.items():
            each.wait_for("Training pauses", count + 1)
        for host in range(3):
            hosts.mend(host)
        job.await_step_of(0, 1, 2, count=3)
        job.finish(0, 1, 2)
