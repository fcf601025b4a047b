"""The same command on every machine, started again when it dies, and outages that end."""

import json
import re
import signal

import pytest
from train import counting

from harness import Hosts, free_port, jobs
from harness.members import memories
from harness.processes import wait_until
from ibsync.caffe.formats import saved_files
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.solver import snapshot, snapshot_order
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.caffe.solver.solver import Solver

MODES = {"async": ("--merge", "sum"), "sync": ("--mode", "sync")}
PAUSED = "It pauses"
FINISHED = "nothing is left to do. To train for longer"


@pytest.fixture
def peer(train):
    """Starts one of two peers on loopback. Each has a disk of its own: diskN."""
    ports = [free_port()]
    while (second := free_port()) in ports:
        pass
    ports.append(second)
    listed = ",".join(f"127.0.0.1:{port}" for port in ports)

    def start(index, *arguments, **fields):
        fields["snapshot_prefix"] = f"disk{index}/net"
        return train(listed, ports[index], *arguments, **fields)

    return start


def files_in(folder, pattern):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.glob(pattern)}


@pytest.mark.parametrize("mode", MODES)
def test_after_all_have_died_the_job_goes_on_from_a_later_leaders_disk(peer, paced, tmp_path, mode):
    def start(index, max_iter=10**8):
        options = ("--mode", mode, "--metrics", f"disk{index}/metrics.jsonl")
        return peer(index, paced, *options, max_iter=max_iter, snapshot=50, test_interval=0)

    job = [start(0), start(1)]
    wait_until(lambda: snapshot.find_latest(f"{tmp_path}/disk0/net"))
    job[0].signal(signal.SIGKILL)
    wait_until(lambda: snapshot.find_latest(f"{tmp_path}/disk1/net"))
    job[0] = start(0)
    job[0].wait_for(r"Rank 2 of 2[\s\S]*Start training")
    for rank in job:
        rank.signal(signal.SIGKILL, whole_family=True)
        rank.finish(-signal.SIGKILL)

    latest = snapshot.find_latest(f"{tmp_path}/disk1/net")
    first = int(re.search(r"_iter_(\d+)", latest.name)[1])
    outputs = [rank.finish() for rank in [start(0, first + 40), start(1, first + 40)]]
    assert "Rank 0 of 2" in outputs[1] and f"net_iter_{first + 40}.solverstate" in outputs[1]
    assert len(set(jobs.digests(*outputs))) == 1

    before = files_in(tmp_path, "disk*/*")
    again = [rank.finish() for rank in [start(0, first + 40), start(1, first + 40)]]
    assert jobs.digests(*again) == jobs.digests(*outputs)
    assert files_in(tmp_path, "disk*/*") == before
    assert all(FINISHED in output for output in again) and FINISHED not in "".join(outputs)


def write_snapshot(solver_file, prefix, iteration, run, emergency=False):
    config = load_solver(solver_file, overrides=[f"snapshot_prefix={prefix}"])
    solver = Solver(config, seed=iteration)
    special = snapshot.emergency_prefix(str(prefix), 0) if emergency else ""
    paths = solver.snapshot(iteration, run=run, emergency_prefix=special)
    solver.close()
    return paths


def test_a_side_that_went_on_beats_a_further_emergency_snapshot(peer, solver, tmp_path):
    write_snapshot(solver, tmp_path / "disk0/net", 90, Run(7, 1, 0, epoch=1), emergency=True)
    write_snapshot(solver, tmp_path / "disk1/net", 50, Run(7, 1, 0, epoch=2))
    job = [peer(index, solver, max_iter=100, display=1) for index in range(2)]
    assert sorted(jobs.iterations_shown(*(rank.finish() for rank in job))) == list(range(50, 100))


def test_a_corrupt_latest_snapshot_stops_all_peers(peer, solver, tmp_path):
    write_snapshot(solver, tmp_path / "disk0/net", 20, Run(7, 1, 0, epoch=1))
    write_snapshot(solver, tmp_path / "disk1/net", 50, Run(7, 1, 0, epoch=2)).model.write_text("?")
    for rank in [peer(index, solver) for index in range(2)]:
        assert re.search(r"ib-train: .*net_iter_50.caffemodel", rank.finish(2))


