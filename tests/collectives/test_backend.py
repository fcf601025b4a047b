"""`init_process_group("ibsync")` stands in for Gloo."""

import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from collectives.threads import run_ranks

from harness import Hosts, Process, free_port
from ibsync import ClosedError, ClusterError, InputError
from ibsync.collectives.backend.process_group import ProcessGroup
from ibsync.collectives.backend.store import group_from_store

HERE = Path(__file__).parent

ENDLESS = """
import torch, torch.distributed as dist
dist.init_process_group("ibsync")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for step in range(10**9):
    model(torch.ones(4)).sum().backward()
    if step == 5:
        print("training over", dist.group.WORLD._group.transport, flush=True)
"""


@pytest.fixture
def env(tmp_path):
    """Shows torch the project's entry point, as an installation does, wherever the tests run."""
    project = (HERE.parent.parent / "pyproject.toml").read_text()
    target = re.search(r'entry-points."torch.backends"]\nibsync = "(.*)"', project)[1]
    (folder := tmp_path / "entry-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: entry\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[torch.backends]\nibsync = {target}\n")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {"PYTHONPATH": path, "OMP_NUM_THREADS": 1, "MASTER_PORT": free_port()}


def test_a_ddp_script_ends_as_over_gloo(env, tmp_path):
    env |= {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, HERE / "ddp_script.py", "gloo", "ibsync", "ibsync"]
    for rank in [Process(command, tmp_path, {**env, "RANK": rank}) for rank in range(3)]:
        rank.finish()
    gloo, ours, again = (
        [torch.load(tmp_path / f"{turn}.{rank}.pt") for rank in range(3)] for turn in range(3)
    )
    torch.testing.assert_close(again, ours, rtol=0, atol=0)
    for name, tolerance in {"plain": 1e-5, "uneven": 1e-5, "compressed": 1e-3, "rest": 0}.items():
        for rank in range(3):
            torch.testing.assert_close(ours[rank][name], gloo[rank][name], rtol=0, atol=tolerance)
            if name != "rest":
                torch.testing.assert_close(ours[rank][name], ours[0][name], rtol=0, atol=0)


@pytest.mark.gpu
def test_a_ddp_script_ends_alike_on_all_ranks_of_a_gpu(env, tmp_path):
    env |= {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    found = {}
    for device in ("cpu", "cuda"):
        command = [sys.executable, HERE / "ddp_script.py", "ibsync"]
        for rank in [
            Process(command, tmp_path, {**env, "RANK": n, "DEVICE": device}) for n in (0, 1)
        ]:
            rank.finish()
        found[device] = [torch.load(tmp_path / f"0.{rank}.pt", "cpu") for rank in (0, 1)]
    for name in ("plain", "uneven", "compressed"):
        torch.testing.assert_close(*(each[name] for each in found["cuda"]), rtol=0, atol=0)
    for on_cpu, on_gpu in zip(found["cpu"], found["cuda"], strict=True):
        torch.testing.assert_close(on_gpu["rest"], on_cpu["rest"], rtol=0, atol=0)


@pytest.mark.hosts
def test_two_machines_train_until_one_is_killed(env):
    with Hosts(2) as hosts:
        ranks = [
            hosts.start(
                rank,
                [sys.executable, "-c", ENDLESS],
                {**env, "RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": master},
            )
            for rank, master in enumerate(["localhost", hosts.address(0)])
        ]
        ranks[0].wait_for("training over TCP")
        ranks[1].signal(signal.SIGKILL)
        ranks[0].wait_for(r"rank 1 on 10\.78\.0\.2 has ended without closing")
        assert ranks[0].popen.wait(60) == 1


def test_refusals_and_mismatches_are_errors():
    store = dist.HashStore()

    def work(rank):
        group = ProcessGroup(group_from_store(store, rank, 2, 60))
        with pytest.raises(InputError, match="must be a rank, 0 to 1"):
            group.send([torch.ones(1)], 2, 0)
        with pytest.raises(InputError, match="must have 2"):
            group.allgather([[torch.ones(1)]], [torch.ones(1)]).wait()
        assert group.allreduce([torch.ones(1)], dist.ReduceOp.AVG).result()[0].item() == 1
        work = group.allreduce([torch.ones(1 + rank)])
        with pytest.raises(ClusterError, match="calls do not match"):
            work.wait()
        with pytest.raises(RuntimeError, match="calls do not match"):
            work.get_future().wait()
        assert not work.is_success()
        group.shutdown()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))


def test_a_callback_may_make_calls_and_wait_for_them():
    """As PowerSGD's hook does. On rank 0 the first call ends after it has got its callback."""
    queued = threading.Event()

    def work(group):
        backend, blocking = ProcessGroup(group), dist.AllreduceOptions()
        blocking.asyncOp = False

        def twice_more(future):
            backend.allreduce(future.value(), blocking)
            again = backend.allreduce(future.value())
            again.wait(timedelta(seconds=60))
            return again.get_future().wait()[0]

        if group.rank:
            assert queued.wait(60)
        first = backend.allreduce([torch.ones(1)])
        if group.rank:
            first.wait()
        chained = first.get_future().then(twice_more)
        second = backend.allreduce([torch.ones(2)])
        queued.set()
        got = chained.wait().tolist(), second.result()[0].tolist()
        backend.shutdown()
        return got

    assert run_ranks(2, work) == [([8], [2, 2])] * 2


