"""Finds this machine's place in a list of peers, before the job has formed."""

import contextlib
import functools
import re
import socket


@functools.cache
def find_place(peers: tuple[str, ...], port: str) -> int | None:
    """Return the index of the entry that is this rank's, or None if that cannot be told.

    Of several entries of this machine, it is the one that is written with this rank's `port`.
    """
    addresses = map(_split, peers)
    own = [(index, listed) for index, (host, listed) in enumerate(addresses) if _is_local(host)]
    if len(own) > 1 and all(listed for _, listed in own):
        own = [(index, listed) for index, listed in own if listed == port]
    return own[0][0] if len(own) == 1 else None


def _split(entry: str) -> tuple[str, str]:
    found = re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::(\d+))?", entry := entry.strip())
    return (found[1] or found[2] or "", found[3] or "") if found else (entry, "")


def _is_local(host: str) -> bool:
    with contextlib.suppress(OSError, ValueError):  # IBSync reports a bad name.
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return True
    return False