@pytest.mark.parametrize("other", [(), ("--weights", "missing")], ids=["not given", "missing"])
def test_peers_start_from_the_weights_that_only_one_has(peer, solver, tmp_path, other):
    model = write_snapshot(solver, tmp_path / "first/net", 5, Run(7, 1, 0)).model
    frozen = {"base_lr": 0, "max_iter": 5}
    job = [peer(0, solver, *other, **frozen), peer(1, solver, "--weights", model, **frozen)]
    digests = jobs.digests(*(rank.finish() for rank in job))
    expected = Solver(load_solver(solver), seed=5)
    expected.close()
    assert digests == [expected.digest()] * 2


def test_weights_that_no_peer_can_load_stop_all(peer, solver):
    for rank in [peer(0, solver), peer(1, solver, "--weights", "missing")]:
        assert re.search(r"ib-train: .*missing", rank.finish(2))


def test_a_named_snapshot_yields_to_a_later_run_but_not_to_its_own(peer, solver, tmp_path):
    run = Run(7, 1, 0)
    named = write_snapshot(solver, tmp_path / "disk0/net", 20, run).state
    for disk in ("disk0", "disk1"):
        write_snapshot(solver, tmp_path / disk / "net", 25, run)

    def start():
        job = [
            peer(n, solver, "--snapshot", state, max_iter=30, display=1)
            for n, state in enumerate([named, "latest"])
        ]
        return [rank.finish() for rank in job]

    assert sorted(jobs.iterations_shown(*start())) == list(range(20, 30))
    before = files_in(tmp_path, "disk*/*")
    assert "is taken in its place" in start()[0]
    assert files_in(tmp_path, "disk*/*") == before


DIE_WITH_A_MEMORY = """
import glob
while not glob.glob(os.environ["XDG_STATE_HOME"] + "/ibsync/*server"):
    time.sleep(0.01)
os.killpg(0, 9)
"""


def test_a_killed_server_resumes_until_it_has_seen_the_job_end(train, faulty, tmp_path):
    options, fields = (free_port(), faulty, "--keep-snapshots", 1), {"max_iter": 20, "display": 1}
    server = train(1, *options, env={"FAULT": DIE_WITH_A_MEMORY, "FAULT_AT": 2}, **fields)
    digests = jobs.digests(train("127.0.0.1", *options, **fields).finish())
    server.finish(-signal.SIGKILL)
    before, [memory] = files_in(tmp_path, "out/*"), memories("server")
    alone = train(1, *options, "--join-timeout", 0.5, **fields).finish()
    assert FINISHED in alone and f"{memory} is deleted" in alone

    def start():
        job = [train(first, *options, **fields) for first in (1, "127.0.0.1")]
        return [rank.finish() for rank in job]

    assert jobs.digests(*start()) == digests * 2
    assert before and files_in(tmp_path, "out/*") == before
    assert not memory.exists()
    assert sorted(jobs.iterations_shown(*start())) == list(range(20))


def test_a_peer_with_the_last_snapshot_needs_no_other(peer, solver, tmp_path):
    write_snapshot(solver, tmp_path / "disk0/net", 600, Run(7, 1, 0))
    assert "nothing is left to do" in peer(0, solver, "--join-timeout", 0.5).finish()


def test_a_stale_run_on_one_disk_does_not_outrank_the_jobs_later_snapshots(train, paced, tmp_path):
    write_snapshot(paced, tmp_path / "stale/net", 5, Run(7, 40, 0))
    port = free_port()
    server = train(1, port, paced, max_iter=10**8)
    client = train("127.0.0.1", port, paced, max_iter=10**8, snapshot_prefix="stale/net")
    counting.more_steps(server)
    counting.stop(server, client)
    stale, ours = (snapshot.find_latest(f"{tmp_path}/{each}") for each in ("stale/net", "out/tiny"))
    assert snapshot_order.read(ours).run_number > snapshot_order.read(stale).run_number


