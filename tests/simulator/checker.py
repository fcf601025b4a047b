"""The design's invariants, checked as a run goes and at its end."""

import numpy as np

from simulator.rank import LANES


class Violation(AssertionError):
    pass


def require(holds, text):
    if not holds:
        raise Violation(text)


class Checker:
    def __init__(self, world):
        self._world = world
        self._added = np.zeros(LANES)  # By everyone, dead or alive.
        self._last_seen = {}
        self._views = {}  # By epoch.
        self._handed_over = []

    def note_step(self, rank):
        self._added[rank.rank % LANES] += 1

    def note_departure(self, rank, confirmed):
        if confirmed:
            self._handed_over.append(rank)

    def check_weights(self, rank, weights):
        gains = (weights - self._world.first_weights).reshape(-1, LANES)
        require((gains >= 0).all(), f"{rank} does not have rank 0's first weights")
        require((gains <= self._added).all(), f"{rank} holds a delta more than once")
        require(gains[:, rank.rank % LANES].min() >= rank.steps, f"{rank} has lost work of its own")
        require((gains >= self._last_seen.get(rank, 0)).all(), f"{rank} took an older position")
        self._last_seen[rank] = gains

    def check_view(self, rank, view):
        """Views form one line, on which a rank that has gone does not come back."""
        members = frozenset(member.incarnation for member in view.members)
        if view.epoch not in self._views:
            self._world.note(f"{rank} installs {view.epoch}: {[m.rank for m in view.members]}")
        require(self._views.setdefault(view.epoch, members) == members, "an epoch has two views")
        if len(self._views) > 1 and rank.rank == view.members[0].rank:
            seen, gone = set(), set()
            for _, each in sorted(self._views.items()):
                require(not each & gone, f"two sides went on, one as epoch {view.epoch}")
                gone |= seen - each
                seen |= each

    def check_end(self, survivors, only_departures):
        """With `only_departures`, nobody died, so what the leavers handed over is there too."""
        finals = []
        for rank in survivors:
            finals.append(np.empty_like(self._world.first_weights))
            rank.buffer.read(finals[-1])
            self.check_weights(rank, finals[-1])
        require(len({each.tobytes() for each in finals}) == 1, "the ranks end with different bits")
        owed = np.zeros(LANES)
        for rank in survivors + (self._handed_over if only_departures else []):
            owed[rank.rank % LANES] += rank.steps
        require((self._last_seen[survivors[0]] >= owed).all(), "a survivor's delta is missing")
