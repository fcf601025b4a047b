"""What `IBSync` needs of a rank in either mode: a job that runs on a thread of its own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from ibsync.cluster.control_pb2 import View
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job.job import Job


class Rank(ABC):
    """A rank with one solver, whose loop is the user's. It is its job's `Program`."""

    solvers = 1
    pads_shares: bool  # Whether samplers must give all ranks equally many indices.

    def __init__(self, launch: LaunchConfig, settings: Settings, path: DataPath) -> None:
        self._job = Job(launch, settings, path)
        self._loop = BackgroundLoop()

    @property
    def rank(self) -> int:
        return self._job.rank

    @property
    def ranks(self) -> list[int]:
        return self._job.ranks

    @property
    def is_leader(self) -> bool:
        return self._job.is_leader

    @property
    @abstractmethod
    def own_steps(self) -> int: ...

    @property
    @abstractmethod
    def steps(self) -> int:
        """The job's step count."""

    def resume(self, steps: int) -> None:
        self._job.resume(steps)

    def ready(self) -> bool:
        return self._job.error is None

    def on_view(self, view: View) -> None:  # noqa: B027
        """Do nothing, since the library has no payloads to send again."""

    def on_payload(self, sender: int, payload: bytes) -> None:  # noqa: B027
        """Do nothing, since the library sends no payloads."""

    @abstractmethod
    def start(self) -> None:
        """Join the job, and take its weights. `leave` must follow, also if this fails."""

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def stats(self) -> dict[str, float]: ...

    @abstractmethod
    def close(self) -> None:
        """Return when all ranks have closed and hold the same bits. `leave` must follow."""

    def leave(self, reason: str) -> None:
        """Go at once, and free everything. `reason` ends a sentence in the others' logs."""
        try:
            self._loop.run(self._job.close(reason))
        finally:
            self._loop.close()

    def _join(self, description: Mapping[str, str]) -> None:
        self._loop.run(self._job.start(self, description))
