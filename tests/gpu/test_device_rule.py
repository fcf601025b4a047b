"""The merge rule on a device gives what the engine's gives on the host."""

import contextlib

import numpy as np
import pytest
import torch

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge.policy import Assignment, MergeOptions
from ibsync.sync.tensors import device_merger
from ibsync.sync.tensors.contexts import HostTensorContext
from ibsync.sync.tensors.device_context import DeviceContext
from ibsync.sync.tensors.device_copy import Part

FLOATS, CHUNK_FLOATS = 15_001, 368
AVERAGED = [(100, 200), (4000, 4300), (14_900, FLOATS)]
FROZEN = slice(8192, 10_240)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(device_merger, "PIECE_FLOATS", 2048)


def read(buffer):
    buffer.read(values := np.empty(FLOATS, np.float32))
    return torch.from_numpy(values)


def train(kind, device, rule, options):
    """Two solvers take turns, with a load, a time alone and last merges. Return all that shows."""
    buffer = _native.Buffer(FLOATS, CHUNK_FLOATS, 1)
    buffer.load(np.ones(FLOATS, np.float32))
    buffer.alone, buffer.solvers = True, 2
    copies, seen = [torch.zeros(FLOATS, device=device) for _ in range(2)], []
    settings = Settings(merge=rule, max_staleness=0)
    random = torch.Generator().manual_seed(0)
    direction = torch.randn(FLOATS, generator=random)
    with contextlib.ExitStack() as stack:
        contexts = [kind(buffer, [Part(0, w)], settings, lambda: None, options) for w in copies]
        for each in contexts:
            stack.callback(each.close)
        for turn, index in enumerate([0, 1] * 6 + [0] * 4):
            change = 0.1 * (direction + torch.randn(FLOATS, generator=random))
            change[FROZEN] = 0
            change[100:200] = -0.9 * copies[index][100:200].cpu()  # Variances that fall fast.
            copies[index] += change.to(device)
            if turn == 6:
                for each in contexts:
                    each.fence([Load.Span(start=3000, end=5000, whole=True)])
                copies[1][3000:5000] = 7
                contexts[1].assign([Assignment(3000, np.full(2000, 7, np.float32), True)])
            if turn == 12:
                contexts[1].merge()
                buffer.solvers = 1
            contexts[index].merge() if turn in (6, 9) else contexts[index].step()
            seen += [copies[index].to("cpu", copy=True), read(buffer)]
    return torch.stack(seen)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("adaptive", {}),
        ("adaptive", {"look_ahead": 2, "ramp_steps": 10, "job_steps": lambda: 3}),
        ("mean", {}),
        ("sum", {}),
    ],
)
def test_it_merges_as_the_host_does(device, rule, options):
    options = MergeOptions(AVERAGED, **options)
    found = train(DeviceContext, device, rule, options)
    expected = train(HostTensorContext, "cpu", rule, options)
    # A lead has eight bits, so a last-place difference in its share may move it by one of them.
    gaps = (found - expected).abs()
    assert gaps.max() < (5e-3 if options.look_ahead else 1e-5)
    assert (gaps > 1e-5).float().mean() < 0.01
    assert found[:, FROZEN].unique().tolist() == [1]


def test_a_delta_is_added_to_what_is_pending_and_to_nothing_older():
    buffer = _native.Buffer(FLOATS, CHUNK_FLOATS, 1)
    buffer.assign(np.full(10, 5, np.float32), 1000)
    expected = read(buffer)
    for start, count in [(300, 800), (350, 10), (14_000, 1001)]:
        ticket, not_finite = _native.add_delta(buffer, np.ones(count, np.float32), start)
        expected[start : start + count] += 1
        assert (ticket, not_finite) == (buffer.tickets, None)
    assert torch.equal(read(buffer), expected)
    with pytest.raises(ValueError, match="past the buffer"):
        _native.add_delta(buffer, np.ones(2, np.float32), FLOATS - 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_delta_stops_before_a_chunk_that_is_not_finite(value):
    buffer, delta = _native.Buffer(FLOATS, CHUNK_FLOATS, 1), np.ones(2000, np.float32)
    delta[500] = value
    assert _native.add_delta(buffer, delta, 100)[1] == 600
    assert read(buffer).nonzero().flatten().tolist() == list(range(100, CHUNK_FLOATS))
