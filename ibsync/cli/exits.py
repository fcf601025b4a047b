"""Turns the way a command ended into one message and an exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ibsync.errors import IBSyncError, exit_status
from ibsync.text import printable

# Their errors list faults, or quote a log. In any other, a line end can only come from a name.
_MULTI_LINE_ERRORS = ("ibsync schedule", "ibsync bench")


class Parser(argparse.ArgumentParser):
    """Answers a bad argument with one line, not with the whole usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message.rstrip('.'))}. See {self.prog} --help.\n")


def status_of(command: Callable[[], int], program: str) -> int:
    try:
        status = command()
        sys.stdout.flush()
    except IBSyncError as error:
        text = f"{program}: {error}"
        lines = text.split("\n") if program in _MULTI_LINE_ERRORS else [text]
        print("\n".join(printable(line, keep_tabs=True) for line in lines), file=sys.stderr)
        return exit_status(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
