"""A rank that fails, or loses the job, saves its weights first."""

import os
import signal

import pytest

from harness import Hosts, free_port, jobs
from ibsync.caffe.solver import snapshot

ENDLESS = {"max_iter": 10**8, "test_interval": 0, "display": 10}
NO_REJOIN = ("--rejoin-timeout", 0)
QUICK = ("--peer-timeout", 2, *NO_REJOIN)
RESUME = "resume with --snapshot latest"


@pytest.fixture
def resume(train):
    """Resumes `latest` with no further step. Returns the log, after a test of the weights."""

    def run(solver, state, iteration):
        fields = {"max_iter": iteration, "test_interval": iteration, "snapshot_after_train": False}
        output = train(solver, "--snapshot", "latest", **fields).finish()
        assert f"Restoring previous solver status from {state}" in output
        assert jobs.accuracy(output) > 0.95
        return output

    return run


def start_on_hosts(hosts, solver, *options, envs=None):
    job = []
    for host in range(hosts.count):
        command = ["ib-train", hosts.address(0) if host else hosts.count - 1, 7000, solver]
        env = {"OMP_NUM_THREADS": 1, **(envs[host] if envs else {})}
        job.append(hosts.start(host, [*command, *QUICK, *options], env=env))
    return job


@pytest.mark.hosts
def test_an_outage_of_all(paced, resume):
    with Hosts(3) as hosts:
        job = start_on_hosts(hosts, paced, *jobs.settings(snapshot=250, **ENDLESS))
        job[0].wait_for(r"Iteration 300 \(")
        with hosts.outage():
            outputs = [rank.finish(1) for rank in job]
    assert all("Too few ranks" in output and RESUME in output for output in outputs)
    saved = [jobs.emergency_snapshot(output) for output in outputs]
    assert len({state for state, _ in saved}) == 3
    state, iteration = max(saved, key=lambda each: (each[1], each[0]))
    assert iteration >= len(jobs.iterations_shown(outputs[0])) * 10 - 60
    resume(paced, state, iteration)


@pytest.mark.hosts
def test_the_side_that_went_on_is_resumed_though_the_other_got_further(paced, resume, tmp_path):
    # The rank that is cut off trains on until its next snapshot, which waits for the others.
    fields = jobs.settings(snapshot=280, **ENDLESS)
    options = ("--max-staleness=1000", "--keep-snapshots=1", *fields)
    slow = {"TRAIN_PAUSE": 0.2}
    with Hosts(3) as hosts:
        cut_off, *others = start_on_hosts(hosts, paced, *options, envs=[{}, slow, slow])
        cut_off.wait_for(r"Iteration 300 \(")
        hosts.drop(0, 'iifname "eth0"')
        for host in (1, 2):
            hosts.drop(host, f"ip saddr {hosts.address(0)}")
        others[0].wait_for("now leads the job")
        others[0].signal(signal.SIGINT)
        went_on = "".join(rank.finish(130) for rank in others)
        _, further = jobs.emergency_snapshot(cut_off.finish(1))
    steps = [rank.find(r"state to .*_iter_(\d+)") for rank in others]
    iteration = int(max(steps, key=len)[-1])
    assert further > iteration
    output = resume(paced, tmp_path / f"out/tiny_iter_{iteration}.solverstate", iteration)
    assert jobs.digests(output)[0] == jobs.digests(went_on)[0]


@pytest.mark.parametrize(
    ("count", "options"),
    [(4, ("--min-ranks", 2)), (2, ("--mode", "sync"))],
    ids=["three of four", "rank 0 in sync mode"],
)
def test_the_other_ranks_fall_silent(ranks, paced, resume, count, options):
    *silent, last = ranks(count, paced, *QUICK, *options, **ENDLESS)
    silent[0].wait_for(r"Iteration 300 \(")
    for rank in silent:
        rank.signal(signal.SIGSTOP, whole_family=True)
    assert RESUME in last.finish(1)
    state, iteration = jobs.emergency_snapshot(last.output)
    assert iteration > 100
    resume(paced, state, iteration)


def test_a_rank_that_wakes_after_the_job_displaces_nothing(train, faulty, resume, tmp_path):
    options = (free_port(), faulty, *QUICK, "--keep-snapshots", 1, "--set=snapshot=100")
    server = train(1, *options)
    client = train("127.0.0.1", *options, env=jobs.signal_own_rank(signal.SIGSTOP))
    server.finish()
    client.signal(signal.SIGCONT, whole_family=True)
    assert jobs.emergency_snapshot(client.finish(1))[0].exists()
    resume(faulty, tmp_path / "out/tiny_iter_600.solverstate", 600)


FAULTS = {
    "bad input": ("1 / 0", 2),
    "sys.exit": ("import sys; sys.exit('no such image')", 2),
    "an unforeseen exception": (
        "import ibsync.caffe.solver.solver as s; s.Solver.apply_update = 0",
        1,
    ),
}


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_step_costs_no_earlier_one(train, faulty, fault, mode):
    statement, status = FAULTS[fault]
    options, quick = (faulty, "--mode", mode, "--snapshot", "latest"), {"TRAIN_PAUSE": 0}
    failed = train(*options, max_iter=60, env={"FAULT": statement, "FAULT_AT": 41, **quick})
    assert RESUME not in failed.finish(status, traceback="another exception")
    assert jobs.emergency_snapshot(failed.output)[1] == 40
    if fault == "sys.exit":
        assert failed.find(r"ib-train: .*'no such image'.*fault\.py:\d+")
    resumed = train(*options, max_iter=60, env=quick).finish()
    unbroken = train(*options, max_iter=60, snapshot_prefix="unbroken", env=quick).finish()
    assert jobs.digests(resumed) == jobs.digests(unbroken)


