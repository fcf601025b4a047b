"""What a process of a host does as a rank, in either mode.

Each process has a job of its own, on the first process's membership. At their meetings they learn
of each other's errors and of the first one's decisions, so that all go the same way, and none is
left alone in a collective of the model's.
"""

import dataclasses
from collections.abc import Callable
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
from ibsync.library.host.processes import Host
from ibsync.library.host.wrap import Wrap
from ibsync.library.rank import LoopObserver, Rank

START, CLOSE = "IBSync()", "close()"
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


class HostMember(Rank):
    """One process of a host. Its calls are collective: all processes make them in one order.

    It goes before a mode's rank among the bases, whose constructor follows `_connect`.
    """

    _observer: HostObserver
    _exits_only_at_steps = True
    _must_exit = False  # A meeting has told all processes that one of them has had SIGTERM.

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

    def exit_after_step(self) -> None:
        """All processes exit at the same step, so that their files fit together."""
        if self._must_exit and self._termination:
            self._must_exit = False
            self._termination.exit()

    def hand_over(self) -> bool:
        is_confirmed = super().hand_over()
        if isinstance(self._relay, Hub):
            self._loop.run(self._relay.linger())
        return is_confirmed

    def leave(self, reason: str) -> None:
        self._host.close(reason)
        super().leave(reason)

    def _connect(
        self, wrap: Wrap, host: Host, launch: LaunchConfig, settings: Settings
    ) -> Settings:
        """Return the settings with this process's part of the adapters."""
        self._host, self._place = host, _Place()
        self._shared_error: BaseException | None = None  # The last that all processes have raised.
        self._relay: Hub | Spoke = (
            Hub(host.relay_sockets) if host.is_first else Spoke(host.relay_sockets[0], host.index)
        )
        self._make_cluster = None if launch.alone else self._relay.make_cluster
        self._adapter = nearest.find_adapter(_pci_address(wrap.device), host.index)
        named = nearest.share_named(settings.network.adapter, host.index, host.size)
        network = dataclasses.replace(settings.network, adapter=named)
        return dataclasses.replace(settings, network=network)

    def _close_loop(self) -> None:
        self._loop.run(self._relay.close())
        super()._close_loop()

    def _converge_shares(self, converge: Callable[[], None]) -> None:
        """The first share converges last, so that its end is the end of all."""
        self._together(CLOSE, None if self._host.is_first else converge)
        self._together(CLOSE, converge if self._host.is_first else None)

    def _conclude_shares(self, conclude: Callable[[Callable[[], None]], None]) -> None:
        """On the host that leads, all processes do the last work."""

        def finish_all() -> None:
            self._meet(CLOSE, None, lambda _: True)
            self._observer.on_finish()

        error = _attempt(lambda: conclude(finish_all)) if self._host.is_first else None
        while self._meet(CLOSE, error=error):
            error = _attempt(self._observer.on_finish)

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
            points, values, errors, news, exits = map(list, zip(*reports, strict=True))
            if failures := sorted(filter(None, errors), key=lambda e: e[0] == CutOffError.__name__):
                return {"error": failures[0]}
            if odd := [index for index, each in enumerate(points) if each != point]:
                return {"error": encode_error(_out_of_step(point, odd[0], points[odd[0]]))}
            try:
                decided = decide(values)
            except IBSyncError as failure:
                return {"error": encode_error(failure)}
            place = [self._job.resumed_steps + self._job.steps, self._job.ranks]
            loop = self._observer.decide(news)
            return {"place": place, "loop": loop, "value": decided, "exits": any(exits)}

        exits = bool(self._termination and self._termination.is_pending)
        report = [point, value, error and encode_error(error), self._observer.tell(), exits]
        verdict = self._host.meet(point, report, judge)
        if "error" in verdict:
            if not error or encode_error(error) != verdict["error"]:
                error = decode_error(verdict["error"])
            if job and isinstance(error, CutOffError):
                job.error = error
            self._shared_error = error
            raise error
        self._place = _Place(*verdict["place"])
        self._must_exit |= verdict["exits"]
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
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return nearest.pci_address(gpu)
