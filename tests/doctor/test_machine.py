"""The checks of one machine, on a made-up sysfs. tests/verbs runs them on real devices."""

import json
import resource
from types import SimpleNamespace

import pytest

from harness.sysfs import Sysfs
from ibsync.channels import memlock, rdma
from ibsync.cli.main import main
from ibsync.doctor import machine, ports


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    devices = tmp_path / "dev"
    devices.mkdir()
    for name in ("uverbs0", "uverbs1", "rdma_cm"):
        (devices / name).touch()
    monkeypatch.setattr(ports, "DEVICE_FILES", devices)
    channel = SimpleNamespace(datagram_bytes=4096, close=lambda: None)
    monkeypatch.setattr(rdma, "RdmaChannel", lambda *_, **__: channel)
    monkeypatch.setattr(rdma, "choose_library", lambda library: library)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (-1, -1))
    monkeypatch.setattr(machine, "_count_gpus", lambda: (0, 0))
    return Sysfs(tmp_path, monkeypatch)


@pytest.fixture
def doctor(capsys):
    def run(*options):
        """Return the level, the check and the words of all that is wrong."""
        status = main(["doctor", "--json", *options])
        report = json.loads(capsys.readouterr().out)
        bad = [each for each in report["findings"] if each["level"] in ("warning", "problem")]
        assert all(each["fix"] for each in bad)
        assert status == (not report["ok"]) == any(each["level"] == "problem" for each in bad)
        return [f"{f['level']} {f['check']}: {f['text']} {f['fix']}" for f in bad]

    return run


def says(found, *wanted):
    assert len(found) == len(wanted), found
    for text, words in zip(found, wanted, strict=True):
        assert all(word in text for word in words), text


def test_good_infiniband_passes(sysfs, doctor):
    sysfs.infiniband("mlx5_0", ipoib={0xFFFF: "10.5.0.1/24"})
    assert doctor() == []


def test_infiniband_without_ipoib_has_no_multicast(sysfs, doctor):
    sysfs.infiniband("mlx5_0")
    says(doctor(), ["warning multicast", "no IPoIB interface", "ib_ipoib"])
    says(doctor("--multicast=on"), ["problem multicast"])
    assert doctor("--multicast=off") == []


@pytest.mark.parametrize(
    ("state", "physical", "fix"),
    [
        ("2: INIT", "5: LinkUp", "opensm"),
        ("1: DOWN", "2: Polling", "cable"),
        ("1: DOWN", "3: Disabled", "ibportstate"),
    ],
)
def test_each_way_of_being_down_has_its_fix(sysfs, doctor, state, physical, fix):
    sysfs.infiniband("mlx5_0", state=state, phys_state=physical)
    says(doctor(), ["problem port", "mlx5_0:1", fix])


def test_a_spare_port_makes_a_problem_a_warning_unless_it_is_the_one_named(sysfs, doctor):
    sysfs.roce("mlx5_0", "10.1.0.5/24", state="1: DOWN")
    sysfs.roce("mlx5_1", "10.2.0.5/24")
    says(doctor(), ["warning port", "mlx5_0:1 is down"])
    says(doctor("--adapter=mlx5_0"), ["problem port"])
    assert doctor("--adapter=mlx5_1:1") == []


def test_roce_without_an_address_has_no_gid(sysfs, doctor):
    sysfs.port("mlx5_0", "Ethernet", [("fe80::1", "RoCE v2", "eth1")])
    says(doctor(), ["problem GID", "an IP address"])


@pytest.mark.parametrize(
    ("name", "found"), [("uverbs0", "problem device files"), ("rdma_cm", "warning multicast")]
)
def test_a_container_that_lacks_a_device_file(sysfs, doctor, name, found):
    sysfs.roce("mlx5_0", "10.1.0.5/24")
    (ports.DEVICE_FILES / name).unlink()
    says(doctor(), [found, name, "--device=/dev/infiniband"])


