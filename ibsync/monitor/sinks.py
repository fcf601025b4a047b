"""Where a job's events go, besides Caffe's log. Each sink is imported only if it is wanted."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ibsync.monitor.events import Event
from ibsync.monitor.metrics_file import MetricsFile
from ibsync.monitor.state import JobState, StragglerLog


@dataclass(frozen=True)
class SinkSettings:
    """Which sinks the user asked for."""

    metrics: Path | None = None
    tensorboard: Path | None = None
    prometheus: tuple[str, int] | None = None
    live: bool = False
    first_here: bool = True  # The ranks of a machine share its terminal and its ports.
    name: str = ""
    max_iter: int = 0


class Sink(Protocol):
    """A destination for a job's events."""

    def emit(self, event: Event) -> None: ...
    def close(self) -> None: ...


class Sinks:
    """A job's state, and the sinks that its events go to."""

    def __init__(self, settings: SinkSettings) -> None:
        self._state = state = JobState(settings.name, settings.max_iter)
        self._sinks: list[Sink] = [StragglerLog(state)]
        self._view: Sink | None = None
        if settings.metrics:
            self._sinks.append(MetricsFile(settings.metrics))
        if settings.tensorboard:
            from ibsync.monitor.tensorboard import TensorBoard

            self._sinks.append(TensorBoard(settings.tensorboard, state))
        if settings.prometheus:
            from ibsync.monitor.prometheus import Prometheus

            self._sinks.append(Prometheus(settings.prometheus, state, settings.first_here))
        if settings.live:
            from ibsync.monitor.live import LiveView

            self._view = LiveView(state)
            self._sinks.append(self._view)
        # Whether this rank wants the events even when it does not lead.
        self.watching = settings.live and settings.first_here

    def emit(self, event: Event, leading: bool) -> None:
        """Pass an event to the sinks.

        Only the leader writes files, as all ranks may have been given the same ones.
        """
        self._state.update(event, time.monotonic())
        if leading:
            for sink in self._sinks:
                sink.emit(event)
        elif self._view:
            self._view.emit(event)

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()
