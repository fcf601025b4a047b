"""A member's part in calls to inner listeners: it passes on its own, and as leader relays others'.

To relay, the leader has the callee's rank call back, and splices the two connections. The two ends
then make their own key exchange through it.
"""

import asyncio
import contextlib
import secrets
import time

from ibsync import forks
from ibsync.cluster.control_pb2 import Address, Envelope, Failure, Forward, Member, Routes
from ibsync.cluster.event_loop import within
from ibsync.cluster.membership.node import Node
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError, dial
from ibsync.cluster.tcp.inner import Gateway, find_listener, pass_on
from ibsync.cluster.tcp.key import Key
from ibsync.engine._native import Splice

FIRST_MESSAGES = ("route_request", "forward", "called_back")

_GO_AHEAD = Envelope(heartbeat=True)
_LOOK_S = 0.1


class Forwarder:
    """Serves the connections that begin with one of `FIRST_MESSAGES`, for one job."""

    def __init__(self, node: Node, gateway: Gateway, key: Key, timeout_s: float) -> None:
        self._node, self._gateway, self._key, self._timeout_s = node, gateway, key, timeout_s
        self._awaited: dict[int, asyncio.Future[Connection]] = {}  # By token.
        self._splices: list[Splice] = []
        node.on_call_back = lambda request: node.spawn(self._call_back(request))
        forks.disown_in_child(self)

    def answer(self, connection: Connection, first: Envelope) -> None:
        if first.HasField("forward"):
            self._node.spawn(self._forward(connection, first.forward))
        elif first.HasField("route_request"):
            connection.send(Envelope(routes=self._routes_to(first.route_request)))
            connection.close()
        elif awaited := self._awaited.pop(first.called_back, None):
            awaited.set_result(connection)
        else:
            connection.close()

    def close(self) -> None:
        self._splices.clear()

    def _routes_to(self, rank: int) -> Routes:
        leader, *others = self._node.view.members
        direct = next((self._address_of(each) for each in others if each.rank == rank), None)
        return Routes(direct=direct, leader=self._address_of(leader))

    def _address_of(self, member: Member) -> Address:
        is_own = member.rank == self._node.rank
        host, port = self._gateway[1:] if is_own else self._node.address_of(member)
        return Address(host=host, port=port)

    async def _forward(self, caller: Connection, request: Forward) -> None:
        node = self._node
        with contextlib.closing(caller):
            try:
                if request.rank == node.rank:
                    with find_listener(request.listener) as listener:
                        caller.send(_GO_AHEAD)
                        await within(pass_on(caller, listener), self._timeout_s)
                elif node.view.members[0].rank == node.rank:
                    await self._relay(caller, request)
                else:
                    refusal = Failure(reason="its address leads to another rank.", transient=True)
                    caller.send(Envelope(refusal=refusal))
            except (OSError, ValueError, asyncio.TimeoutError):
                caller.send(Envelope(refusal=Failure(reason="it no longer listens.")))

    async def _relay(self, caller: Connection, request: Forward) -> None:
        node, request.token = self._node, secrets.randbits(64)
        self._awaited[request.token] = awaited = asyncio.Future[Connection]()
        node.send(request.rank, Envelope(call_back=request))
        deadline = time.monotonic() + self._timeout_s
        try:
            while not (await asyncio.wait([awaited], timeout=_LOOK_S))[0]:
                has_left = all(each.rank != request.rank for each in node.view.members)
                if has_left or time.monotonic() > deadline:
                    caller.send(Envelope(refusal=Failure(reason="the leader cannot reach it.")))
                    return
        finally:
            self._awaited.pop(request.token, None)
        with contextlib.closing(awaited.result()) as callee, contextlib.ExitStack() as undo:
            for each in (caller, callee):
                each.send(_GO_AHEAD)
            ends = [undo.enter_context(each.detach().socket) for each in (caller, callee)]
            self._splices = [each for each in self._splices if not each.has_ended]
            self._splices.append(Splice(*(each.detach() for each in ends)))

    async def _call_back(self, request: Forward) -> None:
        """If this fails, the caller finds its connection closed, or is told by the leader."""
        leader = self._node.address_of(self._node.view.members[0])
        with (
            contextlib.suppress(OSError, ValueError, ConnectionLostError, asyncio.TimeoutError),
            contextlib.closing(await dial(*leader, self._key, self._timeout_s)) as connection,
        ):
            connection.send(Envelope(called_back=request.token))
            await within(connection.receive(), self._timeout_s)
            with find_listener(request.listener) as listener:
                await within(pass_on(connection, listener), self._timeout_s)
