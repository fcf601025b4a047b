"""The data path of sync mode: a `Group` of all the job's solvers."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence

from ibsync.cluster.cluster import Cluster
from ibsync.sync.job.data_path import DataPath, Send


class AllReducePath(DataPath):
    """Gathers the addresses of the solvers' connectors. Each solver forms its own end of the group.

    `open_connectors` is given this rank's host and number, and returns its solvers' addresses.
    A rank that trains in its own process may keep the cluster's thread from answering. It must go
    without `heartbeats` until it has finished, and leave it to the group to notice a silent rank.
    """

    join_terms = "A job in sync mode takes no more ranks once it has started."

    def __init__(
        self, open_connectors: Callable[[str, int], Awaitable[Sequence[bytes]]], *, heartbeats: bool
    ) -> None:
        self.addresses: list[bytes] = []  # Of all solvers, in the order of the group.
        self._open_connectors, self._heartbeats = open_connectors, heartbeats

    async def open(self, cluster: Cluster) -> str:
        addresses = await self._open_connectors(cluster.host, cluster.rank)
        return json.dumps([each.decode() for each in addresses])

    def start(self, cluster: Cluster, send: Send) -> None:
        endpoints = (json.loads(member.endpoint) for member in cluster.members)
        self.addresses = [address.encode() for each in endpoints for address in each]

    def begin_heartbeats(self) -> None:
        self._heartbeats = True

    def silent_s(self) -> Mapping[int, float] | None:
        return None if self._heartbeats else {}
