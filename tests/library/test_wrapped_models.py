"""A host is one solver: models that DDP has wrapped or FSDP2 has sharded."""

import itertools
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from library.wrapped import Net, Processes, loss_of, start_hosts, take_step, whole, wrap
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from harness import Hosts, Process, free_port
from ibsync import DivergedError, IBSync, InputError

both_wraps = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def train(host, kind):
    net, index = wrap(Net(host), kind), dist.get_rank()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    seen, readings = [], []
    with IBSync(net, optimizer) as sync:
        sampler = sync.sampler(240)
        loader = DataLoader(range(240), 4, sampler=sampler)
        schedule = sync.follow(
            torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 3 * len(loader))
        )
        mean = sync.mean(2.0 * sync.rank + index, weight=1 + index)
        told = sync.broadcast("from the last" if (sync.rank, index) == (1, 1) else None)
        for epoch in range(3):
            if index == (host + epoch) % 2:
                next(iter(loader))
            for rows in loader:
                take_step(net, optimizer, rows)
                schedule.step()
                seen += rows.tolist()
                readings.append((sync.steps, sync.size, sync.is_leading_host, schedule.last_epoch))
    with torch.no_grad():
        loss = float(loss_of(net.eval(), range(240)))
    facts = len(sampler), mean, told, sync.steps
    return whole(net), seen, readings, facts, sync.is_leader, loss, sync.stats()


@both_wraps
def test_two_hosts_of_two_processes_train_one_model_on_each_sample_once(kind):
    _, hosts = start_hosts([2, 2], train, kind)
    weights, seen, readings, facts, leads, losses, stats = zip(
        *hosts[0].results(), *hosts[1].results(), strict=True
    )
    assert all(each == weights[0] for each in weights)
    assert Counter(itertools.chain(*seen)) == Counter(3 * [*range(240)])
    assert readings[0] == readings[1] and readings[2] == readings[3]
    steps = len(readings[0]) + len(readings[2])
    assert set(facts) == {(60, 10 / 6, "from the last", steps)}
    assert sum(leads) == 1 and losses[0] < 0.2
    assert [each["steps"] for each in stats] == list(map(len, readings))


def add_up(host, kind):
    """Each host adds its own number to every weight, in each of its own number of steps."""
    net = wrap(Net(host), kind)
    optimizer = torch.optim.SGD(net.parameters(), 1)
    with IBSync(net, optimizer, merge="sum") as sync:
        with torch.no_grad():
            zeros = {name: each * 0 for name, each in net.state_dict().items()}
        if host == 1:
            net.load_state_dict(zeros)
        sync.flush()
        sync.barrier()
        for _ in range(3 + host):
            for each in net.parameters():
                each.grad = torch.full_like(each, -(10.0**host))
            optimizer.step()
    names = [name.removeprefix("module.") for name, _ in net.named_parameters()]
    weights = whole(net)
    return torch.cat([torch.tensor(weights[name]).flatten() for name in names]).tolist()


@both_wraps
def test_a_load_and_each_hosts_steps_reach_every_weight_once(kind):
    for host in start_hosts([3, 3], add_up, kind)[1]:
        for values in host.results():
            assert values == pytest.approx(len(values) * [43], abs=1e-4)


