"""NCCL's variables stand in for options that are unset."""

import logging
import re

import pytest

from harness.sysfs import Sysfs
from ibsync import ChannelError
from ibsync.channels import adapters, interfaces
from ibsync.config import nccl
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import NetworkSettings


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    nccl._log_use.cache_clear()
    nccl.warn_of_ignored.cache_clear()
    return Sysfs(tmp_path, monkeypatch)


def chosen(**settings):
    return " ".join(map(str, adapters.choose_ports(NetworkSettings(**settings), None)))


def addressing(**given):
    (port,), settings = adapters.all_ports(), NetworkSettings(**given)
    return port.addressing(settings, port.choose_gid(settings.gid_index, None))[2:5]


@pytest.mark.parametrize(
    ("text", "ports"),
    [
        ("", "mlx4_0:1 mlx4_0:2 mlx5_1:1 mlx5_10:1"),
        ("mlx5", "mlx5_1:1 mlx5_10:1"),
        ("mlx5_1", "mlx5_1:1 mlx5_10:1"),
        ("=mlx5_1", "mlx5_1:1"),
        ("=mlx5_1:1,mlx4_0:2,", "mlx4_0:2 mlx5_1:1"),
        ("mlx4_0:2:0:1,absent", "mlx4_0:2"),
        ("^mlx5_1", "mlx4_0:1 mlx4_0:2"),
        ("^=mlx5_1,mlx4_0:1", "mlx4_0:2 mlx5_10:1"),
    ],
)
def test_the_list_of_adapters_has_nccls_syntax(sysfs, monkeypatch, text, ports):
    for name in ("mlx4_0:1", "mlx4_0:2", "mlx5_1", "mlx5_10"):
        sysfs.infiniband(name)
    monkeypatch.setenv("NCCL_IB_HCA", text)
    assert chosen() == ports
    assert chosen(adapter="mlx5_10") == "mlx5_10:1"


def test_a_list_of_adapters_that_is_of_no_use_is_named(sysfs, monkeypatch):
    sysfs.infiniband("mlx5_0")
    monkeypatch.setenv("NCCL_IB_HCA", "^mlx5")
    with pytest.raises(ChannelError, match=r"NCCL_IB_HCA=\^mlx5 leaves none.*mlx5_0:1.*--adapter"):
        chosen()


def test_the_list_of_adapters_does_not_hide_efa(sysfs, monkeypatch):
    sysfs.infiniband("mlx5_0")
    sysfs.efa("rdmap16s27")
    monkeypatch.setenv("NCCL_IB_HCA", "=mlx5_0")
    assert sorted(chosen().split()) == ["mlx5_0:1", "rdmap16s27:1"]


def test_numbers_are_used_and_logged_once_unless_ours_are_set(sysfs, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    sysfs.roce("mlx5_0", "10.1.0.5/24")
    assert addressing() == (3, 0, 0)
    for name, text in {"GID_INDEX": "2", "SL": "5", "TC": "0x6a"}.items():
        monkeypatch.setenv(f"NCCL_IB_{name}", text)
    assert addressing(gid_index=0, sl=0, traffic_class=0) == (0, 0, 0) and not caplog.text
    assert addressing() == addressing() == (2, 5, 106)
    assert caplog.messages == [
        "Using NCCL_IB_GID_INDEX=2, as --gid-index is unset",
        "Using NCCL_IB_SL=5, as --sl is unset",
        "Using NCCL_IB_TC=0x6a, as --traffic-class is unset",
    ]


def test_minus_one_is_unset_and_infiniband_ignores_the_gid_index(sysfs, monkeypatch):
    sysfs.infiniband("mlx5_0")
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "3")
    monkeypatch.setenv("NCCL_IB_TC", "-1")
    assert addressing() == (0, 0, 0)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [("TC", "256", "NCCL_IB_TC is '256'.*0 to 255"), ("GID_INDEX", "9", "9, which NCCL_IB_GID")],
)
def test_a_bad_number_is_named_and_stops_no_job(sysfs, monkeypatch, caplog, name, text, words):
    sysfs.roce("mlx5_0", "10.1.0.5/24")
    monkeypatch.setenv(f"NCCL_IB_{name}", text)
    assert addressing() == (3, 0, 0)
    assert re.search(f"{words}.*is ignored", caplog.text)


@pytest.mark.parametrize(("text", "others"), [("eth0", []), ("^docker", ["docker0"])])
def test_a_list_that_leaves_no_choice_announces_no_address(sysfs, monkeypatch, text, others):
    for number, name in enumerate(["eth0", *others]):
        sysfs.interface(name, f"10.{number}.0.5/24")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", text)
    assert interfaces.nccl_address() == ""


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("ib", "10.3.0.5"),
        ("=eth1", "10.2.0.5"),
        ("^docker", "10.1.0.5"),
        ("^=docker0,eth10", "10.2.0.5"),
        ("lo", ""),
        ("absent", ""),
    ],
)
def test_the_interface_gives_the_address_but_closes_no_other(
    sysfs, monkeypatch, caplog, text, address
):
    hosts = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth10": "10.1.0.5", "eth1": "10.2.0.5"}
    for name, host in (hosts | {"ib0": "10.9.0.5", "ib1": "10.3.0.5"}).items():
        sysfs.interface(name, f"{host}/24")
    sysfs.down.add("ib0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", text)

    def addresses(loopback_only=False, **settings):
        launch = LaunchConfig(clients=1, port=7000, loopback_only=loopback_only)
        launch = interfaces.with_addresses(launch, NetworkSettings(**settings))
        return launch.advertised_host, launch.interface_host

    assert addresses() == (address, "")
    assert ("is ignored" in caplog.text) == (not address)
    assert addresses(interface="docker0") == ("", "172.17.0.1")
    assert addresses(loopback_only=True) == ("", "")
