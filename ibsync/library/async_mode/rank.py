"""Implements `IBSync` in async mode."""

import asyncio
import dataclasses
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.errors import ClosedError, ClusterError, CutOffError, InputError
from ibsync.library.async_mode.solver import AsyncSolver
from ibsync.library.async_mode.targets import ArrayTarget, Target
from ibsync.library.model.array import unsupported_model
from ibsync.library.rank import LoopObserver, Rank
from ibsync.monitor.events import RATE_MEASURES
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.sample import Sample, SolverTotals
from ibsync.sync.engines.path import EnginePath
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge.advice import RateAdvice
from ibsync.sync.merge.context import Context
from ibsync.sync.merge.policy import MergeOptions

if TYPE_CHECKING:
    from ibsync.library.async_mode.frozen import FrozenTensors

_COUNTERS = (
    *(
        f"{kind}_{way}{unit}"
        for kind in ("ucast", "mcast")
        for way in ("sent", "received")
        for unit in ("", "_bytes")
    ),
    *("lost", "resent", "repeats", "rejected"),
)


class AsyncRank(Rank):
    """A rank that merges its weights at each step. It calls `on_sample` on the monitor's thread.

    It is its target's `StepObserver`, and passes each event on to the solver of the present job.
    """

    def __init__(
        self,
        model: object,
        optimizer: object,
        launch: LaunchConfig,
        settings: Settings,
        observer: LoopObserver,
        rule: MergeOptions,
        on_sample: Callable[[], None],
    ) -> None:
        self._target: Target | None = _find_target(model, optimizer)
        self._frozen: FrozenTensors | None = None
        self._path = self._make_path(launch, settings)
        self._starts_at_zero: list[bool] = []  # For each tensor.
        super().__init__(launch, settings, observer)
        self._tell_sample = on_sample
        is_measured = settings.merge == "adaptive" and rule.ramp_steps != 0
        self._options = dataclasses.replace(
            rule,
            joinable=not launch.alone,
            job_steps=lambda: self.steps,
            may_pace=lambda: is_measured and self._may_pace(),
            is_loading=lambda: self._job.loads.is_replacing,
            projected_share=lambda: self._solver.projected_share if self._solver else 0.0,
        )
        self._context: Context | None = None
        self._has_others_work = False  # In the buffer, for the next flush to take.
        self._solver: AsyncSolver | None = None
        self._monitor: Monitor | None = None
        self._last_steps = 0  # The job's count, while this rank has no context.
        self._earlier_totals: Counter[str] = Counter()  # Of the jobs that it has left.
        self._rates = dict.fromkeys(RATE_MEASURES, 1.0)  # As last sampled.
        self._advice = RateAdvice() if settings.merge == "adaptive" else None

    @property
    def own_steps(self) -> int:
        return context.steps if (context := self._context) else 0

    @property
    def settled_steps(self) -> int:
        return context.settled_steps if (context := self._context) else 0

    @property
    def merged_steps(self) -> float:
        context = self._context
        return context.steps - context.held_steps if context and context.held_steps else math.inf

    @property
    def steps(self) -> int:
        return self._job.resumed_steps + self._job.steps if self._context else self._last_steps

    def sample_weights(self) -> bytes:
        return self._solver.sample_weights() if self._solver else b""

    def start(self, steps: int) -> None:
        super().start(steps)
        assert self._target
        self._target.hook(self, self._observer.other_states)

    def before_step(self, optimizer: object) -> None:
        self._observer.before_step()
        self._present_solver().before_step(optimizer)

    def after_step(self, *, is_last: bool) -> None:
        self._run(functools.partial(self._present_solver().after_step, is_last=is_last), is_last)

    def before_other_step(self, optimizer: object) -> None:
        self._observer.note_update()
        if self._solver:
            self._solver.before_other_step(optimizer)

    def take_writes_for_steps(self) -> None:
        self._present_solver().take_writes_for_steps()

    def loading(self) -> AbstractContextManager[set[int]]:
        return self._solver.loading() if self._solver else nullcontext(set())

    def check(self) -> None:
        if self._job.error:
            self._merge_offline()
        super().check()

    def step(self) -> None:
        assert self._target
        if is_counted := not self._target.has_optimizer:
            self._observer.before_step()
        self._run(self._present_solver().step, is_counted)

    def flush(self) -> None:
        flush = functools.partial(Context.flush, takes=self._has_others_work)
        self._has_others_work = False
        self._run(functools.partial(self._present_solver().by_hand, flush))

    before_save = flush

    def fetch_others_work(self) -> None:
        self._has_others_work = True
        with suppress(ClusterError):  # The flush meets it too, and leaves sound weights.
            self._loop.run(self._job.deliver_all())

    def refresh_model(self) -> None:
        assert self._target
        self._target.in_use()

    def export_unmerged(self) -> bytes:
        assert self._target
        return self._target.export_rest()

    def import_unmerged(self, exported: bytes) -> None:
        assert self._target
        self._target.import_first_rest(exported)

    def export_copies(self) -> bytes:
        assert self._target
        return self._target.export_copies()

    def realign_copies(self, exported: bytes) -> None:
        assert self._target
        self._target.realign_copies(exported)

    def stats(self) -> dict[str, float]:
        totals = self._earlier_totals.copy()
        if self._monitor:
            totals.update(_count(self._sample()))
        staleness = totals.pop("staleness_sum", 0) / max(1, totals["steps"])
        return {"steps": totals["steps"], "staleness": staleness, **self._rates, **totals}

    def close(self) -> None:
        while True:
            try:
                return self._close()
            except CutOffError:
                self.check()

    def leave(self, reason: str) -> None:
        if self._target:
            self._target.close()
        self._stop_monitor()
        try:
            super().leave(reason)
        finally:
            # Those who keep the `IBSync` for its counters are not to keep the memory too.
            self._release()
            self._target = self._frozen = None

    def _make_path(self, launch: LaunchConfig, settings: Settings) -> EnginePath:
        return EnginePath(launch, settings, self._find_zero_tensors)

    def _enter(self, steps: int) -> None:
        self._open(steps)
        self._observer.on_enter(self._observer.fetch_state())

    def _open(self, steps: int) -> None:
        """Join a job, and take its weights."""
        target, settings, is_alone = self._target, self._settings, self._launch.alone
        assert target
        if self._newest_job:
            self._release()
            self._path = self._make_path(self._launch, settings)
        is_exact = settings.merge == "sum"
        self._frozen = frozen = target.choose_frozen(joinable=not is_alone, exact=is_exact)
        self._path.set_weights(target.floats, target.first_weights, frozen)
        self._join(self._path, target.description)
        job = self._job
        if job.rank == 0:
            job.resume(steps)
        thawer = None
        if frozen and frozen.tensors and not is_alone:
            from ibsync.library.async_mode.thawing import Thawer

            thawer = Thawer(frozen, self._path, job, self._loop, target.moving, target.thaw)
            thawer.start()
        self._context = context = target.open(
            self._path.buffer, settings, self._check, self._options
        )
        job.loads.watch(context.fence)
        self._monitor = Monitor(self._sample, self._on_sample)
        self._solver = AsyncSolver(
            target,
            context,
            self._check,
            None if is_alone else self._exclusive_load,
            starts_at_zero=self._starts_at_zero,
            joined_late=job.joined_late,
            exact=is_exact,
            may_hold=settings.max_staleness != 0,
            thawer=thawer,
        )

    def _rejoin(self) -> None:
        self._stop_monitor()
        super()._rejoin()

    def _run(self, merge: Callable[[], None], is_step: bool = False) -> None:
        """Merge. If that finds the job lost, the weights still hold the step, and are sound."""
        try:
            merge()
        except CutOffError:
            if is_step:
                self._observer.after_step()
            self._rejoin()
        else:
            if is_step:
                self._observer.after_step()

    def _merge_offline(self) -> None:
        if self._target and self._solver:
            with self._target.in_use():
                self._solver.merge_offline()

    def _may_pace(self) -> bool:
        """A rank that is alone holds no step, so that a joiner gets all that it has done."""
        return self._path.buffer.solvers > 1 and bool(self._solver and self._solver.may_pace)

    def _present_solver(self) -> AsyncSolver:
        if self._solver is None:
            self._job.check()
            raise ClosedError("This IBSync has lost its job. Make a new one to train on.")
        return self._solver

    def _check(self) -> None:
        self._job.check()
        if (size := len(self._job.view.members)) < (least := self._settings.min_ranks):
            raise ClusterError(f"The job is down to {size} of min_ranks={least}.")

    def _close(self) -> None:
        self._present_solver().finish()
        self._converge()
        self._conclude(self._observer.on_finish)

    def _converge(self) -> None:
        solver, target, job = self._present_solver(), self._target, self._job
        assert target
        self._loop.run(job.converge(target.export_rest() if solver.has_just_loaded else b""))
        solver.take_last()

    def _conclude(self, on_finish: Callable[[], None]) -> None:
        target, job = self._target, self._job
        assert target
        own = target.export_rest() if len(self.ranks) > 1 else b""

        def finish(chosen: bytes) -> bytes:
            if chosen != own:
                target.import_rest(chosen)
            on_finish()
            return chosen

        async def lead() -> bytes:
            return await asyncio.to_thread(finish, await job.fetch_loaded_state() or own)

        if (agreed := self._loop.run(job.conclude(lead))) != own:
            target.import_rest(agreed)

    def _stop_monitor(self) -> None:
        if monitor := self._monitor:
            last = monitor.stop()
            self._monitor = None
            self._earlier_totals.update(_count(last))

    def _release(self) -> None:
        self._last_steps = self.steps
        if self._context:
            self._context.close()
        self._solver = self._context = None
        self._path.release()

    def _find_zero_tensors(self) -> None:
        if target := self._target:
            frozen = self._frozen.tensors if self._frozen else ()
            self._starts_at_zero = [
                number not in frozen and self._path.is_zero(each.span)
                for number, each in enumerate(target.tensors)
            ]

    @contextmanager
    def _exclusive_load(self, spans: Sequence[Load.Span]) -> Iterator[None]:
        self._loop.run(self._job.begin_load(spans))
        yield
        self._loop.run(self._job.end_load())

    def _on_sample(self, last: Sample, now: Sample) -> None:
        if self._advice:
            self._advice.consider(last, now)
        self._tell_sample()

    def _sample(self) -> Sample:
        context = self._context
        assert context
        rates = context.rate, context.effective_solvers
        self._rates = dict(zip(RATE_MEASURES, rates, strict=True))
        staleness = context.staleness_sum, context.waited_s, context.max_staleness
        totals = SolverTotals(1, context.steps, *staleness, *rates)
        return self._path.sample(totals)


def _count(sample: Sample) -> dict[str, Any]:
    """The counters of a sample, which add up over jobs."""
    totals, rails = sample.totals, sample.rails
    chunks = max(1, sum(rail.chunks for rail in rails))
    return {
        "steps": totals.steps,
        "staleness_sum": totals.staleness_sum,
        "waited_s": totals.waited_s,
        "cycles": sum(rail.engine["chunks_exchanged"] for rail in rails) / chunks,
        **{name: sum(rail.engine[name] for rail in rails) for name in _COUNTERS},
    }


def _find_target(model: object, optimizer: object) -> Target:
    if isinstance(model, Target):
        return model
    if isinstance(model, np.ndarray):
        if optimizer is not None:
            raise InputError("An optimizer goes with torch's tensors. With an array, call step().")
        return ArrayTarget(model)
    if "torch" not in sys.modules and "cupy" not in sys.modules:
        raise unsupported_model(model)
    from ibsync.library.async_mode.torch_target import TorchTarget

    return TorchTarget(model, optimizer)
