"""A rank's connection to its group: how it is formed, how its calls fail, and how it ends."""

import asyncio
import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ibsync import forks
from ibsync.channels.interfaces import with_addresses
from ibsync.cluster.cluster import rendezvous
from ibsync.cluster.control_pb2 import JoinRequest
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.collectives.executor import Executor, Request
from ibsync.collectives.transport.connector import Connector
from ibsync.collectives.transport.messages import Mailbox
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import UNENCRYPTED, GroupSettings
from ibsync.engine._collective import GroupFailure
from ibsync.errors import ClosedError, ClusterError, IBSyncError, InputError

log = logging.getLogger("ibsync")

_SPIN_NS = 2_000_000
_CROWDED_SPIN_NS = 20_000  # Where ranks outnumber cores.

_open: set["Communicator"] = set()


class Communicator:
    """The state behind a `Group`, with the controls that ibsync's own code has and users do not.

    Making one returns once all ranks are connected. It owns the connector, also if that fails.
    """

    def __init__(self, connector: Connector, rank: int, addresses: Sequence[bytes]) -> None:
        self.rank, self.size = rank, len(addresses)
        self._connector = connector
        self._lock = threading.Lock()
        self._closed = ""
        try:
            connector.set_ranks(rank, addresses)
        except BaseException:
            connector.close()
            raise
        self.peer_table = connector.peer_table
        _open.add(self)
        forks.disown_in_child(self, Communicator._disown)
        kernels = [each.machine.split()[0] for each in self.peer_table.addresses]
        crowded = kernels.count(kernels[rank]) > (os.cpu_count() or 1)
        self._spin_ns = _CROWDED_SPIN_NS if crowded else _SPIN_NS
        self.set_spinning(True)
        try:
            self._executor: Executor = self._guarded(Executor, connector)
            self.barrier()
        except BaseException:
            self.close()
            raise

    def run(self, request: Request, source: NDArray[Any], target: NDArray[Any]) -> None:
        """Run one collective on flat host memory."""
        self._guarded(self._executor.run, request, source, target)

    def barrier(self, name: str = "barrier()") -> None:
        """Wait for all ranks. If they give different names, the group fails and says so."""
        self._guarded(self._executor.barrier, name)

    def open_mailbox(self) -> Mailbox:
        """Start to take messages from single ranks. Call it once."""
        return Mailbox(self._connector)

    def set_spinning(self, spins: bool) -> None:
        """Set whether a call polls before it sleeps. One that overlaps computation should not."""
        self._connector.native.set_spin(self._spin_ns if spins else 0)

    def abort(self, reason: str) -> None:
        """Fail every rank's calls, also one under way here. `reason` follows this rank's name."""
        if not self._closed:
            self._connector.native.abort(f"{self.peer_table.names[self.rank]} {reason}")

    def close(self) -> None:
        """Close the links, without waiting for the others. A second call does nothing."""
        if self._closed:
            return
        if not self._lock.acquire(blocking=False):
            self.abort("closed the group in the middle of a call")
            self._lock.acquire()
        try:
            self._closed = "This group has been closed. Make a new one."
            _open.discard(self)
            self._connector.native.close()
            self._connector.close()
        finally:
            self._lock.release()

    def _disown(self) -> None:
        self._lock = threading.Lock()
        self._closed = "A group cannot be used after a fork. Use it in its own process."

    def _guarded(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self._lock:
            if self._closed:
                raise ClosedError(self._closed)
            try:
                return function(*arguments)
            except GroupFailure as failure:
                self._connector.native.abort(str(failure))
                raise ClusterError(f"The group has failed: {failure}.") from None
            except InputError:
                raise
            except BaseException as error:
                known = isinstance(error, IBSyncError)
                self.abort(f"says: {str(error).rstrip('.')}" if known else "was interrupted")
                raise


def exchange_addresses(
    launch: LaunchConfig, settings: GroupSettings, description: Mapping[str, str]
) -> tuple[Connector, int, list[bytes]]:
    """Find the other ranks as a job does, and return a connector, its rank and all addresses.

    The ranks' descriptions must be equal.
    """
    launch = launch if launch.alone else with_addresses(launch, settings.network)
    if settings.network.encrypt == "off" and not launch.alone:
        log.warning(UNENCRYPTED)
    request = JoinRequest(
        description={"the program": "a group for collectives", **description},
    )

    async def exchange() -> tuple[Connector, int, list[bytes]]:
        async with await rendezvous(launch, request, settings.join_timeout) as cluster:
            connector = await asyncio.to_thread(Connector, cluster.host, settings)
            on_failure.callback(connector.close)
            addresses = await cluster.all_gather(connector.address.decode())
            return connector, cluster.rank, [each.encode() for each in addresses]

    with contextlib.ExitStack() as on_failure, contextlib.closing(BackgroundLoop()) as loop:
        result = loop.run(exchange())
        on_failure.pop_all()
    return result


@atexit.register
def _close_all() -> None:
    for communicator in list(_open):
        communicator.close()
