"""What the user asked `ib-train` to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ibsync.caffe.formats.config import SolverConfig
from ibsync.config.devices import Devices
from ibsync.config.settings import Settings
from ibsync.monitor.sinks import SinkSettings


@dataclass(frozen=True)
class Request:
    """The solver and the options of one `ib-train` command."""

    config: SolverConfig
    settings: Settings
    signal_effects: Mapping[int, str]  # Of SIGINT and SIGHUP: stop, snapshot or none.
    devices: Devices | None = None
    mixed_precision: bool = False
    weights: tuple[str, ...] = ()  # The start, if there is no snapshot.
    snapshot: Path | None = None
    resume_latest: bool = False  # With `snapshot`, only if the latest is of a later run.
    keep_snapshots: int | None = None
    sinks: SinkSettings = field(default_factory=SinkSettings)