def test_both_solvers_of_a_rank_raise_in_sync_mode(train, faulty):
    env = {"FAULT": FAULTS["an unforeseen exception"][0], "FAULT_AT": 11}
    output = train(faulty, 2, "--mode", "sync", env=env).finish(1, traceback="another exception")
    state, iteration = jobs.emergency_snapshot(output)
    assert state.exists() and iteration == 10


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_batch_that_is_not_finite_costs_no_earlier_step(train, tmp_path, mode):
    (tmp_path / "fault.py").write_text(jobs.FAULT)
    norm = 'layer { name: "norm" type: "BatchNorm" bottom: "hidden" top: "hidden" }'
    solver = jobs.write_job(tmp_path, paced=True, middle=jobs.FAULTY + norm)
    options = (solver, "--mode", mode, "--snapshot", "latest", "--keep-snapshots", 1)
    env = {"FAULT": "top[0].data[...] = float('inf')", "FAULT_AT": 21}
    failed = train(*options, max_iter=30, env=env).finish(1)
    state, iteration = jobs.emergency_snapshot(failed)
    assert iteration == 20 and "diverged at iteration 20" in failed and RESUME not in failed
    unbroken = train(*options, max_iter=30).finish()
    assert "No snapshot starts with" in unbroken
    resumed = train(solver, "--mode", mode, "--snapshot", state, max_iter=30).finish()
    assert jobs.digests(resumed) == jobs.digests(unbroken)


def test_a_rank_that_leaves_beside_silent_ones_saves_its_weights(ranks, paced, tmp_path):
    leader, client = ranks(2, paced, "--peer-timeout", 4, **ENDLESS)
    leader.wait_for(r"Iteration 50 \(")
    client.signal(signal.SIGSTOP, whole_family=True)
    leader.signal(signal.SIGTERM)
    leader.wait_for("Snapshotting solver state")
    status = leader.popen.wait()  # It depends on whether the client was given up by then.
    assert status in (1, 143) and "the job goes on" not in leader.finish(status)
    assert snapshot.find_latest(f"{tmp_path}/out/tiny")


def test_a_leaving_rank_that_loses_the_majority_saves_its_weights(ranks, paced):
    leader, *others = ranks(3, paced, "--peer-timeout", 4, **ENDLESS)
    leader.wait_for(r"Iteration 50 \(")
    for rank in others:
        rank.signal(signal.SIGSTOP, whole_family=True)
    leader.signal(signal.SIGTERM)
    assert jobs.emergency_snapshot(leader.finish(1))[0].exists()


def test_a_fault_on_every_rank(ranks, faulty, resume):
    job = ranks(2, faulty, env={"FAULT": "1 / 0", "FAULT_AT": 150}, **ENDLESS)
    saved = dict(jobs.emergency_snapshot(rank.finish(2)) for rank in job)
    assert len(saved) == 2 and min(saved.values()) >= 149
    state = snapshot.find_latest(f"{faulty.parent}/out/tiny")
    resume(faulty, state, saved[state])


def test_the_buffer_is_saved_with_no_solver_and_no_data(train, paced, resume, tmp_path):
    run = train(paced, 2, **ENDLESS)
    run.wait_for(r"Iteration 300 \(")
    away = (tmp_path / "records").rename(tmp_path / "away")
    for solver in run.family()[1:]:
        os.kill(solver, signal.SIGKILL)
    state, iteration = jobs.emergency_snapshot(run.finish(1))
    assert iteration > 200
    away.rename(tmp_path / "records")
    assert "holds no data position" not in resume(paced, state, iteration)


def test_snapshots_dated_ahead_do_not_outlive_newer_ones(train, solver, tmp_path):
    train(solver, max_iter=40, snapshot=20).finish()
    for path in tmp_path.glob("out/*"):
        os.utime(path, (path.stat().st_mtime + 3600,) * 2)
    train(solver, "--keep-snapshots", 2, max_iter=15, snapshot=5).finish()
    assert {path.stem for path in tmp_path.glob("out/*")} == {"tiny_iter_10", "tiny_iter_15"}


def test_a_new_leaders_snapshots_come_after_those_on_its_own_disk(train, faulty, tmp_path):
    for _ in range(2):
        train(faulty, max_iter=1, snapshot_prefix="other/tiny").finish()
    port, options = free_port(), (faulty, "--keep-snapshots", 1)
    server = train(1, port, *options, env=jobs.signal_own_rank(signal.SIGKILL))
    client = train("127.0.0.1", port, *options, snapshot_prefix="other/tiny")
    server.finish(-signal.SIGKILL)
    client.finish()
    assert {path.stem for path in tmp_path.glob("other/*")} == {"tiny_iter_600"}
