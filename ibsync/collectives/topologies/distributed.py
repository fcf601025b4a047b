"""Several machines of one kind, on a network."""

from ibsync.collectives.topologies.topology import Topology, _by_rule

__all__ = ["Topology", "distributed_fully_connected", "distributed_hub_and_spoke"]


def distributed_fully_connected(
    local_topology: Topology, num_copies: int, remote_bw: float
) -> Topology:
    """Return copies of a machine, with links between all ranks of different copies."""
    size = local_topology.num_nodes()

    def link(a: int, b: int) -> float:
        return local_topology.link(a % size, b % size) if a // size == b // size else remote_bw

    return _by_rule(f"{num_copies} x {local_topology.name}", size * num_copies, link)


# The links are the same. It differs only in sharing bandwidth, which nothing here models.
distributed_hub_and_spoke = distributed_fully_connected
