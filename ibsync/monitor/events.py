"""What happens in a job, in the form that the metrics file keeps. docs/watching.md lists it."""

import time
from typing import Any

from ibsync.monitor.sample import Sample

FORMAT_VERSION = 1

Event = dict[str, Any]


def make_event(kind: str, **fields: object) -> Event:
    return {"event": kind, "time": round(time.time(), 3), **fields}


def describe_rank(rank: int, host: str, batch_size: int, last: Sample, now: Sample) -> Event:
    """How one rank has fared between two samples."""

    def gain(*counters: str) -> int:
        pairs = zip(last.rails, now.rails, strict=True)
        return sum(new.engine[name] - old.engine[name] for old, new in pairs for name in counters)

    span_s = max(now.time_s - last.time_s, 1e-9)
    steps = now.totals.steps - last.totals.steps
    # A multicast can be missed by each of the other ranks.
    deliveries = gain("ucast_sent") + gain("mcast_sent") * len(now.silent_s)
    return make_event(
        "rank",
        rank=rank,
        host=host,
        solvers=now.totals.solvers,
        images_per_s=round(steps * batch_size / span_s, 2),
        staleness=round(now.staleness_since(last), 3),
        waiting=round(now.waiting_share_since(last), 3),
        sent_bytes_per_s=round(gain("ucast_sent_bytes", "mcast_sent_bytes") / span_s),
        received_bytes_per_s=round(gain("ucast_received_bytes", "mcast_received_bytes") / span_s),
        packet_loss=round(min(1.0, gain("lost") / max(1, deliveries)), 5),
    )
