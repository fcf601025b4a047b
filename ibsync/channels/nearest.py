"""Gives each process of a host the RDMA adapter that is nearest to its GPU."""

import itertools
import os
from pathlib import Path
from typing import Any

from ibsync.channels import adapters
from ibsync.config.settings import NetworkSettings
from ibsync.errors import ChannelError


def find_adapter(gpu_address: str | None, process: int) -> str | None:
    """Of the fastest ports, name that with the fewest PCI bridges to the GPU at this address.

    Processes take turns among equally near ports. None if there is no GPU, or no choice.
    """
    gpu = adapters.SYSFS.parent / "bus/pci/devices" / (gpu_address or "")
    try:
        ports = adapters.choose_ports(NetworkSettings(), None) if gpu_address else []
    except ChannelError:
        return None
    ports = adapters.fastest_ports(ports)
    if len(ports) < 2 or not gpu.exists():
        return None
    distances = {port: _distance(gpu, port.path.parent.parent / "device") for port in ports}
    nearest = [port for port in ports if distances[port] == min(distances.values())]
    return str(nearest[process % len(nearest)])


def share_named(names: str | None, process: int, processes: int) -> str | None:
    """A process's part of a list of adapters, if that has equally many for each. Else all of it."""
    listed = names.split(",") if names else []
    each, rest = divmod(len(listed), processes)
    return ",".join(listed[process * each : (process + 1) * each]) if each and not rest else names


def pci_address(gpu: Any) -> str | None:
    """The address in torch's properties of a GPU. An older torch has none."""
    if not hasattr(gpu, "pci_bus_id"):
        return None
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def distance_to(port: adapters.Port, gpu_address: str | None) -> int:
    """How far a port is from a GPU, or with none from this process's cores. Lower is nearer."""
    device, root = port.path.parent.parent / "device", adapters.SYSFS.parent
    if gpu_address and (gpu := root / "bus/pci/devices" / gpu_address).exists():
        is_on_other_node, links = _distance(gpu, device)
        return 100 * is_on_other_node + links
    node = root / f"devices/system/node/node{adapters.read_attribute(device / 'numa_node')}"
    cores = os.sched_getaffinity(0)
    return int(node.exists() and not any((node / f"cpu{core}").exists() for core in cores))


def _distance(one: Path, other: Path) -> tuple[bool, int]:
    """Whether two PCI devices are on different NUMA nodes, and how many links lie between them."""
    ours, theirs = one.resolve().parts, other.resolve().parts
    common = len([*itertools.takewhile(lambda p: p[0] == p[1], zip(ours, theirs, strict=False))])
    nodes = {adapters.read_attribute(each / "numa_node") for each in (one, other)}
    return len(nodes) > 1, len(ours) + len(theirs) - 2 * common
