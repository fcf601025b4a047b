"""Makes a group's calls on another thread, in order, while the caller computes.

A call's callbacks run on that thread too. Calls that they make run there at once, ahead of those
that are queued. So the order is the same as on a rank where the call ended before it got them.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch

from ibsync import forks
from ibsync.collectives.group import Group, communicator_of
from ibsync.collectives.operands import in_background


class Overlap:
    """A queue of a group's calls, and the thread that runs them."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ibsync-collectives")
        self._thread_id: int | None = None
        self._last: Future[None] | None = None  # Ends after the last call's callbacks.
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._forked = False
        forks.disown_in_child(self, Overlap._disown)

    @property
    def idle(self) -> bool:
        return self._last is None or self._last.done()

    def start(self, work: Callable[[], None], tensors: Iterable[torch.Tensor]) -> Future[None]:
        """Queue `work`, and return its future.

        `work` sees these tensors as what has been queued on their GPUs so far leaves them.
        """
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        events = {device: torch.cuda.current_stream(device).record_event() for device in devices}
        call: Future[None] = Future()
        if self._in_callback() or self._forked:
            self._complete(call, work, events)
            return call
        if self.idle:
            communicator_of(self._group).set_spinning(False)
        self._last = self._thread.submit(self._complete, call, work, events)
        self._last.add_done_callback(lambda _: call.cancel())  # If `close` kept it from running.
        return call

    def start_spinning(self) -> None:
        """Let calls poll, since the caller is about to wait for them."""
        communicator_of(self._group).set_spinning(True)

    def drain(self) -> None:
        """Wait for all that was started. The caller may then use the group itself."""
        self.start_spinning()
        if (last := self._last) and not self._in_callback():
            last.exception()

    def close(self) -> None:
        if not self._forked:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _disown(self) -> None:
        """A forked child has no thread, so calls run at once, and the group refuses them."""
        self._forked, self._last = True, None

    def _in_callback(self) -> bool:
        return threading.get_ident() == self._thread_id

    def _complete(
        self, call: Future[None], work: Callable[[], None], events: dict[torch.device, Any]
    ) -> None:
        self._thread_id = threading.get_ident()
        in_background.set(True)
        try:
            self._run(work, events)
        except BaseException as error:
            call.set_exception(error)
        else:
            call.set_result(None)

    def _run(self, work: Callable[[], None], events: dict[torch.device, Any]) -> None:
        with ExitStack() as streams:
            for device, event in events.items():
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                self._streams[device].wait_event(event)
                streams.enter_context(torch.cuda.stream(self._streams[device]))
            work()
            for device in events:
                self._streams[device].synchronize()