def test_an_adapter_without_its_driver(sysfs, doctor):
    assert doctor() == []
    says(doctor("--transport=verbs"), ["problem adapters", "no RDMA device"])
    ids = {"vendor": "0x1d0f", "device": "0xefa1", "class": "0x020000"}
    sysfs.write("../bus/pci/devices/0000:10:1b.0", ids)
    says(doctor(), ["warning adapters", "0000:10:1b.0", "modprobe -a efa"])


def test_efa_passes_and_its_security_group_is_named(sysfs, doctor, capsys):
    sysfs.efa("rdmap16s27")
    assert doctor() == []
    assert main(["doctor"]) == 0
    assert "security group that allows all traffic to and from itself" in capsys.readouterr().out


def test_the_usual_8_mib_of_locked_memory_is_too_little(sysfs, doctor, monkeypatch):
    sysfs.roce("mlx5_0", "10.1.0.5/24")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
    monkeypatch.setattr(memlock, "_is_exempt", lambda: False)
    says(doctor(), ["warning locked memory", "8388608 bytes", "ulimit -l"])
    monkeypatch.setattr(memlock, "_is_exempt", lambda: True)  # As with CAP_IPC_LOCK.
    assert not any("locked memory" in each for each in doctor())


def test_locked_memory_is_enough_only_if_nothing_is_cut_down(sysfs, doctor, monkeypatch, capsys):
    sysfs.roce("mlx5_0", "10.1.0.5/24")
    monkeypatch.setattr(memlock, "limit_bytes", lambda: 80 << 20)
    says(doctor(), ["warning locked memory", "on 8 rails need", "more than 16 ranks"])
    monkeypatch.setattr(memlock, "limit_bytes", lambda: 256 << 20)
    assert main(["doctor", "--json"]) == 0
    assert "enough for 8 rails, or for collectives among 49 ranks" in capsys.readouterr().out


def test_roce_without_a_traffic_class_gets_a_note(sysfs, capsys, monkeypatch):
    def finding(*options):
        assert main(["doctor", "--json", *options]) == 0
        found = json.loads(capsys.readouterr().out)["findings"]
        return next(f"{f['level']} {f['text']}" for f in found if f["check"] == "traffic class")

    sysfs.roce("mlx5_0", "10.1.0.5/24")
    assert finding().startswith("note")
    assert finding("--traffic-class=106") == "ok RoCE packets have the traffic class 106 (DSCP 26)."
    monkeypatch.setenv("NCCL_IB_TC", "162")
    assert "162 (DSCP 40)" in finding()


def test_ports_that_nccls_list_leaves_out_are_not_checked(sysfs, doctor, monkeypatch):
    sysfs.roce("mlx5_0", "10.1.0.5/24", state="1: DOWN")
    sysfs.roce("mlx5_1", "10.2.0.5/24")
    monkeypatch.setenv("NCCL_IB_HCA", "^mlx5_0")
    assert doctor() == []
    monkeypatch.setenv("NCCL_IB_HCA", "mlx4")
    says(doctor(), ["problem adapters", "NCCL_IB_HCA=mlx4", "--adapter"])


def test_gpus_that_torch_cannot_use(sysfs, doctor, monkeypatch):
    monkeypatch.setattr(machine, "_count_gpus", lambda: (2, 0))
    monkeypatch.setattr(machine, "_torch_cuda_version", lambda: None)
    says([each for each in doctor() if " CuPy:" not in each], ["problem GPUs", "without CUDA"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["node0"], "both <nclients"),
        (["1", "http"], "The port is 'http'"),
        (["--interface=nope0"], "no interface 'nope0'"),
        (["--sl=16"], "--sl is '16'"),
        (["--adapter=mlx5_7"], "no RDMA adapter 'mlx5_7'"),
    ],
)
def test_bad_arguments(sysfs, capsys, arguments, words):
    sysfs.roce("mlx5_0", "10.1.0.5/24")
    assert main(["doctor", *arguments]) == 2
    assert words in capsys.readouterr().err
