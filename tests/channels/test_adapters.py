"""Choosing the port, the GID and the partition, on a made-up sysfs."""

import itertools

import pytest

from harness.sysfs import Sysfs
from ibsync import ChannelError, InputError
from ibsync.channels import adapters
from ibsync.config.settings import NetworkSettings

GIDS = [
    ("fe80::1", "IB/RoCE v1", "eth1"),
    ("fe80::1", "RoCE v2", "eth1"),
    ("10.1.0.5", "IB/RoCE v1", "eth1"),
    ("10.1.0.5", "RoCE v2", "eth1"),
]


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    return Sysfs(tmp_path, monkeypatch)


def chosen(host=None, **settings):
    return [str(port) for port in adapters.choose_ports(NetworkSettings(**settings), host)]


def only_port():
    (port,) = adapters.all_ports()
    return port


@pytest.mark.parametrize("table", list(itertools.permutations(GIDS)))
def test_the_routable_roce_v2_gid_is_found_in_any_order(sysfs, table):
    sysfs.port("mlx5_0", "Ethernet", table)
    assert only_port().choose_gid(None, None).index == table.index(GIDS[3])


def test_the_jobs_own_address_beats_a_container_bridge_that_comes_first(sysfs):
    table = [("172.17.0.1", "RoCE v2", "docker0"), ("fd00::5", "RoCE v2", "eth1"), *GIDS]
    sysfs.port("mlx5_0", "Ethernet", table)
    assert only_port().choose_gid(None, "10.1.0.5").index == 5


def test_a_container_sees_only_its_own_gids_far_down_the_table(sysfs):
    sysfs.port("mlx5_0", "Ethernet", [("10.9.9.9",), *[None] * 10, *GIDS])
    assert only_port().choose_gid(None, None).index == 14


def test_routable_ipv6_will_do_but_link_local_will_not(sysfs):
    sysfs.port("mlx5_0", "Ethernet", GIDS[:2])
    with pytest.raises(ChannelError, match=r"no routable RoCE v2 GID.*--gid-index"):
        only_port().choose_gid(None, None)
    assert only_port().choose_gid(1, None).value.is_link_local
    sysfs.port("mlx5_0", "Ethernet", [*GIDS[:2], ("fd00::5", "RoCE v2", "eth1")])
    assert only_port().choose_gid(None, None).index == 2


def test_a_gid_index_that_is_not_in_use_lists_those_that_are(sysfs):
    sysfs.port("mlx5_0", "Ethernet", GIDS)
    with pytest.raises(InputError, match=r"no GID 4.*3 \(RoCE v2 "):
        only_port().choose_gid(4, None)


def test_an_adapter_that_is_down_is_passed_over(sysfs):
    sysfs.infiniband("mlx5_0", state="1: DOWN")
    sysfs.infiniband("mlx5_1")
    assert chosen() == ["mlx5_1:1"]
    with pytest.raises(
        ChannelError, match=r"mlx5_0 has no active port.*mlx5_1:1 \(InfiniBand, ACT"
    ):
        chosen(adapter="mlx5_0")


def test_a_port_can_be_named(sysfs):
    sysfs.roce("mlx4_0:1", "10.1.0.5/24", state="1: DOWN")
    sysfs.roce("mlx4_0:2", "10.2.0.5/24")
    sysfs.roce("mlx5_1", "10.3.0.5/24")
    assert chosen(adapter="mlx5_1, mlx4_0:2") == ["mlx5_1:1", "mlx4_0:2"]
    assert chosen(adapter="mlx4_0") == ["mlx4_0:2"]
    with pytest.raises(InputError, match=r"no RDMA adapter 'mlx4_0:3'.*mlx4_0:1"):
        chosen(adapter="mlx4_0:3")


def test_no_adapter_and_no_active_port_are_told_apart(sysfs):
    with pytest.raises(ChannelError, match="no RDMA device"):
        chosen()
    sysfs.infiniband("mlx5_0", state="2: INIT")
    with pytest.raises(ChannelError, match=r"INIT.*subnet manager"):
        chosen()


def test_the_fabric_that_carries_most_comes_first_and_in_it_the_fastest_port(sysfs):
    sysfs.roce("mlx5_0", "10.1.0.5/24", rate=400)
    sysfs.infiniband("mlx5_1", rate=2.5)
    sysfs.infiniband("mlx5_2", rate=400)
    assert chosen("10.1.0.5") == ["mlx5_2:1", "mlx5_1:1", "mlx5_0:1"]
    sysfs.roce("mlx5_0", "10.1.0.5/24", rate=800)
    assert chosen("10.1.0.5") == ["mlx5_0:1", "mlx5_2:1", "mlx5_1:1"]


