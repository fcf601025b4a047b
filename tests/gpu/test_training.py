"""Whole jobs with GPU solvers."""

import os
import signal
import sys

import pytest
import torch
from library.threads import run_ranks

from harness import Process, free_port, jobs

# ib-train, whose first two solvers have a GPU's context on the CPU, and whose third is slow.
STAGED = """
import os, sys
# As beside a bare torch.
sys.modules.update(dict.fromkeys(["cramjam", "google_crc32c", "h5py", "lmdb"]))
from ibsync.cli.train import main
from ibsync.sync.tensors import contexts
from ibsync.train.worker.worker import Worker

build = Worker._build
def build_staged(self, *arguments):
    def is_in_host_memory(_):
        os.write(1, b"Solver %d\\n" % self._index)
        return self._index == 2

    contexts.is_in_host_memory = is_in_host_memory
    os.environ["TRAIN_PAUSE"] = "0.1" if self._index == 2 else "0.002"
    built = build(self, *arguments)
    self._solver.net.context.runs_ahead = self._index != 2
    return built

Worker._build = build_staged
sys.exit(main())
"""


def test_ib_train_with_two_gpu_contexts_and_a_slow_cpu_solver(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lmdb", None)
    solver = jobs.write_job(tmp_path, paced=True)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "OMP_NUM_THREADS": 1}
    output = Process([sys.executable, "-uc", STAGED, solver, 3], tmp_path, env).finish()
    assert output.count("Solver 0\n") == output.count("Solver 2\n") == 1
    assert jobs.accuracy(output) > 0.95 and len(jobs.digests(output)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "words", ["0:0", "0:0 --precision=bf16", "0:0:2", "0:0:0 --mode=sync", "0:1 --mode=sync"]
)
def test_ib_train_on_a_gpu(tmp_path, words):
    output = Process(["ib-train", jobs.write_job(tmp_path), *words.split()], tmp_path).finish()
    assert jobs.accuracy(output) > 0.95 and "CuPy failed" not in output


@pytest.mark.gpu
def test_ranks_on_a_gpu_outlive_rank_0(tmp_path):
    solver, port = jobs.write_job(tmp_path, paced=True), free_port()
    rest = [port, solver, "0:0", *jobs.settings(max_iter=3000)]
    first, *others = (
        Process(["ib-train", word, *rest], tmp_path, {"PYTHONPATH": tmp_path})
        for word in (2, "127.0.0.1", "127.0.0.1")
    )
    first.wait_for(r"Iteration 200 \(")
    first.signal(signal.SIGKILL)
    outputs = [each.finish() for each in others]
    one, other = jobs.digests(*outputs)
    assert one == other and jobs.accuracy(*outputs) > 0.95


@pytest.mark.gpu
def test_a_loop_with_loss_scaling_beside_one_whose_step_is_a_cuda_graph():
    model = torch.nn.Linear(4, 1, bias=False, device="cuda")
    torch.nn.init.zeros_(model.weight)
    optimizer, x = torch.optim.SGD(model.parameters(), 1), -torch.ones(4, device="cuda")
    model.weight.grad = x[None].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()

    def work(index, join):
        mine = torch.nn.Linear(4, 1, bias=False, device="cuda") if index else model
        if not index:
            with join(mine, merge="sum") as sync:
                for _ in range(20):
                    graph.replay()
                    sync.step()
            return mine.weight.tolist()
        scaler, own = torch.GradScaler(init_scale=16), torch.optim.SGD(mine.parameters(), 1)
        with join(mine, own, merge="sum"):
            for step in range(11):
                own.zero_grad()
                with torch.autocast("cuda", torch.float16):
                    loss = mine(x).sum() * (torch.inf if step == 5 else 1)
                scaler.scale(loss).backward()
                scaler.step(own)
                scaler.update()
        return mine.weight.tolist()

    assert run_ranks(2, work) == [[[30] * 4]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_sync_mode_averages_a_gpus_gradients(own_stream):
    def work(index, join):
        with (
            torch.cuda.stream(torch.cuda.Stream() if own_stream else None),
            torch.autograd.set_multithreading_enabled(False),  # The ranks would share its thread.
        ):
            weights = [torch.zeros(300_000, device="cuda", requires_grad=True) for _ in range(8)]
            optimizer = torch.optim.SGD(weights, 1)
            with join(weights, optimizer, mode="sync"):
                for _ in range(5):
                    optimizer.zero_grad()
                    sum((2 + 8 * index) * each.sum() for each in weights).backward()
                    optimizer.step()
            return torch.cat(weights).unique().tolist()

    assert run_ranks(2, work) == [[-30]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_cupy_arrays(own_stream):
    cupy = pytest.importorskip("cupy")

    def work(index, join):
        with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
            array = cupy.zeros(5_000_001, cupy.float32)
            with join([("array", array)] if own_stream else array, merge="sum") as sync:
                for _ in range(20 + index):
                    array += 1
                    sync.step()
            return float(array.min()), float(array.max())

    assert run_ranks(2, work) == [(41, 41)] * 2