def test_a_restarted_server_rejoins_and_harms_nothing(ranks, train, paced, tmp_path):
    options, fields = (paced, "--metrics", "run.jsonl"), {"max_iter": 10**8, "snapshot": 50}
    server, client = ranks(2, *options, **fields)
    server.wait_for("Snapshotting solver state", 2)
    server.signal(signal.SIGKILL)
    client.wait_for("now leads the job")
    before = files_in(tmp_path, "out/tiny_iter_50.*")
    server = train(1, server.port, *options, **fields)
    server.wait_for(r"Rank 2 of 2[\s\S]*Start training")
    counting.more_steps(client)
    counting.stop(server, client)
    assert before and files_in(tmp_path, "out/tiny_iter_50.*") == before
    events = [
        json.loads(line)["event"] for line in (tmp_path / "run.jsonl").read_text().splitlines()
    ]
    assert [events.count(kind) for kind in ("start", "leave", "join", "end")] == [1] * 4


@pytest.mark.hosts
@pytest.mark.parametrize("mode", MODES)
def test_an_outage_of_all_loses_and_repeats_only_the_last_batches(tmp_path, mode):
    solver = counting.write_job(tmp_path)
    peers = ",".join(map(Hosts.address, range(3)))
    command = ["ib-train", peers, 7000, solver, *MODES[mode], "--peer-timeout", 2]
    command += ["--prometheus", 9100]  # Its port is opened again.
    with Hosts(3) as hosts:
        job = [hosts.start(n, command, cwd=tmp_path, env={"OMP_NUM_THREADS": 1}) for n in range(3)]
        job[0].wait_for(r"Iteration 100 \(")
        with hosts.outage():
            for rank in job:
                rank.wait_for(rf"{PAUSED}[\s\S]*Waiting for .*cannot go on")
        for rank in job:
            rank.wait_for("Start training", 2)
        counting.more_steps(*job)
        counting.stop(*job)
    counts = counting.counts(tmp_path / "out/counting")
    if mode == "sync":
        assert counts.all() and (counts > 0.5).sum() <= 2
    else:  # Each solver may have had five steps on their way, and a lease of 40 unreported.
        state = saved_files.read_state(snapshot.find_latest(f"{tmp_path}/out/counting"))
        assert (counts > 0).sum() >= state.iteration - 3 * 5 > 80
        assert (counts > 1).sum() <= 3 * 45


@pytest.mark.parametrize("mode", MODES)
def test_a_rank_that_was_given_up_rejoins(ranks, paced, mode):
    server, client = ranks(2, paced, "--mode", mode, "--peer-timeout", 2, max_iter=10**8)
    client.signal(signal.SIGSTOP, whole_family=True)
    server.wait_for("is gone")
    client.signal(signal.SIGCONT, whole_family=True)
    client.wait_for(rf"{PAUSED}[\s\S]*Start training")
    counting.more_steps(server)
    counting.stop(client, server)


def test_a_rank_that_wakes_after_the_job_finds_its_last_snapshot(train, faulty):
    options = (free_port(), faulty, "--peer-timeout", 2)
    server = train(1, *options)
    client = train("127.0.0.1", *options, env=jobs.signal_own_rank(signal.SIGSTOP))
    server.finish()
    client.signal(signal.SIGCONT, whole_family=True)
    assert "nothing is left to do" in client.finish()


def test_a_pause_ends_at_a_signal_or_at_the_timeout(train, paced):
    port, options = free_port(), (paced, "--peer-timeout", 2)
    server = train(3, port, *options, max_iter=10**8)
    signalled, impatient, silent = (
        train("127.0.0.1", port, *options, "--rejoin-timeout", timeout_s, max_iter=10**8)
        for timeout_s in (600, 1, 600)
    )
    for rank in (signalled, impatient):
        rank.wait_for("Start training")
    for rank in (server, silent):
        rank.signal(signal.SIGSTOP, whole_family=True)
    signalled.wait_for(PAUSED)
    signalled.signal(signal.SIGTERM)
    assert jobs.emergency_snapshot(signalled.finish(143))[0].exists()
    pattern = "ib-train: .* within 1 s.* resume with --snapshot latest"
    assert re.search(pattern, impatient.finish(1))
