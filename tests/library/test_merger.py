"""The native merge, against the rule as merge.h states it."""

import numpy as np
import pytest
import torch

from ibsync.engine import _native
from ibsync.engine._native import Format, Merger, Rule, Segments
from ibsync.sync.merge.host_merger import HostMerger
from ibsync.sync.merge.policy import MergeOptions, MergePolicy

FLOATS = 5000
NARROW = {torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}


@pytest.fixture(params=[4, 8, 16], ids="{} lanes".format)
def lanes(request):
    """The vectors of an older processor, or this one's widest."""
    _native.limit_lanes(request.param)
    yield
    _native.limit_lanes(16)


def make_solvers(count, first, averaged=(), chunk_floats=368):
    buffer = _native.Buffer(len(first), chunk_floats, 1)
    buffer.load(np.array(first, np.float32))
    return buffer, [(Merger(buffer, averaged), read(buffer)) for _ in range(count)]


def read(buffer):
    buffer.read(values := np.empty(buffer.floats, np.float32))
    return values


def segments_of(weights, *spans):
    return Segments([(a, b - a, weights[a:].ctypes.data, Format.FLOAT32) for a, b in spans])


def noise(seed, floats=FLOATS):
    return np.random.default_rng(seed).standard_normal(floats, np.float32)


@pytest.mark.parametrize("chunk_floats", [16, 368, 1024, 2224])
def test_the_adaptive_rule_leaves_out_what_others_have_done(lanes, chunk_floats):
    buffer, [(one, first), (two, second)] = make_solvers(2, noise(0), chunk_floats=chunk_floats)
    r = noise(1)
    # Its blocks oppose the others' change, repeat some of it, and repeat more than all of it.
    d = noise(2) + r * np.repeat(np.float32([-1, 0.5, 8, 1, 0]), 1024)[:FLOATS]
    first += r
    one.merge(first, Rule.ADAPTIVE, 2)
    second += d
    two.merge(second, Rule.ADAPTIVE, 2, rate=0.5)
    for start in range(0, FLOATS, 1024):
        mine, others = d[start : start + 1024] / 2, r[start : start + 1024]
        delta = mine - np.clip(mine @ others / (others @ others), 0, 1) * others
        expected = noise(0)[start : start + 1024] + others + delta
        np.testing.assert_allclose(second[start : start + 1024], expected, atol=1e-4)
    np.testing.assert_allclose(read(buffer), second, atol=1e-5)


def test_a_look_ahead_follows_the_momentum_and_is_taken_back(lanes):
    buffer, [(merger, weights)] = make_solvers(1, np.zeros(FLOATS))
    for _ in range(3):
        weights += 1
        merger.merge(weights, Rule.SUM, 2, look_ahead=2)
    np.testing.assert_allclose(weights, 3 + 2, atol=0.02)
    weights -= 1  # A turn shows that there is no momentum.
    merger.merge(weights, Rule.SUM, 2, look_ahead=2)
    np.testing.assert_allclose(weights, 2, atol=0.01)
    merger.merge(weights, Rule.SUM, 2)
    assert (read(buffer) == 2).all() and (weights == 2).all()


def test_a_look_ahead_is_taken_back_from_a_block_in_two_parts():
    buffer, [(merger, weights)] = make_solvers(1, np.zeros(FLOATS))
    for _ in range(3):
        weights += 1
        merger.merge(weights, Rule.SUM, 2, look_ahead=2)
    for start, end in [(0, 1500), (1500, FLOATS)]:
        assert read(buffer)[start] > 4
        merger.merge(segments_of(weights, (start, end)), Rule.SUM, 2)
    assert (read(buffer) == 3).all() and (weights == 3).all()
    Merger(buffer, []).merge(weights + 1, Rule.SUM, 2)
    merger.merge(weights, Rule.SUM, 2, takes=False)  # With no lead left, it has nothing to do.
    assert (read(buffer) == 4).all() and (weights == 3).all()


@pytest.mark.parametrize("chunk_floats", [368, 2224])
def test_a_model_larger_than_the_caches_adds_exactly(lanes, chunk_floats):
    floats = 2_200_003
    spans = [(3, 1030), (1030, 70_001), (70_016, 90_000), (90_007, floats)]
    buffer, solvers = make_solvers(2, np.zeros(floats), chunk_floats=chunk_floats)
    expected = np.zeros(floats, np.float32)
    for turn, (merger, weights) in enumerate(2 * solvers):
        change = np.random.default_rng(turn).integers(-99, 99, floats)
        for start, end in spans:
            weights[start:end] += change[start:end]
            expected[start:end] += change[start:end]
        merger.merge(segments_of(weights, *spans), Rule.SUM, 2)
        assert np.array_equal(weights, expected) and np.array_equal(read(buffer), expected)


@pytest.mark.parametrize("rule", [Rule.ADAPTIVE, Rule.MEAN, Rule.SUM])
def test_every_rule_averages_statistics(rule):
    buffer, solvers = make_solvers(2, np.zeros(FLOATS), [(1000, 1100)])
    for change, (merger, weights) in zip((2, 10), solvers, strict=True):
        weights[1000:1100] += change
        merger.merge(weights, rule, 2, rate=0.5, look_ahead=1)
    assert read(buffer).tolist() == [0] * 1000 + [6] * 100 + [0] * 3900


