"""Shapes for any number of ranks."""

from ibsync.collectives.topologies.topology import Topology, _by_rule

__all__ = ["Topology", "fully_connected", "hub_and_spoke", "line", "ring", "star"]


def fully_connected(num_nodes: int) -> Topology:
    """Return a topology in which every rank has a link to every other."""
    return _by_rule(f"fully_connected({num_nodes})", num_nodes, lambda a, b: 1)


def hub_and_spoke(num_nodes: int) -> Topology:
    """Return a topology in which all ranks reach all, through a switch."""
    return _by_rule(f"hub_and_spoke({num_nodes})", num_nodes, lambda a, b: 1)


def ring(num_nodes: int) -> Topology:
    """Return a ring with links both ways."""
    return _by_rule(f"ring({num_nodes})", num_nodes, lambda a, b: abs(a - b) in (1, num_nodes - 1))


def line(num_nodes: int) -> Topology:
    """Return a line with links both ways."""
    return _by_rule(f"line({num_nodes})", num_nodes, lambda a, b: abs(a - b) == 1)


def star(num_nodes: int, non_blocking: bool = True) -> Topology:
    """Return a star whose centre is rank 0."""
    return _by_rule(f"star({num_nodes})", num_nodes, lambda a, b: 0 in (a, b))
