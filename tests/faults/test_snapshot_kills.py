"""kill -9 at every moment of a snapshot that touches the disk."""

import itertools
import sys

import pytest

from harness import Process, jobs

# Forks a writer for each moment, which dies just before that call into the file system.
WRITER = """
import itertools, os, shutil, signal, sys
from ibsync.caffe.solver import snapshot
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.solver.solver import Solver

config = load_solver(sys.argv[1], overrides=[f"snapshot_format={sys.argv[2]}"])
solver, folder = Solver(config, seed=1), os.path.dirname(config.snapshot_prefix)
again = int(sys.argv[3])
snapshot.check_writable(config.snapshot_prefix)
solver.step(0)
digests = {solver.digest(): "old"}
solver.snapshot(1)
shutil.copytree(folder, "before")
solver.step(1)
digests[solver.digest()] = "new"

def die_at(moment):
    calls = itertools.count()
    names = {"open", "write", "flush", "fsync", "close", "replace", "rename", "unlink", "link"}
    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in names and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(watch)

for moment in itertools.count():
    shutil.rmtree(folder)
    shutil.copytree("before", folder)
    if not (child := os.fork()):
        die_at(moment)
        solver.snapshot(again)
        snapshot.prune(config.snapshot_prefix, 1)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    reader = Solver(config, seed=2)
    reader.restore(snapshot.find_latest(config.snapshot_prefix))
    print("Restored the", digests[reader.digest()], flush=True)
    reader.close()
    if not status:
        break
"""


@pytest.mark.parametrize(
    ("form", "iteration"), [("BINARYPROTO", 2), ("HDF5", 2), ("BINARYPROTO", 1)]
)
def test_the_latest_snapshot_is_always_whole(tmp_path, form, iteration):
    command = [sys.executable, "-c", WRITER, jobs.write_job(tmp_path), form, iteration]
    writer = Process(command, cwd=tmp_path, env={"OMP_NUM_THREADS": 1})
    writer.finish()
    found = writer.find(r"Restored the (\w+)")
    assert len(found) > 8
    assert [name for name, _ in itertools.groupby(found)] == ["old", "new"]
