"""`ib-train` from start to finish, when nothing goes wrong."""

import hashlib
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from harness import free_port, jobs
from harness.processes import wait_until
from ibsync.caffe.caffe_pb2 import NetParameter, ResumeState
from ibsync.caffe.formats import saved_files


def digest_of(caffemodel):
    layers = NetParameter.FromString(caffemodel.read_bytes()).layer
    blobs = [np.array(blob.data, np.float32) for layer in layers for blob in layer.blobs]
    return hashlib.sha256(b"".join(blob.tobytes() for blob in blobs)).hexdigest()


def test_one_solver_logs_in_caffes_order_and_words(train, solver, tmp_path):
    fields = {"max_iter": 4, "display": 2, "test_interval": 2, "test_initialization": "true"}
    output = train(solver, snapshot=2, **fields).finish()
    assert all(
        re.match(r"[IW]\d{4} [\d:]{8}\.\d{6} +\d+ \S+:\d+\] ", x) for x in output.splitlines()
    )
    story = r"\] (Solving \w+|Start training|Iteration \d+(?:, \w+| \()|Snapshotting to|Optim.*)"
    assert re.findall(story, output) == [
        *("Solving Tiny", "Start training"),
        *("Iteration 0, Testing", "Iteration 0 (", "Iteration 0, lr", "Snapshotting to"),
        *("Iteration 2, Testing", "Iteration 2 (", "Iteration 2, lr", "Snapshotting to"),
        *("Iteration 4, loss", "Iteration 4, Testing", "Optimization Done."),
    ]
    assert re.search(r"Throughput: [\d.]+ images/s", output) and "Training time: " in output
    assert jobs.digests(output) == [digest_of(tmp_path / "out/tiny_iter_4.caffemodel")]


def test_one_solver_gives_the_same_bits_alone_as_a_server_and_resumed(train, solver):
    runs = [train(solver, snapshot=250), train(0, free_port(), solver, snapshot_prefix="server")]
    outputs = [run.finish() for run in runs]
    outputs.append(train(solver, "-snapshot", "out/tiny_iter_250.solverstate").finish())
    assert len(jobs.digests(*outputs)) == 3 and len(set(jobs.digests(*outputs))) == 1
    assert jobs.iterations_shown(outputs[-1])[0] == 250


@pytest.mark.parametrize(
    ("arguments", "rank_count"),
    [(["--local", 4], 4), ([4], 1), ([2, "--local", 2, "--merge", "mean", "--rails", 2], 2)],
    ids=["four ranks", "four solvers", "two by two"],
)
def test_every_iteration_is_done_once(train, solver, tmp_path, arguments, rank_count):
    # With no test on the way, for which a snapshot would have to wait or be left out.
    output = train(solver, *arguments, display=1, snapshot=200, test_interval=600).finish()
    assert sorted(jobs.iterations_shown(output)) == list(range(600))
    assert jobs.accuracy(output) > 0.95
    assert (
        jobs.digests(output) == [digest_of(tmp_path / "out/tiny_iter_600.caffemodel")] * rank_count
    )
    assert len(list(tmp_path.glob("out/*"))) == 6
    worth = re.findall(r"Merge rate: .* worth (\S+) solvers", output)
    assert worth and (set(worth) == {"1.0"} or "mean" not in arguments)


def test_clients_may_come_first_and_need_no_weights_file(train, solver, tmp_path):
    first = train(solver, max_iter=1, snapshot_prefix="first").finish()
    port, frozen = free_port(), {"base_lr": 0, "max_iter": 20, "random_seed": -1}
    client = train("localhost", port, solver, "--weights", "not-here.caffemodel", **frozen)
    client.wait_for("Trying again")
    server = train(1, port, solver, "--weights", "first_iter_1.caffemodel", **frozen)
    assert jobs.digests(server.finish(), client.finish()) == jobs.digests(first) * 2
    assert "Waiting for other boxes" in server.output


@pytest.mark.parametrize(
    "fields",
    [
        {"type": "Nesterov", "lr_policy": "step", "stepsize": 200, "gamma": 0.5, "iter_size": 2},
        {"type": "Adam", "base_lr": 0.003, "lr_policy": "poly", "power": 1, "clip_gradients": 1},
        {"type": "AdaGrad", "momentum": 0, "regularization_type": "L1", "weight_decay": 1e-4},
        {"type": "RMSProp", "momentum": 0, "base_lr": 0.002, "lr_policy": "exp", "gamma": 0.999},
        {"type": "AdaDelta", "base_lr": 1, "momentum": 0.95, "delta": 1e-6},
    ],
    ids=lambda fields: fields["type"],
)
def test_each_solver_type_trains_on_several_ranks(train, solver, fields):
    output = train(solver, "--local", 3, **fields).finish()
    assert jobs.accuracy(output) > 0.95 and len(set(jobs.digests(output))) == 1


