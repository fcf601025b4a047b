"""Implements `IBSync` for one process of a host, in async mode.

Each process merges its share in a job of its own, on the first process's membership. After each
merge the processes meet. There they learn of each other's errors and of the first one's decisions,
so that all go the same way, and none is left alone in a collective of the model's.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ibsync.channels import nearest
from ibsync.cluster.relay.hub import Hub
from ibsync.cluster.relay.link import decode_error, encode_error
from ibsync.cluster.relay.spoke import Spoke
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.errors import CutOffError, IBSyncError, InputError
from ibsync.library.async_mode.rank import AsyncRank
from ibsync.library.host.processes import Host
from ibsync.library.host.target import ShareTarget
from ibsync.library.host.wrap import Wrap
from ibsync.library.rank import LoopObserver
from ibsync.sync.engines.path import EnginePath
from ibsync.sync.merge.policy import MergeOptions

log = logging.getLogger("ibsync")

_START, _CLOSE = "IBSync()", "close()"
_SAVE_TIMEOUTS = 3


class HostObserver(LoopObserver, Protocol):
    """The loop's part in each meeting."""

    def tell(self) -> Any:
        """This process's news."""

    def decide(self, news: list[Any]) -> Any:
        """In the first process."""

    def follow_decision(self, decision: Any) -> None: ...


@dataclass
class _Place:
    """The job as the first process saw it at the last meeting."""

    steps: int = 0
    ranks: list[int] = dataclasses.field(default_factory=list)


