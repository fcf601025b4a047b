"""`IBSync`: a rank of a job, around the user's own training loop."""

import atexit
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ibsync.config.launch import launch_from_keywords
from ibsync.config.settings import Settings
from ibsync.errors import ClusterError, InputError
from ibsync.library.async_mode.rank import AsyncRank
from ibsync.library.data.sampler import Sampler, Shards
from ibsync.library.loop import TrainingLoop
from ibsync.library.rank import Rank
from ibsync.library.saved_state import is_count
from ibsync.library.sync_mode.rank import SyncRank
from ibsync.library.user_state import UserState
from ibsync.monitor.events import FORMAT_VERSION, make_event
from ibsync.monitor.metrics_file import MetricsFile
from ibsync.sync.merge.policy import LOOK_AHEAD_STEPS, MergeOptions

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from ibsync.library.host.wrap import Wrap

_T = TypeVar("_T")

_MAX_LOOK_AHEAD = 64
_INTERRUPTIONS = (ClusterError, SystemExit, KeyboardInterrupt)  # They leave sound weights.


class IBSync:
    """Keeps a model close to the same model on the other ranks of a job.

    `model` is a torch module, a tensor, a list of tensors, a CuPy array or a float32 numpy array.
    Each step of `optimizer` ends in a merge; of several optimizers, each step of the last. With
    none, call `step` after each update.

    Give every rank the same `peers`, the list of all ranks' hosts, and `port`. Or make one the
    server, with `clients`, the number of others to wait for, and give those `server`, its host.
    With none of these, the ranks are those of IBSYNC_PEERS or of the launcher (torchrun, mpirun or
    srun), or else this one runs alone.

    A rank that finds the job running joins it, and gets its weights, optimizer state, step count,
    samplers' places, schedulers and the objects in `state`. With `checkpoint`, the job resumes from
    the most advanced such file that any rank has, and `save` and `close` write it. A program that
    loads files of its own gives the `state_dict` in them as `resume`, to the same effect.

    If DDP has wrapped the model or FSDP2 has sharded it, the processes of its group are one rank,
    a host. All of them make this call and each later one, and read the same from the properties.

    Under the adaptive rule, each rank hands over as much of its change as it measures to be safe,
    and with it what its momentum will add in the next `look_ahead` steps. With `ramp_steps`, that
    share also climbs from 1/N over so many steps of the job. The other keywords are `ib-train`'s
    options; one that is left out is read from its IBSYNC_* variable.

    The constructor returns when the job has started, with its weights in the model. After that
    they change only inside the optimizer's step and this object's calls, which are for one thread.

    If another rank dies, this one goes on, and only that rank's last few steps are lost. If this
    rank is cut off from most of the others, its next call waits for them, and raises
    `ClusterError` after `rejoin_timeout`.
    """

    def __init__(
        self,
        model: object,
        optimizer: "Optimizer | Sequence[Optimizer] | None" = None,
        *,
        peers: Iterable[str] | str | None = None,
        clients: int | None = None,
        server: str | None = None,
        port: int | None = None,
        state: Mapping[str, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: Mapping[str, Any] | None = None,
        mode: Literal["async", "sync"] | None = None,
        merge: Literal["adaptive", "mean", "sum"] | None = None,
        ramp_steps: int | None = None,
        look_ahead: int = LOOK_AHEAD_STEPS,
        max_staleness: int | None = None,
        wire: Literal["auto", "fp32", "bf16", "int8", "int4", "sparse"] | None = None,
        transport: Literal["auto", "verbs", "pyverbs", "udp"] | None = None,
        multicast: Literal["auto", "on", "off"] | None = None,
        adapter: str | None = None,
        rails: int | None = None,
        gid_index: int | None = None,
        sl: int | None = None,
        traffic_class: int | None = None,
        pkey: int | None = None,
        interface: str | None = None,
        advertise: str | None = None,
        encrypt: Literal["on", "off"] | None = None,
        join_timeout: float | None = None,
        peer_timeout: float | None = None,
        rejoin_timeout: float | None = None,
        min_ranks: int | None = None,
        metrics: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = Settings.read(locals())
        wrap = _find_wrap(model)
        is_placed = any(each is not None for each in (clients, server, port, peers))
        if wrap and not is_placed and not os.environ.get("IBSYNC_PEERS", "").strip():
            launch = wrap.find_launch()
        else:
            launch = launch_from_keywords(clients, server, port, peers)
        rule = MergeOptions(
            ramp_steps=None if ramp_steps is None else _whole("ramp_steps", ramp_steps, 10**9),
            look_ahead=_whole("look_ahead", look_ahead, _MAX_LOOK_AHEAD),
        )
        if not isinstance(metrics, str | os.PathLike | None):
            raise InputError(f"metrics is {metrics!r}; it must be the path of a file.")
        is_first = not wrap or wrap.group.rank() == 0
        self._metrics = MetricsFile(Path(metrics)) if metrics is not None and is_first else None
        self._pid, self._closed, self._mode = os.getpid(), False, settings.mode
        model = list(model) if isinstance(model, Iterator) else model
        in_lockstep, file = settings.mode == "sync", None
        if checkpoint is not None and resume is not None:
            raise InputError("Give checkpoint= or resume=, not both. The file has its own state.")
        if checkpoint is not None and not wrap:
            from ibsync.library.checkpoint import Checkpoint

            file = Checkpoint(checkpoint, model)

        def make_rank(loop: TrainingLoop) -> Rank:
            if in_lockstep:
                return SyncRank(model, optimizer, launch, settings, loop)
            return AsyncRank(model, optimizer, launch, settings, loop, rule, self._record)

        self._loop: TrainingLoop
        if wrap:
            from ibsync.library.host.start import make_loop

            self._loop = make_loop(
                wrap, optimizer, launch, settings, rule, self._record, state, checkpoint, resume
            )
        else:
            user = UserState(optimizer, state)
            self._loop = TrainingLoop(make_rank, user, file, resume, in_lockstep=in_lockstep)
        self._rank, self._has_checkpoint = self._loop.rank, checkpoint is not None
        try:
            self._loop.start()
        except BaseException:
            self._leave("it failed to start.")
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
            self._leave(f"its loop raised {kind.__name__}.", error=kind)

    def __reduce__(self) -> str:
        raise InputError("An IBSync cannot be saved or copied. Save its state_dict().")

    @property
    def mode(self) -> Literal["async", "sync"]:
        """As the keyword or IBSYNC_MODE has chosen it."""
        return self._mode

    @property
    def rank(self) -> int:
        """This rank's number. It changes only when the rank has been cut off, and comes back."""
        return self._rank.rank

    @property
    def size(self) -> int:
        """How many ranks the job has now."""
        return len(self._rank.ranks)

    @property
    def is_leader(self) -> bool:
        """True on one rank: the lowest that still trains, and after `close` the lowest."""
        return self._loop.is_leader

    @property
    def is_leading_host(self) -> bool:
        """True in all processes of the leader's host, as a collective save needs."""
        return self._loop.is_leading_host

    @property
    def stopped(self) -> bool:
        """Whether any rank has called `stop`."""
        return self._loop.stopped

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
        """Merge, and return when all this rank's changes have reached their owners.

        After `state_dict`, it also brings the model all the work that was counted there.
        """
        self._check()
        self._loop.flush()

    def sampler(self, data: Sized | int, *, shuffle: bool = True, seed: int = 0) -> Sampler:
        """This rank's part of the indices of `data`. Give all ranks the same `seed`."""
        self._check()
        return Sampler(self._loop.samplers.add(data, shuffle, seed, are_shards=False), self._loop)

    def shards(self, items: Iterable[_T], *, shuffle: bool = True, seed: int = 0) -> Shards[_T]:
        """This rank's part of `items`, such as a stream's files. Give all ranks the same list.

        An item is done when the loop asks for the next. If its rank dies, another gets it whole.
        """
        self._check()
        if isinstance(items, str | bytes | set | frozenset) or not isinstance(items, Iterable):
            raise InputError(
                f"shards() takes a list, in one order on all ranks, not a {type(items).__name__}."
            )
        listed = list(items)
        cursor = self._loop.samplers.add(listed, shuffle, seed, are_shards=True)
        return Shards(Sampler(cursor, self._loop), listed)

    def follow(self, scheduler: _T) -> _T:
        """Make a torch scheduler track the job's progress, and return it. Call its `step` as ever.

        Size it as for DDP, by `len(loader)`. `ReduceLROnPlateau` decides once for all ranks.
        """
        self._check()
        self._loop.follow(scheduler)
        return scheduler

    def stop(self) -> None:
        """End the samplers' loops on all ranks, and set their `stopped`."""
        self._check()
        self._loop.stop()

    def mean(self, value: _T, *, weight: float = 1.0, key: object = None) -> _T:
        """Return the weighted mean of a value over the ranks that train.

        `value` is a number, an array or a tensor, or a list or dict of them. Calls match by `key`,
        which by default is the caller's line.
        """
        self._check()
        caller = sys._getframe(1)
        line = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
        mean: _T = self._loop.mean(value, weight, _name_call("mean", key, f"mean() at {line}"))
        return mean

    def broadcast(self, value: _T, *, key: object = None) -> _T:
        """Return the leader's `value`, or if that is None the lowest rank's that is not."""
        self._check()
        chosen: _T = self._loop.broadcast(value, _name_call("broadcast", key, "broadcast()"))
        return chosen

    def barrier(self, *, key: object = None, last: bool = False) -> None:
        """Return when all ranks that train have called this with the same `key`.

        `last` says that this rank has taken its last step, so it outwaits the others' other calls.
        """
        self._check()
        self._loop.barrier(_name_call("barrier", key, "barrier()"), is_last=last)

    def save(self) -> None:
        """Write the `checkpoint`, if this rank is the leader. The others need not call it.

        All processes of a host call it, or none.
        """
        self._check()
        if not self._has_checkpoint:
            raise InputError('save() needs a file. Give IBSync checkpoint="last.pt".')
        self._loop.save()

    def stats(self) -> dict[str, float]:
        """This rank's counters, from the start. They can still be read after `close`."""
        if not self._closed:
            self._check()  # A forked child lacks the engines' memory.
        return self._rank.stats()

    def state_dict(self) -> dict[str, Any]:
        """The job's step count, and how far each sampler has come."""
        return self._loop.state_for_checkpoint()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from one rank's `state_dict`. Call it on every rank, before the first step.

        A rank that has joined a running job keeps that job's step count and places.
        """
        self._check()
        self._loop.load_state_dict(state)

    def close(self) -> None:
        """Hand over the last change, and return when all ranks have closed and hold the same bits.

        Meanwhile this rank still serves its chunks. A second call does nothing.
        """
        if self._closed:
            return
        self._check()
        try:
            self._loop.close()
        except BaseException as error:
            self._leave("it left before the end.", error=type(error))
            raise
        self._leave("it has finished.")
        self._record()

    def _check(self) -> None:
        self._loop.check_usable()

    def _record(self) -> None:
        if self._metrics and self._rank.job.is_leader:
            job = {"version": FORMAT_VERSION, "rank": self.rank, "ranks": self.size}
            self._metrics.emit(make_event("stats", **job, job_steps=self.steps, **self.stats()))

    def _leave(self, reason: str, *, error: type[BaseException] = BaseException) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        atexit.unregister(self._leave)
        saves, has_failed = issubclass(error, _INTERRUPTIONS), issubclass(error, Exception)
        self._loop.leave(reason, saves=saves, has_failed=has_failed)


def _find_wrap(model: object) -> "Wrap | None":
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module) and torch.distributed.is_available()):
        return None
    from ibsync.library.host.wrap import find_wrap

    return find_wrap(model)


def _name_call(name: str, key: object, default: str) -> str:
    """A key's repr is to be the same on all ranks."""
    parts = key if isinstance(key, tuple) else [key]
    if not all(each is None or type(each) in (str, int, float, bool) for each in parts):
        raise InputError(f"The key is {key!r}; it must be a text, a number or a tuple of them.")
    return default if key is None else f"{name}(key={key!r})"


def _whole(name: str, value: int, highest: int) -> int:
    if not is_count(value) or value > highest:
        raise InputError(f"{name} is {value!r}; it must be a whole number from 0 to {highest}.")
    return value
