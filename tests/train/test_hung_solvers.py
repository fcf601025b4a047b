"""A solver that hangs is killed, if another can do its iterations or write the snapshot."""

import signal

import pytest

from harness import free_port, jobs
from ibsync.train.scheduler.coordinator import Coordinator, Schedule
from ibsync.train.train_pb2 import LeaseState, RankStatus

HANG = {"FAULT": "time.sleep(10**6)", "FAULT_AT": 20}
QUICK = ("--peer-timeout", 1)


def states(folder):
    return {path.stem for path in folder.glob("out/*.solverstate")}


def freeze(index):
    """The environment in which the solver with this index stops its own process."""
    statement = f"""
import gc, signal
[worker] = (each for each in gc.get_objects() if type(each).__name__ == "Worker")
if worker._index == {index}:
    os.kill(os.getpid(), signal.SIGSTOP)
"""
    return {**HANG, "FAULT": statement}


@pytest.mark.parametrize("index", [0, 1], ids=["the one that snapshots", "another"])
def test_a_frozen_solvers_iterations_are_done_by_its_sibling(train, faulty, tmp_path, index):
    run = train(faulty, 2, *QUICK, env=freeze(index), snapshot=200, display=1, test_interval=600)
    output = run.finish()
    assert "hung, so ibsync killed it" in output and "memory" not in output
    assert set(jobs.iterations_shown(output)) == set(range(600))
    assert states(tmp_path) >= {"tiny_iter_400", "tiny_iter_600"}


@pytest.mark.parametrize("victim", [0, 1], ids=["rank 0", "a client"])
def test_a_rank_whose_only_solver_hangs_leaves(train, faulty, tmp_path, victim):
    port = free_port()
    job = [
        train(first, port, faulty, "--peer-timeout", 2, env=HANG if rank == victim else {})
        for rank, first in enumerate([1, "127.0.0.1"])
    ]
    assert "hung, so ibsync killed it" in job.pop(victim).finish(1)
    assert jobs.accuracy(job[0].finish()) > 0.95 and states(tmp_path) == {"tiny_iter_600"}


def test_a_signal_saves_the_weights_when_all_solvers_hang(train, faulty, tmp_path):
    interruptible = train(faulty, 2, env=HANG)
    deaf = "import signal; signal.signal(signal.SIGUSR2, signal.SIG_IGN); time.sleep(10**6)"
    stuck = train(faulty, 2, env={**HANG, "FAULT": deaf}, snapshot_prefix="stuck")
    for run in (interruptible, stuck):
        run.wait_for("Fault in process", 2)
        run.signal(signal.SIGTERM)
    assert "killed" not in interruptible.finish(143) and states(tmp_path) == {"tiny_iter_38"}
    assert jobs.emergency_snapshot(stuck.finish(1))[1] > 0


# The solver freezes between building its net and its first step.
FREEZE_WHILE_JOINING = """
import signal
from ibsync.train.worker.worker import Worker

def freeze(worker, call):
    print("Frozen", flush=True)
    with worker._inbox.heartbeat.allowing(-float(os.environ["LATE_S"])):
        os.kill(os.getpid(), signal.SIGSTOP)

if "LATE_S" in os.environ:
    Worker._attach_buffer = freeze
"""


@pytest.mark.parametrize("overdue", [False, True], ids=["the job ends", "it is overdue"])
def test_a_joiner_whose_solver_hangs_leaves(ranks, train, paced, tmp_path, overdue):
    (tmp_path / "pace.py").write_text(jobs.PACE + FREEZE_WHILE_JOINING)
    [server] = ranks(1, paced, *QUICK, max_iter=10**8)
    env = {"LATE_S": 1000 if overdue else -1000}
    joiner = train("127.0.0.1", server.port, paced, *QUICK, env=env, max_iter=10**8)
    joiner.wait_for("hung, so ibsync killed it" if overdue else "Frozen")
    server.signal(signal.SIGINT)
    server.finish(130)
    assert len(states(tmp_path)) == 1
    assert ("before this rank was ready" in joiner.finish(1)) != overdue


def test_a_signal_interrupts_the_only_solver(train, faulty, tmp_path):
    run = train(faulty, env=HANG)
    run.wait_for("Fault in process")
    run.signal(signal.SIGTERM)
    stopped = run.finish(143)
    assert states(tmp_path) == {"tiny_iter_19"}
    assert jobs.digests(stopped) == jobs.digests(train(faulty, max_iter=19).finish())


FREEZE_WITH_A_LOCK = """
import fcntl, signal
with open("lock", "a") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    if not os.path.exists("frozen"):
        os.mkdir("frozen")
        os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_solver_that_freezes_with_a_lock_is_killed_and_not_the_one_that_waits(train, faulty):
    output = train(faulty, 2, *QUICK, env={**HANG, "FAULT": FREEZE_WITH_A_LOCK}).finish()
    assert output.count("so ibsync killed it") == 1 and jobs.accuracy(output) > 0.95


def test_sync_mode_goes_on_without_a_frozen_solver(train, faulty, tmp_path):
    run = train(faulty, 2, "--mode", "sync", *QUICK, env=freeze(0), max_iter=200)
    assert run.finish().count("so ibsync killed it") == 1
    assert states(tmp_path) == {"tiny_iter_200"}


def test_a_hung_solver_does_not_cost_sync_mode_its_snapshot(train, faulty, tmp_path):
    port, options = free_port(), (faulty, "--mode", "sync")
    server, client = train(1, port, *options, env=HANG), train("127.0.0.1", port, *options)
    server.wait_for("Fault in process")
    client.signal(signal.SIGINT)
    assert "abandoned its step" in server.finish(130)
    client.finish(130)
    assert states(tmp_path) == {"tiny_iter_19"}


def test_solvers_that_hang_together_are_waited_for():
    coordinator = Coordinator(Schedule(max_iter=100, hang_grace_s=30), rank=0, now=0)
    coordinator.on_view({0, 1})

    def status(hung):
        return RankStatus(ready=True, solvers=[0], hung=[0] * hung, responsive=not hung)

    def killed_by(now):
        coordinator.tick(now)
        messages = [each for each in coordinator.outbox if isinstance(each, tuple)]
        return [rank for rank, message in messages if message.HasField("kill")]

    for rank in (0, 1):
        coordinator.on_lease_state(rank, LeaseState(status=status(hung=False)), now=0)
    coordinator.on_status(0, status(hung=True), now=30)
    coordinator.on_status(1, status(hung=True), now=50)
    assert killed_by(1000) == []
    coordinator.on_status(1, status(hung=False), now=1000)
    assert killed_by(1029) == []
    assert killed_by(1031) == [0]
