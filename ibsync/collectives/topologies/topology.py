"""A table of links."""

from collections.abc import Callable, Sequence

from ibsync.config.launch import MAX_RANKS
from ibsync.errors import InputError

__all__ = ["Topology"]


class Topology:
    """A table of links: `links[receiver][sender]` is a bandwidth in any unit, or 0 for none.

    Only whether a link exists matters here. `switches` is taken for MSCCL's sake, and not used.
    """

    def __init__(
        self, name: str, links: Sequence[Sequence[float]], switches: Sequence[object] = ()
    ) -> None:
        if any(len(row) != len(links) for row in links):
            raise InputError(
                f"The links of {name} must be a square table, with a row for each rank."
            )
        self.name, self.links, self.switches = name, links, switches

    def num_nodes(self) -> int:
        """The number of ranks."""
        return len(self.links)

    def nodes(self) -> range:
        return range(len(self.links))

    def link(self, src: int, dst: int) -> float:
        return self.links[dst][src]

    def sources(self, dst: int) -> list[int]:
        return [rank for rank in self.nodes() if self.link(rank, dst)]

    def destinations(self, src: int) -> list[int]:
        return [rank for rank in self.nodes() if self.link(src, rank)]

    def __repr__(self) -> str:
        return f"<Topology {self.name}>"


def _by_rule(name: str, ranks: int, link: Callable[[int, int], float]) -> Topology:
    if not isinstance(ranks, int) or not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"{name} would have {ranks!r} ranks; it must have 1 to {MAX_RANKS}.")
    every = range(ranks)
    return Topology(name, [[(to != of) * link(of, to) for of in every] for to in every])
