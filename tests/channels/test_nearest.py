"""Each process of a host takes the adapter that is nearest to its GPU."""

import pytest

from harness.sysfs import Sysfs
from ibsync.channels import nearest

# A NUMA node, and the bridges down to the device.
PLACES = {
    "0000:13:00.0": (0, "pci0000:10/0000:10:01.0/0000:11:00.0"),
    "0000:23:00.0": (0, "pci0000:10/0000:10:02.0/0000:21:00.0"),
    "0000:93:00.0": (1, "pci0000:90/0000:90:01.0/0000:91:00.0"),
    "mlx5_0": (0, "pci0000:10/0000:10:02.0/0000:21:00.0"),
    "mlx5_1": (0, "pci0000:10/0000:10:01.0/0000:11:00.0"),
    "mlx5_2": (1, "pci0000:a0/0000:a0:01.0/0000:a1:00.0/0000:a2:00.0"),
    "mlx5_3": (1, "pci0000:a0/0000:a0:01.0/0000:a1:00.0/0000:a2:00.0"),
}


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    sysfs = Sysfs(tmp_path, monkeypatch)
    for name, (node, bridges) in PLACES.items():
        sysfs.write(f"../devices/{bridges}/{name}", {"numa_node": node})
        if name.startswith("mlx5"):
            sysfs.infiniband(name)
        link = f"infiniband/{name}/device" if "mlx5" in name else f"../bus/pci/devices/{name}"
        (sysfs.root / link).parent.mkdir(parents=True, exist_ok=True)
        (sysfs.root / link).symlink_to(sysfs.root.parent / "devices" / bridges / name)
    return sysfs


def test_a_gpu_takes_the_port_on_its_switch_or_else_on_its_numa_node(sysfs):
    gpus = ["0000:13:00.0", "0000:23:00.0", "0000:93:00.0", "0000:93:00.0"]
    found = [nearest.find_adapter(gpu, process) for process, gpu in enumerate(gpus)]
    assert found == ["mlx5_1:1", "mlx5_0:1", "mlx5_2:1", "mlx5_3:1"]


def test_a_port_that_is_down_is_passed_over(sysfs):
    sysfs.write("infiniband/mlx5_1/ports/1", {"state": "1: DOWN"})
    assert nearest.find_adapter("0000:13:00.0", 0) == "mlx5_0:1"


@pytest.mark.parametrize("gpu", [None, "0000:ff:00.0"])
def test_without_a_known_gpu_the_usual_choice_holds(sysfs, gpu):
    assert nearest.find_adapter(gpu, 0) is None


@pytest.mark.parametrize(
    ("names", "own"),
    [("a,b", "b"), ("a,b,c,d", "c,d"), ("a", "a"), ("a,b,c", "a,b,c"), (None, None)],
)
def test_named_adapters_are_dealt_out_if_each_process_can_have_equally_many(names, own):
    assert nearest.share_named(names, 1, 2) == own
