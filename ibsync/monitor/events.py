"""What happens in a job, in the form that the metrics file keeps. docs/watching.md lists it."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ibsync.monitor.sample import Sample

FORMAT_VERSION = 1

Event = dict[str, Any]

# The fields of a rank event that are worth a chart.
RANK_MEASURES = {
    "images_per_s": "Images that the rank's solvers train on in a second.",
    "staleness": "Steps that a solver is ahead of what has been merged.",
    "waiting": "The share of the solvers' time spent waiting for other ranks.",
    "merge_rate": "The share of a solver's change that is handed over.",
    "effective_solvers": "How many solvers at the full merge rate the job's are worth.",
    "sent_bytes_per_s": "Bytes sent in a second.",
    "received_bytes_per_s": "Bytes received in a second.",
    "packet_loss": "The share of the datagrams sent that were lost.",
}

RATE_MEASURES = ("merge_rate", "effective_solvers")  # A file may lack these.

_SLOW_PEER_FACTOR = 3


def timestamp() -> float:
    """Return the Unix time, to the millisecond."""
    return round(time.time(), 3)


def make_event(kind: str, **fields: object) -> Event:
    """Return an event of this kind, stamped with the time."""
    return {"event": kind, "time": timestamp(), **fields}


def describe_rank(rank: int, host: str, batch_size: int, last: Sample, now: Sample) -> Event:
    """Return the `rank` event for the time between two samples."""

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
        merge_rate=round(now.totals.merge_rate, 4),
        effective_solvers=round(now.totals.effective_solvers, 2),
        sent_bytes_per_s=round(gain("ucast_sent_bytes", "mcast_sent_bytes") / span_s),
        received_bytes_per_s=round(gain("ucast_received_bytes", "mcast_received_bytes") / span_s),
        packet_loss=round(min(1.0, gain("lost") / max(1, deliveries)), 5),
        slowest_peer=_slowest_peer(now.round_trip_s),
    )


def _slowest_peer(round_trip_s: Mapping[int, float]) -> int | None:
    """The rank whose answers take far longer than the others', if there is one."""
    if len(round_trip_s) < 2:
        return None
    rank = max(round_trip_s, key=round_trip_s.__getitem__)
    usual_s = statistics.median_low(round_trip_s.values())
    return rank if round_trip_s[rank] > _SLOW_PEER_FACTOR * usual_s else None


def named_outputs(event: Event) -> dict[str, float]:
    """Return a train or test event's outputs by name.

    The values of a blob that has several are `name[0]`, `name[1]`.
    """
    by_name = defaultdict(list)
    for output in event.get("outputs", []):
        by_name[str(output["name"])].append(output["value"])
    return {
        f"{name}[{index}]" if len(values) > 1 else name: value
        for name, values in by_name.items()
        for index, value in enumerate(values)
    }
