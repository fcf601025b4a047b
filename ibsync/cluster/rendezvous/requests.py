"""Checks of a request to join, the member that it becomes, and refusals as they travel."""

import ipaddress
import os
import secrets

from ibsync.cluster.control_pb2 import Envelope, Failure, JoinRequest, Member
from ibsync.cluster.tcp.connection import Connection, is_loopback
from ibsync.errors import ClusterError, IBSyncError, InputError

_MAX_DIFFERENCES_SHOWN = 3
_MAX_SOLVERS = 2**16

MALFORMED = "Its address makes no sense. Install the same ibsync on every machine."


class TransientError(ClusterError):
    """One attempt to form or join a job has failed, and the next may not."""


def to_failure(error: BaseException) -> Failure:
    if not isinstance(error, IBSyncError):
        return Failure(reason="It was stopped.", transient=True)
    transient = isinstance(error, TransientError)
    return Failure(reason=str(error), bad_input=isinstance(error, InputError), transient=transient)


def from_failure(failure: Failure) -> IBSyncError:
    if failure.transient:
        return TransientError(failure.reason)
    return (InputError if failure.bad_input else ClusterError)(failure.reason)


def refuse(connection: Connection, error: BaseException) -> None:
    connection.send(Envelope(refusal=to_failure(error)))
    connection.close()


def host_of(host: str, leader_host: str) -> str:
    """The address by which all ranks reach a rank that the leader reaches by `host`."""
    host = leader_host if is_loopback(host) else host
    if (":" in host) != (":" in leader_host):
        raise InputError(
            "Some ranks use IPv4 and others IPv6. Give every client the same server address."
        )
    return host


def make_member(rank: int, slot: int, host: str, request: JoinRequest) -> Member:
    return Member(
        rank=rank,
        slot=slot,
        incarnation=secrets.randbits(32),
        host=host,
        port=request.port,
        solvers=request.solvers,
        endpoint=request.endpoint,
        cores=request.cores,
        process=request.process,
        fixed_port=request.fixed_port,
        listed=request.HasField("place"),
    )


def check_request(ours: JoinRequest, theirs: JoinRequest, host: str) -> None:
    """Refuse a rank whose request is malformed, or whose net or settings are not the leader's."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        raise ClusterError(MALFORMED) from None
    if theirs.port >= 2**16 or theirs.solvers > _MAX_SOLVERS:
        raise ClusterError(MALFORMED)
    here, there = ours.description, theirs.description
    names = sorted(name for name in {*here, *there} if here.get(name) != there.get(name))
    if names:
        shown = [
            f"{name} is {_contrast(there.get(name), here.get(name))} there but "
            f"{_contrast(here.get(name), there.get(name))} on the server"
            for name in names[:_MAX_DIFFERENCES_SHOWN]
        ]
        if len(names) > len(shown):
            shown.append(f"{len(names) - len(shown)} more things differ")
        raise InputError(
            f"The rank on {host} has a different net or settings: {'; '.join(shown)}. "
            "Give every rank the same model and options."
        )


def _contrast(value: str | None, other: str | None) -> str:
    """The value, or of a long one the part around its first difference from the other."""
    if value is None:
        return "missing"
    if len(value) <= 60:
        return value
    same = len(os.path.commonprefix([value, other or ""]))  # noqa: RUF071
    start = value.rfind(" ", 0, max(0, same - 25)) + 1
    return f'"{"..." if start else ""}{value[start : start + 60]}..."'
