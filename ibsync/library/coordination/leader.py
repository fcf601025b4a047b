"""The leader's side of the users' loops: their leases, their calls and who still trains."""

from collections.abc import Collection

from ibsync.library.coordination.calls import match_calls
from ibsync.library.coordination.leases import LeaseHolder, LeaseTable, LedgerKey, key_of
from ibsync.library.library_pb2 import CallResult, LoopReport, LoopUpdate, RankStatus

_KEPT_RESTARTS = 64  # Of one sampler. No rank lags further behind another.


class LoopLeader:
    """Turns the ranks' reports into updates, with no I/O.

    It holds for one view. Every rank reports all again in the next, so a new leader needs no past.
    """

    def __init__(self, ranks: Collection[int]) -> None:
        self._ranks = set(ranks)
        self._statuses: dict[int, RankStatus] = {}
        self._tables: dict[LedgerKey, LeaseTable] = {}
        self._changed: set[LedgerKey] = set()
        self._answered: dict[int, int] = {}  # The ticket of each rank's last call that has ended.
        self._earlier_results: list[CallResult] = []
        self._leased: set[int] = set()  # They train, though they may not know it yet.
        self._told: tuple[list[int], bool] | None = None

    @property
    def all_have_state(self) -> bool:
        statuses = self._statuses
        return all(rank in statuses and statuses[rank].has_state for rank in self._ranks)

    def add(self, rank: int, report: LoopReport) -> None:
        self._statuses[rank] = report.status
        if report.HasField("last_result"):
            self._earlier_results.append(report.last_result)
        for lease in report.leases:
            key = key_of(lease.ledger)
            if key not in self._tables:
                self._tables[key] = LeaseTable(lease)
                self._changed.discard(old := (*key[:2], key[2] - _KEPT_RESTARTS))
                self._tables.pop(old, None)
            self._tables[key].add(rank, lease)
            self._changed.add(key)

    def updates(self, *, to_all: bool) -> dict[int, LoopUpdate]:
        """Return what to send, by rank. Without `to_all`, mere progress waits for a later call.

        It never waits past the end of a user's call, after which a checkpoint may be written.
        """
        statuses = self._statuses
        if not self._ranks <= statuses.keys():
            return {}
        closed = sorted(rank for rank, each in statuses.items() if each.closed)
        news = closed, any(each.stop for each in statuses.values())
        is_news, self._told = news != self._told, news
        updates: dict[int, LoopUpdate] = {}

        def update_for(rank: int) -> LoopUpdate:
            return updates.setdefault(rank, LoopUpdate(closed=closed, stop=news[1]))

        def add_leases(*, to_all: bool) -> None:
            for key in self._changed:
                leases = self._tables[key].updates(self._training(), to_all=to_all)
                for rank, lease in leases.items():
                    update_for(rank).leases.append(lease)
                    if lease.granted:
                        self._leased.add(rank)

        for rank in self._ranks if is_news else ():
            update_for(rank)
        add_leases(to_all=False)  # First, since calls wait for a rank that has a lease.
        results = self._end_calls()
        for rank, result in results.items():
            update_for(rank).result.CopyFrom(result)
        if to_all or is_news or results:
            add_leases(to_all=True)
            self._changed.clear()
        return updates

    def pass_on(self, holder: LeaseHolder) -> None:
        """At the view's end, tell the leader's own holder what the last reports had done."""
        if table := self._tables.get(holder.key):
            holder.ledger.done.add(table.done)

    def _training(self) -> list[int]:
        return [
            rank
            for rank, status in self._statuses.items()
            if not status.closed and (not status.catching_up or rank in self._leased)
        ]

    def _end_calls(self) -> dict[int, CallResult]:
        calls = {
            rank: status.call
            for rank, status in self._statuses.items()
            if status.call.ticket > self._answered.get(rank, 0)
        }
        ended = {}
        for result in self._earlier_results:
            for rank, ticket in result.tickets.items():
                if rank in calls and calls[rank].ticket == ticket:
                    ended[rank], self._answered[rank] = result, calls.pop(rank).ticket
        self._earlier_results.clear()
        for result in match_calls(calls, self._statuses, self._training()) if calls else ():
            ended |= dict.fromkeys(result.tickets, result)
            self._answered.update(result.tickets)
        return ended
