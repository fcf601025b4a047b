"""A rank's own part in the rendezvous: its port, its vote and its memory, from job to job."""

import asyncio
import dataclasses
import hashlib
import logging
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ibsync.cluster.control_pb2 import Address, Envelope, JoinRequest, Suspension, View
from ibsync.cluster.event_loop import within
from ibsync.cluster.rendezvous.formation import (
    HostPort,
    Search,
    addresses_of,
    digest_of,
    has_vote,
    must_remember,
    next_vote,
)
from ibsync.cluster.rendezvous.memory import Memory
from ibsync.cluster.rendezvous.port import choose_host, choose_port
from ibsync.cluster.rendezvous.requests import TransientError
from ibsync.cluster.rendezvous.waiting import ServerPortTakenError, WaitingRank, ask
from ibsync.cluster.tcp.connection import Connection, format_address
from ibsync.cluster.tcp.key import load_key
from ibsync.cluster.tcp.listener import Listener
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ChannelError, ClusterError

log = logging.getLogger("ibsync")

_SILENCE_S = 30.0  # For ranks that have no peer timeout.
_ANSWER_TIMEOUTS = 2  # How many peer timeouts a running job has to answer a newcomer.


def is_rejoining(launch: LaunchConfig) -> bool:
    """Whether the rank has trained in a job, and lost it."""
    return Suspension.FromString(launch.suspension).vote.HasField("installed")


def _command_digest(launch: LaunchConfig) -> bytes:
    """The same for the listed peers of one job, or for its server in all of its lives."""
    if launch.server or launch.rank is not None:
        return b""
    command = sorted(launch.peers) or (socket.gethostname(), launch.port)
    return hashlib.sha256(repr(command).encode()).digest()[:16]


async def find_memory(launch: LaunchConfig, description: Mapping[str, str]) -> Path | None:
    """The file in which this command remembers a job whose end it has not seen, if there is one."""
    if launch.alone or launch.rank is not None:
        return None
    request = JoinRequest(description={**description, "launch": launch.launch_id})
    memory = Memory(launch, digest_of(request))
    return memory.path if (await memory.read()).members else None


class RendezvousClient:
    """Finds or forms a job. With no `peer_timeout_s` it knows nothing of earlier ones."""

    def __init__(
        self, launch: LaunchConfig, request: JoinRequest, timeout_s: float, peer_timeout_s: float
    ) -> None:
        self.key = load_key()
        kept = Suspension.FromString(launch.suspension)
        self.own = own = JoinRequest(
            rank=launch.rank,
            process=kept.process or secrets.randbits(64),
            fixed_port=kept.fixed_port or launch.clients is not None,
            vote=kept.vote,
            command_digest=_command_digest(launch),
        )
        own.MergeFrom(request)
        own.host = launch.advertised_host or launch.interface_host
        own.description["launch"] = launch.launch_id
        if launch.clients is not None or kept.HasField("place"):
            own.place = kept.place
        if launch.clients is not None and not has_vote(own):
            own.clients = launch.clients
        # A launcher starts all ranks at once and numbers them, and restarts none by itself.
        self._heals = bool(peer_timeout_s) and (launch.rank is None or has_vote(own))
        if not self._heals:
            del own.progress[:]
        remembers = peer_timeout_s and launch.rank is None
        self.memory = Memory(launch, digest_of(own)) if remembers else None
        self._launch, self._timeout_s = launch, timeout_s
        self._silence_s = peer_timeout_s or _SILENCE_S
        self._deadline = kept.deadline or time.monotonic() + timeout_s
        self._listener = Listener(launch.listener, self.key) if launch.listener else None
        self._leader: HostPort | None = None
        older = kept.older_job
        self._hints = [(older.host, older.port)] if older.port else []

    @property
    def listener(self) -> Listener:
        assert self._listener
        return self._listener

    async def find_job(self) -> tuple[Envelope, dict[int, Connection]]:
        """Return a `Welcome` or an `Admission`, and the connections to rank 0 or from it."""
        launch = self._launch
        if launch.clients != 0 and not launch.suspension:
            log.info("Waiting for other boxes")
        remembered = await self.memory.read() if self.memory else View()
        host = await choose_host(launch)
        if not self._listener:
            self._listener, self.own.fixed_port = await choose_port(launch, host, self.key)
        try:
            return await self._wait(remembered)
        except ServerPortTakenError:  # As when the server's address is this machine's behind NAT.
            self.listener.close()
            self._listener = Listener.on_port(0, host, self.key)
            self.own.fixed_port = False
            return await self._wait(remembered)

    async def ask(
        self, first: Envelope, member: HostPort | None = None
    ) -> tuple[Envelope, Connection]:
        """After a `Welcome`: ask a member, or else the leader. Return the answer."""
        address, timeout_s = member or self._leader, _ANSWER_TIMEOUTS * self._silence_s
        assert address
        try:
            return await within(ask(address, first, self.key, self._silence_s), timeout_s)
        except asyncio.TimeoutError:
            name = format_address(*address)
            raise TransientError(f"The rank at {name} fell silent while this one joined.") from None

    def may_retry(self, error: BaseException) -> bool:
        # A rank that has lost its job expects trouble with the network, and with other ranks.
        kinds = (ClusterError, ChannelError) if has_vote(self.own) else TransientError
        return self._heals and isinstance(error, kinds) and time.monotonic() < self._deadline

    def suspend(
        self, views: Sequence[View], has_trained: bool, older_job: Address | None
    ) -> LaunchConfig:
        """Return the launch for the next job, given this rank's views of the last.

        If that has given way to an `older_job`, the rank goes on as a restarted one, with no vote.
        """
        own = self.own
        kept = Suspension(
            process=0 if older_job else own.process,
            fixed_port=own.fixed_port,
            place=own.place if own.HasField("place") else None,
            vote=None if older_job else next_vote(own.vote, views, has_trained),
            deadline=0 if has_trained else self._deadline,
            older_job=older_job,
        )
        return dataclasses.replace(
            self._launch, listener=self.listener.detach(), suspension=kept.SerializeToString()
        )

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    async def _wait(self, remembered: View) -> tuple[Envelope, dict[int, Connection]]:
        launch, own = self._launch, self.own
        await self.listener.open()
        own.port = launch.advertised_port or self.listener.port
        # What a client remembers helps it to find the job, but keeps no server from forming one.
        if not launch.server and not has_vote(own):
            own.remembered.CopyFrom(remembered)
        search = Search(
            own,
            [(launch.server, launch.port)] if launch.server else launch.peers,
            [*self._hints, *addresses_of(remembered)],
            time.monotonic(),
            among_peers=bool(launch.peers),
            heals=self._heals,
        )
        memory = f"{self.memory.path}{' on every peer' * bool(launch.peers)}" if self.memory else ""
        waiting = WaitingRank(launch, search, self.listener, self.key, self._silence_s)
        found = await waiting.find_job(self._deadline, self._timeout_s, memory)
        self._leader = found.leader
        if self.memory and must_remember(found.answer.admission):
            await self.memory.write(found.answer.admission.view)
        return found.answer, found.connections
