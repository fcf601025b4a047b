"""Turns the way a command ended into one message and an exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ibsync.errors import IBSyncError


class Parser(argparse.ArgumentParser):
    """Answers a bad argument with one line, not with the whole usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message.rstrip('.')}. See {self.prog} --help.\n")


def status_of(command: Callable[[], int], program: str) -> int:
    try:
        status = command()
        sys.stdout.flush()
    except IBSyncError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return error._exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
