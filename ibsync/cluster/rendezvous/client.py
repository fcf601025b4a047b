"""A client's side of the rendezvous, with a job that is starting or one that is running."""

import asyncio
import logging
import socket
import time

from ibsync.cluster.control_pb2 import Envelope, JoinRequest
from ibsync.cluster.event_loop import within
from ibsync.cluster.rendezvous.server import Entry, Fabric, from_failure, to_failure
from ibsync.cluster.tcp.connection import (
    Connection,
    ConnectionLostError,
    StrangerError,
    describe_os_error,
    dial,
    format_address,
)
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.listener import Listener, reject
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError, IBSyncError, InputError

log = logging.getLogger("ibsync")

_DIAL_TIMEOUT_S = 5.0
_LONGEST_PAUSE_S = 0.5
_SILENT_SERVER_S = 30.0
# A pod's name appears only once it runs, but under no launcher an unknown name is a typing error.
_UNKNOWN_NAME_PATIENCE_S = 5.0


class RendezvousClient:
    def __init__(self, launch: LaunchConfig, key: Key, application: JoinRequest, timeout_s: float):
        assert launch.server is not None
        self._launch = launch
        self._key = key
        self._application = application
        self._timeout_s = timeout_s
        self._first_address = self._address = launch.server, launch.port
        self._listener: Listener | None = None
        self._problem = ""

    async def run(self, fabric: Fabric) -> Entry:
        try:
            return await within(self._keep_trying(fabric), self._timeout_s)
        except BaseException as error:
            if self._listener:
                self._listener.close()
            if not isinstance(error, asyncio.TimeoutError):
                raise
        raise ClusterError(
            f"Could not join the job at {self._name()} within {self._timeout_s:g} s: "
            f"{self._problem or 'there was no answer.'} Check the address and that every rank "
            "has been started, or raise --join-timeout."
        )

    def _name(self) -> str:
        return format_address(*self._address)

    async def _keep_trying(self, fabric: Fabric) -> Entry:
        began, pause_s = time.monotonic(), 0.02
        while True:
            try:
                connection = await dial(*self._address, self._key, _DIAL_TIMEOUT_S)
                try:
                    if entry := await self._converse(connection, fabric):
                        return entry
                except BaseException:
                    connection.close()
                    raise
                connection.close()
                continue
            except StrangerError as error:
                raise ClusterError(f"Cannot join {self._name()}: {error}") from None
            except (ConnectionLostError, OSError) as error:
                problem = f"{describe_os_error(error)}." if isinstance(error, OSError) else error
                unknown = isinstance(error, socket.gaierror) and self._launch.rank is None
                if unknown and time.monotonic() > began + _UNKNOWN_NAME_PATIENCE_S:
                    raise InputError(
                        f"The host {self._address[0]!r} cannot be found: {problem} "
                        "Check the name, or give the server's IP address."
                    ) from None
                if str(problem) != self._problem:
                    log.info("No job at %s yet: %s Trying again", self._name(), problem)
                self._problem, self._address = str(problem), self._first_address
                if (
                    self._listener
                ):  # A leader that died while letting us in may have told the others.
                    self._listener.serve(reject)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _converse(self, connection: Connection, fabric: Fabric) -> Entry | None:
        """Return None if told to apply elsewhere."""
        self._listener = self._listener or await self._open_listener()
        self._application.port = self._listener.port
        connection.keep_alive(_SILENT_SERVER_S)
        connection.send(Envelope(application=self._application))
        rank = None
        while True:
            message = await connection.receive()
            kind = message.WhichOneof("body")
            if kind == "refusal":
                raise from_failure(message.refusal)
            if kind == "redirect":
                self._address = message.redirect.host, message.redirect.port
                return None
            if kind == "notice":
                log.info("%s", message.notice)
                self._problem = f"the last news was that {message.notice}."
            elif kind == "welcome":
                plan, member = message.welcome.plan, message.welcome.member
                rank = member.rank
                self._listener.serve(None)
                try:
                    connection.send(
                        Envelope(endpoint=await asyncio.to_thread(fabric.open, plan, member))
                    )
                except IBSyncError as error:
                    connection.send(Envelope(refusal=to_failure(error)))
                    raise
            elif kind == "admission" and rank is not None:
                plan, view = message.admission.plan, message.admission.view
                return Entry(rank, plan, view, self._listener, {view.members[0].rank: connection})

    async def _open_listener(self) -> Listener:
        """Listen on the job's port if it is free here, so that later ranks can find this one."""
        host = self._launch.bind_host
        try:
            listener = Listener.on_port(self._launch.port, host, self._key)
        except ClusterError:
            listener = Listener.on_port(0, host, self._key)
        await listener.open()
        return listener
