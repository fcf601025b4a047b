"""Which ranks have a link to which, in MSCCL's modules and names. Imports only config."""

from ibsync.collectives.topologies.distributed import (
    distributed_fully_connected,
    distributed_hub_and_spoke,
)
from ibsync.collectives.topologies.generic import fully_connected, hub_and_spoke, line, ring, star
from ibsync.collectives.topologies.nvidia import dgx1, dgx_a100
from ibsync.collectives.topologies.topology import Topology

__all__ = [
    "Topology",
    "dgx1",
    "dgx_a100",
    "distributed_fully_connected",
    "distributed_hub_and_spoke",
    "fully_connected",
    "hub_and_spoke",
    "line",
    "ring",
    "star",
]
