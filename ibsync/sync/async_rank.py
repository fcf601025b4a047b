"""What `IBSync` is in async mode: a rank with one solver, whose loop is the user's."""

from collections.abc import Callable

from ibsync.cluster.background import BackgroundLoop
from ibsync.cluster.place import Place
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.sample import Sample, SolverTotals
from ibsync.sync.advice import StalenessAdvice
from ibsync.sync.exchange import Context
from ibsync.sync.job import Job, Model
from ibsync.sync.merging import Manner
from ibsync.sync.settings import Settings
from ibsync.sync.targets import Target
from ibsync.sync.termination import Termination

_COUNTERS = (
    *(
        f"{kind}_{way}{unit}"
        for kind in ("ucast", "mcast")
        for way in ("sent", "received")
        for unit in ("", "_bytes")
    ),
    *("lost", "resent", "repeats", "rejected"),
)


class AsyncRank:
    def __init__(self, target: Target, place: Place, settings: Settings, manner: Manner) -> None:
        self.on_sample: Callable[[], None] = lambda: None  # On the monitor's thread.
        self._target = target
        self._context: Context | None = None
        self._monitor: Monitor | None = None
        self._last_sample: Sample | None = None
        braking = settings.merge == "adaptive" and manner.ramp_steps
        self._advice = StalenessAdvice() if braking else None
        self._termination: Termination | None = None
        self._job = job = Job(place, settings)
        self._loop = BackgroundLoop()
        try:
            self._start(founder=place.server is None)
            self._context = context = target.open(job.buffer, settings, job.check, manner)
            job.count_steps = lambda: context.steps
            self._monitor = Monitor(self._sample, self._on_sample)
            self._hooked = target.hook(lambda: self._use(Context.step, by_hand=False))
            self._termination = None if place.alone else Termination()
        except BaseException:
            self.leave("it failed to start.")
            raise

    def _start(self, founder: bool) -> None:
        target = self._target
        first = target.first_weights() if founder else None
        self._loop.run(self._job.start(Model(target.floats, 1, target.description, first)))

    @property
    def rank(self) -> int:
        return self._job.rank

    @property
    def ranks(self) -> list[int]:
        return [member.rank for member in self._job.view.members]

    @property
    def is_leader(self) -> bool:
        return self._job.is_leader

    @property
    def steps(self) -> int:
        return self._job.steps

    def ready(self) -> bool:
        return self._job.error is None

    def step(self) -> None:
        self._use(lambda context: context.merge() if self._hooked else context.step())

    def flush(self) -> None:
        self._use(Context.flush)

    def stats(self) -> dict[str, float]:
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

    def close(self) -> None:
        """`leave` must follow, whether this succeeds or not."""
        self._use(lambda context: context.merge())
        rest = self._target.export_rest()
        self._loop.run(self._job.converge())
        self._use(lambda context: context.take())

        async def tell_rest() -> bytes:
            return rest

        self._target.import_rest(self._loop.run(self._job.conclude(tell_rest)))

    def leave(self, farewell: str) -> None:
        self._target.close()
        if self._monitor:
            self._last_sample = self._monitor.stop()
        try:
            if self._termination:
                self._termination.close()
                if self._termination.came:
                    farewell = "it left on SIGTERM."
                    self._loop.run(self._job.hand_over())
            self._loop.run(self._job.close(farewell))
        finally:
            self._loop.close()
            if self._context:
                self._context.close()
            # Those who keep the `IBSync` for its counters are not to keep the memory too.
            del self._target
            self._job.__dict__.pop("buffer", None)

    def _use(self, call: Callable[[Context], object], *, by_hand: bool = True) -> None:
        assert self._context
        self._job.check()
        with self._target.in_use(by_hand=by_hand):
            call(self._context)

    def _on_sample(self, last: Sample, now: Sample) -> None:
        if self._advice:
            self._advice.consider(len(self.ranks), last, now)
        self.on_sample()

    def _sample(self) -> Sample:
        context = self._context
        assert context
        totals = SolverTotals(
            1, context.steps, context.staleness_sum, context.waited_s, context.max_staleness
        )
        return self._job.rails.sample(totals)
