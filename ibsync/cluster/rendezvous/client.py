"""The rendezvous's client, which asks to join a job that is forming or running."""

import asyncio
import logging
import socket
import time

from ibsync.cluster.control_pb2 import Envelope, JoinRequest
from ibsync.cluster.event_loop import within
from ibsync.cluster.rendezvous.requests import from_failure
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
from ibsync.errors import ClusterError, InputError

log = logging.getLogger("ibsync")

_DIAL_TIMEOUT_S = 5.0
_LONGEST_PAUSE_S = 0.5
_SILENT_SERVER_S = 30.0
# A pod's name appears only once it runs, but under no launcher an unknown name is a typing error.
_UNKNOWN_NAME_PATIENCE_S = 5.0


class RendezvousClient:
    """Calls the server until it answers, and follows redirects to the leader."""

    def __init__(
        self, launch: LaunchConfig, key: Key, request: JoinRequest, timeout_s: float
    ) -> None:
        assert launch.server is not None
        self.listener: Listener | None = None  # Opened once the server has answered.
        self._launch, self._key, self._request, self._timeout_s = launch, key, request, timeout_s
        self._first_address = self._address = launch.server, launch.port
        self._problem = ""

    async def ask(self) -> tuple[Envelope, Connection]:
        """Send the request as it is now. Return a `Welcome` or an `Admission`, and its way."""
        try:
            return await within(self._keep_trying(), self._timeout_s)
        except BaseException as error:
            if self.listener:
                self.listener.close()
            if not isinstance(error, asyncio.TimeoutError):
                raise
        raise ClusterError(
            f"Could not join the job at {self._name()} within {self._timeout_s:g} s: "
            f"{self._problem or 'there was no answer.'} Check the address and that every rank "
            "has been started, or raise --join-timeout."
        )

    def _name(self) -> str:
        return format_address(*self._address)

    async def _keep_trying(self) -> tuple[Envelope, Connection]:
        began, pause_s = time.monotonic(), 0.02
        while True:
            try:
                connection = await dial(*self._address, self._key, _DIAL_TIMEOUT_S)
                try:
                    answer = await self._converse(connection)
                except BaseException:
                    connection.close()
                    raise
                if not answer.HasField("redirect"):
                    return answer, connection
                self._address = answer.redirect.host, answer.redirect.port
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
                    self.listener
                ):  # A leader that died while letting us in may have told the others.
                    self.listener.serve(reject)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _converse(self, connection: Connection) -> Envelope:
        self.listener = self.listener or await self._open_listener()
        self.listener.serve(None)  # Members may call before the admission has come.
        self._request.port = self.listener.port
        connection.keep_alive(_SILENT_SERVER_S)
        connection.send(Envelope(join_request=self._request))
        while (message := await connection.receive()).HasField("notice"):
            log.info("%s", message.notice)
            self._problem = f"the last news was that {message.notice}."
        if message.HasField("refusal"):
            raise from_failure(message.refusal)
        return message

    async def _open_listener(self) -> Listener:
        """Listen on the job's port if it is free here, so that later ranks can find this one."""
        host = self._launch.bind_host
        try:
            listener = Listener.on_port(self._launch.port, host, self._key)
        except ClusterError:
            listener = Listener.on_port(0, host, self._key)
        await listener.open()
        return listener
