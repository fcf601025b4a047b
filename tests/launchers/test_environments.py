"""A rank's launch and its GPUs, from what launchers set."""

import pytest

from ibsync import InputError
from ibsync.config.devices import choose_devices
from ibsync.config.launch import first_slurm_host, launch_from_environment


def torchrun(rank, size=4, local=4, **more):
    ranks = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % local}
    meeting = {"MASTER_ADDR": "head", "MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": "none"}
    return ranks | {"LOCAL_WORLD_SIZE": local} | meeting | more


def mpirun(rank, size=4, local=4, **more):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % local, "LOCAL_SIZE": local}
    return {f"OMPI_COMM_WORLD_{k}": v for k, v in values.items()} | {"PMIX_NAMESPACE": 7} | more


def srun(rank, size=4, local=4, **more):
    step = {"NUM_TASKS": size, "TASKS_PER_NODE": f"{local}(x{size // local})", "ID": 0}
    task = {"PROCID": rank, "LOCALID": rank % local, "NODEID": rank // local, "JOB_ID": 12}
    values = {f"STEP_{k}": v for k, v in step.items()} | task | {"STEP_NODELIST": "gpu[08-09]"}
    return {f"SLURM_{k}": v for k, v in values.items()} | more


def launch(environment):
    return launch_from_environment({name: str(value) for name, value in environment.items()})


def gpus(environment, visible):
    texts = {name: str(value) for name, value in environment.items()}
    return choose_devices(None, True, visible, launch(environment), texts)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu7", "gpu7"),
        ("gpu[03-05,09],login", "gpu03"),
        ("a-b,gpu[1-2]", "a-b"),
        ("rack[1-2]-n[008,010-011].ib", "rack1-n008.ib"),
    ],
)
def test_compressed_node_lists(nodes, first):
    assert first_slurm_host(nodes) == first


@pytest.mark.parametrize(("launcher", "server"), [(torchrun, "head"), (srun, "gpu08")])
def test_a_launcher_that_knows_rank_0s_machine(launcher, server):
    first, last = launch(launcher(0, local=2)), launch(launcher(3, local=2))
    assert (first.clients, last.server, last.rank, last.local_rank) == (3, server, 3, 1)
    assert first.port == last.port != 29500 and not first.loopback_only


def test_only_mpirun_across_machines_needs_the_address():
    assert launch(mpirun(1)).server == "127.0.0.1" and launch(mpirun(0)).loopback_only
    with pytest.raises(InputError, match="mpirun -x IBSYNC_SERVER"):
        launch(mpirun(1, local=2))
    given = launch(mpirun(1, local=2, IBSYNC_SERVER=" [fd00::1]:7000\n"))
    assert (given.server, given.port) == ("fd00::1", 7000)


@pytest.mark.parametrize(
    ("launcher", "other"),
    [(torchrun, "MASTER_PORT"), (mpirun, "PMIX_NAMESPACE"), (srun, "SLURM_STEP_ID")],
)
def test_two_jobs_on_one_machine_are_kept_apart(launcher, other):
    one, two = launch(launcher(1)), launch(launcher(1, **{other: 1}))
    assert one.port != two.port and one.launch_id != two.launch_id


def test_the_innermost_launcher_counts():
    assert launch(srun(1, 2, 1) | torchrun(5, 8)).rank == 5
    assert launch(srun(1, 2, 1) | mpirun(2)).rank == 2
    assert launch(srun(3, local=2) | {"PMI_RANK": 3, "PMI_SIZE": 4}).server == "gpu08"
    assert launch({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}).alone  # A batch script, without srun.


def test_nodes_with_different_numbers_of_tasks():
    uneven = {"SLURM_STEP_TASKS_PER_NODE": "3(x2),1,2"}
    sizes = [launch(srun(1, 9, **uneven, SLURM_NODEID=node)).local_size for node in range(4)]
    assert sizes == [3, 3, 1, 2]


@pytest.mark.parametrize(
    "bad",
    [
        {"RANK": "x"},
        {"RANK": 4},
        {"IBSYNC_SERVER": "head"},
        {"IBSYNC_SERVER": "head:0"},
        {"IBSYNC_SERVER": "tcp://head:7000"},
        {"IBSYNC_SERVER": "head:" + "9" * 9999},
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_bad_variables_are_named(bad, rank):
    with pytest.raises(InputError, match=next(iter(bad))):
        launch(torchrun(rank) | bad)


@pytest.mark.parametrize("launcher", [torchrun, mpirun, srun])
@pytest.mark.parametrize("local", [1, 3, 4, 6])
def test_the_ranks_of_a_machine_use_each_gpu_once(launcher, local):
    more = {"IBSYNC_SERVER": "head:1", "SLURM_GPUS_ON_NODE": 4}
    taken = [gpus(launcher(rank, 12, local, **more), 4) for rank in range(local)]
    used = sorted(device for devices in taken for device in devices if device != "cpu")
    assert used == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"] and all(taken)


@pytest.mark.parametrize("launcher", [mpirun, srun])
def test_a_wrapper_that_exports_some_of_torchruns_variables(launcher):
    def wrapped(rank):
        exported = {k: v for k, v in torchrun(rank, 4, 2).items() if k != "LOCAL_WORLD_SIZE"}
        return launcher(rank, 4, 2) | exported

    assert launch(wrapped(3)).server == "head"
    assert [gpus(wrapped(rank), 2) for rank in (2, 3)] == [["cuda:0"], ["cuda:1"]]


def test_a_task_that_is_shown_only_its_own_gpus_takes_them_all():
    assert gpus(srun(3, SLURM_GPUS_ON_NODE=8), 2) == ["cuda:0", "cuda:1"]
    assert gpus(mpirun(3, CUDA_VISIBLE_DEVICES=3), 1) == ["cuda:0"]
    within_a_task = srun(1, 2, 2, SLURM_GPUS_ON_NODE=8) | torchrun(5, 8)
    assert gpus(within_a_task, 4) == ["cuda:1"]


@pytest.mark.parametrize("shown", [0, 1, 5])
def test_one_gpu_that_all_tasks_are_shown_is_used_once(shown):
    chosen = [gpus(torchrun(rank, 2) | {"CUDA_VISIBLE_DEVICES": str(shown)}, 1) for rank in (0, 1)]
    assert sorted(chosen) == [["cpu"], ["cuda:0"]]


def test_tasks_that_are_shown_overlapping_gpus_are_refused():
    with pytest.raises(InputError, match=r"used twice. Use --gpus-per-task"):
        gpus(srun(1, SLURM_GPUS_ON_NODE=4), 2)
