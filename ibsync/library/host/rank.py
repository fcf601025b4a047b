"""Implements `IBSync` for one process of a host, in async mode.

Each process merges its share in a job of its own, and the processes meet after each merge.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.errors import CutOffError
from ibsync.library.async_mode.rank import AsyncRank
from ibsync.library.host.member import CLOSE, START, HostMember, HostObserver
from ibsync.library.host.processes import Host
from ibsync.library.host.target import ShareTarget
from ibsync.library.host.wrap import Wrap
from ibsync.sync.engines.path import EnginePath
from ibsync.sync.merge.policy import MergeOptions


class HostRank(HostMember, AsyncRank):
    """One process of a host in async mode."""

    def __init__(
        self,
        wrap: Wrap,
        host: Host,
        optimizer: object,
        launch: LaunchConfig,
        settings: Settings,
        observer: HostObserver,
        rule: MergeOptions,
        on_sample: Callable[[], None],
    ) -> None:
        self._share = ShareTarget(wrap, host.index, optimizer)
        self._has_new_weights = False  # It has joined a running job, and has taken no step in it.
        settings = dataclasses.replace(self._connect(wrap, host, launch, settings), mode="async")
        super().__init__(self._share, None, launch, settings, observer, rule, on_sample)

    @property
    def steps(self) -> int:
        return self._place.steps

    @contextlib.contextmanager
    def loading(self) -> Iterator[set[int]]:
        with super().loading() as written:
            yield written
        if self._has_new_weights and not self._share.is_sharded:  # The load has been discarded.
            self.meet("load_state_dict()")
            self._share.gather()

    def flush(self) -> None:
        super().flush()
        self._share_rest("flush()")

    def import_unmerged(self, exported: bytes) -> None:
        if self._host.is_first:
            super().import_unmerged(exported)

    def before_save(self) -> None:
        """A flush is collective, and this may be called in one process."""

    def exit_after_step(self) -> None:
        """The step's meeting is yet to come, and `_run` exits after that."""

    def close(self) -> None:
        self._retry(self._close)

    def leave(self, reason: str) -> None:
        try:
            super().leave(reason)
        finally:
            del self._share

    def _make_path(self, launch: LaunchConfig, settings: Settings) -> EnginePath:
        return EnginePath(launch, settings, self._find_zero_tensors, self._adapter)

    def _enter(self, steps: int) -> None:
        states: list[bytearray | None] = []

        def enter() -> None:
            self._open(steps)
            states.append(self._observer.fetch_state())

        self._together(START, enter)
        self._has_new_weights = self._job.joined_late
        self._share.gather()
        self._observer.on_enter(states[0])
        self._share_rest(START)
        self._meet(START)

    def _rejoin(self) -> None:
        assert self._newest_job
        self._job = self._newest_job  # It may have started for some shares only.
        self._merge_offline()
        self._share.gather()
        super()._rejoin()

    def _run(self, merge: Callable[[], None], is_step: bool = False) -> None:
        def work() -> None:
            try:
                merge()
            except CutOffError:
                self._end_step(is_step)
                raise
            self._end_step(is_step)

        try:
            self._together("a step" if is_step else "a merge outside a step", work)
        except CutOffError:
            self._rejoin()
        else:
            self._share.gather()
        if is_step:
            self._share.reshard()
            super().exit_after_step()

    def _end_step(self, is_step: bool) -> None:
        if is_step:
            self._has_new_weights = False
            self._observer.after_step()

    def _close(self) -> None:
        self._together(CLOSE, lambda: self._present_solver().finish())
        self._converge_shares(self._converge)
        self._share.gather()
        self._conclude_shares(self._conclude)
        self._share_rest(CLOSE)

    def _share_rest(self, point: str) -> None:
        host = self._host
        exported = host.share(point, self._share.export_unshared() if host.is_first else b"")
        if not host.is_first:
            self._share.import_unshared(exported)
        self._share.invalidate_graphs()
