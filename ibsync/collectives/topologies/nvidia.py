"""The NVLinks of NVIDIA's machines."""

from ibsync.collectives.topologies.topology import Topology, _by_rule

__all__ = ["Topology", "dgx1", "dgx_a100"]


def dgx1() -> Topology:
    """Return a DGX-1: GPUs 0 to 3 are all linked, as are 4 to 7, and GPU i is linked to i + 4."""
    return _by_rule("dgx1", 8, lambda a, b: a // 4 == b // 4 or a % 4 == b % 4)


def dgx_a100() -> Topology:
    """Return a DGX A100: eight GPUs on a switch."""
    return _by_rule("dgx_a100", 8, lambda a, b: 1)
