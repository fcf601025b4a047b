"""Asks an address who is there, and has a job's leader call the addresses that it has lost."""

import asyncio
import socket
from collections.abc import Callable

from ibsync.cluster.control_pb2 import Envelope, Presence
from ibsync.cluster.event_loop import within
from ibsync.cluster.rendezvous.formation import HostPort, NoAnswer
from ibsync.cluster.tcp.connection import (
    ConnectionLostError,
    StrangerError,
    describe_os_error,
    dial,
    is_loopback,
)
from ibsync.cluster.tcp.key import Key

PAUSE_S = 0.2  # Between two calls to one address.

_DIAL_TIMEOUT_S = 2.0
_ANSWER_TIMEOUT_S = 10.0
_CALLS_PER_S = 50  # To all addresses together, on average.
_STRANGER_PAUSE_S = 5.0


class Stranger(NoAnswer):
    """Another program has the port, or a rank with another key or version."""


class UnknownName(NoAnswer):
    """The host's name does not resolve."""


class Mute(NoAnswer):
    """Its machine takes the connection, but the process says nothing."""


async def inquire(
    address: HostPort, own: Presence, key: Key, timeout_s: float = _ANSWER_TIMEOUT_S
) -> tuple[Presence | NoAnswer, str]:
    """Exchange presences with an address. Return its answer, and its IP address if it gave one."""
    try:
        return await within(_exchange(address, own, key), timeout_s)
    except StrangerError as error:
        return Stranger(str(error).removesuffix("."), is_gone=True), ""
    except ConnectionLostError as error:
        return NoAnswer(str(error).removesuffix("."), is_busy=True), ""
    except asyncio.TimeoutError:
        return Mute("it says nothing on its connection", is_busy=True), ""


def pause_after(answer: Presence | NoAnswer, addresses: int) -> float:
    """How long a rank that calls so many addresses leaves one alone."""
    least_s = _STRANGER_PAUSE_S if isinstance(answer, Stranger) else PAUSE_S
    return max(least_s, addresses / _CALLS_PER_S)


async def until_mute(address: HostPort, own: Presence, key: Key, silence_s: float) -> NoAnswer:
    """Return once the process at an address has left an inquiry unanswered for so long."""
    timeout_s = min(silence_s, _ANSWER_TIMEOUT_S)
    while True:
        await asyncio.sleep(timeout_s / 2)
        answer, _ = await inquire(address, own, key, timeout_s)
        if isinstance(answer, Mute):
            return answer


async def keep_calling(
    address: HostPort,
    own: Callable[[], Presence],
    on_answer: Callable[[Presence, str], None],
    key: Key,
    addresses: int,
) -> None:
    """Tell whoever comes to listen at an address that the job is here, until cancelled."""
    while True:
        answer, host = await inquire(address, own(), key)
        if isinstance(answer, Presence):
            on_answer(answer, host)
        await asyncio.sleep(pause_after(answer, addresses))


async def _exchange(address: HostPort, own: Presence, key: Key) -> tuple[Presence | NoAnswer, str]:
    try:
        connection = await dial(*address, key, _DIAL_TIMEOUT_S)
    except socket.gaierror as error:
        return UnknownName(describe_os_error(error)), ""
    except OSError as error:
        return NoAnswer(describe_os_error(error), isinstance(error, ConnectionRefusedError)), ""
    try:
        connection.send(Envelope(presence=own))
        answer = await connection.receive()
    finally:
        connection.close()
    if not answer.HasField("presence"):
        raise StrangerError("it does not speak ibsync's protocol.")
    if answer.presence.HasField("referral") and is_loopback(answer.presence.referral.host):
        answer.presence.referral.host = connection.remote_host
    return answer.presence, connection.remote_host
