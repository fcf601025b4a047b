"""Starts real processes, on this machine, on test hosts and on virtual hosts."""

from harness.hosts import HostResult, Hosts, RoutedHosts, run_on_hosts, run_on_vms
from harness.processes import Process, free_port

__all__ = [
    "HostResult",
    "Hosts",
    "Process",
    "RoutedHosts",
    "free_port",
    "run_on_hosts",
    "run_on_vms",
]
