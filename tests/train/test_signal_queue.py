"""No signal is lost between the event loops of a rank that pauses."""

import sys

from harness import Process

SCRIPT = """
import asyncio, threading
from signal import SIGHUP, SIGINT, SIGTERM, pthread_kill, raise_signal
from ibsync.train.signal_queue import SignalQueue

async def pause():
    with queue.delivering(lambda number: print("too late")):
        raise_signal(SIGTERM)
    await asyncio.sleep(0)

async def start_again():
    received = asyncio.Queue()
    with queue.delivering(received.put_nowait):
        assert [await received.get(), await received.get()] == [SIGTERM, SIGINT]
        threading.Timer(0.1, lambda: pthread_kill(threading.get_ident(), SIGHUP)).start()
        assert await received.get() == SIGHUP

with SignalQueue() as queue:
    asyncio.run(pause())
    raise_signal(SIGINT)
    asyncio.run(start_again())
raise_signal(SIGTERM)
"""


def test_signals_at_a_loops_end_between_loops_and_on_another_thread():
    assert Process([sys.executable, "-c", SCRIPT]).finish() == ""
