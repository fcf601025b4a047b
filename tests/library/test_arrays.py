"""`IBSync` itself, on numpy arrays: joining, stepping, leaving, and its state."""

import inspect
import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from library.threads import run_ranks, start_ranks

from harness.processes import PATIENCE_S, wait_until
from ibsync import ClosedError, DivergedError, IBSync, InputError
from ibsync.config.settings import OPTIONS


def zeros(count=3000):
    return np.zeros(count, np.float32)


@pytest.mark.parametrize(
    "options", [{}, {"wire": "bf16"}, {"max_staleness": 0}, {"rails": 2, "multicast": "off"}]
)
def test_ranks_take_different_numbers_of_steps(options):
    all_have_looked = threading.Barrier(3, timeout=PATIENCE_S)  # Or one sees another's first steps.

    def work(index, join):
        array = zeros(200_001) + 100 * (index + 1)
        with join(array, merge="sum", **options) as sync:
            assert (array == 100).all()
            all_have_looked.wait()
            for _ in range([30, 0, 7][index]):
                array += 1
                sync.step()
        return array, sync

    for array, sync in run_ranks(3, work):
        assert (array == 137).all()
        assert (sync.steps, sync.size, sync.is_leader) == (37, 3, sync.rank == 0)
        assert not sync.ready()


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_the_mean_rule(mode):
    def work(index, join):
        with join(array := zeros(), merge="mean", mode=mode) as sync:
            array += [2, 10][index]
            sync.step()
        return array

    assert all((array == 6).all() for array in run_ranks(2, work))


def test_a_first_step_from_zeros_is_no_load_on_a_rank_that_has_seen_anothers():
    def work(index, join):
        with join(array := zeros(), merge="mean") as sync:
            if index:
                wait_until(lambda: sync.flush() or (array == 1).all())
            array += [2, 10][index]
            sync.step()
        return array

    assert all((array == 6).all() for array in run_ranks(2, work))


@pytest.mark.parametrize("failing", [0, 2])
def test_an_exception_on_one_rank_leaves_the_others_training(failing):
    def work(index, join):
        with join(array := zeros(), merge="sum") as sync:
            array += 1
            sync.flush()
            if index == failing:
                wait_until(lambda: sync.flush() or (array == 3).all())
                raise KeyError("the user's own")
            wait_until(lambda: sync.size == 2)
            share = list(sync.sampler(10))
            for _ in range(10):
                array += 100
                sync.step()
        return array, sync.is_leader, share

    futures = start_ranks(3, work)
    assert isinstance(futures.pop(failing).exception(), KeyError)
    arrays, leading, shares = zip(*(each.result() for each in futures), strict=True)
    assert np.array_equal(*arrays) and 2002 <= arrays[0].min() <= arrays[0].max() <= 2003
    assert sorted(leading) == [False, True]
    assert sorted(shares[0] + shares[1]) == list(range(10))


def test_a_value_that_is_not_finite_reaches_nobody():
    def work(index, join):
        with join(array := zeros(), merge="sum") as sync:
            array[2500] += np.nan if index else 1
            sync.step()
        return array

    healthy, diverged = start_ranks(2, work)
    assert healthy.result().sum() == 1
    with pytest.raises(DivergedError, match=r"Value 2500 .* not finite"):
        diverged.result()
    assert "Value 2500" in str(pickle.loads(pickle.dumps(diverged.exception())))


@pytest.mark.parametrize(("steps", "share"), [(0, 0.5), (199, 0.75), (399, 1)])
def test_the_state_restores_the_step_count_and_with_it_the_ramp(steps, share):
    with IBSync(zeros(1)) as before:
        for _ in range(steps):
            before.step()
    state = json.loads(json.dumps(before.state_dict()))

    def work(index, join):
        with join(array := zeros(), ramp_steps=400, look_ahead=0) as sync:
            sync.load_state_dict(state)
            if index == 0:
                array += 1
                sync.step()
        return array[0], sync.steps

    assert run_ranks(2, work) == [(pytest.approx(share, abs=0.002), steps + 1)] * 2


def test_no_look_ahead_is_left_at_the_end():
    def work(index, join):
        with join(array := zeros(), ramp_steps=0, look_ahead=2) as sync:
            for _ in range(0 if index else 5):
                array += 1
                sync.step()
            assert index or array[0] == pytest.approx(7, abs=0.05)
        return array

    assert all((array == 5).all() for array in run_ranks(2, work))


def test_it_takes_every_option_of_the_command_line(tmp_path):
    assert set(OPTIONS) <= set(inspect.signature(IBSync).parameters)
    with IBSync(zeros(), metrics=tmp_path / "run.jsonl") as sync:
        sync.step()
    last = json.loads((tmp_path / "run.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["job_steps"]) == ("stats", 1)


def test_arrays_need_no_torch():
    code = (
        "import sys, numpy, ibsync\n"
        "with ibsync.IBSync(numpy.ones(3, 'f')) as sync: sync.step(); list(sync.sampler(3))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_use_after_close(mode):
    sync = IBSync(zeros(), mode=mode)
    sync.close()
    sync.close()
    for call in (sync.step, sync.flush, sync.__enter__, lambda: sync.sampler(3)):
        with pytest.raises(ClosedError, match="has been closed"):
            call()
    assert sync.stats()["steps"] == 0


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.zeros(3), {}, "is of float64"),
        (zeros()[::2], {}, "contiguous"),
        (zeros() + np.nan, {}, "not finite"),
        ("model.pt", {}, "This str is none of them"),
        (zeros(), {"optimizer": "SGD"}, "With an array, call step"),
        (zeros(), {"merge": "avg"}, "adaptive, mean or sum"),
        (zeros(), {"look_ahead": -1}, "look_ahead is -1"),
        (zeros(), {"ramp_steps": 0.5}, "ramp_steps is 0.5"),
        (zeros(), {"clients": 1}, "give port="),
        (zeros(), {"metrics": 3}, "metrics is 3"),
    ],
)
def test_bad_arguments(array, options, message):
    with pytest.raises(InputError, match=message):
        IBSync(array, **options)


def test_bad_states_and_samplers():
    with IBSync(zeros()) as sync:
        sync.sampler(10)
        good = sync.state_dict()
        for bad in (
            None,
            {},
            good | {"version": 3},
            good | {"steps": -1},
            good | {"samplers": [1]},
        ):
            with pytest.raises(InputError, match="not a state_dict of IBSync"):
                sync.load_state_dict(bad)
        with pytest.raises(InputError, match="of 11 samples, but this one has 10"):
            sync.load_state_dict(good | {"samplers": [good["samplers"][0] | {"samples": 11}]})
        with pytest.raises(InputError, match="with a length"):
            sync.sampler(iter([1]))
        with pytest.raises(InputError, match=r"Save its state_dict"):
            pickle.dumps(sync)
