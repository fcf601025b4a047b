"""A resumed job does the iterations that its snapshot lacks, and no others."""

import os
import re
import signal
from pathlib import Path

import pytest
from train import counting

from harness import free_port, jobs
from harness.delay import DelayedHosts
from harness.processes import wait_until
from ibsync.caffe.caffe_pb2 import NetParameter, SolverState
from ibsync.caffe.formats import saved_files

FIELDS = {"max_iter": 10**6, "test_interval": 0, "display": 1}


@pytest.fixture
def resume(train, paced):
    """Resumes for at least 20 more iterations. Returns those that it did, and its `max_iter`."""

    def run(state, *outputs):
        stop = max(jobs.iterations_shown(*outputs)) + 20
        fields = {**FIELDS, "max_iter": stop, "env": {"TRAIN_PAUSE": 0}}
        output = train(paced, 2, "--snapshot", state, **fields).finish()
        assert f"_iter_{stop}.solverstate" in output
        return jobs.iterations_shown(output), stop

    return run


def start_with_a_gap(train, paced):
    """Return a server that has run far past the iterations of a client, whose steps never end."""
    port = free_port()
    server = train(1, port, paced, 2, **FIELDS)
    client = train("127.0.0.1", port, paced, env={"TRAIN_PAUSE": 10**6}, **FIELDS)
    server.wait_for(r"Iteration 100 \(")
    return server, client


def test_a_stopped_job_goes_on_with_exactly_the_rest(train, paced, resume):
    stopped = train(paced, 2, "--local", 2, **FIELDS)
    stopped.wait_for(r"Iteration 100 \(")
    stopped.signal(signal.SIGINT)
    output = stopped.finish(130)
    rest, stop = resume("latest", output)
    assert sorted(jobs.iterations_shown(output) + rest) == list(range(stop))


def test_a_snapshot_in_mid_run_leaves_a_slow_solvers_iterations_to_do(train, paced, resume):
    server, _ = start_with_a_gap(train, paced)
    before = set(jobs.iterations_shown(server.output))
    server.signal(signal.SIGHUP)
    state = Path(server.wait_for(r"solver state to .* (\S+)\n"))
    wait_until(state.exists)
    server.signal(signal.SIGKILL, whole_family=True)
    server.finish(-signal.SIGKILL)
    rest, stop = resume(state, server.output)
    assert before.isdisjoint(rest) and len(set(rest)) == len(rest)
    assert {*jobs.iterations_shown(server.output), *rest} == set(range(stop))


def assert_listed_steps_are_held(folder):
    states = list(folder.glob("out/*.solverstate"))
    assert len(states) > 2
    for path in states:
        state = SolverState.FromString(path.read_bytes())
        edges = list(state.ibsync.done.edges) or [0, state.iter]
        listed = {n for span in zip(edges[::2], edges[1::2], strict=True) for n in range(*span)}
        assert listed and listed <= {*counting.counts_of(path).nonzero()[0]}


def test_a_snapshot_in_mid_run_lists_no_step_that_waits_to_share_a_merge(train, tmp_path):
    """Many weights that move very little let the solvers pace their merges."""
    solver = counting.write_job(tmp_path)
    drifting = """layer { name: "drift" type: "InnerProduct" bottom: "count" top: "drift"
      propagate_down: false loss_weight: 1e-5 inner_product_param { num_output: 200000
      bias_filler { value: 1 }
      weight_filler { value: 1 } } }"""
    (tmp_path / "net.prototxt").write_text(counting.NET + drifting)
    train(solver, 2, max_iter=800, snapshot=50, display=0).finish()
    assert_listed_steps_are_held(tmp_path)