class MasterSGD(torch.optim.Optimizer):
    """It overwrites the weights from copies of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.copy_(self.state[each].setdefault("master", each.clone()).sub_(each.grad))


def add_to_masters(host, kind):
    net = wrap(Net(0), kind)
    optimizer, first = MasterSGD(net.parameters()), whole(net)
    with IBSync(net, optimizer, merge="sum") as sync:
        for _ in range(3):
            for each in net.parameters():
                each.grad = torch.full_like(each, -0.001 * (1 + host))
            optimizer.step()
            sync.flush()
            sync.barrier()
    gained = torch.tensor(whole(net)["one.weight"]) - torch.tensor(first["one.weight"])
    return gained.flatten().tolist()


@both_wraps
def test_an_optimizers_copies_of_the_weights_follow_the_merges(kind):
    for host in start_hosts([2, 2], add_to_masters, kind)[1]:
        assert host.results() == 2 * [pytest.approx(49 * [0.009], abs=1e-5)]


def stop_and_diverge(host):
    net, index = wrap(Net(host), "ddp"), dist.get_rank()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with IBSync(net, optimizer) as sync:
        sizes = [len(rows) for rows in DataLoader(range(11), 2, sampler=sync.sampler(11))]
        shards = list(sync.shards(["a", "b", "c"]))
        context = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader, steps = DataLoader(range(10**6), 2, sampler=sync.sampler(10**6), **context), 0
        while not sync.stopped:
            for rows in loader:
                take_step(net, optimizer, rows)
                steps += 1
                if (sync.rank, index, steps) == (1, 1, 3):
                    sync.stop()
        with pytest.raises(InputError, match=r"Process 0 .* barrier\(\), but process 1 is in mean"):
            sync.mean(1) if index else sync.barrier()
        saved = {name: each.clone() for name, each in net.state_dict().items()}
        with torch.no_grad():
            net.module.last.bias.fill_(torch.nan)  # It is in the last process's slice.
        with pytest.raises(DivergedError, match=r"last\.bias"):
            sync.flush()
        net.load_state_dict(saved)
    return sizes, len(shards), steps, whole(net)


def test_what_one_process_decides_or_suffers_holds_for_its_host():
    hosts = [each.results() for each in start_hosts([2, 2], stop_and_diverge)[1]]
    for one, other in hosts:
        assert one == other and one[-1] == hosts[0][0][-1]


def resume(host, folder, steps):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    net = Net(host + steps)
    net.norm = torch.nn.Identity()
    net = wrap(net, "fsdp", mp_policy=policy)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    with IBSync(net, optimizer, checkpoint=folder / f"disk{host}/last.pt") as sync:
        sync.barrier()
        first = whole(net), whole(optimizer.state_dict()["state"]), sync.steps
        sync.barrier()
        for row in range(steps):
            take_step(net, optimizer, [row, host])
        sync.save()
        sync.barrier()  # Or the lead may pass, and both hosts save.
    return first, (whole(net), whole(optimizer.state_dict()["state"]), sync.steps), sync.rank


def test_a_sharded_job_in_mixed_precision_resumes_from_a_file_for_each_process(tmp_path):
    hosts = [each.results() for each in start_hosts([2, 2], resume, tmp_path, 3)[1]]
    leader = min(range(2), key=lambda host: hosts[host][0][2])
    names = sorted(each.name for each in (tmp_path / f"disk{leader}").iterdir())
    assert re.fullmatch(r"last\.pt last\.shard-1\.\w+\.pt", " ".join(names))
    last = hosts[leader][0][1]
    assert last[1] and last[2] == 6
    for host in start_hosts([2, 2], resume, tmp_path, 0)[1]:
        assert [first for first, _, _ in host.results()] == [last, last]

    (tmp_path / f"disk{leader}" / names[1]).unlink()
    for each in Processes(2, resume, leader, tmp_path, 0).outcomes():
        assert "Process 1 of this host has no file of the checkpoint" in each["error"]


def die_in_a_save(path, victim, when):
    """One process ends in the second save, just before or after it renames its file."""
    net, rename = wrap(Net(0), "fsdp"), Path.replace
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)

    def die(*paths):
        if when == "after":
            rename(*paths)
        os._exit(1)

    with IBSync(net, optimizer, checkpoint=path) as sync:
        first = sync.steps, whole(net)
        for row in range(2):
            take_step(net, optimizer, [row])
            state = whole(net)
            if dist.get_rank() == 0:
                (path.parent / f"{sync.steps}.json").write_text(json.dumps(state))
            dist.barrier()
            if (dist.get_rank(), row) == (victim, 1):
                Path.replace = die
            sync.save()
    return first


@pytest.mark.parametrize(
    ("victim", "when", "steps"), [(1, "before", 1), (0, "before", 1), (0, "after", 2)]
)
def test_a_host_that_is_ended_in_a_save_resumes_from_one_step(victim, when, steps, tmp_path):
    path = tmp_path / "last.pt"
    assert Processes(2, die_in_a_save, path, victim, when).outcomes()[victim] is None
    saved = json.loads((tmp_path / f"{steps}.json").read_text())
    assert Processes(2, die_in_a_save, path, None, "").results() == 2 * [(steps, saved)]
    assert len([*tmp_path.glob("last*")]) == 2  # The parts of other saves have been deleted.


def save_on_the_leader(folder):
    net = wrap(Net(0), "ddp")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with IBSync(net, optimizer, checkpoint=folder / "last.pt", peer_timeout=1) as sync:
        for row in range(2):
            take_step(net, optimizer, [row])
            if sync.is_leader:
                sync.save()


def test_a_save_in_the_leader_alone_is_refused_with_the_way_out(tmp_path):
    leader, other = Processes(2, save_on_the_leader, tmp_path).outcomes()
    assert "Take it out of `if sync.is_leader:`" in leader["error"] and "error" in other


def resume_by_dcp(folder):
    net = wrap(Net(0), "fsdp")
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    place, seen = None, []
    if (folder / "sync.json").exists():
        weights, moments = get_state_dict(net, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / "last")
        set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=moments)
        place = json.loads((folder / "sync.json").read_text())
    with IBSync(net, optimizer, resume=place) as sync:
        first = whole(net)
        for rows in itertools.islice(DataLoader(range(24), 2, sampler=sync.sampler(24)), 3):
            take_step(net, optimizer, rows)
            seen += rows.tolist()
        place = sync.state_dict()
        sync.flush()
        weights, moments = get_state_dict(net, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "last")
        if sync.is_leader:
            (folder / "sync.json").write_text(json.dumps(place))
    return first, whole(net), seen, sync.steps


def test_a_host_resumes_from_torchs_distributed_checkpoint_and_a_json_file(tmp_path):
    before, after = (Processes(2, resume_by_dcp, tmp_path).results() for _ in range(2))
    assert after[0][0] == before[0][1] and after[0][3] == 6
    assert sorted(row for each in before + after for row in each[2]) == [*range(24)]


def roll_back(host, folder):
    net = wrap(Net(host), "fsdp")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with IBSync(net, optimizer) as sync:
        take_step(net, optimizer, [host])
        sync.flush()  # Then all processes have the same buffers.
        saves = sync.is_leading_host
        if saves:
            dcp.save(net.state_dict(), checkpoint_id=folder)
        saved = whole(net)
        for row in range(3):
            take_step(net, optimizer, [row])
        sync.flush()
        sync.barrier()
        if saves:
            dcp.load(state := net.state_dict(), checkpoint_id=folder)
            net.load_state_dict(state)
    return saves, saved, whole(net)


def test_torchs_distributed_checkpoint_saves_and_loads_the_jobs_weights(tmp_path):
    results = [r for host in start_hosts([2, 2], roll_back, tmp_path)[1] for r in host.results()]
    [saved, _] = [saved for saves, saved, _ in results if saves]
    assert all(last == saved for _, _, last in results)


def start(host, kind, **options):
    net = wrap(Net(0), kind)
    IBSync(net, **options).close()


def test_hosts_of_different_sizes_are_refused_with_the_reason():
    hosts = start_hosts([2, 1], start, "fsdp", IBSYNC_JOIN_TIMEOUT=60)[1]
    outcomes = [each for host in hosts for each in host.outcomes()]
    assert all("error" in each for each in outcomes)
    assert any("the number of processes in each host is" in each["error"] for each in outcomes)


def refuse():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    with pytest.raises(InputError, match=r"as by HSDP.*Shard over one host only"):
        IBSync(fully_shard(Net(0), mesh=mesh))
    with pytest.raises(InputError, match=r"wrapped over the ranks \[., .\] of 4"):
        IBSync(torch.nn.parallel.DistributedDataParallel(Net(0), process_group=mesh.get_group(0)))
    net = Net(0)
    optimizer = torch.optim.SGD(net.parameters())
    with pytest.raises(InputError, match="make the optimizer after fully_shard"):
        IBSync(wrap(net, "fsdp"), optimizer)
    net = wrap(Net(0), "ddp")
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, net.process_group)
    with pytest.raises(InputError, match=r"ZeroRedundancyOptimizer.*use fully_shard"):
        IBSync(net, optimizer)


def test_what_cannot_work_is_refused_with_the_way_out():
    Processes(4, refuse, IBSYNC_HOST_SIZE=2).results()


def train_alone():
    net, plain = wrap(Net(0), "ddp"), wrap(Net(0), "ddp")
    optimizer, other = (torch.optim.SGD(each.parameters(), 0.1) for each in (net, plain))
    seen = []
    with IBSync(net, optimizer) as sync:
        for rows in DataLoader(range(11), 2, sampler=sync.sampler(11)):
            take_step(net, optimizer, rows)
            take_step(plain, other, rows)
            seen += rows.tolist()
    assert all(map(torch.equal, net.parameters(), plain.parameters()))
    return seen, sync.size, sync.steps


def test_a_group_of_the_whole_job_is_one_solver_that_computes_what_ddp_does():
    first, other = Processes(2, train_alone).outcomes()
    assert "IBSync has nothing to do" in first["log"] and "on port" not in first["log"]
    assert first["result"][1:] == other["result"][1:] == (1, 3)
    seen = first["result"][0] + other["result"][0]
    assert len(seen) == 12 and set(seen) == set(range(11))


@pytest.mark.parametrize("launchers", [1, 2])
def test_torchrun_starts_all_hosts_or_one_each(launchers):
    script, port = Path(__file__).with_name("wrapped_script.py"), free_port()
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={4 // launchers}"]
    env = {"IBSYNC_PEER_TIMEOUT": 60, "IBSYNC_TRANSPORT": "udp", "OMP_NUM_THREADS": 1}
    if launchers == 1:
        places = [({"IBSYNC_HOST_SIZE": 2, "IBSYNC_SERVER": f"127.0.0.1:{port}"}, ["fsdp", "{}"])]
    else:
        keywords = {"clients": 1, "port": port}, {"server": "127.0.0.1", "port": port}
        places = [({}, ["ddp", json.dumps(each)]) for each in keywords]
    runs = [
        Process([*torchrun, f"--master-port={free_port()}", script, *arguments], env=env | own)
        for own, arguments in places
    ]
    assert all(each.finish() for each in runs)
    results = [line for each in runs for line in each.find(r"result (\w+ \d+ \d+)\.")]
    assert len(results) == 4 and len(set(results)) == 1 and results[0].endswith(" 2 12")


@pytest.mark.hosts
def test_a_group_of_the_whole_job_may_span_machines():
    script = Path(__file__).with_name("wrapped_script.py")
    env = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "eth0"}
    with Hosts(2) as hosts:
        env |= {"MASTER_ADDR": hosts.address(0), "MASTER_PORT": 29500}
        command = [sys.executable, script, "ddp", "{}"]
        runs = [hosts.start(host, command, env | {"RANK": host}) for host in range(2)]
        assert "IBSync has nothing to do" in runs[0].finish() and runs[1].finish()
    assert runs[0].find(r"result \w+ 1 12\.") == runs[1].find(r"result .*") != []
