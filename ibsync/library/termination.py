"""Turns SIGTERM into an orderly exit, in a program that has no handler of its own."""

import os
import signal
import threading
from types import FrameType


class Termination:
    """Raises `SystemExit` at SIGTERM, until it is closed."""

    def __init__(self) -> None:
        self.came = False
        self._pid = os.getpid()
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def close(self) -> None:
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child dies as it would have.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.came = True
        # A DataLoader's workers may have had it too, and torch would raise at each one's end.
        if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        raise SystemExit(128 + number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
