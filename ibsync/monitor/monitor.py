"""The monitor thread, which logs a rank's traffic every two seconds."""

import logging
import threading
from collections.abc import Callable, Iterator

from ibsync.errors import IBSyncError
from ibsync.monitor.glog import Lines
from ibsync.monitor.sample import LOW_RATE, RailSample, Sample

log = logging.getLogger("ibsync")

INTERVAL_S = 2.0
_ADVICE_INTERVAL_S = 60.0
WAITING_SHARE = 0.25  # Solvers that wait for more of their time than this are held up.
_NOTABLE_SILENCE_S = 2.0


class Monitor:
    """Samples a rank's counters on a thread, and logs its traffic and advice."""

    def __init__(
        self,
        take_sample: Callable[[], Sample],
        on_sample: Callable[[Sample, Sample], None] | None = None,
    ) -> None:
        """`on_sample` is given the last sample and the new one, on the monitor's thread."""
        self._take_sample = take_sample
        self._on_sample = on_sample
        self._first = self._last = take_sample()
        self._advised_at = float("-inf")
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ibsync-monitor", daemon=True)
        self._thread.start()

    def stop(self) -> Sample:
        """Log once more, so that even a short run shows its traffic, and return that sample."""
        self._stopping.set()
        self._thread.join()
        return self._last

    def _run(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(INTERVAL_S)
            try:
                sample = self._take_sample()
            except IBSyncError:
                return  # A failed channel is reported by the job.
            lines = Lines(describe(self._first, self._last, sample))
            log.info(lines, extra={"routine": not stopping})
            self._advise(sample)
            if self._on_sample and not stopping:
                self._on_sample(self._last, sample)
            self._last = sample

    def _advise(self, sample: Sample) -> None:
        silent = {rank: s for rank, s in sample.silent_s.items() if s > _NOTABLE_SILENCE_S}
        if silent:
            ranks = ", ".join(f"rank {rank} ({s:.0f} s)" for rank, s in sorted(silent.items())[:8])
            log.warning("No answer from %s", ranks)
        elif (
            (share := sample.waiting_share_since(self._last)) > WAITING_SHARE
            and (sample.totals.max_staleness != 0 or sample.totals.merge_rate >= LOW_RATE)
            and sample.time_s > self._advised_at + _ADVICE_INTERVAL_S
            and sample.time_s > self._last.time_s + INTERVAL_S / 2
        ):
            self._advised_at = sample.time_s
            log.warning(
                "Solvers spent %.0f%% of their time waiting for their changes to be merged. The "
                "link, or the cores that the engines get, are too slow for this model. Use a "
                "faster link or larger batches, or raise --max-staleness at some cost in accuracy.",
                100 * share,
            )


def describe(first: Sample, last: Sample, now: Sample) -> Iterator[str]:
    """The lines for one interval: totals since the start, and rates since `last`."""
    span_s = max(now.time_s - last.time_s, 1e-9)
    for index, rail in enumerate(now.rails):
        yield f"RDMA {index}: {_describe_traffic(last.rails[index], rail, span_s)}"
        counts = rail.engine
        line = (
            f"Rail {index}: dropped {counts['lost']}, resent {counts['resent']}, "
            f"repeats {counts['repeats']}, foreign {counts['rejected']}"
        )
        before = first.rails[index].device
        device = [f"{name} {value - before.get(name, 0)}" for name, value in rail.device.items()]
        yield f"{line}; {rail.adapter} {', '.join(device)}" if device else line
    if any(rail.engine["ucast_sent"] for rail in now.rails):
        staleness, waiting = now.staleness_since(last), now.waiting_share_since(last)
        line = f"Staleness: {staleness:.2f} steps, waiting {waiting:.0%}"
        bound = now.totals.max_staleness
        yield line if bound is None else f"{line} at the bound of {bound}"
    totals = now.totals
    if totals.effective_solvers > totals.merge_rate:  # Several solvers merge.
        yield f"Merge rate: {totals.merge_rate:.0%}, worth {totals.effective_solvers:.1f} solvers"
    yield f"Training time: {now.time_s - first.time_s:.1f}"


def _describe_traffic(last: RailSample, now: RailSample, span_s: float) -> str:
    def flow(counter: str) -> str:
        moved = now.engine[f"{counter}_bytes"] - last.engine[f"{counter}_bytes"]
        return f"{now.engine[counter]} ({moved / span_s / 1e6:.1f} MB/s)"

    channels = [
        f"{kind} {now.adapter} sent {flow(f'{kind}_sent')}, recv {flow(f'{kind}_received')}"
        for kind in ("ucast", "mcast")
    ]
    rate = (now.cycles - last.cycles) / span_s
    return f"{', '.join(channels)}, cycles {int(now.cycles)} ({rate:.1f}/s)"
