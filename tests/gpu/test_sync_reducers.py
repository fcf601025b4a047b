"""Sync mode's copies and its two levels, on CPU tensors, with Gloo in NCCL's place."""

import contextlib
import os
import signal
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from collectives.test_elastic import die, enter, run_job
from gpu.lazy_streams import LazyStreams

from harness import Process, jobs
from harness.processes import wait_until
from ibsync.collectives.group import Group, communicator_of
from ibsync.sync.allreduce import buckets, device_group
from ibsync.sync.allreduce.flat_reducer import FlatReducer
from ibsync.sync.allreduce.host_reducer import find_hosts
from ibsync.sync.tensors import contexts, streams

BLOBS = [(0, 50), (64, 70), (80, 201), (208, 301)]
VALUES = torch.arange(301.0)

STAGED = """
import sys
from ibsync.cli.train import main
from ibsync.sync.tensors import contexts

contexts.is_in_host_memory = lambda _: False
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def staged(monkeypatch, caplog):
    monkeypatch.setattr(contexts, "is_in_host_memory", lambda _: False)
    monkeypatch.setattr(buckets, "_MIN_BUCKET_BYTES", 64)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    caplog.set_level("INFO", "ibsync")


def test_copies_follow_their_streams_and_nobody_waits_for_those_to_the_device(monkeypatch):
    lazy = LazyStreams()
    monkeypatch.setattr(streams, "streams_of", lambda _: lazy)

    def work(group, solver):
        enter(group)
        training = lazy.current_stream(None)
        gradients, means = torch.zeros(4, 100), torch.zeros(4, 100)
        with contextlib.closing(
            FlatReducer(group.current, list(gradients), list(means))
        ) as reducer:
            for step in (1, 2):
                for index, bucket in enumerate(gradients):
                    value = 10 * step + index + 2 * solver[0]
                    training.queue(lambda bucket=bucket, value=value: bucket.fill_(value))
                    reducer.start(min(index + 1, 2))
                reducer.finish()
                assert means.max() < 10 * step
        training.run()
        return means.unique(dim=1).flatten().tolist()

    assert run_job(2, work) == [[21, 22, 23, 24]] * 2


def average(group, solver, steps, before_finish=lambda step: None):
    """Return the solvers and the means' factor in each step."""
    group._state.gpu = solver[1]
    enter(group)
    gradients, found = torch.zeros(301), []
    with contextlib.closing(buckets.FlatAverager(group, gradients, BLOBS)) as averager:
        for step in range(steps):
            gradients[:] = VALUES * 12 * (1 + step + 3 * solver[0] + solver[1])
            for start, end in BLOBS[::-1][: 1 + solver[1] * step]:
                averager.ready(start, end)
            before_finish(step)
            found.append((len(averager.finish()), float(gradients[1])))
            assert torch.equal(gradients, VALUES * gradients[1])
    return found


@pytest.mark.parametrize(("ranks", "solvers", "first"), [(1, 3, 24), (2, 2, 36)])
def test_each_solver_takes_only_its_share_to_other_ranks(
    monkeypatch, caplog, ranks, solvers, first
):
    all_reduce, sent = Group.all_reduce, []

    def counting(group, data, *words, **named):
        sent.append(len(data) if isinstance(data, torch.Tensor) else 0)
        return all_reduce(group, data, *words, **named)

    monkeypatch.setattr(Group, "all_reduce", counting)
    found = run_job(ranks, lambda *solver: average(*solver, 3), solvers)
    size = ranks * solvers
    assert found == [[(size, first + 12 * step) for step in range(3)]] * size
    assert sum(sent) == (3 * ranks * len(VALUES) if ranks > 1 else 0)
    assert f"Each rank's {solvers} solvers add their gradients by Gloo" in caplog.text


