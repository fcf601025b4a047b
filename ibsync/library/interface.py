"""`IBSync`: a rank of a job, around the user's own training loop."""

import atexit
import os
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from ibsync.config.launch import launch_from_keywords
from ibsync.config.settings import Settings
from ibsync.errors import ClosedError, InputError
from ibsync.library.async_mode.rank import AsyncRank
from ibsync.library.rank import Rank
from ibsync.library.sampler import Sampler
from ibsync.library.sync_mode.rank import SyncRank
from ibsync.monitor.events import FORMAT_VERSION, make_event
from ibsync.monitor.metrics_file import MetricsFile
from ibsync.sync.merge.policy import LOOK_AHEAD_STEPS, RAMP_STEPS

if TYPE_CHECKING:
    from torch.optim import Optimizer


_STATE_VERSION = 1
_MAX_LOOK_AHEAD = 64


class IBSync:
    """Keeps a model close to the same model on the other ranks of a job.

    `model` is a torch module, a tensor, a list of tensors, a CuPy array or a float32 numpy array.
    Each step of `optimizer` ends in a merge; of several optimizers, each step of the last. With
    none, call `step` after each update.

    One rank is the server, and is given `clients`, the number of others to wait for; they are
    given `server`, its host. All are given the same `port`. With none of these, the ranks are those
    of the launcher (torchrun, mpirun or srun), or else this one runs alone.

    Under the adaptive rule, each of N ranks hands over a share of its change that climbs from 1/N
    to all of it in the job's first `ramp_steps` steps, and with it what its momentum will add in
    the next `look_ahead` steps. The other keywords are `ib-train`'s options; one that is left out
    is read from its IBSYNC_* variable.

    The constructor returns when the job has started, with rank 0's weights in the model. After
    that they change only inside the optimizer's step, `step`, `flush` and `close`, which are for
    one thread.

    If another rank dies, this one goes on, and only that rank's last few steps are lost. If this
    rank is cut off from most of the others, its next call raises `ClusterError`. In sync mode the
    death of any rank does.
    """

    def __init__(
        self,
        model: object,
        optimizer: "Optimizer | Sequence[Optimizer] | None" = None,
        *,
        clients: int | None = None,
        server: str | None = None,
        port: int | None = None,
        mode: Literal["async", "sync"] | None = None,
        merge: Literal["adaptive", "mean", "sum"] | None = None,
        ramp_steps: int = RAMP_STEPS,
        look_ahead: int = LOOK_AHEAD_STEPS,
        max_staleness: int | None = None,
        wire: Literal["fp32", "bf16"] | None = None,
        transport: Literal["auto", "verbs", "pyverbs", "udp"] | None = None,
        multicast: Literal["auto", "on", "off"] | None = None,
        adapter: str | None = None,
        rails: int | None = None,
        gid_index: int | None = None,
        sl: int | None = None,
        pkey: int | None = None,
        interface: str | None = None,
        join_timeout: float | None = None,
        peer_timeout: float | None = None,
        rejoin_timeout: float | None = None,
        min_ranks: int | None = None,
        metrics: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = Settings.read(locals())
        launch = launch_from_keywords(clients, server, port)
        ramp_steps = _whole("ramp_steps", ramp_steps, 10**9)
        look_ahead = _whole("look_ahead", look_ahead, _MAX_LOOK_AHEAD)
        if not isinstance(metrics, str | os.PathLike | None):
            raise InputError(f"metrics is {metrics!r}; it must be the path of a file.")
        self._metrics = None if metrics is None else MetricsFile(Path(metrics))
        self._pid = os.getpid()
        self._samplers: list[Sampler] = []
        self._sampler_states: list[dict[str, int]] = []  # Loaded for samplers yet to be made.
        self._closed = False
        self._rank: Rank
        if settings.mode == "sync":
            self._rank = SyncRank(model, optimizer, launch, settings)
        else:
            self._rank = AsyncRank(
                model, optimizer, launch, settings, ramp_steps, look_ahead, self._record
            )
        try:
            self._rank.start()
        except BaseException:
            self._rank.leave("it failed to start.")
            raise
        atexit.register(self._leave, "its program ended without closing IBSync.")

    def __enter__(self) -> "IBSync":
        self._check()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._leave(f"its loop raised {kind.__name__}.")

    def __reduce__(self) -> str:
        raise InputError("An IBSync cannot be saved or copied. Save its state_dict().")

    @property
    def rank(self) -> int:
        """This rank's number. It never changes, and no later rank gets it again."""
        return self._rank.rank

    @property
    def size(self) -> int:
        """How many ranks the job has now."""
        return len(self._rank.ranks)

    @property
    def is_leader(self) -> bool:
        """True on one rank: rank 0, or the lowest rank left once it has gone."""
        return self._rank.is_leader

    @property
    def steps(self) -> int:
        """The steps that all ranks have taken. Other ranks' are known a moment late.

        In sync mode one step is a step of all ranks.
        """
        return self._rank.steps

    def ready(self) -> bool:
        """Whether this rank is in a running job: not closed, and not cut off."""
        return not self._closed and self._rank.ready()

    def step(self) -> None:
        """Hand over the change since the last step, and take the other ranks' changes.

        Waits only while more than `max_staleness` steps have yet to reach their owners. Raises
        `DivergedError` at a value that is not finite, which no other rank gets. With an optimizer
        there is no need to call it, and it counts no step.
        """
        self._check()
        self._rank.step()

    def flush(self) -> None:
        """Merge, and return when all this rank's changes have reached their owners."""
        self._check()
        self._rank.flush()

    def sampler(self, data: Sized | int, *, shuffle: bool = True, seed: int = 0) -> Sampler:
        """This rank's share of the indices of `data`. Give all ranks the same `seed`."""
        self._check()

        def find_share() -> tuple[int, int]:
            ranks = self._rank.ranks
            return ranks.index(self.rank), len(ranks)

        sampler = Sampler(data, find_share, shuffle=shuffle, seed=seed, even=self._rank.pads_shares)
        if self._sampler_states:
            sampler._restore(self._sampler_states.pop(0))
        self._samplers.append(sampler)
        return sampler

    def stats(self) -> dict[str, float]:
        """This rank's counters, from the start. They can still be read after `close`."""
        if not self._closed:
            self._check()  # A forked child lacks the engines' memory.
        return self._rank.stats()

    def state_dict(self) -> dict[str, Any]:
        """The job's step count, which sets the ramp, and how far each sampler has come."""
        samplers = [each._save() for each in self._samplers] + self._sampler_states
        return {"version": _STATE_VERSION, "steps": self.steps, "samplers": samplers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from one rank's `state_dict`. Call it on every rank, before the first step.

        A rank that has joined a running job keeps that job's step count.
        """
        self._check()
        if not _is_state(state):
            raise InputError(
                f"This is not a state_dict of IBSync in format {_STATE_VERSION}. "
                "If a later ibsync saved it, upgrade."
            )
        for sampler, saved in zip(self._samplers, state["samplers"], strict=False):
            sampler._restore(saved)
        self._sampler_states = list(state["samplers"][len(self._samplers) :])
        self._rank.resume(state["steps"])

    def close(self) -> None:
        """Hand over the last change, and return when all ranks have closed and hold the same bits.

        Meanwhile this rank still serves its chunks. A second call does nothing.
        """
        if self._closed:
            return
        try:
            self._check()
            self._rank.close()
        finally:
            self._leave("it left before the end.")
        self._record()

    def _check(self) -> None:
        if self._closed:
            raise ClosedError("This IBSync has been closed. Make a new one to train on.")
        if os.getpid() != self._pid:
            raise ClosedError("An IBSync cannot be used after a fork. Use it in its own process.")

    def _record(self) -> None:
        if self._metrics and self.is_leader:
            job = {"version": FORMAT_VERSION, "rank": self.rank, "ranks": self.size}
            self._metrics.emit(make_event("stats", **job, job_steps=self.steps, **self.stats()))

    def _leave(self, reason: str) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        atexit.unregister(self._leave)
        self._rank.leave(reason)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _whole(name: str, value: int, highest: int) -> int:
    if not _is_count(value) or value > highest:
        raise InputError(f"{name} is {value!r}; it must be a whole number from 0 to {highest}.")
    return value


def _is_state(state: object) -> bool:
    def holds(saved: object, *keys: str) -> bool:
        return isinstance(saved, Mapping) and all(_is_count(saved.get(key)) for key in keys)

    return (
        isinstance(state, Mapping)
        and state.get("version") == _STATE_VERSION
        and holds(state, "steps")
        and isinstance(state.get("samplers"), list)
        and all(holds(each, "samples", "epoch", "done") for each in state["samplers"])
    )
