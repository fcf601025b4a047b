"""Whole jobs with GPU solvers."""

import sys

import pytest
import torch
from library.threads import run_ranks

from harness import Process, jobs

# ib-train, whose first two solvers have a GPU's context on the CPU, and whose third is slow.
STAGED = """
import os, sys
from ibsync.cli.train import main
from ibsync.sync import contexts
from ibsync.train.worker import Worker

build = Worker.build
def build_staged(self, *arguments):
    def is_in_host_memory(_):
        os.write(1, b"Solver %d\\n" % self._index)
        return self._index == 2

    contexts.is_in_host_memory = is_in_host_memory
    os.environ["TRAIN_PAUSE"] = "0.1" if self._index == 2 else "0.002"
    built = build(self, *arguments)
    self._solver.net.context.runs_ahead = self._index != 2
    return built

Worker.build = build_staged
sys.exit(main())
"""

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_ib_train_with_two_gpu_contexts_and_a_slow_cpu_solver(tmp_path):
    solver = jobs.write_job(tmp_path, paced=True)
    env = {"PYTHONPATH": tmp_path, "OMP_NUM_THREADS": 1}
    output = Process([sys.executable, "-uc", STAGED, solver, 3], tmp_path, env).finish()
    assert output.count("Solver 0\n") == output.count("Solver 2\n") == 1
    assert jobs.accuracy(output) > 0.95 and len(jobs.digests(output)) == 1


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("devices", ["0:0", "0:0:2"])
def test_ib_train_on_a_gpu(tmp_path, devices):
    output = Process(["ib-train", jobs.write_job(tmp_path), devices], tmp_path).finish()
    assert jobs.accuracy(output) > 0.95 and "CuPy failed" not in output


@pytest.mark.gpu
@needs_gpu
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
