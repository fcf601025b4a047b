"""The file that `ibsync doctor --full` writes, for a user to attach to a report.

It has only what is listed here, and so no key: never the environment or a channel's address.
"""

import dataclasses
import importlib.metadata
import json
import os
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ibsync
from ibsync.channels import adapters
from ibsync.config.settings import Settings
from ibsync.doctor.findings import Finding, Report
from ibsync.errors import InputError

FORMAT_VERSION = 1

_PACKAGES = ("numpy", "torch")
_VARIABLES = (
    *("NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_IB_SL", "NCCL_IB_TC", "NCCL_SOCKET_IFNAME"),
    "RDMAV_FORK_SAFE",
)


def describe_machine(settings: Settings, findings: Sequence[Finding]) -> dict[str, Any]:
    """Return what the file says of this rank's machine."""
    versions = {"ibsync": ibsync.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)),
        "versions": versions,
        "options": {**dataclasses.asdict(settings.network), "peer_timeout": settings.peer_timeout},
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "ports": [_describe_port(port) for port in adapters.all_ports()],
        "findings": [dataclasses.asdict(each) for each in findings],
    }


def _describe_port(port: adapters.Port) -> dict[str, Any]:
    device = port.path.parent.parent
    return {
        "name": str(port),
        "fabric": port.fabric,
        "state": port.state,
        "rate_gbit": port.rate_gbit,
        **{name: adapters.read_attribute(device / name) for name in ("hca_type", "fw_ver")},
        "numa_node": adapters.read_attribute(device / "device/numa_node"),
        "counters": port.counters(),
    }


class Record:
    """What rank 0 has gathered. Making it checks that the file can be written."""

    def __init__(self, path: Path | None) -> None:
        self.path = path or Path(time.strftime("ibsync-doctor-%Y%m%d-%H%M%S.json"))
        self.machines: list[Any] = []  # By rank.
        self.trials: list[dict[str, Any]] = []
        self._began = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        try:
            existed = self.path.exists()
            self.path.open("a").close()
            if not existed:
                self.path.unlink()
        except OSError as error:
            raise self._explain(error) from None

    def write(self, report: Report) -> None:
        contents = {
            "version": FORMAT_VERSION,
            "began": self._began,
            "doctor": report.to_json(),
            "machines": self.machines,
            "trials": self.trials,
        }
        try:
            self.path.write_text(json.dumps(contents, indent=1) + "\n")
        except OSError as error:
            raise self._explain(error) from None

    def _explain(self, error: OSError) -> InputError:
        return InputError(
            f"The report {self.path} cannot be written: {error.strerror}. "
            "Name another file with --output."
        )
