"""Matches the ranks' ports into rails, when machines have several."""

from collections import Counter
from collections.abc import Sequence

ANY_NETWORK = ""
MOST_CANDIDATES = 16


def common_networks(ranks: Sequence[Sequence[str]]) -> list[str]:
    """Given the network of each rank's ports, return the network of each possible rail.

    Ports that share no subnet with the other ranks' may yet be routed to them, so they make rails
    too, in their order.
    """
    shared = Counter(ranks[0])
    for networks in ranks[1:]:
        shared &= Counter(networks)
    routed = min(map(len, ranks)) - shared.total()
    return [*shared.elements(), *[ANY_NETWORK] * routed][:MOST_CANDIDATES]


def assign_ports(rails: Sequence[str], ports: Sequence[str]) -> list[int]:
    """Given the networks of the rails and of this rank's ports, return each rail's port.

    A port serves two rails only if there are too few.
    """
    uses = [0] * len(ports)
    chosen = {}
    for rail in sorted(range(len(rails)), key=lambda rail: rails[rail] not in ports):
        fitting = [index for index, network in enumerate(ports) if network == rails[rail]]
        chosen[rail] = min(fitting or range(len(ports)), key=uses.__getitem__)
        uses[chosen[rail]] += 1
    return [chosen[rail] for rail in range(len(rails))]
