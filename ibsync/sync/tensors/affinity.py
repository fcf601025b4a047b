"""Which cores are near a GPU."""

import functools
import subprocess
import sys
from pathlib import Path

from ibsync.machine import own_cores_among

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_TIMEOUT_S = 60

# Only the driver knows how CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER number the devices. A process
# that has asked it can no longer fork, so a child asks.
_ASK_DRIVER = """
import ctypes, sys
cuda, device, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(32)
if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), int(sys.argv[1])):
    sys.exit(1)
if cuda.cuDeviceGetPCIBusId(name, len(name), device):
    sys.exit(1)
print(name.value.decode())
"""


@functools.cache
def cores_near_gpu(index: int) -> set[int] | None:
    """Those of this process's cores that are on the GPU's NUMA node. None if there are none, or
    the machine does not say. Leaves CUDA uninitialised in this process."""
    command = [sys.executable, "-I", "-S", "-c", _ASK_DRIVER, str(index)]
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_TIMEOUT_S
        )
        listed = (_PCI_DEVICES / answer.stdout.strip().lower() / "local_cpulist").read_text()
    except (OSError, subprocess.SubprocessError):
        return None
    return own_cores_among(listed) or None