def test_messages_keep_their_order_and_outlive_their_sender():
    closed = threading.Event()

    def work(group):
        backend = ProcessGroup(group)
        if group.rank:
            for value in range(20):
                backend.send([torch.full((3, 2), value, dtype=torch.bfloat16)], 0, value % 2)
            backend.send([torch.ones(0)], 0, 5)
            backend.send([torch.ones(2)], 0, 6)
            backend.shutdown()
            return closed.set()
        assert closed.wait(60)
        got = [torch.zeros(2, 3, dtype=torch.bfloat16).T for _ in range(20)]
        for each in [backend.recv([each], 1, index < 10) for index, each in enumerate(got)]:
            each.wait()
        assert [int(each.mean()) for each in got] == [*range(1, 20, 2), *range(0, 20, 2)]
        backend.recv([torch.ones(0)], 1, 5).wait()
        with pytest.raises(InputError, match="sent 8 bytes, but the tensor of the recv has 12"):
            backend.recv([torch.ones(3)], 1, 6).wait()
        with pytest.raises(ClusterError, match="that rank has left"):
            backend.recv([torch.ones(1)], 1, 0).wait()
        unanswered = backend.recv_anysource([torch.ones(1)], 0)
        backend.shutdown()
        with pytest.raises((ClosedError, ClusterError), match="closed"):
            unanswered.wait()

    run_ranks(2, work)


def test_a_message_that_never_comes_fails_the_group():
    failed = threading.Event()

    def work(group):
        backend = ProcessGroup(group)
        if group.rank:
            with pytest.raises(ClusterError, match=r"in recv from rank 0 .* with tag 7"):
                backend.recv([torch.ones(1)], 0, 7).wait()
            failed.set()
        assert failed.wait(60)
        backend.shutdown()

    run_ranks(2, work, call_timeout=3)


def sized(*counts):
    return [torch.ones(count) for count in counts]


UNEQUAL_SIZES = {
    "has 2 elements, but one in the list that must match it has 3": [
        lambda backend, rank: backend.allgather([sized(3, 3)], sized(2)),
        lambda backend, rank: backend.reduce_scatter(sized(2), [sized(3, 3)]),
        lambda backend, rank: backend.gather([sized(2, 3)], sized(2), dist.GatherOptions()),
        lambda backend, rank: backend.scatter(sized(2), [sized(2, 3)], dist.ScatterOptions()),
    ],
    "uneven sizes": [
        lambda backend, rank: backend.allgather([sized(3, 1 + rank)], sized(3 - rank)),
    ],
    "expects 1 elements from rank 0 in all_to_all, which sends it 2": [
        lambda backend, rank: backend.alltoall(sized(2 - rank, 2), sized(2, 2)),
    ],
}


@pytest.mark.parametrize(
    ("message", "call"), [(text, call) for text, calls in UNEQUAL_SIZES.items() for call in calls]
)
def test_sizes_that_disagree_are_not_padded_or_cut(message, call):
    def work(group):
        backend = ProcessGroup(group)
        with pytest.raises((InputError, ClusterError), match=message):
            call(backend, group.rank).wait()
        backend.shutdown()

    run_ranks(2, work)


@pytest.mark.parametrize("name", ["Broadcast", "Reduce", "Gather", "Scatter"])
@pytest.mark.parametrize(
    ("roots", "message"),
    [((0, 1), "root 0.*root 1|root 1.*root 0"), ((1, 0), "do not match"), ((2, 2), "0 to 1")],
)
def test_ranks_must_agree_on_a_root_that_exists(name, roots, message):
    def work(group):
        backend, options = ProcessGroup(group), getattr(dist, f"{name}Options")()
        options.rootRank = roots[group.rank]
        roots_list = [sized(2, 2)] * (options.rootRank == group.rank)
        given = {"Gather": [roots_list, sized(2)], "Scatter": [sized(2), roots_list]}
        with pytest.raises((InputError, ClusterError), match=message):
            getattr(backend, name.lower())(*given.get(name, [sized(2)]), options).wait()
        backend.shutdown()

    run_ranks(2, work)


def test_uneven_sizes_that_agree():
    def work(group):
        backend, gathered, part = ProcessGroup(group), sized(1, 2), sized(1 + group.rank)
        backend.allgather([gathered], [part[0] * (5 + group.rank)]).wait()
        backend.reduce_scatter(part, [gathered]).wait()
        backend.shutdown()
        return part[0].tolist()

    assert run_ranks(2, work) == [[10], [12, 12]]
