"""Checks one machine."""

import ctypes
import importlib
import importlib.util
import math
import re
import runpy
from collections.abc import Iterator
from pathlib import Path

from ibsync.channels import adapters, interfaces, memlock, rdma
from ibsync.channels.adapters import read_attribute
from ibsync.config.settings import NetworkSettings, Transport
from ibsync.doctor.findings import Finding
from ibsync.doctor.ports import check_ports, from_error
from ibsync.engine._native import MAX_RAILS
from ibsync.errors import ChannelError

PROC = Path("/proc")

_WANTED_SOCKET_BUFFER_BYTES = 4 << 20


def check_machine(settings: NetworkSettings) -> list[Finding]:
    """Return the findings about this machine's build, adapters, limits and GPUs."""
    ports = [] if settings.transport == "udp" else adapters.all_ports()
    found = [_check_build(bool(ports))]
    if settings.transport != "udp":
        found += check_ports(settings)
    if settings.interface:
        text = f"{settings.interface} has the address {interfaces.address_of(settings.interface)}."
        found.append(Finding("ok", "interface", text))
    if ports:
        found += [_check_locked_memory(), _check_forks()]
    else:
        found.append(_check_socket_buffers())
    return [*found, _check_huge_pages(), *_check_gpus()]


def _check_build(has_adapter: bool) -> Finding:
    libraries: tuple[Transport, ...] = ("verbs", "pyverbs")
    missing = {}
    for library in libraries:
        try:
            rdma.choose_library(library)
        except ChannelError as error:
            missing[library] = from_error("channels", error)
    usable = ", ".join(["udp", *(each for each in libraries if each not in missing)])
    text = f"This install has the channels {usable}."
    if "verbs" not in missing:
        return Finding("ok", "channels", text)
    why = missing["verbs"]
    if not has_adapter:
        return Finding("note", "channels", f"{text} {why.text}", why.fix)
    level = why.level if "pyverbs" in missing else "warning"  # pyverbs works, slowly.
    return Finding(level, "channels", f"{text} {why.text}", why.fix)


def _check_locked_memory() -> Finding:
    limit_bytes = memlock.limit_bytes()
    if limit_bytes is None:
        return Finding("ok", "locked memory", "No limit on locked memory binds this process.")
    text = f"Each process may lock {limit_bytes} bytes"
    needed_bytes = memlock.needed_for(MAX_RAILS * rdma.ring_bytes())
    ranks = memlock.most_ranks_at_full_size(limit_bytes)
    if limit_bytes >= needed_bytes:
        group = "of any size" if ranks == math.inf else f"among {ranks} ranks"
        text += f", which is enough for {MAX_RAILS} rails, or for collectives {group}."
        return Finding("ok", "locked memory", text)
    larger = f" among more than {ranks} ranks" if ranks > 1 else ""
    return Finding(
        "warning",
        "locked memory",
        f"{text}. Receive queues of full depth on {MAX_RAILS} rails need {needed_bytes}, and "
        f"collectives{larger} get smaller buffers.",
        f"{memlock.HOW_TO_RAISE} Under Slurm, set LimitMEMLOCK=infinity for slurmd and "
        "PropagateResourceLimitsExcept=MEMLOCK.",
    )


def _check_forks() -> Finding:
    try:
        from ibsync.engine._verbs import forks_are_safe
    except ImportError:
        return Finding(
            "note",
            "fork safety",
            "Without the verbs channel, forks are safe only from Linux 5.13 on.",
            "On an older kernel, set RDMAV_FORK_SAFE=1.",
        )
    if forks_are_safe():
        return Finding("ok", "fork safety", "The kernel keeps registered memory safe over a fork.")
    return Finding(
        "note",
        "fork safety",
        "This kernel does not keep registered memory safe over a fork, so ibsync calls "
        "ibv_fork_init. That fails if another library has registered memory first.",
        "Use Linux 5.13 or later, or set RDMAV_FORK_SAFE=1 (but not on EFA).",
    )


def _check_socket_buffers() -> Finding:
    text = read_attribute(PROC / "sys/net/core/rmem_max")
    if not text.isdecimal():
        return Finding("ok", "UDP buffers", "The limit on UDP buffers is not shown here.")
    if int(text) >= _WANTED_SOCKET_BUFFER_BYTES:
        return Finding("ok", "UDP buffers", f"A socket may buffer {text} bytes.")
    return Finding(
        "note",
        "UDP buffers",
        f"A socket may buffer only {text} bytes, which limits UDP's speed, except for root.",
        f"sysctl -w net.core.rmem_max={_WANTED_SOCKET_BUFFER_BYTES} "
        f"net.core.wmem_max={_WANTED_SOCKET_BUFFER_BYTES}",
    )


def _check_huge_pages() -> Finding:
    reserved = re.search(r"HugePages_Total:\s*(\d+)", read_attribute(PROC / "meminfo"))
    text = f"{reserved[1] if reserved else 0} huge pages are reserved; ibsync needs none."
    setting = adapters.SYSFS.parent / "kernel/mm/transparent_hugepage/shmem_enabled"
    mode = re.search(r"\[(\w+)\]", read_attribute(setting))
    if not mode:
        return Finding("ok", "huge pages", text)
    if mode[1] not in ("never", "deny"):
        return Finding("ok", "huge pages", f"{text} The flat buffer gets transparent ones.")
    return Finding(
        "note",
        "huge pages",
        f"{text} Transparent ones are off for shared memory, such as the flat buffer.",
        f"For a large model, try `echo advise > {setting}`.",
    )


def _check_gpus() -> Iterator[Finding]:
    count, failure = _count_gpus()
    if failure:
        fix = "Run nvidia-smi. In a container, pass --gpus; after a driver upgrade, reboot."
        yield Finding("warning", "GPUs", f"The NVIDIA driver fails with error {failure}.", fix)
    elif not count:
        yield Finding("ok", "GPUs", "There is no GPU, so solvers run on the CPU.")
    elif not _torch_cuda_version():
        text = f"The driver has {count} GPUs, but this torch was built without CUDA."
        yield Finding("problem", "GPUs", text, "Install a CUDA build of torch.")
    else:
        yield Finding("ok", "GPUs", f"{count} visible; torch has CUDA {_torch_cuda_version()}.")
    yield _check_cupy(bool(count))


def _count_gpus() -> tuple[int, int]:
    """Return the count and CUDA's error. Asking torch would take seconds."""
    no_device = 100
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, 0
    count = ctypes.c_int()
    failure = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    return count.value, 0 if failure == no_device else failure


def _torch_cuda_version() -> str | None:
    torch = importlib.util.find_spec("torch")
    if not torch or not torch.origin:
        return None
    return runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("cuda")


def _check_cupy(has_gpu: bool) -> Finding:
    if not has_gpu:
        state = "installed" if importlib.util.find_spec("cupy") else "not installed"
        return Finding("ok", "CuPy", f"CuPy is {state}; only GPUs use it.")
    major = (_torch_cuda_version() or "12").partition(".")[0]
    fix = f"pip install cupy-cuda{major}x, and no other build of CuPy."
    try:
        cupy = importlib.import_module("cupy")
        cupy.cuda.nvrtc.getVersion()
    except Exception as error:  # A broken install raises all sorts.
        reason = str(error).strip().partition("\n")[0]
        text = f"CuPy cannot be used ({reason}), so GPUs merge with torch's slower operations."
        return Finding(
            "note" if isinstance(error, ModuleNotFoundError) else "warning", "CuPy", text, fix
        )
    return Finding("ok", "CuPy", f"CuPy {cupy.__version__} loads, with NVRTC.")