@pytest.mark.hosts
def test_a_snapshot_in_mid_run_waits_for_listed_steps_that_are_on_their_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = [counting.write_job(tmp_path), "--max-staleness=40"]
    options += jobs.settings(max_iter=1000, snapshot=200)
    with DelayedHosts(2, 100, "20mbit", loss="5") as hosts:
        env = {"OMP_NUM_THREADS": 1, "PYTHONPATH": tmp_path}
        places = enumerate((1, hosts.address(0)))
        for rank in [hosts.start(n, ["ib-train", at, 7000, *options], env) for n, at in places]:
            rank.finish()
    assert_listed_steps_are_held(tmp_path)


def test_an_emergency_snapshot_leaves_them_too(train, paced, resume):
    server, _ = start_with_a_gap(train, paced)
    for solver in server.family()[1:]:
        os.kill(solver, signal.SIGKILL)
    state, iteration = jobs.emergency_snapshot(server.finish(1))
    rest, stop = resume(state, server.output)
    assert len(rest) == stop - iteration
    assert {*jobs.iterations_shown(server.output), *rest} == set(range(stop))


def test_sync_mode_goes_on_from_the_count(train, paced):
    server, _ = start_with_a_gap(train, paced)
    for solver in server.family()[1:]:
        os.kill(solver, signal.SIGKILL)
    state, iteration = jobs.emergency_snapshot(server.finish(1))
    assert saved_files.read_state(state).resume.HasField("done")
    fields = {**FIELDS, "max_iter": iteration + 3}
    output = train(paced, 2, "--mode", "sync", "--snapshot", state, **fields).finish()
    assert jobs.iterations_shown(output) == list(range(iteration, iteration + 3))


# Its top counts the batches that followed another with no heartbeat in between.
REPLAY = """
import gc
import caffe
from ibsync.train.protocol.heartbeat import Heartbeat

class Replay(caffe.Layer):
    silent = 0
    def setup(self, bottom, top):
        top[0].reshape(1)
        (self.heartbeat,) = (each for each in gc.get_objects() if type(each) is Heartbeat)
        self.due_at = None
    def reshape(self, bottom, top): pass
    def forward(self, bottom, top):
        before, self.due_at = self.due_at, self.heartbeat._due_at[0]
        self.silent += before == self.due_at
        top[0].data[0] = self.silent
"""


def test_a_python_layer_that_catches_up_gives_a_sign_of_life_at_each_batch(train, tmp_path):
    (tmp_path / "replay.py").write_text(REPLAY)
    layer = (
        'layer { type: "Python" top: "silent" python_param { module: "replay" layer: "Replay" } }'
    )
    solver, fields = jobs.write_job(tmp_path, middle=layer), {"display": 1, "test_interval": 0}
    train(solver, max_iter=30, **fields).finish()
    resumed = train(solver, "--snapshot", "latest", max_iter=31, **fields).finish()
    assert re.findall(r"silent = (\d+)", resumed) == ["0"]


TEST_ONLY = """layer { name: "unit" type: "DummyData" top: "unit" include { phase: TEST }
  dummy_data_param { shape { dim: [1, 1] } } }
layer { name: "mark" type: "Bias" bottom: "unit" top: "mark" include { phase: TEST } }"""


def test_a_new_leader_and_a_resume_keep_a_layer_that_only_the_test_net_has(train, tmp_path):
    solver, port = jobs.write_job(tmp_path, paced=True, middle=TEST_ONLY), free_port()
    weights = NetParameter(
        layer=[{"name": "mark", "blobs": [{"shape": {"dim": [1]}, "data": [7]}]}]
    )
    (tmp_path / "mark.caffemodel").write_bytes(weights.SerializeToString())
    fields = {"max_iter": 10**6, "test_interval": 50, "test_iter": 1}
    server = train(1, port, solver, "--weights", "mark.caffemodel", **fields)
    client = train("127.0.0.1", port, solver, **fields)
    server.wait_for("mark = 7")
    server.signal(signal.SIGKILL)
    assert client.wait_for(r"mark = (\d+)") == "7"
    client.signal(signal.SIGINT)
    client.finish(130)
    assert train(solver, "--snapshot", "latest", **fields).wait_for(r"mark = (\d+)") == "7"
