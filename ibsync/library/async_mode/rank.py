"""What `IBSync` is in async mode: a rank with one solver, whose loop is the user's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ibsync.cluster.control_pb2 import Load
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.library.async_mode.solver import AsyncSolver
from ibsync.library.async_mode.targets import Target
from ibsync.library.async_mode.termination import Termination
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.sample import Sample, SolverTotals
from ibsync.sync.job.job import Job, Model
from ibsync.sync.merge.advice import StalenessAdvice
from ibsync.sync.merge.context import Context
from ibsync.sync.merge.policy import MergeOptions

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
    def __init__(
        self, target: Target, launch: LaunchConfig, settings: Settings, merge_options: MergeOptions
    ) -> None:
        self.on_sample: Callable[[], None] = lambda: None  # On the monitor's thread.
        self._target = target
        self._context: Context | None = None
        self._monitor: Monitor | None = None
        self._last_sample: Sample | None = None
        braking = settings.merge == "adaptive" and merge_options.ramp_steps
        self._advice = StalenessAdvice() if braking else None
        self._termination: Termination | None = None
        self._job = job = Job(launch, settings)
        self._loop = BackgroundLoop()
        try:
            self._start(founder=launch.server is None)
            self._context = context = target.open(job.buffer, settings, job.check, merge_options)
            job.count_steps = lambda: context.steps
            job.loads.watch(context.fence)
            self._monitor = Monitor(self._sample, self._on_sample)
            self._solver = AsyncSolver(
                target,
                context,
                job.check,
                None if launch.alone else self._exclusive_load,
                joined_late=job.joined_late,
                exact=settings.merge == "sum",
            )
            self._termination = None if launch.alone else Termination()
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
        return self._job.resumed_steps + self._job.steps

    def resume(self, steps: int) -> None:
        """Count from a checkpoint's steps, unless this rank has joined a job that has a count."""
        if not self._job.joined_late:
            self._job.resumed_steps = steps

    def ready(self) -> bool:
        return self._job.error is None

    def step(self) -> None:
        self._solver.step()

    def flush(self) -> None:
        self._solver.by_hand(Context.flush)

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
        self._solver.by_hand(lambda context: context.merge())
        self._loop.run(self._job.converge())
        self._solver.take_last()
        if len(self.ranks) == 1:
            self._loop.run(self._job.conclude())
            return
        rest = self._target.export_rest()

        async def tell_rest() -> bytes:
            return rest

        leaders = self._loop.run(self._job.conclude(tell_rest))
        if not self.is_leader:
            self._target.import_rest(leaders)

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
            self.__dict__.pop("_solver", None)
            self._job.__dict__.pop("buffer", None)

    @contextmanager
    def _exclusive_load(self, spans: Sequence[Load.Span]) -> Iterator[None]:
        try:
            self._loop.run(self._job.begin_load(spans))
            yield
        finally:
            self._loop.run(self._job.end_load())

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