def test_a_job_resumes_on_another_number_of_ranks(train, solver, tmp_path):
    options = ("--snapshot", "latest", "--keep-snapshots", 2, "--metrics", "run.jsonl")
    fields = {"type": "Adam", "base_lr": 0.003, "snapshot": 100, "display": 1}
    first = train(solver, "--local", 2, *options, max_iter=300, **fields).finish()
    assert "No snapshot starts with" in first
    second = train(solver, "--local", 3, *options, **fields).finish()
    assert sorted(jobs.iterations_shown(second)) == list(range(300, 600))
    assert float(re.findall(r"iters\), loss = (\S+)", second)[0]) < 0.3
    kept = {path.stem for path in tmp_path.glob("out/*")}
    assert kept == {"tiny_iter_500", "tiny_iter_600"}
    events = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    starts = [(e["version"], e["iteration"], e["ranks"]) for e in events if e["event"] == "start"]
    assert starts == [(1, 0, 2), (1, 300, 3)]
    assert events[-1]["digest"] == jobs.digests(second)[0]


def test_a_finished_job_that_is_run_again_takes_no_step(train, solver):
    outputs = [train(solver, "--snapshot", "latest", max_iter=50).finish() for _ in range(2)]
    assert not jobs.iterations_shown(outputs[1]) and len(set(jobs.digests(*outputs))) == 1


def test_a_slow_rank_holds_up_nobody(train, paced):
    port = free_port()
    server = train(1, port, paced, display=1, max_iter=400)
    client = train("127.0.0.1", port, paced, env={"TRAIN_PAUSE": 0.5}, display=1, max_iter=400)
    assert len(set(jobs.digests(server.finish(), client.finish()))) == 1
    steps = int(client.find(r"This rank took (\d+) of")[0])
    assert 0 < steps < 100


def test_a_long_test_holds_up_nobody(train, paced):
    fields = {"max_iter": 200, "test_interval": 50, "test_iter": 4, "display": 10, "snapshot": 60}
    options = ("--local", 2, "--peer-timeout", 2)
    output = train(paced, *options, env={"TEST_PAUSE": 1}, **fields).finish()
    assert output.index("Iteration 80 (") < output.index("Iteration 50, Testing")
    assert "No test at iteration 100" in output and "Iteration 200, Testing" in output
    assert "No snapshot at iteration 120" in output and "is gone" not in output


def histories_in(state_path):
    state = saved_files.read_state(state_path)
    others = [ResumeState.History.FromString(each) for each in state.resume.other_histories]
    rows = [state.history, *([blob.data for blob in each.blobs] for each in others)]
    return [np.concatenate([np.ravel(blob) for blob in row], dtype=np.float32) for row in rows]


@pytest.mark.parametrize(("kind", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_a_snapshot_holds_every_solvers_history(train, tmp_path, kind, suffix):
    solver = jobs.write_job(tmp_path, width=12_000)  # A history comes in two pieces.
    fields = {"snapshot_format": kind, "max_iter": 60, "base_lr": 1e-4}
    train(solver, 2, "--local", 2, **fields).finish()
    last = tmp_path / f"out/tiny_iter_60.solverstate{suffix}"
    saved = histories_in(last)
    assert len({each.tobytes() for each in saved}) == 4

    # A finished job takes no step, so it writes what its solvers were given.
    train(solver, 2, "--local", 3, "--snapshot", last, **fields).finish()
    np.testing.assert_array_equal(histories_in(last), [*saved, *saved[:2]])


def test_snapshots_pass_over_a_slow_solver_and_a_dead_one(train, paced, tmp_path):
    port, fields = free_port(), {"max_iter": 10**6, "test_interval": 0, "snapshot": 50}
    server = train(1, port, paced, 3, **fields)
    train("127.0.0.1", port, paced, env={"TRAIN_PAUSE": 0.6}, **fields)
    server.wait_for("without the histories of 1 slow or dead")
    os.kill(server.family()[2], signal.SIGKILL)
    state = server.wait_for(r"take over[\s\S]*?of 2 slow or dead[\s\S]*?state to .* (\S+)")
    wait_until(Path(state).exists)
    assert len(histories_in(Path(state))) == 2


def test_a_snapshot_does_not_wait_for_a_frozen_solver(ranks, paced, tmp_path):
    server, client, _ = ranks(3, paced, max_iter=10**6, test_interval=0)
    server.wait_for(r"Iteration 200 \(")
    os.kill(frozen := client.family()[-1], signal.SIGSTOP)
    server.signal(signal.SIGHUP)
    server.wait_for(r"without the histories of [12] slow or dead")
    server.wait_for("Snapshotting solver state")
    os.kill(frozen, signal.SIGCONT)
    server.signal(signal.SIGINT)
    server.finish(130)
    first, _ = server.find(r"solver state to binary proto file (\S+)")
    assert histories_in(Path(first))