def test_a_slow_solver_cannot_make_a_variance_negative():
    buffer, [(fast, fresh), (slow, stale)] = make_solvers(2, np.ones(16), [(0, 16)])
    for _ in range(200):
        fresh += 0.1 * (0.001 - fresh)
        fast.merge(fresh, Rule.ADAPTIVE, 2)
    stale += 0.1 * (0.001 - stale)
    slow.merge(stale, Rule.ADAPTIVE, 2)
    np.testing.assert_allclose(read(buffer), 0.001, rtol=0.1)


@pytest.mark.parametrize("dtype", NARROW)
def test_16_bit_weights_are_rounded_as_torch_rounds(dtype):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).float()
    every = every[every.isfinite()].sort().values
    ties = every[:-1] / 2 + every[1:] / 2
    values = torch.cat([every, ties, ties.nextafter(every[1:]), torch.tensor([65520, 1e30])])
    _, [(merger, _)] = make_solvers(1, values.numpy())
    weights = torch.empty(len(values), dtype=dtype)
    merger.take(Segments([(0, len(weights), weights.data_ptr(), NARROW[dtype])]))
    assert torch.equal(weights, values.to(dtype))


@pytest.mark.parametrize("dtype", NARROW)
def test_changes_too_small_for_16_bits_add_up(dtype):
    buffer, [(wide, weights), (narrow, _)] = make_solvers(2, np.full(100, 4096))
    tensor = torch.full([100], 4096, dtype=dtype)
    segments = Segments([(0, 100, tensor.data_ptr(), NARROW[dtype])])
    for _ in range(64):
        weights += 1
        wide.merge(weights, Rule.SUM, 2)
        narrow.merge(segments, Rule.SUM, 2)
    assert (read(buffer) == 4160).all() and (tensor == 4160).all()


def test_threads_and_pieces_give_the_same_bits():
    floats, piece = 2_200_003, 300 * 1024
    ends = []
    for way in ("whole", "threads", "pieces"):
        buffer, solvers = make_solvers(2, np.zeros(floats))
        for turn, (merger, weights) in enumerate(2 * solvers):
            weights += np.resize(noise(turn), floats) + 1
            spans = [(at, min(at + piece, floats)) for at in range(0, floats, piece)]
            for each in [segments_of(weights, s) for s in spans] if way == "pieces" else [weights]:
                merger.merge(each, Rule.ADAPTIVE, 2, look_ahead=2, threads=1 + (way == "threads"))
        ends.append(read(buffer))
    assert np.array_equal(ends[0], ends[1]) and np.array_equal(ends[0], ends[2])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_named_and_kept_back(lanes, bad):
    buffer, [(merger, weights)] = make_solvers(1, np.zeros(FLOATS))
    weights += 1
    weights[2345] = bad
    assert merger.merge(weights, Rule.ADAPTIVE, 2, look_ahead=1) == 2345
    assert np.isfinite(read(buffer)).all() and not read(buffer)[2048:].any()


@pytest.mark.parametrize("change", [1e-30, 1e18, 3e38])
def test_tiny_changes_count_and_huge_ones_saturate(lanes, change):
    buffer, solvers = make_solvers(2, np.zeros(FLOATS))
    for merger, weights in solvers:
        weights += change
        assert merger.merge(weights, Rule.SUM, 2) is None
    assert (read(buffer) == np.float32(min(2 * change, 3.4028235e38))).all()


def test_segments_must_fit_the_buffer():
    _, [(merger, weights)] = make_solvers(1, np.zeros(FLOATS))
    for rows in ([(1, FLOATS)], [(10, 10), (15, 10)]):
        with pytest.raises(ValueError, match="in order and inside"):
            merger.take(Segments([(*row, weights.ctypes.data, Format.FLOAT32) for row in rows]))


@pytest.mark.parametrize("look_ahead", [0, 2])
def test_a_merge_that_need_not_take_still_hands_everything_over(look_ahead):
    zeros, stripe = np.zeros(FLOATS), 64 * 16
    buffer, [(one, first), (two, second)] = make_solvers(2, zeros, chunk_floats=16)
    first += 1
    one.merge(first, Rule.SUM, 2, look_ahead=look_ahead)
    second += 10
    two.merge(second, Rule.SUM, 2)
    first[2 * stripe - 1] += 100
    one.merge(first, Rule.SUM, 2, takes=False)
    assert read(buffer).tolist() == [11] * (2 * stripe - 1) + [111] + [11] * (FLOATS - 2 * stripe)
    assert first[0] == (11 if look_ahead else 1) and first[stripe] == 11


def test_the_last_solver_takes_what_the_others_left_even_if_it_need_not():
    buffer, [(other, theirs)] = make_solvers(1, np.zeros(FLOATS))
    buffer.solvers = 2
    weights = read(buffer)
    segments = _native.Segments([(0, FLOATS, weights.ctypes.data, _native.Format.FLOAT32)])
    merger = HostMerger(buffer, segments, MergeOptions())
    merging = MergePolicy(buffer, merger, "sum", MergeOptions())
    other.merge(theirs + 10, Rule.SUM, 2)
    buffer.solvers = 1
    merging.merge(training=False, takes=False)
    assert merging.solo and set(weights) == {10}


@pytest.mark.parametrize("floats", [1, 63, 64, 79, FLOATS])
def test_a_merge_that_need_not_take_finds_a_lone_change_wherever_it_is(floats):
    buffer, [(merger, weights)] = make_solvers(1, np.zeros(floats))
    for place in range(floats):
        weights[place] += 1
        merger.merge(weights, Rule.SUM, 2, takes=False)
        assert read(buffer)[place] == 1
