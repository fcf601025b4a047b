"""Logs losses and tests in Caffe's words, which its parsers match."""

import logging
import time
from collections.abc import Iterator

from ibsync.monitor.events import Event
from ibsync.monitor.glog import Lines

log = logging.getLogger("ibsync")


class CaffeLog:
    """Writes train and test events to the log."""

    def __init__(self, display: int) -> None:
        self._display = display
        self._last: tuple[int, float] | None = None  # The highest iteration shown, and when.
        self._pace = "0 iter/s, 0s"

    def emit(self, event: Event) -> None:
        """Log an event as one record, so that no other line comes between its lines."""
        if event["event"] == "start":
            self._last = event["iteration"], time.monotonic()
        elif event["event"] == "train":
            log.info(Lines(self._train_lines(event)))
        elif event["event"] == "test":
            log.info(Lines(_test_lines(event)))

    def _train_lines(self, event: Event) -> Iterator[str]:
        iteration, now = event["iteration"], time.monotonic()
        if "rate" not in event:  # The closing pass.
            yield f"Iteration {iteration}, loss = {event['loss']:g}"
            return
        last_iteration, last_time = self._last or (iteration, now)
        if iteration >= last_iteration:  # Several solvers' iterations end in any order.
            span_s = max(now - last_time, 1e-9)
            self._pace = f"{(iteration - last_iteration) / span_s:g} iter/s, {span_s:g}s"
            self._last = iteration, now
        pace = f"{self._pace}/{self._display} iters"
        yield f"Iteration {iteration} ({pace}), loss = {event['loss']:g}"
        yield from _output_lines("Train", event)
        yield f"Iteration {iteration}, lr = {event['rate']:g}"


def _test_lines(event: Event) -> Iterator[str]:
    yield f"Iteration {event['iteration']}, Testing net (#{event['net']})"
    if "loss" in event:
        yield f"Test loss: {event['loss']:g}"
    yield from _output_lines("Test", event)


def _output_lines(phase: str, event: Event) -> Iterator[str]:
    for index, output in enumerate(event["outputs"]):
        value, weight = output["value"], output["loss_weight"]
        share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
        yield f"    {phase} net output #{index}: {output['name']} = {value:g}{share}"
