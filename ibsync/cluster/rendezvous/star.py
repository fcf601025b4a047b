"""Lets the ranks that have just met decide things together, before there is any membership."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from ibsync.cluster.control_pb2 import Envelope
from ibsync.cluster.event_loop import within
from ibsync.cluster.rendezvous.server import Entry
from ibsync.cluster.tcp.connection import ConnectionLostError
from ibsync.errors import ClusterError


class Star:
    """The rendezvous's links, between rank 0 and each other rank. Values travel as JSON."""

    def __init__(self, entry: Entry, timeout_s: float) -> None:
        self._entry = entry
        self._timeout_s = timeout_s

    async def agree(self, value: object, decide: Callable[[list[Any]], object] = len) -> Any:
        """Rank 0 decides from all the ranks' values, and every rank gets the decision."""
        connections = self._entry.connections
        if self._entry.rank:
            connections[0].send(Envelope(payload=json.dumps(value).encode()))
            return await self._receive(0)
        values = await asyncio.gather(*map(self._receive, sorted(connections)))
        decision = json.dumps(decide([json.loads(json.dumps(value)), *values]))
        for connection in connections.values():
            connection.send(Envelope(payload=decision.encode()))
        return json.loads(decision)

    def close(self) -> None:
        self._entry.listener.close()
        for connection in self._entry.connections.values():
            connection.close()

    async def _receive(self, rank: int) -> Any:
        name = f"Rank {rank} on {self._entry.view.members[rank].host}"
        try:
            envelope = await within(self._entry.connections[rank].receive(), self._timeout_s)
        except ConnectionLostError as error:
            raise ClusterError(f"{name} is gone: {error} Its own log says why.") from None
        except asyncio.TimeoutError:
            raise ClusterError(f"{name} has been silent for {self._timeout_s:g} s.") from None
        return json.loads(envelope.payload)
