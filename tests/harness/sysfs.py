"""A stand-in for the kernel's /sys, with the RDMA adapters that a test describes."""

import ipaddress
import socket
from types import SimpleNamespace

import psutil

from harness import efa
from ibsync.channels import adapters

_UNUSED = "0000:" * 7 + "0000"


class Sysfs:
    def __init__(self, folder, monkeypatch):
        self.root = folder / "sys" / "class"
        self.root.mkdir(parents=True)
        self._addresses = {}
        monkeypatch.setattr(adapters, "SYSFS", self.root)
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: self._addresses)
        self.down = set()  # Of the interfaces.
        monkeypatch.setattr(psutil, "net_if_stats", self._states)

    def _states(self):
        return {
            name: SimpleNamespace(isup=name not in self.down, mtu=1500) for name in self._addresses
        }

    def write(self, path, files):
        for name, text in files.items():
            (self.root / path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path / name).write_text(f"{text}\n")

    def interface(self, name, address):
        """`address` is such as 10.0.0.1/24."""
        parsed = ipaddress.ip_interface(address)
        family = socket.AF_INET if parsed.version == 4 else socket.AF_INET6
        entry = SimpleNamespace(family=family, address=str(parsed.ip), netmask=str(parsed.netmask))
        self._addresses.setdefault(name, []).append(entry)

    def port(self, name, link_layer, gids, state="4: ACTIVE", rate=100, **files):
        """A GID is its address, its type and its interface, or None for an unused entry."""
        device, _, number = name.partition(":")
        files = {"state": state, "link_layer": link_layer, "rate": f"{rate} Gb/sec (4X)", **files}
        for index, gid in enumerate([*gids, None, None]):
            files[f"gids/{index}"] = _gid_text(gid[0]) if gid else _UNUSED
            for attribute, text in zip(("types", "ndevs"), gid[1:] if gid else (), strict=False):
                files[f"gid_attrs/{attribute}/{index}"] = text
        self.write(f"infiniband/{device}/ports/{number or 1}", files)
        self.write(f"infiniband_verbs/uverbs{device[-1]}", {"ibdev": device})

    def roce(self, name, address, **more):
        interface = "net_" + name.replace(":", "_")
        self.interface(interface, address)
        hosts = ("fe80::1", address.partition("/")[0])
        gids = [(host, kind, interface) for host in hosts for kind in ("IB/RoCE v1", "RoCE v2")]
        self.port(name, "Ethernet", gids, **more)

    def infiniband(self, name, ipoib=None, **more):
        """`ipoib` has an address for each partition that has an interface."""
        guid = f"0002:c903:0000:000{name[-1]}"
        partitions = {"pkeys/0": "0xffff", "pkeys/1": "0x0002", "pkeys/2": "0x8002", "pkeys/3": 0}
        files = {"lid": "0x1a", "sm_lid": "0x1", **partitions, **more}
        self.port(name, "InfiniBand", [(f"fe80::{guid}", "IB/RoCE v1")], **files)
        for pkey, address in (ipoib or {}).items():
            interface = f"ib{name[-1]}" + ("" if pkey == 0xFFFF else f".{pkey:x}")
            hardware = bytes(4) + ipaddress.ip_address(f"fe80::{guid}").packed
            self.write(f"net/{interface}", {"address": hardware.hex(":"), "pkey": hex(pkey)})
            self.interface(interface, address)

    def efa(self, device):
        efa.write_sysfs(self.root / "infiniband", device)
        self.write("infiniband_verbs/uverbs0", {"ibdev": device})


def _gid_text(address):
    packed = ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}").packed
    return packed.hex(":", 2)