class HostRank(AsyncRank):
    """One process of a host. Its calls are collective: all processes make them in one order."""

    _observer: HostObserver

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
        self._host, self._place = host, _Place()
        self._share = ShareTarget(wrap, host.index, optimizer)
        self._has_new_weights = False  # It has joined a running job, and has taken no step in it.
        self._relay: Hub | Spoke = (
            Hub(host.relay_sockets) if host.is_first else Spoke(host.relay_sockets[0], host.index)
        )
        self._make_cluster = None if launch.alone else self._relay.make_cluster
        named = nearest.share_named(settings.network.adapter, host.index, host.size)
        network = dataclasses.replace(settings.network, adapter=named)
        self._adapter = nearest.find_adapter(_pci_address(wrap.device), host.index)
        settings = dataclasses.replace(settings, network=network, mode="async")
        super().__init__(self._share, None, launch, settings, observer, rule, on_sample)

    @property
    def steps(self) -> int:
        return self._place.steps

    @property
    def ranks(self) -> list[int]:
        return self._place.ranks

    def meet(
        self, point: str, value: Any = None, decide: Callable[[list[Any]], Any] = lambda _: None
    ) -> Any:
        """As `Host.meet`, after a pause if the host has lost its job. It brings the decisions."""
        return self._retry(lambda: self._meet(point, value, decide))

    def refuse_lone_save(self) -> None:
        """Raise if the others do not come, as they may wait for this process in a collective."""
        timeout_s = _SAVE_TIMEOUTS * self._settings.peer_timeout
        if not self._host.wait_for_another(timeout_s):
            raise InputError(
                f"Only the leader has called save() in {timeout_s:g} s, but all processes of a "
                "host must. Take it out of `if sync.is_leader:`; still only the leader writes. If "
                "the others are merely late, raise peer_timeout."
            )

    def recover(self) -> None:
        """The job has failed. Return with another, or raise."""
        try:
            self._meet("a wait for the other hosts")
        except CutOffError:
            self._rejoin()

    def check(self) -> None:
        """The other processes are in a meeting, where they wait for this one's result."""
        if self._job.error:
            self.recover()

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

    def before_save(self) -> None:
        """A flush is collective, and this may be called in one process."""

    def close(self) -> None:
        self._retry(self._close)

    def hand_over(self) -> bool:
        is_confirmed = super().hand_over()
        if isinstance(self._relay, Hub):
            self._loop.run(self._relay.linger())
        return is_confirmed

    def leave(self, reason: str) -> None:
        self._host.close(reason)
        try:
            super().leave(reason)
        finally:
            del self._share

    def _close_loop(self) -> None:
        self._loop.run(self._relay.close())
        super()._close_loop()

    def _make_path(self, launch: LaunchConfig, settings: Settings) -> EnginePath:
        return EnginePath(launch, settings, self._find_zero_tensors, self._adapter)

    def _enter(self, steps: int) -> None:
        states: list[bytearray | None] = []

        def enter() -> None:
            self._open(steps)
            states.append(self._observer.fetch_state())

        self._together(_START, enter)
        self._has_new_weights = self._job.joined_late
        self._share.gather()
        self._share_rest(_START)
        self._observer.on_enter(states[0])
        self._meet(_START)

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

    def _end_step(self, is_step: bool) -> None:
        if is_step:
            self._has_new_weights = False
            self._observer.after_step()

    def _close(self) -> None:
        """The first share converges last, so that its end is the end of all."""
        is_first = self._host.is_first
        self._together(_CLOSE, lambda: self._present_solver().finish())
        self._together(_CLOSE, None if is_first else self._converge)
        self._together(_CLOSE, self._converge if is_first else None)
        self._share.gather()

        def finish_all() -> None:
            self._meet(_CLOSE, None, lambda _: True)
            self._observer.on_finish()

        error = _attempt(lambda: self._conclude(finish_all)) if is_first else None
        while self._meet(_CLOSE, error=error):
            error = _attempt(self._observer.on_finish)
        self._share_rest(_CLOSE)

    def _share_rest(self, point: str) -> None:
        host = self._host
        exported = host.share(point, self._share.export_unshared() if host.is_first else b"")
        if not host.is_first:
            self._share.import_unshared(exported)
        self._share.invalidate_graphs()

    def _together(self, point: str, work: Callable[[], None] | None) -> None:
        """Do this process's work, and raise in all processes if any has failed."""
        self._meet(point, error=_attempt(work) if work else None)

    def _meet(
        self,
        point: str,
        value: Any = None,
        decide: Callable[[list[Any]], Any] = lambda _: None,
        error: BaseException | None = None,
    ) -> Any:
        job = self._newest_job
        error = error or (job.error if job else None)

        def judge(reports: list[Any]) -> dict[str, Any]:
            points, values, errors, news = map(list, zip(*reports, strict=True))
            if failures := sorted(filter(None, errors), key=lambda e: e[0] == CutOffError.__name__):
                return {"error": failures[0]}
            if odd := [index for index, each in enumerate(points) if each != point]:
                return {"error": encode_error(_out_of_step(point, odd[0], points[odd[0]]))}
            place = [self._job.resumed_steps + self._job.steps, self._job.ranks]
            return {"place": place, "loop": self._observer.decide(news), "value": decide(values)}

        report = [point, value, error and encode_error(error), self._observer.tell()]
        verdict = self._host.meet(point, report, judge)
        if "error" in verdict:
            if not error or encode_error(error) != verdict["error"]:
                error = decode_error(verdict["error"])
            if job and isinstance(error, CutOffError):
                job.error = error
            raise error
        self._place = _Place(*verdict["place"])
        self._observer.follow_decision(verdict["loop"])
        return verdict["value"]


def _attempt(work: Callable[[], None]) -> IBSyncError | None:
    try:
        work()
    except IBSyncError as error:
        return error
    return None


def _out_of_step(point: str, index: int, other: str) -> InputError:
    return InputError(
        f"Process 0 of this host is in {point}, but process {index} is in {other}. All processes "
        "of a host must take the same steps and make the same calls, as with DDP."
    )


def _pci_address(device: torch.device) -> str | None:
    gpu: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if not hasattr(gpu, "pci_bus_id"):
        return None
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
