"""Jobs under a real Slurm. They take a minute, so they run only with IBSYNC_TEST_SLURM=1."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from launchers import slurm

from harness import Hosts, jobs, processes
from harness.processes import wait_until

pytestmark = [
    pytest.mark.hosts,
    pytest.mark.skipif(
        not (os.environ.get("IBSYNC_TEST_SLURM") and slurm.is_installed()),
        reason="needs IBSYNC_TEST_SLURM=1, and Debian's slurmd, slurmctld and slurm-client",
    ),
]

EXAMPLE = Path(__file__).parents[2] / "examples" / "slurm" / "train.sbatch"
SHOW_GPUS = """
import os
from ibsync.config.launch import launch_from_environment
from ibsync.config.devices import choose_devices
shown = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
for device in choose_devices(None, True, len(shown), launch_from_environment()):
    print("uses", os.environ["SLURMD_NODENAME"], shown[int(device[5:])])
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Hosts(2) as hosts:
        earlier = len(processes.started)
        yield slurm.Slurm(hosts, tmp_path_factory.mktemp("slurm"))
        while len(processes.started) > earlier:
            processes.started.pop().end()


@pytest.mark.parametrize(
    "options",
    [
        "--ntasks-per-node=1 --gpus-per-node=4",
        "--ntasks-per-node=4 --gpus-per-node=4",
        "--ntasks-per-node=4 --gpus-per-node=4 --gpu-bind=single:1",
        "--ntasks=4 --gpus-per-task=2",
    ],
)
def test_every_gpu_is_used_once(cluster, options):
    run = cluster.start(["srun", "--nodes=2", *options.split(), sys.executable, "-c", SHOW_GPUS])
    every = [(node, str(gpu)) for node in cluster.nodes for gpu in range(slurm.GPUS)]
    assert sorted(re.findall(r"uses (\S+) (\d)", run.finish())) == every


def test_the_doctor_finds_its_ranks_in_a_compressed_node_list(cluster):
    output = cluster.start(["srun", "--nodes=2", "ibsync", "doctor"]).finish()
    assert output.count("Tested over UDP; rank 0 has eth0") == 1


def test_the_example_requeues_resumes_and_survives_a_dead_task(cluster, tmp_path):
    solver = jobs.write_job(tmp_path, paced=True)
    env = {"PYTHONPATH": tmp_path, "OMP_NUM_THREADS": 1}
    command = ["sbatch", "--parsable", "--nodes=2", EXAMPLE, solver, "--set=max_iter=1500"]
    job = cluster.start(command, env=env, cwd=tmp_path).finish().strip()

    def log(attempt):
        path = tmp_path / f"ibsync-{job}.{attempt}.log"
        return path.read_text() if path.exists() else ""

    def state():
        text = cluster.ask("scontrol", "show", "job", job)
        assert "JobState=FAILED" not in text, log(0) + log(1)
        return text

    def wait_for(words, attempt):
        wait_until(lambda: state() and words in log(attempt), lambda: log(attempt) + state())

    wait_for("Iteration 100 (", 0)
    cluster.ask("scancel", "--batch", "--signal=USR1", job)  # As Slurm does before the time limit.
    wait_for(" iters), loss", 1)
    stopped_at = int(re.findall(r"tiny_iter_(\d+).solverstate", log(0))[-1])
    assert f"tiny_iter_{stopped_at}.solverstate" in log(1)

    os.kill(int(re.search(r"(\d+) \S+\] Rank 0 of 2", log(1))[1]), signal.SIGKILL)
    wait_until(lambda: "JobState=COMPLETED" in state(), lambda: log(1) + state())
    assert "Rank 0 on 10.78.0.1 is gone" in log(1) and len(jobs.digests(log(1))) == 1
    assert min(jobs.iterations_shown(log(1))) >= stopped_at
    assert (tmp_path / "out" / "tiny_iter_1500.caffemodel").exists()
