"""The adaptive rule's rate, on solvers that take turns at one buffer. Each run is repeatable."""

import numpy as np
import pytest

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.sync.merge.context import HostContext
from ibsync.sync.merge.policy import MergeOptions
from ibsync.sync.merge.rate import MergeSample, RateController

FLOATS = 4096
MEASURED = MergeOptions(ramp_steps=None, look_ahead=2)


class Job:
    """SGD with momentum on a noisy quadratic. One solver's gain is `stiffness` at most."""

    def __init__(self, solvers, stiffness, options=MEASURED, size=1.0, frozen=0, **settings):
        self.random = np.random.default_rng(0)
        self.curvature = (stiffness * self.random.uniform(0, 1, FLOATS)).astype(np.float32)
        self.best = (size * self.random.standard_normal(FLOATS)).astype(np.float32)
        self.buffer = _native.Buffer(FLOATS + frozen, 1024, 1)
        first = self.best + self.random.standard_normal(FLOATS)
        self.buffer.load(np.concatenate([first, np.full(frozen, 100)], dtype=np.float32))
        self.buffer.alone, self.buffer.solvers = True, solvers
        self.weights = np.zeros((solvers, FLOATS + frozen), np.float32)
        self.velocities = np.zeros((solvers, FLOATS), np.float32)
        self.contexts = [
            HostContext(self.buffer, each, Settings(**settings), lambda: None, options)
            for each in self.weights
        ]

    def train(self, rounds):
        """Return the distance left to the best weights, of about 1 at the start."""
        for _ in range(rounds):
            for weights, velocity, context in zip(
                self.weights[:, :FLOATS], self.velocities, self.contexts, strict=True
            ):
                noise = 0.1 * self.random.standard_normal(FLOATS, np.float32)
                velocity *= 0.9
                velocity -= self.curvature * (weights - self.best + noise)
                weights += velocity
                context.step()
        error = self.weights[0, :FLOATS] - self.best
        return float(np.sqrt(np.average(error.astype(float) ** 2, weights=self.curvature)))

    @property
    def rates(self):
        return np.array([each.rate for each in self.contexts])


@pytest.mark.parametrize("solvers", [2, 8, 64])
def test_a_cautious_rate_is_handed_over_in_full(solvers):
    job, alone = Job(solvers, 1e-5), Job(1, 1e-5)
    left = job.train(60)
    assert job.rates.min() == 1 and job.contexts[0].effective_solvers == solvers
    assert 1 - left > 0.85 * (1 - alone.train(60 * solvers)) * 50 / 60  # Momentum takes 10 steps.


@pytest.mark.parametrize("solvers", [3, 8, 64])
@pytest.mark.parametrize("size", [0, 1, 1000])
def test_a_bold_rate_converges_whatever_the_size_of_the_weights(solvers, size):
    """Large weights show no drift, so the gain alone must tell."""
    job = Job(solvers, 0.5, size=size)
    assert job.train(120) < 0.2


@pytest.mark.parametrize("solvers", [2, 3, 4])
@pytest.mark.parametrize("size", [100, 1000])
def test_a_few_solvers_do_not_keep_a_stiff_model_oscillating(solvers, size):
    """One solver alone stays about 0.14 away."""
    job = Job(solvers, 0.5, size=size)
    job.train(100)
    assert max(job.train(20) for _ in range(15)) < 0.25


def test_without_the_measurements_that_rate_does_not_converge():
    assert Job(64, 0.5, MergeOptions(look_ahead=2)).train(120) > 0.4


def test_the_rate_comes_back_when_the_learning_rate_falls():
    job = Job(16, 0.5)
    job.train(50)
    assert job.rates.mean() < 0.25
    job.curvature /= 1000
    job.train(80)
    assert job.rates.min() == 1


