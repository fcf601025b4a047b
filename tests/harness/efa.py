"""Imposes the limits of AWS's EFA on a virtual host's Soft-RoCE device."""

import contextlib
import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

_LIBRARY = "efa-limits.so"
_CLONE_NEWNS = 0x20000


def build(folder):
    """Call it before the hosts boot, on their working folder: compiling in them is slow."""
    source, library = Path(__file__).with_name("efa_limits.c"), Path(folder, _LIBRARY)
    if not library.exists():
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library.resolve()


def write_sysfs(folder, device, gid="fe80:0000:0000:0000:04b1:c2ff:fed3:e4f5"):
    """An EFA device as the kernel shows it, in a stand-in for /sys/class/infiniband."""
    port = Path(folder, device, "ports", "1")
    files = {
        "state": "4: ACTIVE",
        "phys_state": "5: LinkUp",
        "link_layer": "Unknown",
        "rate": "100 Gb/sec (4X EDR)",
        "lid": "0x0",
        "sm_lid": "0x0",
        "gids/0": gid,
        "pkeys/0": "0xffff",
        "hw_counters/rx_drops": "0",
    }
    for name, text in files.items():
        (port / name).parent.mkdir(parents=True, exist_ok=True)
        (port / name).write_text(text + "\n")
    Path(folder, device, "device").mkdir()
    Path(folder, device, "device", "driver").symlink_to("../../bus/pci/drivers/efa")


@contextlib.contextmanager
def limits():
    """For the rest of this process, which must not have loaded verbs yet.

    Inside the block the host's packets are also reordered, and one in a hundred is lost.
    """
    assert not [name for name in sys.modules if name.endswith("_verbs") or name == "pyverbs"]
    ctypes.CDLL(build("."), ctypes.RTLD_GLOBAL)
    tree = tempfile.mkdtemp()
    write_sysfs(tree, "rxe0", Path("/sys/class/infiniband/rxe0/ports/1/gids/1").read_text().strip())
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
    subprocess.run(["mount", "--bind", tree, "/sys/class/infiniband"], check=True)
    disorder = "tc qdisc add dev eth0 root netem delay 2ms reorder 30% loss 1%"
    subprocess.run(disorder.split(), check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "eth0", "root"], check=True)
