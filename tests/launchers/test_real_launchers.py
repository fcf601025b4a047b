"""Jobs under real Open MPI and real torchrun."""

import json
import re
import sys

import pytest

from harness import Hosts, Process, adder, free_port, jobs

pytestmark = pytest.mark.launchers

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "oob_tcp_if_include", "lo", "-n", 2]
ENV = {"OMP_NUM_THREADS": 1}
# Each rank takes the lane of its number.
SCRIPT = f"""
import json, os, sys
sys.path.append({str(adder.__file__.rpartition("/harness")[0])!r})
from harness import adder
lane = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
os.write(1, json.dumps(adder.add(lane, int(sys.argv[1]), pause_s=0.02)).encode() + b"\\n")
"""


def check_training(output):
    found = jobs.digests(output)
    assert len(found) == 2 and len(set(found)) == 1
    assert "[rank 1] Rank 1 of 2" in output and jobs.accuracy(output) > 0.9
    assert "\x1b" not in output and "RDMA 0: ucast" in output  # In a pipe the log is plain.


def check_sums(output, steps):
    results = [json.loads(each) for each in re.findall(r'\{"lane".*\}', output)]
    assert [each["steps"] for each in results] == [steps] * 2
    adder.check(results)


def test_mpirun_trains(tmp_path):
    check_training(Process([*MPIRUN, "ib-train", jobs.write_job(tmp_path)], env=ENV).finish())


def test_torchrun_trains(tmp_path):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["torchrun", "--nproc-per-node=2", *meeting, "--no-python", "ib-train"]
    check_training(Process([*command, jobs.write_job(tmp_path)], env=ENV).finish())


def test_two_jobs_of_scripts_on_one_machine():
    runs = {n: Process([*MPIRUN, sys.executable, "-c", SCRIPT, n], env=ENV) for n in (40, 50)}
    for steps, run in runs.items():
        check_sums(run.finish(), steps)


@pytest.mark.hosts
def test_torchrun_runs_a_script_across_machines(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with Hosts(2) as hosts:
        torchrun = ["torchrun", "--nnodes=2", f"--master-addr={hosts.address(0)}"]
        runs = [
            hosts.start(n, [*torchrun, f"--node-rank={n}", tmp_path / "script.py", 10], env=ENV)
            for n in range(2)
        ]
        # torchrun logs one of its own when its agents leave their last barrier together.
        ours = r"(?<!api\.py:\d{4}\] )Traceback"
        check_sums("".join(run.finish(traceback=ours) for run in runs), 10)


def test_the_doctor_under_mpirun_reports_once():
    output = Process([*MPIRUN, "ibsync", "doctor"]).finish()
    assert output.count("Every rank reaches every other") == 1


# At each restart one process is late, so the other finds the keys of the attempt before.
RESTARTED = """
import os, time, torch.distributed as dist, ibsync
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
time.sleep(attempt == 1 + rank)
dist.barrier(ibsync.host_group())
os.write(1, b"Attempt %d has its group " % attempt)
dist.barrier()
os._exit(attempt < 2)
"""


def test_a_host_gets_its_group_again_when_torchrun_restarts_it(tmp_path):
    (script := tmp_path / "train.py").write_text(RESTARTED)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, script]
    output = Process(command, env={"GLOO_SOCKET_IFNAME": "lo"}).finish()
    assert all(output.count(f"Attempt {each} has") == 2 for each in range(3))
