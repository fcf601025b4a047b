import pytest

from harness import free_port, jobs
from harness.forked import ForkedTrain


@pytest.fixture
def solver(tmp_path):
    return jobs.write_job(tmp_path)


@pytest.fixture
def paced(tmp_path):
    """A job whose steps take 5 ms, or $TRAIN_PAUSE seconds."""
    return jobs.write_job(tmp_path, paced=True)


@pytest.fixture
def faulty(tmp_path):
    return jobs.write_faulty_job(tmp_path)


@pytest.fixture
def train(tmp_path):
    """Starts ib-train. Keywords set solver fields."""

    def start(*arguments, env=None, pipe=None, **fields):
        env = {"PYTHONPATH": tmp_path, "OMP_NUM_THREADS": 1, "TMPDIR": tmp_path, **(env or {})}
        return ForkedTrain([*arguments, *jobs.settings(**fields)], cwd=tmp_path, env=env, pipe=pipe)

    return start


@pytest.fixture
def ranks(train):
    """Starts a server and its clients on loopback, and returns them once they train, by rank."""

    def start(count, solver, *arguments, **fields):
        port = free_port()
        started = [
            train("127.0.0.1" if index else count - 1, port, solver, *arguments, **fields)
            for index in range(count)
        ]
        for each in started:
            each.port = port
            each.wait_for("Start training")
        return sorted(started, key=lambda each: int(each.find(r"Rank (\d+) of")[0]))

    return start
