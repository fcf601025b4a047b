"""Signals, and ranks and solvers that come and go. Steps are paced, to leave time for them."""

import os
import re
import signal
import subprocess

import pytest

from harness import Process, free_port, jobs
from harness.processes import wait_until

ENDLESS = {"max_iter": 10**8, "test_interval": 0}


def states(folder):
    return sorted(path.name for path in folder.glob("out/*.solverstate"))


def test_sighup_snapshots_and_sigint_stops_where_a_resume_goes_on_exactly(train, paced, tmp_path):
    run = train(paced, **ENDLESS)
    run.wait_for(r"Iteration 50 \(")
    run.signal(signal.SIGHUP)
    hung_up = run.wait_for(r"solver state to .* (\S+)\n")
    run.wait_for(r"Iteration \d+ \(", len(jobs.iterations_shown(run.output)) + 1)
    run.signal(signal.SIGINT, whole_family=True)
    stopped = run.finish(130)
    assert len(states(tmp_path)) == 2
    last = int(re.findall(r"_iter_(\d+).solverstate", stopped)[-1])
    resumed = train(paced, "--snapshot", hung_up, env={"TRAIN_PAUSE": 0}, max_iter=last)
    assert jobs.digests(resumed.finish()) == jobs.digests(stopped)


def test_caffes_spelling_swaps_the_signals_effects(train, paced):
    effects = ["-sigint_effect", "snapshot", "-sighup_effect=stop"]
    job = train("train", "-solver", paced, *effects, max_iter=10**6)
    job.wait_for("Start training")
    job.signal(signal.SIGINT)
    job.wait_for(r"Snapshotting solver state")
    job.signal(signal.SIGHUP)
    assert job.finish(128 + signal.SIGHUP).count("Snapshotting solver state") == 2


def test_sigint_on_a_client_stops_the_job_and_cuts_a_test_short(ranks, paced, tmp_path):
    server, client = ranks(2, paced, max_iter=10**8, test_interval=50, test_iter=10**6)
    server.wait_for("Running the tests")
    client.signal(signal.SIGINT)
    assert len(set(jobs.digests(server.finish(130), client.finish(130)))) == 1
    assert len(states(tmp_path)) == 1


def test_ctrl_c_with_the_logs_reader_gone(paced, tmp_path):
    command = f"ib-train {paced} --local 2 {' '.join(jobs.settings(**ENDLESS))}"
    script = f"trap : INT; {command} 2>&1 | cat; exit ${{PIPESTATUS[0]}}"
    run = Process(["bash", "-c", script], cwd=tmp_path, env={"PYTHONPATH": tmp_path})
    run.wait_for(r"Iteration 50 \(")
    run.signal(signal.SIGINT, whole_family=True)
    run.finish(130)
    assert len(states(tmp_path)) == 1


def test_sigterm_to_every_process_gives_one_snapshot(ranks, paced, tmp_path):
    job = ranks(3, paced, 2, **ENDLESS)
    job[0].wait_for(r"Iteration 100 \(")
    for rank in job:
        rank.signal(signal.SIGTERM, whole_family=True)
    digests = jobs.digests(*(rank.finish(143) for rank in job))
    assert len(digests) == 3 and len(set(digests)) == 1
    assert len(list(tmp_path.glob("out/*"))) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_waiting_for_others(train, solver, number):
    run = train(1, free_port(), solver, 2)
    run.wait_for("Waiting for other boxes")
    run.signal(number)
    run.finish(128 + number)


def test_ranks_join_through_any_rank_and_leave_with_nothing_lost(ranks, train, paced, tmp_path):
    fields = {**ENDLESS, "display": 1}
    first, second = ranks(2, paced, **fields)
    third = train("127.0.0.1", second.find(r"on port (\d+)")[0], paced, **fields)
    third.wait_for("Start training")
    first.signal(signal.SIGTERM)
    assert "the job goes on" in first.finish(143) and not states(tmp_path)
    second.wait_for(r"Iteration \d+ \(", 20)
    second.signal(signal.SIGTERM)
    second.finish(143)
    third.wait_for(r"Iteration \d+ \(", 20)
    third.signal(signal.SIGTERM)
    third.finish(143)
    steps = [int(rank.find(r"This rank took (\d+)")[0]) for rank in (first, second, third)]
    assert states(tmp_path) == [f"tiny_iter_{sum(steps)}.solverstate"]


@pytest.mark.parametrize("victim", [0, 2], ids=["rank 0", "a client"])
def test_a_killed_ranks_iterations_are_done_by_the_others(ranks, paced, tmp_path, victim):
    job = ranks(3, paced, env={"TRAIN_PAUSE": 0.02}, max_iter=1200, display=1, snapshot=400)
    job[0].wait_for(r"Iteration 100 \(")
    killed = job.pop(victim)
    killed.signal(signal.SIGKILL)
    killed.finish(-signal.SIGKILL)
    outputs = [rank.finish() for rank in job]
    assert len(set(jobs.digests(*outputs))) == 1 and jobs.accuracy(*outputs) > 0.95
    assert all(f"Rank {victim} on 127.0.0.1 is gone" in output for output in outputs)
    assert len(states(tmp_path)) == 3
    # A line that was on its way to a leader that died is lost; its step is not.
    missing = set(range(1200)) - set(jobs.iterations_shown(killed.output, *outputs))
    assert len(missing) < 40 and (not missing or max(missing) < 1000)


