"""An asyncio loop on a thread of its own, and waiting with a deadline."""

import asyncio
import selectors
import socket
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ibsync import forks

_T = TypeVar("_T")


class BackgroundLoop:
    """Runs coroutines for a caller that knows nothing of asyncio."""

    def __init__(self) -> None:
        with forks.blocked():
            selector = selectors.EpollSelector()
            self._loop = asyncio.SelectorEventLoop(selector)
            forks.close_on_fork(selector.fileno())
            # asyncio has no public name for the pair of sockets that wakes a loop.
            for each in vars(self._loop).values():
                if isinstance(each, socket.socket):
                    forks.close_on_fork(each.fileno())
        # asyncio would import it on first use, and that import breaks another thread's fork.
        self._loop.set_default_executor(ThreadPoolExecutor(thread_name_prefix="ibsync-control"))
        forks.disown_in_child(self)
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="ibsync-control", daemon=True
        )
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Start on the loop, and return at once."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Run on the loop and wait. Ctrl-C cancels the work."""
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self.run(self._wind_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _wind_down(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.sleep(0)  # Closed connections let go of their sockets on the next turn.


async def within(work: Awaitable[_T], timeout_s: float) -> _T:
    """`asyncio.wait_for`, which before Python 3.12 can swallow a cancellation, and so a Ctrl-C."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Marks it seen.
    try:
        await asyncio.wait([task], timeout=timeout_s)
    finally:
        if task.cancel():
            await asyncio.wait([task])
    if task.cancelled():
        raise asyncio.TimeoutError
    return task.result()
