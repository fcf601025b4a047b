"""A GPU's context, beside others on one flat buffer."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu.lazy_streams import HeldEvents, LazyStreams

from harness.processes import PATIENCE_S, wait_until
from ibsync import ClusterError, DivergedError
from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.sync.merge.policy import MergeOptions, MergePolicy
from ibsync.sync.tensors import affinity, device_merger, streams
from ibsync.sync.tensors.contexts import HostTensorContext
from ibsync.sync.tensors.device_context import DeviceContext
from ibsync.sync.tensors.device_copy import DeviceCopy, Part

FLOATS = 15_001
FIRST = torch.arange(FLOATS, dtype=torch.float32)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(device_merger, "PIECE_FLOATS", 2048)


@pytest.fixture
def buffer():
    made = _native.Buffer(FLOATS, 368, 1)
    made.load(FIRST.numpy())
    made.alone, made.solvers = True, 2
    return made


@pytest.fixture
def join(buffer):
    contexts = []

    def make(kind, device="cpu", **settings):
        weights = torch.zeros(FLOATS, device=device)
        settings = Settings(**{"merge": "sum"} | settings)
        contexts.append(kind(buffer, [Part(0, weights)], settings, lambda: None, MergeOptions()))
        return contexts[-1], weights

    yield make
    for each in contexts:
        each.close()


@pytest.fixture
def gate(monkeypatch):
    """While it is shut, no merge begins."""
    opened, merge = threading.Event(), MergePolicy.merge

    def held(*arguments, **keywords):
        assert opened.wait(PATIENCE_S)
        return merge(*arguments, **keywords)

    monkeypatch.setattr(MergePolicy, "merge", held)
    return opened


def gain(buffer):
    buffer.read(values := np.empty(FLOATS, np.float32))
    return set((values - FIRST.numpy()).tolist())


@pytest.mark.parametrize("max_staleness", [0, 4, 1000])
def test_solvers_of_very_different_speeds_add_exactly(device, buffer, join, max_staleness):
    plan = [(DeviceContext, device, 150, 0), (DeviceContext, device, 10, 0.01)]
    plan += [(HostTensorContext, "cpu", steps, pause_s) for steps, pause_s in [(2, 0.1), (300, 0)]]
    buffer.solvers = len(plan)
    solvers = [join(kind, where, max_staleness=max_staleness) for kind, where, *_ in plan]

    def train(solver, row):
        context, weights = solver
        for _ in range(row[2]):
            weights += 1
            time.sleep(row[3])
            context.step()
        context.merge()

    with ThreadPoolExecutor(len(plan)) as threads:
        list(threads.map(train, solvers, plan))
    assert gain(buffer) == {462}
    for context, weights in solvers:
        context.take()
        assert torch.equal(weights.cpu(), FIRST + 462)
        assert context.staleness_sum <= max_staleness * context.steps


def test_steps_go_on_while_the_host_is_busy_up_to_the_bound(device, buffer, join, gate):
    checks = []

    def check():
        checks.append(context.steps)
        gate.set()

    context, weights = join(DeviceContext, device, max_staleness=3)
    context._check = check
    for _ in range(3):
        weights += 1
        context.step()
    assert not checks and gain(buffer) == {0} and torch.equal(weights.cpu(), FIRST + 3)
    weights += 1
    context.step()
    assert checks[0] == 4 and context.waited_s > 0 and min(gain(buffer)) >= 1
    context.flush()
    assert gain(buffer) == {4}


@pytest.mark.parametrize(
    ("kind", "solvers", "settings", "bound"),
    [
        (HostTensorContext, 2, {}, 1),
        (HostTensorContext, 8, {}, 0),
        (HostTensorContext, 8, {"max_staleness": 6}, 6),
        (HostTensorContext, 2, {"max_staleness": 0}, 0),
        (HostTensorContext, 8, {"merge": "mean"}, 4),
        (DeviceContext, 2, {}, 4),
    ],
)
def test_the_bound_before_anything_is_measured(buffer, kind, solvers, settings, bound):
    def check():
        raise ClusterError("held")

    buffer.alone = False  # With no engine, nothing ever settles.
    parts, options = [Part(0, torch.zeros(buffer.floats))], MergeOptions(ramp_steps=None)
    context = kind(buffer, parts, Settings(**settings), lambda: None, options)
    buffer.solvers, context._check = solvers, check
    with contextlib.closing(context), pytest.raises(ClusterError, match="held"):
        for _ in range(10):
            context.step()
    assert context.steps == bound + 1


def test_a_backlog_is_worked_off_when_the_bound_falls(buffer, join):
    class SlowLink:
        """Settles only what is waited for."""

        settled = 0

        def __getattr__(self, name):
            return getattr(buffer, name)

        def wait_settled(self, ticket, _):
            self.settled = ticket
            return True

    context, _ = join(HostTensorContext, merge="adaptive")
    context._buffer = link = SlowLink()
    for _ in range(8):
        context.step()
    assert buffer.tickets - link.settled == 4
    context._settings = Settings(max_staleness=1)
    context.step()
    assert buffer.tickets - link.settled == 1


def test_it_waits_for_the_network_no_longer_than_the_job_lives(buffer, join):
    def check():
        if buffer.tickets:
            raise ClusterError("cut off")

    buffer.alone = False  # And there is no engine.
    context, _ = join(DeviceContext, max_staleness=2)
    context.step()
    context.step()
    context._check = check
    with pytest.raises(ClusterError, match="cut off"):
        context.step()


def test_what_arrives_waits_for_a_steps_boundary(device, join):
    (context, weights), (other, theirs) = join(DeviceContext, device), join(HostTensorContext)
    theirs += 10
    other.step()
    context.step()
    wait_until(context._round.done)
    assert torch.equal(weights.cpu(), FIRST)
    weights += 1
    context.step()
    assert torch.equal(weights.cpu(), FIRST + 11)


def test_a_value_that_is_not_finite_stays_on_the_device(device, buffer, join):
    context, weights = join(DeviceContext, device)
    weights[9000] = torch.inf
    context.step()
    for _ in range(2):
        with pytest.raises(DivergedError, match="Value 9000"):
            context.merge()
    assert gain(buffer) == {0}


def test_the_streams_are_ordered_and_the_training_thread_waits_for_none(buffer, join, monkeypatch):
    lazy, prepared = LazyStreams(), set()
    monkeypatch.setattr(streams, "streams_of", lambda _: lazy)
    monkeypatch.setattr(
        streams, "_prepare_thread", lambda _: prepared.add(threading.current_thread())
    )
    monkeypatch.setattr(DeviceCopy, "trade", lazy.queued(DeviceCopy.trade))
    monkeypatch.setattr(device_merger, "compute_delta", lazy.queued(device_merger.compute_delta))
    (context, weights), (other, theirs) = join(DeviceContext), join(HostTensorContext)
    for _ in range(30):
        lazy.training.queue(lambda: weights.add_(1))
        context.step()
        theirs += 100
        other.step()
    context.merge()
    assert gain(buffer) == {3030}
    theirs += 1
    other.step()
    context.take()
    lazy.training.run()
    assert torch.equal(weights, FIRST + 3031)
    # Only these may wait while another thread captures a graph.
    assert len(lazy.waiting_threads) > 2 and lazy.waiting_threads <= prepared


def test_the_threads_of_a_gpu_leave_a_capture_valid(monkeypatch):
    modes = []

    def exchange_mode(mode):
        modes.append(mode._obj.value)

    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange_mode)
    monkeypatch.setattr(streams.ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    monkeypatch.setattr(streams, "cores_near_gpu", lambda _: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    with streams.start_threads(torch.device("cuda:0"), 1) as thread:
        assert thread.submit(modes.copy).result() == [2]  # CU_STREAM_CAPTURE_MODE_RELAXED


@pytest.mark.gpu
def test_a_graph_is_captured_while_a_round_runs(buffer, join, gate):
    context, weights = join(DeviceContext, "cuda:0")
    weights += 1
    context.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gate.set()
        wait_until(context._round.done)
        weights += 1
    graph.replay()
    context.step()
    context.flush()
    assert gain(buffer) == {2}


@pytest.fixture
def held_events(monkeypatch):
    events = HeldEvents()
    monkeypatch.setattr(streams, "mark", events.mark)
    yield events
    events.release_all()


def test_staleness_is_counted_when_a_step_has_run(join, held_events):
    context, _ = join(DeviceContext)
    context.step()
    context._round.result()
    earlier = held_events.hold(context.step)
    for step in range(2, 22):  # The host is one step ahead, and a round takes no time.
        later = held_events.hold(context.step)
        earlier[0].set()
        wait_until(lambda step=step: context._last_run[0] == step)
        for round_may_begin in earlier[1:]:
            round_may_begin.set()
            context._round.result()
        earlier = later
    assert context.staleness_sum <= 11  # At their queueing, they had about 30 before them.
    assert context.rate == 1 and context.waited_s == 0


def test_a_wait_for_the_device_is_no_wait_for_the_link(join, held_events):
    context, _ = join(DeviceContext, max_staleness=1)
    first = held_events.hold(context.step)
    context._check = lambda: [each.set() for each in first]  # The second step runs on.
    held_events.hold(context.step)
    assert first[0].is_set() and context.waited_s == 0


@pytest.mark.parametrize(
    ("listed", "near"), [("0-3,8,10-11\n", {2, 3, 8}), ("16-31\n", None), ("\n", None)]
)
def test_the_cores_near_a_gpu(tmp_path, monkeypatch, listed, near):
    (tmp_path / "0000:3b:00.0").mkdir()
    (tmp_path / "0000:3b:00.0/local_cpulist").write_text(listed)
    monkeypatch.setattr(affinity, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(affinity, "_ASK_DRIVER", "print('0000:3B:00.0')")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 4, 8})
    assert affinity.cores_near_gpu.__wrapped__(0) == near


def test_no_cores_are_near_a_gpu_that_is_not_there():
    assert affinity.cores_near_gpu(999) is None
