"""`IBSync`: a rank of a job, around the user's own training loop."""

import atexit
import os
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Literal

from ibsync.cluster.background import BackgroundLoop
from ibsync.cluster.options import read_options
from ibsync.cluster.place import Place, place_from_launcher
from ibsync.errors import ClosedError, InputError
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.sample import Sample, SolverTotals
from ibsync.sync.exchange import Exchange
from ibsync.sync.job import Job, Model
from ibsync.sync.settings import Settings
from ibsync.sync.targets import ArrayTarget

_STATE_VERSION = 1


class IBSync:
    """Keeps a float32 numpy array close to the same array on the other ranks of a job.

    One rank is the server, and is given `clients`, the number of others to wait for; they are
    given `server`, its host. All are given the same `port`. With none of these, the ranks are those
    of the launcher (torchrun, mpirun or srun), or else this one runs alone. The other keywords are
    `ib-train`'s options; one that is left out is read from its IBSYNC_* variable.

    The constructor returns when the job has started, with rank 0's values in the array. After
    that the array changes only inside `step`, `flush` and `close`, which are for one thread.

    If another rank dies, this one goes on, and only that rank's last few steps are lost. If this
    rank is cut off from most of the others, its next call raises `ClusterError`.
    """

    def __init__(
        self,
        model: object,
        /,
        *,
        clients: int | None = None,
        server: str | None = None,
        port: int | None = None,
        merge: Literal["adaptive", "mean", "sum"] | None = None,
        max_staleness: int | None = None,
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
    ) -> None:
        settings = Settings.from_options(read_options(locals(), as_flags=False))
        place = _find_place(clients, server, port)
        self._target = target = ArrayTarget(model)
        self._pid = os.getpid()
        self._steps_before = 0
        self._closed = False
        self._monitor: Monitor | None = None
        self._last_sample: Sample | None = None
        self._job = job = Job(place, settings)
        self._loop = BackgroundLoop()
        atexit.register(self._leave, "its program ended without closing IBSync.")
        try:
            shared = Model(target.weights.size, 1, target.description, target.weights)
            self._loop.run(job.start(shared))
            self._exchange = exchange = Exchange(
                job.buffer,
                target.weights,
                settings,
                job.check,
                averaged=target.averaged,
                joinable=not place.alone,
            )
            job.count_steps = lambda: exchange.steps
            self._monitor = Monitor(self._sample)
        except BaseException:
            self._leave("it failed to start.")
            raise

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

    @property
    def rank(self) -> int:
        """This rank's number. It never changes, and no later rank gets it again."""
        return self._job.rank

    @property
    def size(self) -> int:
        """How many ranks the job has now."""
        return len(self._job.view.members)

    @property
    def is_leader(self) -> bool:
        """True on one rank: rank 0, or the lowest rank left once it has gone."""
        return self._job.is_leader

    @property
    def steps(self) -> int:
        """The steps that all ranks have taken. Other ranks' are known a moment late."""
        return self._steps_before + self._job.steps

    def ready(self) -> bool:
        """Whether this rank is in a running job: not closed, and not cut off."""
        return not self._closed and self._job.error is None

    def step(self) -> None:
        """Hand over the change since the last step, and take the other ranks' changes.

        Waits only while more than `max_staleness` steps have yet to reach their owners. Raises
        `DivergedError` at a value that is not finite, which no other rank gets.
        """
        self._check()
        self._exchange.step()

    def flush(self) -> None:
        """Merge as `step` does, and return when all this rank's changes have reached their owners."""
        self._check()
        self._exchange.flush()

    def stats(self) -> dict[str, float]:
        """This rank's counters, from the start. They can still be read after `close`."""
        sample = self._last_sample or self._sample()
        totals, rails = sample.totals, sample.rails
        counters = {name: sum(rail.engine[name] for rail in rails) for name in _COUNTERS}
        chunks = max(1, sum(rail.chunks for rail in rails))
        return {
            "steps": totals.steps,
            "staleness": totals.staleness_sum / max(1, totals.steps),
            "waited_s": totals.waited_s,
            "cycles": sum(rail.engine["chunks_exchanged"] for rail in rails) / chunks,
            **counters,
        }

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs besides the weights."""
        return {"version": _STATE_VERSION, "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on counting from a `state_dict`. Call it on every rank, before the first step."""
        self._check()
        if state.get("version") != _STATE_VERSION or not isinstance(state.get("steps"), int):
            raise InputError(
                f"This is not a state_dict of IBSync in format {_STATE_VERSION}. "
                "If a later ibsync saved it, upgrade."
            )
        self._steps_before = state["steps"]

    def close(self) -> None:
        """Hand over the last change, and return when all ranks have closed and hold the same bits.

        Meanwhile this rank still serves its chunks. A second call does nothing.
        """
        if self._closed:
            return
        try:
            self._check()
            self._exchange.merge()
            self._loop.run(self._job.converge())
            self._exchange.take()
            self._loop.run(self._job.conclude())
        finally:
            self._leave("it left before the end.")

    def _check(self) -> None:
        if self._closed:
            raise ClosedError("This IBSync has been closed. Make a new one to train on.")
        if os.getpid() != self._pid:
            raise ClosedError("An IBSync cannot be used after a fork. Use it in its own process.")
        self._job.check()

    def _sample(self) -> Sample:
        exchange = self._exchange
        totals = SolverTotals(1, exchange.steps, exchange.staleness_sum, exchange.waited_s)
        return self._job.rails.sample(totals)

    def _leave(self, farewell: str) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        atexit.unregister(self._leave)
        if self._monitor:
            self._last_sample = self._monitor.stop()
        try:
            self._loop.run(self._job.close(farewell))
        finally:
            self._loop.close()


_COUNTERS = (
    *(
        f"{kind}_{way}{unit}"
        for kind in ("ucast", "mcast")
        for way in ("sent", "received")
        for unit in ("", "_bytes")
    ),
    *("lost", "resent", "repeats", "rejected"),
)


def _find_place(clients: int | None, server: str | None, port: int | None) -> Place:
    if clients is None and server is None:
        if port is not None:
            raise InputError("With port=, give clients= on the server and server= on a client.")
        return place_from_launcher()
    if port is None:
        raise InputError("With clients= or server=, give port= too: the same on every rank.")
    return Place(clients=clients, server=server, port=port)
