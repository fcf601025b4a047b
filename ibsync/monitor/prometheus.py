"""The Prometheus endpoint. Only the leader has the job's series, so that none is scraped twice."""

import logging
from collections.abc import Iterator
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ibsync.errors import InputError
from ibsync.monitor.events import RANK_MEASURES, Event
from ibsync.monitor.state import JobState

log = logging.getLogger("ibsync")

_CHANGES = {
    "join": "Ranks that have joined the running job.",
    "leave": "Ranks that have left or died.",
    "snapshot": "Snapshots written.",
}


class Prometheus(Collector):
    """The sink that serves the job's state over HTTP."""

    def __init__(self, address: tuple[str, int], state: JobState, at_once: bool) -> None:
        """Without `at_once`, another rank of this machine has the port until this one leads."""
        self._address, self._state = address, state
        self._server: WSGIServer | None = None
        self._leading = self._warned = False
        if at_once:
            self._listen()

    def _listen(self) -> None:
        host, port = self._address
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"--prometheus cannot listen on port {port} of {host}: "
                f"{getattr(error, 'strerror', error)}. Choose another port or address."
            ) from None
        log.info("Prometheus metrics are on port %d of %s", port, host)

    def emit(self, event: Event) -> None:
        self._leading = True
        if self._server is None and event["event"] == "progress":
            try:
                self._listen()
            except InputError as error:
                if not self._warned:
                    log.warning("%s Training goes on", error)
                self._warned = True

    def collect(self) -> list[Metric]:
        leader = GaugeMetricFamily("ibsync_leader", "1 on the rank that leads.", int(self._leading))
        with self._state.lock:
            return [leader, *(_describe(self._state) if self._leading else [])]

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()


def _describe(state: JobState) -> Iterator[Metric]:
    gauges = {
        "iteration": ("Iterations done.", state.iteration),
        "max_iter": ("Iterations to do in all.", state.max_iter),
        "time_left_seconds": ("At the last minute's pace.", state.time_left_s),
        "loss": ("The training loss last displayed.", state.loss),
        "learning_rate": ("The rate last displayed.", state.rate),
        "ranks": ("Ranks that are training.", len(state.ranks)),
    }
    for name, (meaning, value) in gauges.items():
        if value is not None:
            yield GaugeMetricFamily(f"ibsync_{name}", meaning, value)
    for kind, meaning in _CHANGES.items():
        yield CounterMetricFamily(f"ibsync_{kind}s", meaning, state.changes[kind])

    tests = GaugeMetricFamily("ibsync_test_output", "At the last test.", labels=["net", "name"])
    for net, outputs in state.tests.items():
        for name, value in outputs.items():
            tests.add_metric([str(net), name], value)
    yield tests

    labels = {n: [str(n), rank.latest["host"]] for n, rank in state.ranks.items()}
    for field, meaning in RANK_MEASURES.items():
        name = f"ibsync_rank_{field.replace('_per_s', '_per_second')}"
        family = GaugeMetricFamily(name, meaning, labels=["rank", "host"])
        for number, rank in state.ranks.items():
            family.add_metric(labels[number], rank.latest[field])
        yield family
    marks = GaugeMetricFamily(
        "ibsync_rank_mark", "1 while a rank stands out.", labels=["rank", "host", "mark"]
    )
    for number, mark in state.marks.items():
        marks.add_metric([*labels[number], mark], 1)
    yield marks
