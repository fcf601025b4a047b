"""Which ports the collectives take, on a made-up sysfs. tests/verbs has real ones."""

import os

import pytest

from harness.sysfs import Sysfs
from ibsync.collectives.transport import rdma
from ibsync.collectives.transport.lanes import PortOffer, choose_home, keep_fast, pair_ports
from ibsync.config.settings import NetworkSettings

FAST = [f"mlx5_{number}:1" for number in range(1, 9)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns the ports of a machine whose job runs on a front-end port of 25G, beside eight."""
    monkeypatch.setattr(rdma, "choose_library", lambda _: "pyverbs")  # It opens no device yet.

    def describe(number, gpu=None, own_node=None, is_routed=False):
        sysfs = Sysfs(tmp_path / str(len(list(tmp_path.iterdir()))), monkeypatch)
        sysfs.roce("mlx5_0", f"10.0.0.{number}/24", rate=25)
        for port in range(1, 9):
            sysfs.roce(f"mlx5_{port}", f"10.{port}.{number * is_routed}.{number}/24", rate=400)
            node = (port - 1) // 4
            for name, link in (
                (f"nic{port}", f"infiniband/mlx5_{port}/device"),
                (f"gpu{port}", f"../bus/pci/devices/gpu{port}"),
            ):
                place = f"../devices/pci{node}/switch{port}/{name}"
                sysfs.write(place, {"numa_node": node})
                (sysfs.root / link).parent.mkdir(parents=True, exist_ok=True)
                (sysfs.root / link).symlink_to(sysfs.root / place)
        for node in (0, 1):
            cores = os.sched_getaffinity(0) if own_node in (None, node) else [9999]
            sysfs.write(f"../devices/system/node/node{node}", {f"cpu{n}": "" for n in cores})
        monkeypatch.setattr(rdma, "_find_gpu_address", lambda: gpu)
        return rdma.open_ports(NetworkSettings(), f"10.0.0.{number}")

    return describe


def lanes_between(one, other):
    return keep_fast(pair_ports(*([port.offer for port in ports] for ports in (one, other))))


def homes(one, other, local_ranks):
    lanes = lanes_between(one, other)
    return [str(one[lanes[choose_home(lanes, 0, local)].ports[0]]) for local in local_ranks]


@pytest.mark.parametrize("is_routed", [False, True])
def test_eight_fast_ports_beat_the_front_end_and_pair_up(machine, is_routed):
    one, other = machine(1, is_routed=is_routed), machine(2, is_routed=is_routed)
    pairs = [lane.ports for lane in lanes_between(one, other)]
    assert [(str(one[a]), str(other[b])) for a, b in pairs] == [(name, name) for name in FAST]
    assert str(one[0]) in FAST  # The one that `bench bw` measures.


def test_local_ranks_start_on_different_ports(machine):
    assert homes(machine(1), machine(2), range(8)) == FAST


def test_a_rank_starts_on_the_port_beside_its_gpu_and_still_uses_all(machine):
    one, other = machine(1, gpu="gpu6"), machine(2)
    assert homes(one, other, [0, 3]) == ["mlx5_6:1"] * 2
    assert len(lanes_between(one, other)) == 8


def test_ranks_that_are_bound_to_a_numa_node_share_its_ports(machine):
    assert homes(machine(1, own_node=1), machine(2), range(4)) == FAST[4:]


def test_a_lane_is_as_slow_as_its_slower_end():
    one = [PortOffer("a", 400, 0), PortOffer("b", 400, 0)]
    other = [PortOffer("b", 400, 0), PortOffer("a", 100, 0)]
    assert [lane.ports for lane in keep_fast(pair_ports(one, other))] == [(1, 0)]
