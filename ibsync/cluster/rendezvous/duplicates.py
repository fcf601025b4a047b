"""Which of two running jobs of one command gives way to the other. This logic does no I/O.

They meet when the leader of one calls a lost address at which the other has a member. The younger
gives way. A job that a quorum has formed anew is as old as the one that it replaces, so a rank that
has been left behind in that one is never taken for an older job.
"""

from ibsync.cluster.control_pb2 import Presence

CONFIRM_S = 1.0  # A rank that wakes from a freeze learns within this time that its job has gone.


class DuplicateCheck:
    """What one member has heard of older jobs."""

    def __init__(self) -> None:
        self._steady_since: dict[tuple[int, int, int], float] = {}  # By view.

    def must_give_way(self, own: Presence, other: Presence, now: float) -> bool:
        """Take another rank's call or answer. Return whether this rank's job must now end."""
        is_duplicate = (
            own.command_digest
            and own.command_digest == other.command_digest
            and own.description_digest == other.description_digest
        )
        if not (is_duplicate and own.is_steady and other.is_steady):
            return False
        if other.founded_at >= own.founded_at:
            return False
        view = other.founded_at, other.generation, other.epoch
        return now >= self._steady_since.setdefault(view, now) + CONFIRM_S
