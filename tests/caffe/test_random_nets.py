"""Random nets and solvers train as in real Caffe. IBSYNC_RANDOM_NETS=START:STOP picks the seeds."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

from ibsync.caffe.formats import saved_files
from ibsync.caffe.net import weights

Drawing = runpy.run_path(str(Path(__file__).with_name("random_nets.py")))["Drawing"]
SEEDS = range(*map(int, os.environ.get("IBSYNC_RANDOM_NETS", "0:60").split(":")))
CAFFE_TRAINS = """
import sys, caffe
for folder in sys.argv[1:]:
    print(folder, file=sys.stderr, flush=True)
    solver = caffe.get_solver(folder + "/solver.prototxt")
    solver.net.copy_from(folder + "/first")
    solver.step(4)
    solver.net.save(folder + "/theirs")
"""


def differences(folder):
    """Yield the blobs that are further from Caffe's than a hundredth of the way they have come."""
    first, ours, theirs = (saved_files.read_model(folder / x) for x in ("first", "ours", "theirs"))
    assert ours.keys() == theirs.keys()
    for layer, blobs in theirs.items():
        for index, values in blobs.items():
            error = np.abs(ours[layer][index] - values).max()
            moved = np.abs(first[layer][index] - values).max()
            if not error <= 0.01 * moved + 1e-5:
                yield f"{folder}: blob {index} of {layer} moved {moved:g}, and is off by {error:g}"


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_a_gpu_gives_the_cpus_weights(project, gpu, seed):
    folder = Drawing(str(seed), seed).folder
    for name, device in (("theirs", "cpu"), ("ours", gpu)):
        solver = project.solver(path=folder / "solver.prototxt", device=device)
        weights.save(solver.net, folder / "first")
        project.train(solver, 0, 4)
        weights.save(solver.net, folder / name)
        solver.close()
    assert not list(differences(folder))


@pytest.mark.real_caffe
def test_four_steps_give_caffes_weights(project, real_caffe, monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "2")
    folders = [Drawing(str(seed), seed).folder for seed in SEEDS]
    for folder in folders:
        solver = project.solver(path=folder / "solver.prototxt")
        weights.save(solver.net, folder / "first")
        project.train(solver, 0, 4)
        weights.save(solver.net, folder / "ours")
        solver.close()
    real_caffe("python", "-c", CAFFE_TRAINS, *folders)
    assert not (found := [each for folder in folders for each in differences(folder)]), found
