"""Runs the tests in the lead solver's process."""

import logging
import time
from collections.abc import Sequence

from ibsync.caffe.net.evaluate import Output
from ibsync.caffe.solver.solver import Solver
from ibsync.errors import InputError
from ibsync.monitor.events import make_event
from ibsync.train.protocol.heartbeat import SLOWDOWN
from ibsync.train.worker.inbox import Inbox

log = logging.getLogger("ibsync")


class _TestInterrupted(Exception):
    pass


class TestRunner:
    """Runs a solver's test nets, and sends their scores. The first batch may take `untimed_s`."""

    def __init__(self, solver: Solver, inbox: Inbox, untimed_s: float) -> None:
        self._solver, self._inbox, self._untimed_s = solver, inbox, untimed_s
        self._batch_s = 0.0  # The longest of the last whole test.

    def run(self, iteration: int) -> None:
        """Test the present weights, unless the job stops first."""
        with self._inbox.heartbeat.allowing(SLOWDOWN * self._batch_s or self._untimed_s):
            self._run(iteration)

    def _run(self, iteration: int) -> None:
        polled_at, longest_s = time.monotonic(), 0.0

        def poll_rank() -> None:
            nonlocal polled_at, longest_s
            longest_s, polled_at = max(longest_s, time.monotonic() - polled_at), time.monotonic()
            self._inbox.collect()
            if self._inbox.stopping:
                raise _TestInterrupted

        try:
            self._solver.prepare_tests()
        except InputError as error:  # Only rank 0 has had to prove that it can test.
            log.error("This rank cannot test: %s", error)
            return
        try:
            poll_rank()
            log.info("Running the tests of iteration %d", iteration)
            results = self._solver.test(poll_rank)
        except _TestInterrupted:
            log.info("Test interrupted.")
            return
        self._batch_s = max(longest_s, time.monotonic() - polled_at)
        for net, result in enumerate(results):
            loss = {"loss": result.loss} if self._solver.config.param.test_compute_loss else {}
            outputs = encode_outputs(result.outputs)
            self._inbox.send_event(
                make_event("test", iteration=iteration, net=net, outputs=outputs, **loss)
            )


def encode_outputs(outputs: Sequence[Output]) -> list[dict[str, object]]:
    """Return a net's outputs as an event holds them."""
    return [output._asdict() for output in outputs]
