"""Implements `IBSync` for one process of a host, in sync mode."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.errors import CutOffError
from ibsync.library.host import sync_group
from ibsync.library.host.member import START, HostMember, HostObserver
from ibsync.library.host.processes import Host
from ibsync.library.host.sync_group import FollowerPath, HostGroup
from ibsync.library.host.sync_model import HostModel, combine_statuses
from ibsync.library.host.wrap import Wrap
from ibsync.library.model.inventory import list_optimizers
from ibsync.library.sync_mode.meetings import Meetings, Trained
from ibsync.library.sync_mode.rank import SyncRank, refuse_sum
from ibsync.sync.allreduce.path import AllReducePath
from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job.job import Job


class SyncHostRank(HostMember, SyncRank):
    """One process of a host in sync mode."""

    def __init__(
        self,
        wrap: Wrap,
        host: Host,
        optimizer: object,
        launch: LaunchConfig,
        settings: Settings,
        observer: HostObserver,
    ) -> None:
        self._wrap, settings = wrap, self._connect(wrap, host, launch, settings)
        adapter = settings.network.adapter or self._adapter
        network = dataclasses.replace(settings.network, adapter=adapter)
        self._path_kind = AllReducePath if host.is_first else FollowerPath
        self._make_group = functools.partial(HostGroup, meet=self._meet, combine=combine_statuses)
        self._make_meetings = functools.partial(_HostMeetings, self._share_cut_off)
        settings = dataclasses.replace(settings, network=network)
        super().__init__(wrap.module, optimizer, launch, settings, observer)

    def _make_trained(self, model: object, optimizer: object, settings: Settings) -> Trained:
        refuse_sum(settings)
        return HostModel(self._wrap, self._host, list_optimizers(optimizer))

    def _join(self, path: DataPath, description: Mapping[str, str]) -> None:
        self._together(START, functools.partial(super()._join, path, description))

    def _rejoin(self) -> None:
        assert self._newest_job
        self._job = self._newest_job  # It may have started for some shares only.
        super()._rejoin()

    def _regroup(self, job: Job, path: AllReducePath, check_in: bytes) -> bytes:
        regroup = functools.partial(super()._regroup, job, path)
        note = path.note_check_in if isinstance(path, FollowerPath) else lambda _: None
        note(check_in)
        answer = sync_group.regroup_host(self._meet, self._host.index, check_in, regroup)
        note(None if answer else check_in)  # One that has finished waits for the job's end.
        return answer

    def _end_job(self) -> None:
        self._converge_shares(self._converge)
        self._conclude_shares(self._conclude)

    def _share_cut_off(self, error: CutOffError) -> None:
        """If this process has heard of it first, the others are at the next exchange."""
        if error is not self._shared_error:
            self._meet(sync_group.EXCHANGE, error=error)


class _HostMeetings(Meetings):
    """Meetings at which all processes of a host find at one point that it has been cut off."""

    def __init__(
        self, share_cut_off: Callable[[CutOffError], None], *arguments: Any, is_late: bool
    ) -> None:
        super().__init__(*arguments, is_late=is_late)
        self._share_cut_off = share_cut_off

    def meet(
        self, point: int, read_status: Callable[[], Sequence[float]]
    ) -> dict[int, list[float]] | None:
        try:
            return super().meet(point, read_status)
        except CutOffError as error:
            self._share_cut_off(error)
            raise
