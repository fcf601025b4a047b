"""Waiting with a deadline."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

_T = TypeVar("_T")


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
