"""Every collective gives numpy's result, with the same bits on every rank."""

import itertools
import sys
import threading

import numpy as np
import pytest
import torch
from collectives import battery
from collectives.threads import run_ranks

from harness import run_on_hosts
from ibsync import Group, InputError
from ibsync.collectives.overlap import Overlap


@pytest.mark.parametrize("shm", ["on", "off"])
@pytest.mark.parametrize("ranks", range(1, 9))
def test_agrees_with_numpy(ranks, shm):
    def work(group):
        assert ranks == 1 or group.transport == {"on": "shared memory", "off": "TCP"}[shm]
        return battery.check_everything(group)

    assert len(set(run_ranks(ranks, work, shm=shm))) == 1


@pytest.mark.parametrize("machines", ["aabb", "abcabca", "abbbbb"])
def test_machines_with_several_ranks(machines):
    assert len(set(run_ranks(machines, battery.check_everything))) == 1


def test_a_repeated_run_gives_the_same_bits():
    assert run_ranks("aabbc", battery.check_everything) == run_ranks(
        "aabbc", battery.check_everything
    )


@pytest.mark.hosts
def test_hosts_with_a_lossy_link():
    command = [sys.executable, battery.__file__, "10.78.0.1", 7000, 2]
    results = run_on_hosts(2, command, loss="0.1")
    assert [each.status for each in results] == [0, 0], results
    assert results[0].output == results[1].output
    assert "4 ranks by TCP between machines, shared memory within them" in results[0].output


def test_more_data_than_any_buffer_holds():
    def work(group):
        battery.check_reductions(group, 6_000_011, "float32", "mean")

    run_ranks("aab", work)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
def test_every_16_bit_value_rounds_as_in_torch(dtype, op):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    pair = [torch.cat([every] * 3), torch.cat([shuffled, every.roll(1), every.roll(1500)])]
    peer = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}[op]
    for got in run_ranks(2, lambda group: group.all_reduce(pair[group.rank].clone(), op)):
        torch.testing.assert_close(got, peer(*pair), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "min", "max"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nans_and_signed_zeros_have_the_same_bits_everywhere(dtype, op):
    special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.0, np.finfo(dtype).smallest_subnormal]
    rows = np.array(list(itertools.product(special, repeat=2)), dtype).T.copy()

    def work(group):
        torch.set_flush_denormal(group.rank == 1 and dtype != "float16")  # For this thread only.
        return group.all_reduce(rows[group.rank].copy(), op)

    first, second = run_ranks(2, work)
    assert first.tobytes() == second.tobytes()
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(first, getattr(np, op)(rows, axis=0))


@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 60000), ("int8", -127), ("uint32", 2**32 - 1)]
)
def test_a_mean_does_not_overflow(dtype, value):
    for got in run_ranks(3, lambda group: group.all_reduce(np.full(5, value, dtype), "mean")):
        battery.same(got, np.full(5, value, dtype))


def test_booleans_bits_and_complex_numbers():
    def work(group):
        flags = np.array([True, group.rank == 0, False])
        assert group.all_reduce(flags.copy()).tolist() == [True, True, False]
        assert group.all_reduce(flags, "min").tolist() == [True, False, False]
        bits = np.array([1 << 40 | 1 << group.rank])
        got = [group.all_reduce(bits.copy(), op)[0] for op in ("and", "or", "xor")]
        assert got == [1 << 40, 1 << 40 | 3, 3]
        assert group.all_reduce(torch.tensor([1 + 2j * group.rank]), "mean").item() == 1 + 1j
        assert group.all_gather(np.array(f"rank {group.rank}")).tolist() == ["rank 0", "rank 1"]

    run_ranks(2, work)