def test_a_drift_that_is_borne_later_lowers_the_rate_at_the_start():
    """LeNet diverges on eight ranks that take the full rate in their first steps."""
    controller, rates = RateController(1 / 8), []
    base = np.ones(FLOATS, np.float32)
    for _ in range(100):
        change, others = np.full((2, FLOATS), [[0.003], [0.02 * controller.rate]], np.float32)
        sample = MergeSample(base, change, others, controller.rate * change)
        controller.update(sample, controller.rate, solvers=8, age=1)
        base = base + sample.delta + others
        rates.append(controller.rate)
    assert max(rates[:10]) < 0.5 and min(rates[70:]) == 1


def test_frozen_weights_do_not_hide_the_drift():
    plain, mostly_frozen = Job(16, 0.01, size=0.1), Job(16, 0.01, size=0.1, frozen=15 * FLOATS)
    for job in plain, mostly_frozen:
        job.train(15)
    assert plain.rates.mean() < 0.5
    assert mostly_frozen.rates.mean() == pytest.approx(plain.rates.mean(), 0.3)


def test_changes_that_the_sample_misses_are_averaged():
    job = Job(8, 0.5, frozen=FLOATS)
    job.curvature[:: _native.record_stride(2 * FLOATS)] = 0
    job.train(20)
    assert job.rates.tolist() == [1 / 8] * 8


def test_a_solver_whose_peers_are_idle_reaches_the_full_rate():
    job = Job(16, 0.5)
    job.train(30)
    assert job.rates[0] < 0.25
    job.weights, job.velocities, job.contexts = (
        job.weights[:1],
        job.velocities[:1],
        job.contexts[:1],
    )
    job.train(60)
    assert job.rates[0] == 1


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_the_gain_is_the_curvature_in_the_optimizers_units(momentum):
    random, controller = np.random.default_rng(0), RateController(1)
    base, change = np.zeros((2, FLOATS), np.float32)
    for _ in range(100):
        change = momentum * change - 0.02 * base + random.standard_normal(FLOATS, np.float32)
        others = random.standard_normal(FLOATS, np.float32) - base / 2
        controller.update(MergeSample(base, change, others, 0 * base), rate=0.5, solvers=10, age=2)
        base = base + others
    assert controller.gain == pytest.approx(0.02 * 0.5 * 10 * 2, abs=0.12)


@pytest.mark.parametrize("value", [0, 1e-30, 3e38])
def test_extreme_values_leave_a_usable_rate(value):
    controller = RateController(0.25)
    for sign in [1, -1] * 5:
        sample = MergeSample(*np.full((4, 100), sign * value, np.float32))
        controller.update(sample, controller.rate, 4, 1)
        assert 0 < controller.rate <= 1 and 0 <= controller.overlap <= 1


@pytest.mark.parametrize(("stiffness", "bound"), [(1e-6, 4), (0.5, 0)])
def test_the_default_bound_is_what_the_model_bears(stiffness, bound):
    job = Job(16, stiffness)
    job.train(30)
    assert job.contexts[0].max_staleness == bound


def test_no_step_runs_ahead_while_the_warm_up_holds_the_rate_down():
    job, held_down = Job(4, 0.001), []
    job.train(1)
    for _ in range(30):
        bounds = np.array([each.max_staleness for each in job.contexts])
        job.train(1)
        held_down.extend(bounds[job.rates < 0.5])
    assert len(held_down) > 20 and max(held_down) == 0


@pytest.mark.parametrize(
    ("settings", "bound"), [({}, 30), ({"max_staleness": 2}, 2), ({"merge": "sum"}, 4)]
)
def test_the_default_bound_stretches_over_a_long_round_trip(settings, bound):
    job = Job(2, 1e-6, **settings)
    job.train(30)
    job.buffer.step_ns, job.buffer.round_trip_ns = 10**7, 10**8
    assert job.contexts[0].max_staleness == bound


def test_the_sample_of_a_large_model_takes_little_memory():
    floats = 25_000_000
    assert _native.Merger(_native.Buffer(floats, 1024, 1), []).record.size < floats / 100
