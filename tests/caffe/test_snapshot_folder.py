"""A folder of snapshots, a release's too: which is the latest, and what is pruned or mended."""

import functools
import os
import shutil
from pathlib import Path

import pytest

from ibsync.caffe.formats import saved_files
from ibsync.caffe.solver import snapshot
from ibsync.errors import IBSyncError

both_formats = pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])


def on_disk():
    return {path.name.split(".")[0] for path in Path().glob("out*.solverstate*")}


def latest():
    return snapshot.find_latest("out").name.split(".")[0]


def solver_of_run(project, form, run_id, epoch, **options):
    """As on a rank whose last view of the job has this number."""
    solver = project.solver(f"snapshot_format={form}", **options)
    solver.run = snapshot.begin_run("out", run_id)
    solver.run.epoch = epoch
    solver.snapshot = functools.partial(solver.snapshot, run=solver.run)
    return solver


def write_emergency(solver, iteration, rank):
    return solver.snapshot(iteration, emergency_prefix=snapshot.emergency_prefix("out", rank))


def write_as_caffe(solver, iteration):
    path = solver.snapshot(iteration).state
    state = saved_files.read_state(path)
    state.resume = None
    saved_files.write_state(path, state, hdf5=path.suffix == ".h5")


@both_formats
def test_the_latest_is_the_last_whole_pair_whatever_the_clock_says(project, form):
    assert snapshot.find_latest("none/out") is None
    solver = project.solver(f"snapshot_format={form}")
    pairs = {iteration: solver.snapshot(iteration) for iteration in (100, 9, 11, 10, 200)}
    for age, pair in enumerate(reversed(pairs.values())):
        os.utime(pair.state, (age, age))
    pairs[200].model.unlink()
    other = project.solver("snapshot_prefix=out_iter_5").snapshot(300)
    assert snapshot.find_latest("out") == pairs[10].state
    snapshot.prune("out", 2)
    kept = {*pairs[10], *pairs[11], pairs[200].state, *other}
    assert set(Path().glob("out*")) == kept


@both_formats
@pytest.mark.parametrize("resumed", [False, True], ids=["afresh", "from an older snapshot"])
def test_a_later_run_comes_after_a_longer_one(project, form, resumed):
    longer = project.solver()
    states = [longer.snapshot(iteration).state for iteration in (3, 600, 900)]
    later = project.solver(f"snapshot_format={form}")
    if resumed:
        later.restore(states[0])
    later.snapshot(6)
    assert latest() == "out_iter_6"
    snapshot.prune("out", 2)
    assert on_disk() == {"out_iter_900", "out_iter_6"}


@both_formats
def test_the_side_that_went_on_is_preferred_and_never_displaced(project, form):
    cut_off, behind = (solver_of_run(project, form, 7, epoch=1) for _ in range(2))
    cut_off.snapshot(100)
    write_emergency(cut_off, 300, rank=0)
    write_emergency(behind, 290, rank=1)
    assert latest() == "out_emergency_rank0_iter_300"

    went_on = solver_of_run(project, form, 7, epoch=2)
    project.train(went_on, 0, 1)
    state = went_on.snapshot(200).state
    with pytest.raises(IBSyncError, match="the job has gone on without this rank"):
        cut_off.snapshot(200)
    snapshot.prune("out", 1, cut_off.snapshot(400))  # A leader that does not know yet.
    write_emergency(cut_off, 500, rank=0)
    snapshot.prune("out", 1, cut_off.snapshot(400))
    assert snapshot.find_latest("out") == state and behind.restore(state) == 200
    assert behind.digest() == went_on.digest()
    assert on_disk() == {"out_iter_200", "out_iter_400"}


def test_emergency_snapshots_do_not_count_among_those_kept(project):
    solver = solver_of_run(project, "BINARYPROTO", 7, epoch=1)
    solver.snapshot(100)
    write_emergency(solver, 150, rank=2)
    solver.run.epoch = 2
    snapshot.prune("out", 2, solver.snapshot(200))
    assert on_disk() == {"out_iter_100", "out_emergency_rank2_iter_150", "out_iter_200"}
    snapshot.prune("out", 2, solver.snapshot(300))
    assert on_disk() == {"out_iter_200", "out_iter_300"}


@pytest.mark.parametrize("earlier_wrote", [False, True])
def test_a_rank_that_wakes_during_a_later_run_comes_before_it(project, earlier_wrote):
    frozen = solver_of_run(project, "BINARYPROTO", 9, epoch=5)
    if earlier_wrote:
        frozen.snapshot(3)
    solver_of_run(project, "BINARYPROTO", 8, epoch=1).snapshot(6)
    write_emergency(frozen, 900, rank=1)
    assert latest() == "out_iter_6"


def test_a_solver_that_takes_over_the_snapshots_comes_after_the_last(project):
    first, second = (solver_of_run(project, "BINARYPROTO", 7, 0, index=index) for index in (0, 1))
    first.snapshot(3), first.snapshot(6), second.snapshot(5)
    assert latest() == "out_iter_5"


@both_formats
def test_caffes_snapshots_come_first_unless_they_continue_ours(project, form):
    caffe = project.solver(f"snapshot_format={form}")
    for iteration in (20, 3):
        write_as_caffe(caffe, iteration)
    assert latest() == "out_iter_20"
    snapshot.prune("out", 2, project.solver().snapshot(6))
    assert latest() == "out_iter_6" and on_disk() == {"out_iter_20", "out_iter_6"}
    write_as_caffe(caffe, 30)
    assert latest() == "out_iter_30"


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_a_snapshot_of_version_0_1_0_opens_whole(project, logged, suffix):
    for kind in ("caffemodel", "solverstate"):
        shutil.copy(Path(__file__).parent / f"released/out_iter_3.{kind}{suffix}", ".")
    solver = project.solver(seed=99)
    assert solver.restore(snapshot.find_latest("out")) == 3
    assert solver.digest() == "a78d64e331f3c37a286cc104fbc44bf8ceadf48440f7f8885eab13df787a61e3"
    assert "It holds the histories of 2 solvers" in logged.messages
    assert project.train(solver, 3, 5) == pytest.approx([1.338658, 2.430073], rel=1e-5)
    snapshot.prune("out", 1, solver.snapshot(2))
    assert on_disk() == {"out_iter_2"}


def test_what_a_killed_writer_left_is_finished_or_cleared_away(project):
    solver, gone = project.solver("snapshot_prefix=run/out"), 2**22 + 1  # Above any process's id.
    pair = solver.snapshot(3)
    old_state = pair.state.read_bytes()
    solver.step(0)
    solver.snapshot(3).state.rename(f"run/.{pair.state.name}.{gone}")
    pair.state.write_bytes(old_state)
    halves = [Path(f"run/.out_iter_4.{kind}.{gone}") for kind in ("caffemodel", "solverstate")]
    others = [Path(f"run/.other_iter_4.caffemodel.{gone}"), Path("run/.out_iter_5.caffemodel.1")]
    for path in halves + others:
        path.write_text("half")
    assert snapshot.find_latest("run/out") == pair.state
    assert project.solver().restore(pair.state) == 3
    assert {*solver.snapshot(6), *pair, *others} == set(Path("run").iterdir())


def test_another_job_may_mend_the_folder_between_the_two_renames(project, monkeypatch):
    rename = Path.replace

    def rename_and_mend(path, target):
        rename(path, target)
        snapshot.mend(Path())

    monkeypatch.setattr(Path, "replace", rename_and_mend)
    state = project.solver().snapshot(3).state
    assert project.solver().restore(state) == 3