def test_any_layout_is_taken_by_its_logical_order():
    whole = np.arange(24.0).reshape(4, 6)

    def work(group):
        mixed = whole.copy(order="CF"[group.rank])
        battery.same(group.all_reduce(mixed), 2 * whole)
        strided = whole.copy()
        group.all_reduce(strided[:, ::2])
        battery.same(strided, whole * [2, 1, 2, 1, 2, 1])
        tensor = torch.tensor(whole, requires_grad=True)
        group.all_reduce(tensor.t())
        assert torch.equal(tensor, torch.tensor(2 * whole))
        assert group.all_reduce(torch.tensor(3)).item() == group.all_reduce(np.array(3)) == 6
        assert group.reduce_scatter(torch.ones(4, 3, dtype=torch.bfloat16)).shape == (2, 3)
        unaligned = np.zeros(8 * 50000 + 1, np.uint8)[1:].view(np.float64)
        unaligned[:] = 1.5
        assert (group.all_reduce(unaligned) == 3).all()
        shifted = np.arange(50001.0)
        battery.same(group.all_reduce(shifted[:-1], out=shifted[1:]), 2 * np.arange(50000.0))

    run_ranks(2, work)


BAD_CALLS = {
    "not list": lambda group: group.all_reduce([1.0]),
    "no operation 'avg'": lambda group: group.all_reduce(np.ones(2), "avg"),
    "float64 have no 'xor'": lambda group: group.all_reduce(np.ones(2), "xor"),
    ">f4 have no 'sum'": lambda group: group.all_reduce(np.ones(2, ">f4")),
    "object cannot be sent": lambda group: group.broadcast(np.array([None])),
    "read-only": lambda group: group.all_reduce(np.broadcast_to(1.0, 3)),
    "multiple of 2": lambda group: group.reduce_scatter(np.ones(3)),
    "out= has 3 of float64": lambda group: group.all_gather(np.ones(3), out=np.ones(3)),
    "out= has 3 of int64": lambda group: group.all_reduce(np.ones(3), out=np.arange(3)),
    "0 to 1": lambda group: group.broadcast(np.ones(3), 2),
    "dense": lambda group: group.all_reduce(torch.eye(2).to_sparse()),
}


def test_a_bad_call_is_refused_and_the_group_goes_on():
    def work(group):
        for message, call in BAD_CALLS.items() if group.rank else ():
            with pytest.raises(InputError, match=message):
                call(group)
        return group.all_reduce(np.ones(1))[0]

    assert run_ranks(2, work) == [2, 2]


@pytest.mark.gpu
def test_cuda_tensors():
    def work(group):
        values = torch.arange(100003.0, device="cuda")
        assert torch.equal(group.all_reduce(values.clone()), 2 * values)
        assert torch.equal(group.all_gather(values), torch.stack([values, values]))

    run_ranks(2, work)


@pytest.mark.parametrize("background", [False, True])
def test_a_tensor_can_still_grow_after_a_call(background):
    def work(group):
        tensor, overlap = torch.ones(3), Overlap(group)
        if background:
            overlap.start(lambda: group.all_reduce(tensor), [tensor]).result()
        else:
            group.all_reduce(tensor)
        overlap.close()
        return tensor.resize_(1000)[:3].tolist()

    assert run_ranks(2, work) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("floats", [3, 300_000])
def test_a_tensor_that_is_resized_during_a_call_keeps_its_memory_valid(floats, monkeypatch):
    flattened, resized, call = threading.Event(), threading.Event(), Group._call

    def call_late(group, *arguments):
        flattened.set()
        resized.wait()
        call(group, *arguments)

    def work(group):
        tensor, overlap = torch.ones(floats), Overlap(group)
        started = overlap.start(lambda: group.all_reduce(tensor), [tensor])
        flattened.wait()
        with pytest.raises((RuntimeError, InputError), match=r"not resizable|resized during"):
            try:
                tensor.resize_(2 * floats)
            finally:
                resized.set()
            started.result()
        overlap.drain()
        overlap.close()

    monkeypatch.setattr(Group, "_call", call_late)
    run_ranks(1, work)


@pytest.mark.parametrize("step", [1, 2])
def test_a_tensor_whose_storage_was_freed_is_refused(step):
    tensor = torch.ones(1000)[::step]
    tensor.untyped_storage().resize_(0)
    with Group() as group, pytest.raises(InputError, match="has been freed"):
        group.all_reduce(tensor)