def test_a_leader_that_leaves_passes_on_its_count_past_a_slow_solvers_gap(train, paced, tmp_path):
    port = free_port()
    leader = train(1, port, paced, **ENDLESS)
    slow = train("127.0.0.1", port, paced, env={"TRAIN_PAUSE": 4}, **ENDLESS)
    leader.wait_for(r"Iteration 100 \(")
    for rank in (leader, slow):
        rank.signal(signal.SIGTERM)
        rank.finish(143)
    steps = [int(rank.find(r"This rank took (\d+)")[0]) for rank in (leader, slow)]
    assert states(tmp_path) == [f"tiny_iter_{sum(steps)}.solverstate"]


def test_a_frozen_solver_does_not_cost_the_last_snapshot(train, paced, tmp_path):
    run = train(paced, 2, **ENDLESS)
    run.wait_for(r"Iteration 50 \(")
    os.kill(run.family()[1], signal.SIGSTOP)
    run.signal(signal.SIGTERM)
    assert "has not stopped in time" in run.finish(143) and len(states(tmp_path)) == 1
    assert "memory" not in run.output


def test_the_last_test_and_snapshot_outlive_the_leader(ranks, paced, tmp_path):
    leader, client = ranks(2, paced, env={"TEST_PAUSE": 0.3}, max_iter=300)
    leader.wait_for("Running the tests of iteration 300")
    leader.signal(signal.SIGKILL)
    assert jobs.accuracy(client.finish()) > 0.9 and states(tmp_path) == [
        "tiny_iter_300.solverstate"
    ]


def test_sigint_cuts_the_last_test_short(train, paced):
    run = train(paced, env={"TEST_PAUSE": 1}, max_iter=300, test_iter=1000)
    run.wait_for("Running the tests of iteration 300")
    run.signal(signal.SIGINT)
    assert "Test interrupted" in run.finish()


def test_a_killed_server_can_be_started_again_at_once(train, paced):
    port = free_port()
    run = train(0, port, paced, 2, **ENDLESS)
    run.wait_for(r"Iteration 50 \(")
    run.signal(signal.SIGKILL)
    run.finish(-signal.SIGKILL)
    train(0, port, paced, max_iter=1).finish()


def test_a_rank_outlives_all_but_its_last_solver(train, paced, tmp_path):
    run = train(paced, 3, "--set=snapshot=200", **ENDLESS)
    run.wait_for(r"Iteration 50 \(")
    _, *solvers = run.family()
    for count, solver in enumerate(solvers[:2], 1):
        os.kill(solver, signal.SIGKILL)
        run.wait_for("The others take over its iterations", count)
    written = len(states(tmp_path))
    wait_until(lambda: len(states(tmp_path)) > written + 1)
    os.kill(solvers[2], signal.SIGKILL)
    assert "ib-train: Solver 2 (process" in run.finish(1)


def test_min_ranks_snapshots_and_stops(ranks, paced, tmp_path):
    server, client = ranks(2, paced, "--min-ranks", 2, **ENDLESS)
    client.signal(signal.SIGKILL)
    assert "down to 1 of --min-ranks 2" in server.finish(1)
    assert len(states(tmp_path)) == 1


def test_divergence_stays_on_its_rank(train, tmp_path):
    poison = """layer { name: "poison" type: "Python" bottom: "hidden" top: "hidden"
      python_param { module: "poison" layer: "Poison" } }"""
    solver = jobs.write_job(tmp_path, paced=True, middle=poison)
    (tmp_path / "poison.py").write_text(
        "import os, pace\n"
        "class Poison(pace.Pace):\n"
        "    calls = 0\n"
        "    def forward(self, bottom, top):\n"
        "        self.calls += 1\n"
        "        if 'POISON' in os.environ and self.calls > 5: top[0].data[...] = float('inf')\n"
    )
    port = free_port()
    server, client = train(1, port, solver, env={"POISON": 1}), train("127.0.0.1", port, solver)
    assert "ib-train: Training diverged at iteration" in server.finish(1)
    assert jobs.accuracy(client.finish()) > 0.95
    assert "Rank 0 on 127.0.0.1 is gone: it failed: Training diverged" in client.output


@pytest.mark.hosts  # For root, which mounting needs.
def test_a_full_disk_leaves_the_last_good_snapshot(train, paced, tmp_path):
    (tmp_path / "out").mkdir()
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=100k", "full", tmp_path / "out"], check=True
    )
    try:
        output = train(paced, max_iter=40, snapshot=10).finish(1)
        assert "No space left on device. Earlier snapshots are intact. Training goes on" in output
        assert states(tmp_path) == ["tiny_iter_10.solverstate", "tiny_iter_20.solverstate"]
        assert len(list((tmp_path / "out").iterdir())) == 4
        resumed = train(paced, "--snapshot", "out/tiny_iter_20.solverstate", snapshot_prefix="new")
        assert jobs.accuracy(resumed.finish()) > 0.95
        state, iteration = jobs.emergency_snapshot(output)
        assert iteration == 40 and state.parent.parent == tmp_path  # In $TMPDIR.
        rescued = train(paced, "--snapshot", state, snapshot_prefix="new", env={"TRAIN_PAUSE": 0})
        assert jobs.digests(rescued.finish()) == jobs.digests(resumed.output)
    finally:
        subprocess.run(["umount", "-l", tmp_path / "out"], check=True)
