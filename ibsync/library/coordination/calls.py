"""Matches the ranks' calls of `mean`, `broadcast` and `barrier`. It does no I/O.

Calls match by their operation and key. One waits for every rank that trains, but neither waits for
nor pairs with one that has gone past its position. If all such ranks wait, and in different calls,
one of those ends without the rest, so no call hangs.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from ibsync.library.library_pb2 import Call, CallResult, RankStatus

_Calls = dict[int, Call]  # By rank.


def match_calls(
    calls: Mapping[int, Call], statuses: Mapping[int, RankStatus], training: Collection[int]
) -> list[CallResult]:
    """Return the results of the calls that can end now."""
    # After a stop in async mode, ranks leave their loops in different passes.
    is_stopped = any(each.stop for each in statuses.values())
    is_over = is_stopped and not any(call.group for call in calls.values())

    def is_past(rank: int, position: int) -> bool:
        return not is_over and statuses[rank].position > position

    alike: dict[tuple[int, str], _Calls] = defaultdict(dict)
    for rank, call in sorted(calls.items()):
        alike[call.operation, call.key][rank] = call
    results, blocked = [], []
    for named in alike.values():
        position = min(call.position for call in named.values())
        group = {
            r: c for r, c in named.items() if c.position == position or not is_past(r, position)
        }
        partners = {rank for call in group.values() for rank in call.group if rank in statuses}
        absent = {r for r in {*training, *partners} - group.keys() if not statuses[r].closed}
        awaited = {rank for rank in absent if not is_past(rank, position)}
        if not awaited:
            results.append(combine(group, is_whole=not absent))
        elif awaited <= calls.keys():
            blocked.append(group)
    if not results and blocked and len(blocked) == len(alike):
        first = min(blocked, key=lambda group: _precedence(group, is_over))
        results.append(combine(first, is_whole=False))
    return results


def _precedence(group: _Calls, is_over: bool) -> tuple[object, ...]:
    """Lowest for the ranks that are likeliest to come to the others' call next."""
    rank, call = next(iter(group.items()))
    place = -call.position if is_over else call.position  # Who has left the loop counts no more.
    return call.operation != Call.STOP, call.is_last, not call.in_pass, place, len(group), rank


def combine(group: _Calls, *, is_whole: bool, caller: str = "rank") -> CallResult:
    """The result of calls that match, which are given by the number of each `caller`."""
    result = CallResult(tickets={r: call.ticket for r, call in group.items()}, is_whole=is_whole)
    first_rank, first = next(iter(group.items()))
    if first.operation != Call.MEAN:
        result.value = next((call.value for call in group.values() if call.value), b"")
    elif odd := [rank for rank, call in group.items() if call.form != first.form]:
        result.error = (
            f"mean() was given {first.form} on {caller} {first_rank}, but {group[odd[0]].form} on "
            f"{caller} {odd[0]}. Give all ranks values of one form, and unrelated calls different "
            "keys."
        )
    else:
        counted = [call for call in group.values() if call.weight] or list(group.values())
        rows = np.stack([np.frombuffer(call.value, "<f8") for call in counted])
        with np.errstate(all="ignore"):
            mean = np.average(rows, 0, [call.weight or 1 for call in counted])
        result.value = np.where((rows == rows[0]).all(0), rows[0], mean).astype("<f8").tobytes()
    return result
