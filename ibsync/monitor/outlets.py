"""Where a job's events go, besides the log."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ibsync.monitor.events import Event
from ibsync.monitor.metrics_file import MetricsFile


@dataclass(frozen=True)
class OutletSettings:
    metrics: Path | None = None


class Outlet(Protocol):
    def take(self, event: Event) -> None: ...
    def close(self) -> None: ...


class Outlets:
    def __init__(self, settings: OutletSettings) -> None:
        self._records: list[Outlet] = []
        self._views: list[Outlet] = []
        if settings.metrics:
            self._records.append(MetricsFile(settings.metrics))

    @property
    def watching(self) -> bool:
        """Whether this rank wants the events even when it does not lead."""
        return bool(self._views)

    def take(self, event: Event, leading: bool) -> None:
        """Only the leader writes files, as all ranks may have been given the same ones."""
        for outlet in self._views + (self._records if leading else []):
            outlet.take(event)

    def close(self) -> None:
        for outlet in self._views + self._records:
            outlet.close()
