"""The data path of sync mode: brings solvers' check-ins to the leader, and its formations back."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import View
from ibsync.cluster.membership.protocol import STALL_TIMEOUTS
from ibsync.cluster.rendezvous.server import JoinTerms
from ibsync.collectives.transport.connector import Place
from ibsync.config.settings import Settings
from ibsync.sync.allreduce.formation import CheckIn, Formation, decide
from ibsync.sync.job.data_path import DataPath, Send

log = logging.getLogger("ibsync")

_BEATS_PER_TIMEOUT = 10
_WARNING_INTERVAL_S = 60.0
_WAITS = {
    "member": "every other rank to reach its next step, or to be given up",
    "joiner": "the other ranks to begin a step",
    "retired": "the other ranks to take their last step",
}


class AllReducePath(DataPath):
    """Serves the `ElasticGroup`s of one rank's solvers, and on the leader decides for all.

    `interrupt` must reach every solver's group. `on_joiners` is told whether any solver waits to
    be admitted. The leader needs no past, as every rank reports again in each view.

    A rank that trains in its own process may hold the GIL for long, so that the cluster's
    `heartbeats` would stop. It goes without them, and gives `find_silent_rank` of its group, whose
    own heartbeats are native.
    """

    def __init__(
        self,
        solvers: int,
        settings: Settings,
        interrupt: Callable[[], None],
        on_joiners: Callable[[bool], None],
        *,
        heartbeats: bool,
        find_silent_rank: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.place = Place("")
        self._solvers, self._settings = set(range(solvers)), settings
        self._interrupt, self._on_joiners = interrupt, on_joiners
        self._heartbeats, self._find_silent_rank = heartbeats, find_silent_rank
        self._ranks: list[int] = []
        self._departure = ""
        self._check_ins: dict[int, CheckIn] = {}  # Of this rank's solvers, until they are answered.
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._formation = Formation()  # The last one.
        self._heard_at: dict[int, float] = {}  # Of the leader, or on it, of all the others.
        self._beat_at = 0.0
        # On the leader. A rank is missing while its solvers are in a group.
        self._reports: dict[int, dict[int, CheckIn]] = {}
        self._told_of_joiners = False

    @property
    def join_terms(self) -> JoinTerms:
        return JoinTerms(b"", lambda endpoint, host: None)

    async def open(self, cluster: Cluster) -> str:
        return ""

    def start(self, cluster: Cluster, send: Send) -> None:
        self.place = Place(cluster.host, None if cluster.is_alone else cluster.gateway)
        self._rank, self._send = cluster.rank, send
        self._is_awaited = cluster.path_config is None  # No group forms without the first ranks.

    async def regroup(self, solver: int, check_in: bytes) -> bytes:
        """Return the formation that takes a solver in, or refuses it."""
        self._check_ins[solver] = own = CheckIn(**json.loads(check_in))
        self._answers[solver] = answer = asyncio.Future[bytes]()
        self._report()
        if own.role == "finished":
            return b""
        while not (await asyncio.wait([answer], timeout=_WARNING_INTERVAL_S))[0]:
            log.warning("Still waiting for %s", _WAITS[own.role])
        return answer.result()

    def remove_solver(self, solver: int) -> None:
        """Go on without one of this rank's solvers."""
        self._solvers.discard(solver)
        self._check_ins.pop(solver, None)
        if self._ranks:
            self._report()

    def on_view(self, view: View) -> None:
        before, self._ranks = self._ranks, [member.rank for member in view.members]
        for rank in sorted(set(before) - set(self._ranks)):
            reason = view.departures.get(rank, "it could not be reached.")
            self._departure = f"Rank {rank} is gone: {reason} "
            self._interrupt()
        watched = self._ranks[1:] if self._ranks[0] == self._rank else self._ranks[:1]
        self._heard_at = {rank: self._heard_at.get(rank, time.monotonic()) for rank in watched}
        self._reports, self._told_of_joiners = {}, False
        self._on_joiners(False)
        self._report()

    def on_payload(self, sender: int, payload: bytes) -> None:
        if sender in self._heard_at:
            self._heard_at[sender] = time.monotonic()
        message = json.loads(payload)
        if "check_ins" in message:
            self._take_report(sender, {key: CheckIn(**each) for key, each in message["check_ins"]})
        elif "joiners" in message:
            self._on_joiners(message["joiners"])
        elif "formation" in message:
            self._take_formation(Formation(**message["formation"]))

    def silent_s(self) -> Mapping[int, float] | None:
        if self._heartbeats:
            return None
        now = time.monotonic()
        if now > self._beat_at + self._settings.peer_timeout / _BEATS_PER_TIMEOUT:
            self._beat_at = now
            for rank in self._heard_at:
                self._tell(rank, {})
        silent = self._find_silent_rank()
        roles = {
            each.role
            for report in (self._check_ins, *self._reports.values())
            for each in report.values()
        }
        # Nobody watches a group that has failed or finished, or one of a single rank.
        is_stuck = roles & {"member", "finished"} or (roles and len(self._formation.members) == 1)

        def share(rank: int) -> float:
            """One that waits for the others is not running code that holds the GIL."""
            if rank == silent or rank in self._reports:
                return 1.0
            return 1 / STALL_TIMEOUTS if is_stuck else 0.0

        return {rank: (now - at) * share(rank) for rank, at in self._heard_at.items()}

    def _report(self) -> None:
        """Send the check-ins once all solvers have made one. Until then, say if none need wait."""
        if self._solvers <= self._check_ins.keys():
            check_ins = [[solver, vars(each)] for solver, each in self._check_ins.items()]
            self._tell(self._ranks[0], {"check_ins": check_ins})
        elif not self._is_awaited:
            self._tell(self._ranks[0], {"check_ins": []})

    def _take_report(self, rank: int, report: dict[int, CheckIn]) -> None:
        if any(each.address in self._formation.addresses for each in report.values()):
            return  # It has crossed its answer.
        self._reports[rank] = report
        check_ins = {
            (rank, solver): each
            for rank, report in self._reports.items()
            for solver, each in report.items()
        }
        formation = None
        if self._reports.keys() >= set(self._ranks) and any(
            each.role != "finished" for each in check_ins.values()
        ):
            formation = decide(check_ins, self._settings.min_ranks, self._departure)
            for rank, solver in formation.refused:
                del self._reports[rank][solver]
            for rank, _ in formation.members:
                self._reports.pop(rank, None)
        roles = {each.role for report in self._reports.values() for each in report.values()}
        if ("joiner" in roles) != self._told_of_joiners:
            self._told_of_joiners = "joiner" in roles
            self._tell_all({"joiners": self._told_of_joiners})
        if formation:
            self._tell_all({"formation": vars(formation)})

    def _take_formation(self, formation: Formation) -> None:
        last, self._formation = self._formation, formation
        if last.members and formation.members != last.members and not formation.error:
            batch = f", and a batch size of {formation.batch_size}" if formation.batch_size else ""
            log.info("Sync mode goes on with a world size of %d%s", len(formation.members), batch)
        for solver in list(self._check_ins):
            if [self._rank, solver] in formation.members:
                self._is_awaited, answer = True, replace(formation, refusal="")
            elif [self._rank, solver] in formation.refused:
                self._is_awaited, answer = False, Formation(refusal=formation.refusal)
            else:
                continue
            del self._check_ins[solver]
            self._answers.pop(solver).set_result(json.dumps(vars(answer)).encode())

    def _tell_all(self, message: dict[str, Any]) -> None:
        for rank in reversed(self._ranks):
            self._tell(rank, message)

    def _tell(self, rank: int, message: dict[str, Any]) -> None:
        payload = json.dumps(message).encode()
        if rank == self._rank:  # At once, so that no new view comes between.
            self.on_payload(rank, payload)
        else:
            self._send(rank, payload)