@pytest.mark.parametrize("fabric", ["EFA", "RoCE"])
def test_infiniband_ports_that_only_manage_a_switch_hide_nothing(sysfs, fabric):
    sysfs.infiniband("ibp0")
    sysfs.infiniband("ibp1")
    for n in range(8):
        sysfs.efa(f"rdma{n}") if fabric == "EFA" else sysfs.roce(f"rdma{n}", f"10.{n}.0.5/24")
    ports = adapters.choose_ports(NetworkSettings(), None)
    assert [port.fabric for port in ports] == [fabric] * 8 + ["InfiniBand"] * 2
    assert adapters.fastest_ports(ports) == ports[:8]


def test_a_front_end_port_comes_after_faster_ones_though_it_has_the_jobs_address(sysfs):
    sysfs.roce("mlx5_0", "10.1.0.5/24", rate=25)
    sysfs.roce("mlx5_1", "10.2.0.5/24", rate=400)
    assert chosen("10.1.0.5") == ["mlx5_1:1", "mlx5_0:1"]


def test_roce_ports_without_an_address_come_last_and_add_nothing_to_their_fabric(sysfs):
    sysfs.port("mlx5_0", "Ethernet", GIDS[:2], rate=400)
    sysfs.roce("mlx5_1", "10.2.0.5/24", rate=25)
    sysfs.infiniband("mlx5_2")
    assert chosen() == ["mlx5_2:1", "mlx5_1:1", "mlx5_0:1"]


def test_on_roce_the_port_with_the_jobs_address_comes_first(sysfs):
    sysfs.roce("mlx5_0", "10.1.0.5/24")
    sysfs.roce("mlx5_1", "10.2.0.5/16")
    assert chosen("10.2.0.5") == ["mlx5_1:1", "mlx5_0:1"]
    networks = [port.network(port.choose_gid(None, None)) for port in adapters.all_ports()]
    assert networks == ["10.1.0.0/24", "10.2.0.0/16"]


def test_infiniband_has_a_lid_partitions_and_ipoib(sysfs):
    sysfs.infiniband("mlx5_0", ipoib={0xFFFF: "10.5.0.1/24", 0x8002: "10.6.0.1/24"})
    port = only_port()
    gid = port.choose_gid(None, None)
    assert (port.lid, gid.index) == (26, 0)
    assert [port.pkey_index(pkey) for pkey in (None, 0x7FFF, 2, 0x8002)] == [0, 0, 2, 2]
    addresses = [port.ipv4_address(gid, pkey) for pkey in (None, 2, 3)]
    assert addresses == ["10.5.0.1", "10.6.0.1", None]
    with pytest.raises(InputError, match=r"not in partition 0x0003.*0xffff, 0x0002, 0x8002.$"):
        port.pkey_index(3)


@pytest.mark.parametrize(
    ("table", "index"), [([0x7FFF, 0, 0x8003, 0x8002], 2), ([0, 0x8000, 0x0005, 0x7FFF], 2)]
)
def test_the_first_full_membership_is_used_or_else_the_first_limited_one(sysfs, table, index):
    sysfs.infiniband("mlx5_0", **{f"pkeys/{n}": hex(pkey) for n, pkey in enumerate(table)})
    assert only_port().pkey_index(None) == index


def test_efa_is_found_despite_its_link_layer_and_its_link_local_gid(sysfs):
    sysfs.port("cxi_0", "Unknown", [("fe80::1",)])
    sysfs.efa("rdmap16s27")
    (port,) = adapters.choose_ports(NetworkSettings(), "10.0.0.1")
    assert (str(port), port.fabric, port.choose_gid(None, None).index) == ("rdmap16s27:1", "EFA", 0)


def test_counters_of_words_become_bytes_and_missing_ones_are_left_out(sysfs):
    files = {"counters/port_xmit_data": 10, "counters/port_xmit_wait": "N/A (no PMA)"}
    sysfs.infiniband("mlx5_0", **files, **{"hw_counters/out_of_buffer": 3})
    assert only_port().counters() == {"port_xmit_bytes": 40, "out_of_buffer": 3}


def test_the_counters_of_reliable_connections_are_read(sysfs):
    names = "packet_seq_err", "out_of_sequence", "local_ack_timeout_err", "rnr_nak_retry_err"
    sysfs.infiniband("mlx5_0", **{f"hw_counters/{name}": 2 for name in names})
    assert only_port().counters() == dict.fromkeys(names, 2)
