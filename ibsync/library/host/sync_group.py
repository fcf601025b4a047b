"""Sync mode's group for the processes of hosts, in which each host acts as one solver.

Each process is connected to those of its own index, and does an operation's work with them. The
processes of a host then meet, and only if all have their results does the first make the all-gather
that commits it. So an operation takes effect for all shares, or is done again for all.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, cast

from ibsync.collectives.transport.connector import Connector
from ibsync.errors import ClusterError
from ibsync.sync.allreduce.elastic import ElasticGroup
from ibsync.sync.allreduce.formation import CheckIn, Formation
from ibsync.sync.allreduce.path import AllReducePath

Meet = Callable[[str, Any, Callable[[list[Any]], Any]], Any]  # As `Host.meet`.

EXCHANGE = "a backward pass, a step or flush()"


class HostGroup(ElasticGroup):
    """One process's end. `combine` makes the host's values for `exchange` of its processes'."""

    def __init__(
        self,
        *arguments: Any,
        meet: Meet,
        combine: Callable[[list[list[float]]], Sequence[float]],
        has_state: bool,
    ) -> None:
        super().__init__(*arguments, has_state=has_state)
        self._meet, self._combine = meet, combine

    def _gather(self, values: Sequence[float]) -> list[list[float]] | None:
        gather_hosts = super()._gather

        def gather(reports: list[Any]) -> list[Any]:
            failures, own = map(list, zip(*reports, strict=True))
            self._take_failure(max(failures))
            rows = gather_hosts(self._combine(own) if values else ())
            return [rows, self._state.has_result, self._failure]

        report = [self._failure, list(map(float, values))]
        rows, self._state.has_result, failure = self._meet(EXCHANGE, report, gather)
        self._take_failure(failure)
        return cast("list[list[float]] | None", rows)

    def _connect(self, connector: Connector, formation: Formation) -> None:
        super()._connect(connector, formation)
        self._take_failure(self._meet(EXCHANGE, self._failure, max))

    @property
    def _failure(self) -> str:
        return "" if self.current else self._state.failure or "The group has failed."

    def _take_failure(self, failure: str) -> None:
        if failure and self.current:
            self._note_failure(ClusterError(failure))


class FollowerPath(AllReducePath):
    """The data path of any process but a host's first. It only watches for silent hosts."""

    def note_check_in(self, check_in: bytes | None) -> None:
        """The host waits for a formation, or with None no longer. Safe on any thread."""
        self._check_ins = {0: CheckIn(**json.loads(check_in))} if check_in else {}

    def _report(self) -> None:
        pass


def regroup_host(
    meet: Meet, index: int, check_in: bytes, regroup: Callable[[bytes], bytes]
) -> bytes:
    """Check the host in, with a line of the address for each process. Return this one's answer."""
    own = json.loads(check_in)

    def ask(addresses: list[str]) -> str:
        return regroup(json.dumps(own | {"address": "\n".join(addresses)}).encode()).decode()

    if not (answer := meet(EXCHANGE, own["address"], ask)):
        return b""
    formation = json.loads(answer)
    formation["addresses"] = [each.split("\n")[index] for each in formation["addresses"]]
    return json.dumps(formation).encode()
