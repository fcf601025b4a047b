"""Which solvers a rank runs. Needs no torch."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ibsync.config.launch import LaunchConfig
from ibsync.errors import InputError

log = logging.getLogger("ibsync")

MAX_SOLVERS = 256


@dataclass(frozen=True)
class Devices:
    """The GPUs and the number of CPU solvers that the user asked for."""

    gpus: tuple[int, ...] | None = ()  # None is all that are visible.
    cpu_solvers: int = 0


def parse_devices(text: str) -> Devices:
    """Read `[gpu:[gpu:...]]cpu_solvers`."""
    if not re.fullmatch(r"(\d{1,4}:)*\d{1,4}", text, re.ASCII):
        raise InputError(
            f"The device list is {text!r}. Write the GPUs and then the number of CPU solvers, "
            "with colons between: 0:1:4 is GPUs 0 and 1 and four CPU solvers, and 2 is two."
        )
    *gpus, cpu_solvers = map(int, text.split(":"))
    if not gpus and not cpu_solvers:
        raise InputError(
            "The device list 0 means no solver at all, as its last field counts CPU solvers. "
            "Write 0:0 for GPU 0, or 1 for one CPU solver."
        )
    if len(gpus) + cpu_solvers > MAX_SOLVERS:
        raise InputError(f"The device list {text} has more than {MAX_SOLVERS} solvers.")
    return Devices(tuple(gpus), cpu_solvers)


def parse_gpu_flag(text: str) -> Devices:
    """Parse Caffe's `--gpu`: all, or numbers with commas between."""
    if text == "all":
        return Devices(None)
    if not re.fullmatch(r"\d{1,4}(,\d{1,4})*", text, re.ASCII):
        raise InputError(f"--gpu is {text!r}; it must be all, or numbers such as 0,1.")
    return Devices(tuple(map(int, text.split(","))))


def choose_devices(
    given: Devices | None,
    wants_gpu: bool,
    visible: int,
    launch: LaunchConfig,
    environment: Mapping[str, str] = os.environ,
) -> list[str]:
    """Return a torch device for each solver. `wants_gpu` is the solver file's `solver_mode`."""
    devices = given or Devices(None if wants_gpu else ())
    gpus = list(range(visible)) if devices.gpus is None else list(devices.gpus)
    if given and given.gpus != () and max(gpus, default=0) >= visible:
        seen = f"only {visible}, numbered from 0" if visible else "none"
        raise InputError(
            f"GPU {max(gpus, default=0)} is not there: torch sees {seen}. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or train on the CPU with a device list such as 1."
        )
    if idle := sorted(set(range(visible)) - set(gpus)):
        log.warning("GPU %s will be idle: a device list such as 0:1:0 uses GPUs", _list(idle))
    mine = gpus
    if gpus and not _gpus_are_divided(visible, launch, environment):
        mine = gpus[launch.local_rank :: launch.local_size]
        if environment.get("CUDA_VISIBLE_DEVICES", "") in [
            str(n) for n in range(launch.local_size)
        ]:
            mine = []  # The rank with that number takes it for its own.
    chosen = [f"cuda:{gpu}" for gpu in mine] + ["cpu"] * devices.cpu_solvers
    if not chosen and given:
        raise InputError(
            f"{launch.local_size} ranks on this machine cannot share GPU {_list(gpus)}. "
            "Start at most one rank for each GPU."
        )
    if not chosen and wants_gpu:
        log.warning("solver_mode is GPU, but this rank has none, so it trains on the CPU")
    return chosen or ["cpu"]


def _gpus_are_divided(visible: int, launch: LaunchConfig, environment: Mapping[str, str]) -> bool:
    """Whether srun, or a wrapper under any launcher, shows each task only its own GPUs."""
    on_node = environment.get("SLURM_GPUS_ON_NODE", "")
    if not launch.by_srun or not on_node.isdecimal() or visible >= int(on_node):
        bind = environment.get("SLURMD_TRES_BIND", "") if launch.by_srun else ""
        by_wrapper = environment.get("CUDA_VISIBLE_DEVICES") == str(launch.local_rank)
        return by_wrapper or "per_task" in bind
    if visible * launch.local_size > int(on_node):
        raise InputError(
            f"srun shows each of {launch.local_size} tasks {visible} of this node's {on_node} "
            "GPUs, so that some would be used twice. Use --gpus-per-task, or leave --gpu-bind out."
        )
    return True


def _list(gpus: list[int]) -> str:
    return ", ".join(map(str, gpus))
