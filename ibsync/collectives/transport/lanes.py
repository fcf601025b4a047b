"""Chooses the pairs of RDMA ports over which a link between two ranks is striped. No I/O.

Both ranks work out the same lanes, in the same order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ibsync.channels import pairing


class PortOffer(NamedTuple):
    """What the other ranks know of one of a rank's ports."""

    network: str
    rate_gbit: float
    distance: int  # From the rank's GPU or cores. Only its order among that rank's ports counts.


class Lane(NamedTuple):
    """A port of each of two ranks, by its place in that rank's offers. The lower rank is first."""

    ports: tuple[int, int]
    rate_gbit: float
    distances: tuple[int, int]


def pair_ports(lower: Sequence[PortOffer], higher: Sequence[PortOffer]) -> list[Lane]:
    """Return the possible lanes: ports on one subnet, and the rest in their order."""
    networks = [[offer.network for offer in offers] for offers in (lower, higher)]
    common = pairing.common_networks(networks)
    pairs = zip(*(pairing.assign_ports(common, each) for each in networks), strict=True)
    return [
        Lane(
            (one, other),
            min(lower[one].rate_gbit, higher[other].rate_gbit),
            (lower[one].distance, higher[other].distance),
        )
        for one, other in sorted(pairs)
    ]


def keep_fast(lanes: Sequence[Lane]) -> list[Lane]:
    """Leave out those with under half the speed of the fastest, as all get equal stripes."""
    fastest = max((lane.rate_gbit for lane in lanes), default=0)
    return [lane for lane in lanes if lane.rate_gbit >= fastest / 2]


def choose_home(lanes: Sequence[Lane], side: int, local_rank: int) -> int:
    """Return the lane on which one side starts each call: 0 is the lower rank, and 1 the higher.

    It is the nearest, and the ranks of a machine take turns among equally near ones.
    """
    least = min(lane.distances[side] for lane in lanes)
    nearest = [index for index, lane in enumerate(lanes) if lane.distances[side] == least]
    return nearest[local_rank % len(nearest)]
