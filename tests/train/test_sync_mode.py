"""`--mode sync`: N solvers are one solver with N times the batch."""

import os
import re
import signal

import numpy as np
import pytest
from train import counting

from harness import Hosts, Process, free_port, jobs
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.solver.solver import Solver

SYNC = ("--mode", "sync")
TYPES = [
    {"type": "SGD", "clip_gradients": 0.5, "weight_decay": 0.01, "iter_size": 2},
    {"type": "Nesterov"},
    {"type": "AdaGrad", "momentum": 0, "delta": 1e-4},
    {"type": "RMSProp", "momentum": 0, "base_lr": 0.002, "delta": 1e-4},
    {"type": "AdaDelta", "base_lr": 1, "delta": 1e-6},
    {"type": "Adam", "base_lr": 0.003, "delta": 1e-4},
]


def weights(solver_file, caffemodel=None, steps=0, **fields):
    overrides = [f"{name}={value}" for name, value in fields.items()]
    solver = Solver(load_solver(solver_file, overrides=overrides), seed=7)
    solver.load_weights([caffemodel] if caffemodel else [])
    for iteration in range(steps):
        solver.step(iteration)
    solver.close()
    return solver.weights.numpy()


@pytest.mark.parametrize("fields", TYPES, ids=lambda fields: fields["type"])
def test_four_solvers_are_one_with_four_times_the_batch(train, solver, tmp_path, fields):
    output = train(solver, 2, "--local", 2, *SYNC, max_iter=20, **fields).finish()
    large = jobs.write_job(tmp_path / "large", batch=4 * jobs.BATCH)
    expected = weights(large, steps=20, **fields)
    moved = abs(expected - weights(large)).max()
    found = weights(large, tmp_path / "out/tiny_iter_20.caffemodel")
    assert moved > 0.01
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * moved)
    assert f"on a batch of {32 * fields.get('iter_size', 1)}" in output


def test_a_stopped_run_resumes_to_the_bits_of_an_unbroken_one(ranks, train, tmp_path):
    norm = 'layer { name: "norm" type: "BatchNorm" bottom: "hidden" top: "hidden" }'
    solver = jobs.write_job(tmp_path, paced=True, middle=norm)
    server, client = ranks(2, solver, *SYNC, max_iter=10**8, test_interval=40)
    server.wait_for(r"Iteration 50 \(")
    for rank in (client, server):
        rank.signal(signal.SIGTERM)
    assert len(set(jobs.digests(server.finish(143), client.finish(143)))) == 1
    fields = {"max_iter": int(server.find(r"_iter_(\d+)")[0]) + 30, "env": {"TRAIN_PAUSE": 0}}
    resumed = train(solver, "--local", 2, *SYNC, "--snapshot", "latest", **fields).finish()
    unbroken = train(solver, "--local", 2, *SYNC, **fields).finish()
    assert len(set(jobs.digests(resumed, unbroken))) == 1


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_a_join_and_a_resume_skip_no_batch(ranks, train, tmp_path, victim):
    solver = counting.write_job(tmp_path)
    job = ranks(3, solver, *SYNC)
    counting.more_steps(*job)
    job.pop(victim).signal(signal.SIGKILL)
    job[0].wait_for("a batch size of 2")
    counting.more_steps(*job)
    job.append(train("127.0.0.1", job[1].find(r"on port (\d+)")[0], solver, *SYNC))
    job[2].wait_for("on a batch of 3")
    counting.more_steps(*job)
    counting.stop(*job)
    last = int(job[0].find(r"_iter_(\d+)")[-1]) + 10
    train(solver, 4, *SYNC, "--snapshot", "latest", max_iter=last).finish()
    counts = counting.counts(tmp_path / "out/counting")
    assert counts.all() and counts.sum() == pytest.approx(last, abs=0.01)
    assert (counts > 0.5).sum() <= 2  # The survivors' batches of the step that lost one.


