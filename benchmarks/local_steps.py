"""Rounds of local steps, as in DiLoCo, beside async mode, on a simulated link that is too slow.

Two ranks train the small transformer. Even at one bit a weight, a cycle takes about 30 steps. Async
mode runs the real protocol and merge rule with `wire="sparse"`. A round of local steps is charged
only for its bits and for half a round trip. Times are simulated, so a busy machine does no harm.
"""

import itertools
import sys
from collections import deque
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ibsync.engine import _native
from ibsync.sync.merge.host_merger import HostMerger
from ibsync.sync.merge.policy import LOOK_AHEAD_STEPS, MergeOptions, MergePolicy

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from workloads.catalog import WORKLOADS

from simulator.long_links import Link, Training
from simulator.network import MS, SECOND
from simulator.rank import Rank

RANKS, STEPS, STEP_NS, CHUNK_FLOATS = 2, 1024, 2 * MS, 336
LINK = Link(0.5, 20, burst_bytes=1500, queue_bytes=16_000)
WORKLOAD = replace(WORKLOADS["transformer"], steps=RANKS * STEPS)


class Learner:
    """One rank's net and optimizer, with its weights in one vector of whole chunks."""

    def __init__(self, rank: int) -> None:
        self.net, self.steps = WORKLOAD.make_net(0), 0
        values = parameters_to_vector(self.net.parameters()).detach()
        self.weights = torch.cat([values, torch.zeros(-len(values) % CHUNK_FLOATS)])
        vector_to_parameters(self.weights, self.net.parameters())
        self._optimizer = WORKLOAD.optimizer(self.net.parameters(), WORKLOAD.rate)
        self._batches = WORKLOAD.order(0)[rank::RANKS]

    def step(self) -> None:
        WORKLOAD.train(self.net, self._optimizer, self._batches[self.steps], RANKS * self.steps)
        self.steps += 1


class AsyncSolver:
    """Steps a learner in the simulator's time, and waits at the staleness bound."""

    def __init__(self, rank: Rank, learner: Learner, bound: int | None) -> None:
        self._rank, self._learner, self._bound = rank, learner, bound
        options = MergeOptions(ramp_steps=None, look_ahead=LOOK_AHEAD_STEPS)
        row = 0, len(learner.weights), learner.weights.data_ptr(), _native.Format.FLOAT32
        merger = HostMerger(rank.buffer, _native.Segments([row]), options)
        self._policy = MergePolicy(rank.buffer, merger, "adaptive", options)
        self._tickets: deque[int] = deque()
        rank.buffer.solvers = RANKS
        self._go_on()

    def _unsettled(self) -> int:
        while self._tickets and self._tickets[0] <= self._rank.buffer.settled:
            self._tickets.popleft()
        return len(self._tickets)

    def _go_on(self) -> None:
        clock = self._rank.world.clock
        if self._unsettled() > (self._bound or self._policy.staleness_bound(1)):
            clock.after(STEP_NS // 4, self._go_on)
        elif self._learner.steps < STEPS:
            self._policy.take()
            clock.after(STEP_NS, self._step)

    def _step(self) -> None:
        learner, policy = self._learner, self._policy
        learner.step()
        policy.staleness += (self._unsettled() - policy.staleness) / 8
        self._tickets.append(policy.merge(training=True, steps=learner.steps))
        self._rank.world.to_poll[self._rank] = None
        self._go_on()


def train_async(bound: int | None) -> tuple[float, float]:
    """The seconds that all steps take, and the test loss of rank 0's weights before any flush."""
    learners = [Learner(rank) for rank in range(RANKS)]
    first = learners[0].weights.numpy()
    training = Training(LINK, len(first), STEP_NS // MS, 0, RANKS, wire="sparse")
    for solver in training.solvers:
        solver.stopped = True
    training.ranks[0].buffer.assign(first, 0)
    (world := training.world).converge()
    began_ns = world.clock.now
    for rank, learner in zip(training.ranks, learners, strict=True):
        AsyncSolver(rank, learner, bound)
    assert world.run(600 * SECOND, lambda: all(each.steps == STEPS for each in learners))
    return (world.clock.now - began_ns) / SECOND, WORKLOAD.test(learners[0].net)[0]


def take_largest(held: Tensor) -> Tensor:
    """Remove the largest twentieth of each chunk, and return it."""
    chunks = held.view(-1, CHUNK_FLOATS)
    least = chunks.abs().topk(CHUNK_FLOATS // 20).values[:, -1:]
    taken = (chunks * (chunks.abs() >= least)).view_as(held)
    held -= taken
    return taken


def train_in_rounds(
    local_steps: int, bits: int, rate: float, momentum: float
) -> tuple[float, float]:
    """The same figures. Changes at 4 bits count as exact, and at 1 bit have error feedback."""
    learners = [Learner(rank) for rank in range(RANKS)]
    shared, held = learners[0].weights.clone(), torch.zeros(RANKS, len(learners[0].weights))
    outer = torch.optim.SGD([shared], rate, momentum, nesterov=momentum > 0)
    for _ in range(rounds := STEPS // local_steps):
        for learner, _ in itertools.product(learners, range(local_steps)):
            learner.step()
        changes = torch.stack([shared - each.weights for each in learners])
        sent = take_largest(held.add_(changes)) if bits == 1 else changes
        shared.grad = sent.mean(0)
        outer.step()
        for learner in learners:
            learner.weights.copy_(shared)
    exchange_ns = len(shared) * bits / 8 * LINK.ns_per_byte + LINK.round_trip_ms * MS / 2
    return (STEPS * STEP_NS + rounds * exchange_ns) / SECOND, WORKLOAD.test(learners[0].net)[0]


def main() -> None:
    torch.set_num_threads(1)
    for bound in (None, 128):
        time_s, loss = train_async(bound)
        print(f"Async, max_staleness={bound}: {time_s:.1f} s, loss {loss:.3f}", flush=True)
    rounds = (8, 1), (32, 1), (32, 4), (128, 4)
    for (steps, bits), outer in itertools.product(rounds, ((1.0, 0.0), (0.7, 0.9), (1.0, 0.5))):
        time_s, loss = train_in_rounds(steps, bits, *outer)
        print(
            f"{steps} steps, {bits} bits, outer {outer}: {time_s:.1f} s, loss {loss:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