@pytest.mark.parametrize(
    ("when", "dead", "left", "mean"),
    [
        ("before the barrier", {(1, 1)}, 3, 40),
        ("in the last calls", {(1, 1)}, 3, 40),
        ("before the barrier", {(0, 1), (1, 1)}, 2, 42),
        ("before the barrier", {(1, 0), (1, 1)}, 2, 30),
    ],
)
def test_survivors_reduce_their_gradients_again(monkeypatch, when, dead, left, mean):
    spread, doomed = buckets.HostReducer._spread_share, threading.local()

    def spread_or_die(reducer, index):
        getattr(doomed, "end", lambda: None)()
        return spread(reducer, index)

    def work(group, solver):
        def end():
            die(communicator_of(group.current).abort("is killed"))

        def before_finish(step):
            if step == 1 and solver in dead:
                doomed.end = end
                if when == "before the barrier":
                    end()

        return average(group, solver, 3, before_finish)

    monkeypatch.setattr(buckets.HostReducer, "_spread_share", spread_or_die)
    assert run_job(2, work, 2) == [[(4, 36), (left, mean), (left, mean + 12)]] * left


def test_a_backend_that_fails_on_one_solver_is_given_up_by_all(monkeypatch, caplog):
    gloo, backends = device_group.dist.ProcessGroupGloo, []

    def connect(store, index, *rest):
        backends.append(weakref.ref(made := gloo(store, index, *rest)))
        if index:
            raise RuntimeError("no peer access")
        return made

    monkeypatch.setattr(device_group.dist, "ProcessGroupGloo", connect)
    assert run_job(1, lambda *solver: average(*solver, 2), 2) == [[(2, 18), (2, 30)]] * 2
    assert caplog.text.count("Gloo failed, so gradients go by the host") == 1
    # One that was left to the garbage collector would block whichever thread that ran on.
    wait_until(lambda: not any(each() for each in backends))


@pytest.mark.parametrize(
    ("gpus", "hosts"),
    [
        ([[0, 1], [2, 3]], 2),
        ([[0, 1, 2]], 1),
        ([[0], [0]], 0),
        ([[0, 0]], 0),
        ([[0, 1], [0, None]], 0),
        ([[0, 1, 2], [0]], 0),
    ],
)
def test_which_jobs_reduce_in_two_levels(gpus, hosts):
    members = [(rank, index) for rank, own in enumerate(gpus) for index in range(len(own))]
    group = SimpleNamespace(members=members, size=len(members), gpus=list(np.concatenate(gpus)))
    assert find_hosts(group) == hosts


def test_ib_train_goes_on_in_two_levels_after_a_solver_is_killed(tmp_path):
    solver = jobs.write_job(tmp_path, paced=True)
    words = solver, 3, "--mode=sync", "--precision=bf16", *jobs.settings(max_iter=10**8)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "OMP_NUM_THREADS": 1}
    job = Process([sys.executable, "-uc", STAGED, *words], tmp_path, env)
    job.wait_for(r"3 solvers add their gradients by Gloo[\s\S]*Iteration 50 \(")
    os.kill(job.family()[2], signal.SIGKILL)
    job.wait_for(r"2 solvers add their gradients by Gloo[\s\S]*accuracy = (1|0\.9[5-9])")
    job.signal(signal.SIGINT)
    assert len(jobs.digests(job.finish(130))) == 1


@pytest.mark.gpu
def test_two_gpus_add_their_gradients_by_nccl(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    output = Process(["ib-train", jobs.write_job(tmp_path), "0:1:0", "--mode=sync"]).finish()
    assert "add their gradients by NCCL" in output and jobs.accuracy(output) > 0.95


@pytest.mark.gpu
def test_nccl_connects_on_one_gpu(tmp_path):
    group = device_group.DeviceGroup(torch.device("cuda:0"), str(tmp_path / "store"), 0, 1)
    with contextlib.closing(group):
        wait_until(lambda: group.is_connected or group.error)
        assert not group.error
        group.wait(group.start_sum(values := torch.ones(5, device="cuda:0")))
    assert values.tolist() == [1] * 5
