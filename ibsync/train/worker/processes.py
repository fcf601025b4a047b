"""Child processes that never outlive their parent."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable

from ibsync.errors import IBSyncError

JOB_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# From a rank to a solver that is to stop, and is stuck in a step or a test.
INTERRUPT_SIGNAL = signal.SIGUSR2

_PR_SET_PDEATHSIG = 1


def fork(work: Callable[[], int]) -> int:
    """Run `work` in a child, which starts out ignoring the job's signals. Return its id.

    Forking saves each child the import of torch. Call it before any thread has been started.
    """
    parent = os.getpid()
    sys.stdout.flush()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        if child := os.fork():
            return child
        for number in JOB_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    except OSError as error:
        raise IBSyncError(f"Cannot start a process: {error.strerror}. Run fewer solvers.") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    status = 1
    try:
        die_with_parent(parent)
        status = work()
        sys.stdout.flush()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def describe_exit(wait_status: int) -> str:
    """Return how a process ended, in words that follow its name."""
    code = os.waitstatus_to_exitcode(wait_status)
    if code >= 0:
        return f"exited with status {code}"
    hint = ", as when memory runs out" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
