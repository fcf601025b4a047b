"""Checks this machine's RDMA adapters, port by port."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from ibsync.channels import adapters, rdma
from ibsync.channels.adapters import Port, read_attribute
from ibsync.config import nccl
from ibsync.config.settings import NetworkSettings
from ibsync.doctor.findings import Finding, Level
from ibsync.errors import IBSyncError

DEVICE_FILES = Path("/dev/infiniband")

_FULL_MTU_BYTES = 4096
_PASS_DEVICES = (
    "In a container, pass the devices: `docker run --device=/dev/infiniband`, or on Kubernetes "
    "ask for the RDMA or EFA resource. Elsewhere: `modprobe -a ib_uverbs rdma_ucm`."
)


def check_ports(settings: NetworkSettings) -> Iterator[Finding]:
    """Check each RDMA port, or explain why there is none."""
    ports = adapters.all_ports()
    if not ports:
        yield _explain_absence(settings)
        return
    if settings.adapter:
        names = [name.strip() for name in settings.adapter.split(",")]
        if not all(any(name in (port.device, str(port)) for port in ports) for name in names):
            adapters.choose_ports(settings, None)  # It says what there is.
        ports = [port for port in ports if port.device in names or str(port) in names]
    elif listed := nccl.read_names("adapter"):
        ports = [port for port in ports if port.is_among(listed)]
        if not ports:
            text = f"{listed} admits none of this machine's RDMA ports."
            yield Finding("problem", "adapters", text, "Correct it, or give --adapter.")
    by_port = [list(_check_port(port, settings)) for port in ports]
    spare = any(all(each.level != "problem" for each in found) for found in by_port)
    for finding in (each for found in by_port for each in found):
        if finding.level == "problem" and spare and not settings.adapter:
            finding = dataclasses.replace(finding, level="warning")  # A job takes the others.
        yield finding
    if any(port.is_roce for port in ports):
        yield _check_traffic_class(settings)
    if any(port.is_efa for port in ports):
        yield Finding("note", "EFA", f"{adapters.EFA_RULE} Only a test of two ranks shows that.")


def _check_traffic_class(settings: NetworkSettings) -> Finding:
    if value := adapters.choose_mark("traffic_class", settings):
        text = f"RoCE packets have the traffic class {value} (DSCP {value >> 2})."
        return Finding("ok", "traffic class", text)
    return Finding(
        "note",
        "traffic class",
        "RoCE packets have the traffic class 0, so they may miss the fabric's lossless queue.",
        "Set --traffic-class or NCCL_IB_TC to the fabric's value, such as 106 for DSCP 26.",
    )


def _explain_absence(settings: NetworkSettings) -> Finding:
    level: Level = "problem" if settings.adapter or "verbs" in settings.transport else "note"
    for device in sorted(adapters.SYSFS.parent.glob("bus/pci/devices/*")):
        vendor, model = read_attribute(device / "vendor"), read_attribute(device / "device")
        network = read_attribute(device / "class").startswith(("0x02", "0x0c06"))
        mellanox, efa = vendor == "0x15b3", vendor == "0x1d0f" and model.startswith("0xefa")
        if network and (mellanox or efa):
            return Finding(
                "warning" if level == "note" else level,
                "adapters",
                f"There is an RDMA adapter at PCI {device.name}, but no driver offers it.",
                f"Load its driver: `modprobe -a {'efa' if efa else 'mlx5_ib'} ib_uverbs`.",
            )
    return Finding(
        level,
        "adapters",
        "There is no RDMA device in /sys/class/infiniband, so jobs can only use UDP.",
        "If this machine has an adapter, load its driver. On EC2, attach an EFA interface.",
    )


def _check_port(port: Port, settings: NetworkSettings) -> Iterator[Finding]:
    if port.state != "ACTIVE":
        yield _explain_state(port)
        return
    if not port.usable:
        text = f"{port} has the link layer {port.link_layer!r}, which ibsync cannot use."
        yield Finding("problem", "port", text, "Use another adapter, or --transport udp.")
        return
    yield Finding("ok", "port", f"{port} is active: {port.fabric}, {port.rate_gbit:g} Gbit/s.")
    if trouble := _check_device_file(port):
        yield trouble
        return
    try:
        gid = port.choose_gid(settings.gid_index, None)
    except IBSyncError as error:
        yield from_error("GID", error)
        return
    address = gid.value.ipv4_mapped or gid.value
    details = ", ".join(filter(None, [gid.kind * port.is_roce, str(address), gid.interface]))
    yield Finding("ok", "GID", f"{port} uses GID {gid.index} ({details}).")
    yield _check_mtu(port, gid.interface, settings)
    if settings.multicast != "off":
        yield _check_multicast(port, gid, settings)


def _explain_state(port: Port) -> Finding:
    if port.state in ("INIT", "ARMED") and port.is_infiniband:
        text = f"{port} has a link, but no subnet manager has set it up."
        return Finding("problem", "port", text, "Start opensm on one machine, or on a switch.")
    if port.is_roce:
        fix = "Bring its interface up (`rdma link` names it), and check the cable."
    elif port.physical_state == "Disabled":
        fix = "Enable it with ibportstate, or reload its driver."
    else:
        fix = "Check the cable and the switch's port."
    text = f"{port} is down (state {port.state}, physical state {port.physical_state})."
    return Finding("problem", "port", text, fix)


def _check_device_file(port: Port) -> Finding | None:
    entries = adapters.SYSFS.glob("infiniband_verbs/uverbs*")
    names = [each.name for each in entries if read_attribute(each / "ibdev") == port.device]
    path = DEVICE_FILES / (names[0] if names else "uverbs*")
    if not path.exists():
        return Finding("problem", "device files", f"{port} has no {path}.", _PASS_DEVICES)
    if not os.access(path, os.R_OK | os.W_OK):
        fix = "Install rdma-core, whose udev rules open it to all users."
        return Finding("problem", "device files", f"This user may not use {path}.", fix)
    return None


def _check_mtu(port: Port, interface: str, settings: NetworkSettings) -> Finding:
    try:
        channel = rdma.RdmaChannel(port, settings, None, shallow=True)
    except IBSyncError as error:
        return from_error("channel", error)
    size = channel.datagram_bytes
    channel.close()
    text = f"{port} opens, and takes datagrams of {size} bytes"
    if size >= _FULL_MTU_BYTES:
        return Finding("ok", "MTU", f"{text}.")
    fix = "Set mtu=5 for the partition in the subnet manager."
    if port.is_roce:
        fix = f"`ip link set {interface} mtu 4200` on every machine, and as much on the switches."
    return Finding("warning", "MTU", f"{text}; {_FULL_MTU_BYTES} would be faster.", fix)


def _check_multicast(port: Port, gid: adapters.Gid, settings: NetworkSettings) -> Finding:
    level: Level = "problem" if settings.multicast == "on" else "warning"
    if port.is_efa:
        text = f"{port} is EFA, which has no multicast. Positions go by unicast."
        if level == "problem":
            return Finding(level, "multicast", text, "Use --multicast auto.")
        return Finding("note", "multicast", text)
    if not (DEVICE_FILES / "rdma_cm").exists():
        text = f"{port} cannot join a group without {DEVICE_FILES / 'rdma_cm'}."
        return Finding(level, "multicast", text, _PASS_DEVICES)
    if address := port.ipv4_address(gid, settings.pkey):
        return Finding("ok", "multicast", f"{port} can join groups from {address}.")
    if port.is_infiniband:
        text = f"{port} has no IPoIB interface with an IPv4 address, which multicast needs."
        fix = "`modprobe ib_ipoib`, then give the port's interface (such as ib0) an address."
        return Finding(level, "multicast", text, fix)
    text = f"{port} has no IPv4 address, which multicast needs."
    return Finding(level, "multicast", text, f"Give {gid.interface} one.")


def from_error(check: str, error: IBSyncError) -> Finding:
    """Make a finding of an error, whose first sentence is the cause and the rest the fix."""
    cause, _, fix = str(error).partition(". ")
    return Finding("problem", check, cause.rstrip(".") + ".", fix)
