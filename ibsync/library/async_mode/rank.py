"""Implements `IBSync` in async mode."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.errors import InputError
from ibsync.library.async_mode.solver import AsyncSolver
from ibsync.library.async_mode.targets import ArrayTarget, Target
from ibsync.library.async_mode.termination import Termination
from ibsync.library.model.array import unsupported_model
from ibsync.library.rank import Rank
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.sample import Sample, SolverTotals
from ibsync.sync.engines.path import EnginePath
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge.advice import StalenessAdvice
from ibsync.sync.merge.context import Context
from ibsync.sync.merge.policy import MergeOptions

log = logging.getLogger("ibsync")

_MAX_REPORTED_BYTES = 8 << 20  # Half of what a control message may have.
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
    """A rank that merges its weights at each step. It calls `on_sample` on the monitor's thread."""

    pads_shares = False

    def __init__(
        self,
        model: object,
        optimizer: object,
        launch: LaunchConfig,
        settings: Settings,
        ramp_steps: int,
        look_ahead: int,
        on_sample: Callable[[], None],
    ) -> None:
        self._target: Target | None = _find_target(model, optimizer)
        self._path = EnginePath(launch, settings, self._find_zero_tensors)
        self._starts_at_zero: list[bool] = []  # For each tensor.
        super().__init__(launch, settings, self._path)
        self._launch, self._settings, self._tell_sample = launch, settings, on_sample
        self._options = MergeOptions(
            joinable=not launch.alone,
            ramp_steps=ramp_steps,
            job_steps=lambda: self.steps,
            look_ahead=look_ahead,
            projected_share=lambda: self._solver.projected_share if self._solver else 0.0,
        )
        self._context: Context | None = None
        self._solver: AsyncSolver | None = None
        self._monitor: Monitor | None = None
        self._last_sample: Sample | None = None
        self._advice = StalenessAdvice() if settings.merge == "adaptive" and ramp_steps else None
        self._termination: Termination | None = None

    @property
    def own_steps(self) -> int:
        if context := self._context:
            return context.steps
        return self._last_sample.totals.steps if self._last_sample else 0

    @property
    def steps(self) -> int:
        return self._job.resumed_steps + self._job.steps

    def start(self) -> None:
        job, target, launch, settings = self._job, self._target, self._launch, self._settings
        assert target
        self._path.set_weights(target.floats, target.first_weights)
        self._join(target.description)
        self._context = context = target.open(self._path.buffer, settings, job.check, self._options)
        job.loads.watch(context.fence)
        self._monitor = Monitor(self._sample, self._on_sample)
        self._solver = AsyncSolver(
            target,
            context,
            job.check,
            None if launch.alone else self._exclusive_load,
            starts_at_zero=self._starts_at_zero,
            joined_late=job.joined_late,
            exact=settings.merge == "sum",
        )
        target.hook(self._solver)
        self._termination = None if launch.alone else Termination()
        if settings.merge == "adaptive" and not launch.alone:
            log.info(
                "While N ranks train, N > 1, the adaptive merge ramps their changes from 1/N "
                "up to step %d, with look_ahead=%d",
                *(self._options.ramp_steps, self._options.look_ahead),
            )

    def step(self) -> None:
        assert self._solver
        self._solver.step()

    def flush(self) -> None:
        assert self._solver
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
        solver, target = self._solver, self._target
        assert solver and target
        solver.finish()
        loaded = target.export_rest() if solver.has_just_loaded else b""
        if len(loaded) > _MAX_REPORTED_BYTES:
            log.warning("The buffers that this rank resized and loaded are too large to send")
            loaded = b""
        self._loop.run(self._job.converge(loaded))
        solver.take_last()
        own = target.export_rest() if len(self.ranks) > 1 else b""

        async def choose_rest() -> bytes:
            return self._job.loaded_state or own

        if (agreed := self._loop.run(self._job.conclude(choose_rest))) != own:
            target.import_rest(agreed)

    def leave(self, reason: str) -> None:
        if self._target:
            self._target.close()
        if self._monitor:
            self._last_sample = self._monitor.stop()
        try:
            if self._termination:
                self._termination.close()
                if self._termination.came:
                    reason = "it left on SIGTERM."
                    if not self._loop.run(self._job.hand_over()):
                        log.warning("No other rank has confirmed this rank's work. Save its model")
        finally:
            super().leave(reason)
            if self._context:
                self._context.close()
            # Those who keep the `IBSync` for its counters are not to keep the memory too.
            self._target = self._solver = self._context = None
            self._path.release()

    def _find_zero_tensors(self) -> None:
        if target := self._target:
            self._starts_at_zero = [self._path.is_zero(each.span) for each in target.tensors]

    @contextmanager
    def _exclusive_load(self, spans: Sequence[Load.Span]) -> Iterator[None]:
        self._loop.run(self._job.begin_load(spans))
        yield
        self._loop.run(self._job.end_load())

    def _on_sample(self, last: Sample, now: Sample) -> None:
        if self._advice:
            self._advice.consider(len(self.ranks), last, now)
        self._tell_sample()

    def _sample(self) -> Sample:
        context = self._context
        assert context
        totals = SolverTotals(
            1, context.steps, context.staleness_sum, context.waited_s, context.max_staleness
        )
        return self._path.sample(totals)


def _find_target(model: object, optimizer: object) -> Target:
    if isinstance(model, np.ndarray):
        if optimizer is not None:
            raise InputError("An optimizer goes with torch's tensors. With an array, call step().")
        return ArrayTarget(model)
    if "torch" not in sys.modules and "cupy" not in sys.modules:
        raise unsupported_model(model)
    from ibsync.library.async_mode.torch_target import TorchTarget

    return TorchTarget(model, optimizer)