def test_the_first_solver_dies_and_a_rank_leaves(ranks, tmp_path):
    first, second = ranks(2, counting.write_job(tmp_path), 2, *SYNC, snapshot=50)
    counting.more_steps(first)
    os.kill(first.family()[1], signal.SIGKILL)
    first.wait_for(r"take over its batches[\s\S]*Snapshotting solver state")
    first.signal(signal.SIGTERM)
    assert "the job goes on" in first.finish(143)
    second.wait_for(r"a batch size of 2[\s\S]*Snapshotting solver state")
    counting.stop(second)
    counts = counting.counts(tmp_path / "out/counting")
    assert counts.all() and (counts > 0.5).sum() <= 3


def test_a_joiner_gets_the_history_and_the_statistics(ranks, train, tmp_path):
    norm = 'layer { name: "norm" type: "BatchNorm" bottom: "hidden" top: "hidden" }'
    solver = jobs.write_job(tmp_path, paced=True, middle=norm)
    fields = {"max_iter": 10**8, "type": "Adam", "base_lr": 0.003, "clip_gradients": 0.1}
    [server] = ranks(1, solver, *SYNC, **fields)
    counting.more_steps(server)
    joiner = train("127.0.0.1", server.port, solver, 2, *SYNC, **fields)
    server.wait_for("a batch size of 24")
    counting.more_steps(server)
    counting.stop(joiner, server)


def test_min_ranks_ends_the_job_with_a_snapshot(ranks, paced, tmp_path):
    server, client = ranks(2, paced, *SYNC, "--min-ranks", 2, max_iter=10**8)
    server.signal(signal.SIGKILL)
    assert re.search(r"ib-train: .*--min-ranks.*A snapshot has been written", client.finish(1))
    assert len(list(tmp_path.glob("out/*.solverstate"))) == 1


@pytest.mark.hosts
def test_it_trains_with_udp_blocked_and_finds_a_silent_rank_by_tcp(paced):
    env = {"OMP_NUM_THREADS": 1}
    options = (7000, paced, *SYNC, "--peer-timeout", 2, *jobs.settings(max_iter=10**8))
    with Hosts(2) as hosts:
        for host in range(2):
            hosts.drop(host, "meta l4proto udp counter")
        server = hosts.start(0, ["ib-train", 1, *options], env=env)
        client = hosts.start(1, ["ib-train", hosts.address(0), *options], env=env)
        server.wait_for(r"Iteration 650 \(")  # Its paced steps outlast the peer timeout.
        assert jobs.accuracy(server.output) > 0.95 and "is gone" not in server.output
        assert hosts.dropped(0) == hosts.dropped(1) == 0
        client.signal(signal.SIGSTOP, whole_family=True)
        server.wait_for("a batch size of 8")
        counting.more_steps(server)
        counting.stop(server)
    assert f"Rank 1 on {hosts.address(1)} is gone" in server.output


CHANGE_A_WEIGHT = {"FAULT": "self.blobs[0].data[0] += 1", "FAULT_AT": 5, "FAULT_ONCE": 1}


@pytest.mark.parametrize("layout", [("--local", 2), (2,)], ids=["two ranks", "one rank"])
def test_different_final_weights_are_caught(train, faulty, tmp_path, layout):
    output = train(faulty, *layout, *SYNC, max_iter=10, env=CHANGE_A_WEIGHT).finish(1)
    assert re.search(r"different weights: solver \d of rank \d differs from solver 0 of", output)
    assert "Optimization Done" not in output and "--snapshot latest" not in output
    assert jobs.emergency_snapshot(output)[1] == 10
    assert not list(tmp_path.glob("out/tiny_iter_*"))


def test_clipping_gives_the_same_bits_whatever_the_threads(train, tmp_path):
    solver, port = jobs.write_job(tmp_path, width=4000), free_port()
    options = (port, solver, *SYNC, *jobs.settings(max_iter=20, clip_gradients=0.01))
    job = [
        Process(["ib-train", first, *options], env={"OMP_NUM_THREADS": threads})
        for first, threads in ((1, 1), ("127.0.0.1", 2))
    ]
    first, second = jobs.digests(*(rank.finish() for rank in job))
    assert first == second
