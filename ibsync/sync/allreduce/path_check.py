"""Proves that TCP passes between a newcomer and the members, before it is let in.

A group's ranks connect to each other on ports that the system chooses, and would wait for one that
they cannot reach. So each end listens on such a port for the moment, and the other connects to it.
"""

import asyncio
import contextlib
import json
import socket

from ibsync import forks
from ibsync.channels.interfaces import interface_with
from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import Envelope, Member
from ibsync.cluster.event_loop import within
from ibsync.cluster.rendezvous.requests import MALFORMED, TransientError
from ibsync.cluster.tcp.connection import (
    Connection,
    ConnectionLostError,
    describe_os_error,
)
from ibsync.cluster.tcp.listener import listen
from ibsync.errors import ChannelError, ClusterError

_HANG_UP_S = 0.2  # A dying member closes its ports and its connections within this time.


async def prove_path(cluster: Cluster, timeout_s: float) -> None:
    """On a newcomer: raise unless it can connect to each witness, and each witness to it."""
    if cluster.witnesses:
        with _listen(cluster.host) as spare:
            for member in cluster.witnesses:
                await _prove_to(cluster, member, spare.getsockname()[1], timeout_s)


async def witness(timeout_s: float, connection: Connection, endpoint: bytes, host: str) -> None:
    """On a member: connect to the newcomer's spare port, and keep one open until it hangs up."""
    if not (endpoint.isdigit() and len(endpoint) <= 5 and int(endpoint) < 2**16):
        raise ClusterError(MALFORMED)
    with _listen(connection.local_host) as spare:
        problem = await _try_port(host, int(endpoint), timeout_s)
        connection.send(Envelope(payload=json.dumps([spare.getsockname()[1], problem]).encode()))
        with contextlib.suppress(ConnectionLostError, asyncio.TimeoutError):
            await within(connection.receive(), 4 * timeout_s)


async def _prove_to(cluster: Cluster, member: Member, own_port: int, timeout_s: float) -> None:
    answer, connection = await cluster.call_witness(member, str(own_port))
    peer = f"rank {member.rank} on {member.host}"
    try:
        port, problem = json.loads(answer)
        way = f"{peer} cannot connect to its port {own_port}"
        if not problem:
            problem = await _try_port(member.host, port, timeout_s)
            way = f"it cannot connect to port {port} of {peer}"
        if problem:
            with contextlib.suppress(asyncio.TimeoutError):
                await within(connection.receive(), _HANG_UP_S)
            raise ChannelError(
                f"This rank cannot enter the job's group: {way} ({problem}). Sync mode uses ports "
                "that the system chooses. Let TCP pass between the ranks, in both directions."
            )
    except ConnectionLostError:
        raise TransientError(f"The rank on {member.host} left while this one joined.") from None
    finally:
        connection.close()


def _listen(host: str) -> socket.socket:
    """The kernel completes the connections to it, so nobody needs to accept them."""
    with forks.blocked():
        return forks.Socket(fileno=listen(0, host if interface_with(host) else None).detach())


async def _try_port(host: str, port: int, timeout_s: float) -> str:
    """Return why a connection fails, or nothing."""
    try:
        with forks.Socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.setblocking(False)
            await within(asyncio.get_running_loop().sock_connect(trial, (host, port)), timeout_s)
    except asyncio.TimeoutError:
        return f"no answer for {timeout_s:g} s"
    except OSError as error:
        return describe_os_error(error)
    return ""
