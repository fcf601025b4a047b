"""The user's loop in one process of a host, in sync mode."""

from collections.abc import Mapping
from typing import Any

from ibsync.library.coordination.leases import LedgerKey
from ibsync.library.data.plan import PlannedShare
from ibsync.library.data.shares import Share
from ibsync.library.host.loop import HostLoop


class SyncHostLoop(HostLoop):
    """All processes of all hosts take turns at the samples, as with `DistributedSampler`."""

    _is_sync_mode = True

    def stop(self) -> None:
        """One process alone may call it, so it waits for nobody. It holds from the next step."""
        if not (self.is_catching_up and self.samplers.is_behind):
            self._agent.set_status(stop=True)

    @property
    def ddp_steps(self) -> float:
        return self._rank_steps / self.world_size

    @property
    def batch_size(self) -> int:
        return super().batch_size * self.processes

    def after_step(self) -> None:
        self._rank_steps += len(self._group) * (self.processes - 1)  # `world_size` counts them too.
        super().after_step()

    def report(self) -> Any:
        return self._host.meet("a round of reports", super().report(), list)

    def take_reports(self, reports: Mapping[int, Any]) -> None:
        super().take_reports(
            {
                number: report
                for rank, own in reports.items()
                for number, report in zip(self._number_processes(rank), own, strict=True)
            }
        )
        self._group = sorted(reports)

    def _make_share(self, key: LedgerKey, order: str, are_shards: bool) -> Share:
        if are_shards:
            return super()._make_share(key, order, are_shards)
        return PlannedShare(key[0], self._find_place)

    def _find_place(self) -> tuple[int, list[int]]:
        everyone = [each for rank in self._group for each in self._number_processes(rank)]
        return self._number_processes(self.rank.rank)[self._host.index], everyone

    def _number_processes(self, rank: int) -> range:
        return range(rank * self.processes, (rank + 1) * self.processes)
