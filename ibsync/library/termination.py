"""Turns SIGTERM into an orderly exit, in a program that has no handler of its own."""

import os
import signal
import threading
import time
import traceback
from types import FrameType

# For the end of a step, before the exit comes at any point: two steps' time, within these bounds.
_STEP_WAIT_S = 3.0
_LONGEST_WAIT_S = 20.0  # Kubernetes and Slurm kill after 30 s, and the files are yet to be written.
_REMINDER_S = 0.1


class Termination:
    """Raises `SystemExit` at SIGTERM, until it is closed.

    Inside an optimizer's step, or anywhere with `always_waits`, the exit is pending until the owner
    calls `exit`. If that takes too long it comes anyway, but never in the middle of an update.
    """

    def __init__(self, *, always_waits: bool) -> None:
        self.came = self.is_pending = False
        self._always_waits, self._pid = always_waits, os.getpid()
        self._deadline = self._step_s = 0.0
        self._stepped_at: float | None = None
        self._is_held = self._is_reminded = False
        self._reminder: threading.Thread | None = None
        self._no_reminders = threading.Event()
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def note_step(self) -> None:
        """A step has begun. On the main thread, a pending exit gets its whole wait again."""
        if _on_main_thread():
            now = time.monotonic()
            self._step_s, self._stepped_at = now - (self._stepped_at or now), now
            self._renew_wait()

    def exit(self) -> None:
        """Raise `SystemExit`, unless that would end only a thread."""
        if _on_main_thread():
            self.came, self.is_pending = True, False
            raise SystemExit(128 + signal.SIGTERM)

    def hold(self) -> None:
        """From now on a signal only makes the exit pending."""
        self._is_held = True
        self._no_reminders.set()
        if self._reminder:
            self._reminder.join()

    def close(self) -> None:
        self.hold()
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child dies as it would have.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        callers = _list_step_modules(frame)
        if self._is_reminded:
            self._is_reminded = False
            # The hooks may be waiting for other ranks, and the update never is.
            is_updating = callers and not any(each.startswith("ibsync.") for each in callers)
            if self._is_overdue and not (is_updating or self._is_held):
                self.exit()
            return
        if not self.is_pending:
            self._renew_wait()
        self.came = self.is_pending = True
        # A DataLoader's workers may have had it too, and torch would raise at each one's end.
        if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if self._is_held:
            return
        if not (self._always_waits or callers):
            self.exit()
        if not self._reminder:
            self._reminder = threading.Thread(target=self._remind, name="ibsync-exit", daemon=True)
            self._reminder.start()

    def _renew_wait(self) -> None:
        wait_s = max(_STEP_WAIT_S, min(2 * self._step_s, _LONGEST_WAIT_S))
        self._deadline = time.monotonic() + wait_s

    @property
    def _is_overdue(self) -> bool:
        return self.is_pending and time.monotonic() >= self._deadline

    def _remind(self) -> None:
        """Only a signal can interrupt the main thread."""
        while not self._no_reminders.wait(_REMINDER_S):
            if self._is_overdue and not self._is_reminded:
                self._is_reminded = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _list_step_modules(frame: FrameType | None) -> list[str]:
    """The modules of the calls from an optimizer's `step` to `frame`; empty outside a step."""
    modules = []
    for each, _ in traceback.walk_stack(frame) if frame else ():
        modules.append(str(each.f_globals.get("__name__")))
        if (modules[-1], each.f_code.co_name) == ("torch.optim.optimizer", "wrapper"):
            return modules
    return []


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
