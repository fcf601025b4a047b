"""Caffe's log format, so that the tools which parse Caffe's logs parse ours."""

import logging
import os
import sys
import time


class _Formatter(logging.Formatter):
    def __init__(self, tag: str) -> None:
        super().__init__()
        self._tag = tag

    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        prefix = (
            f"{record.levelname[0]}{stamp}.{int(record.created % 1 * 1e6):06d} "
            f"{record.process:5d} {record.filename}:{record.lineno}] {self._tag}"
        )
        return "\n".join(prefix + line for line in record.getMessage().splitlines())


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def handleError(self, record: logging.LogRecord) -> None:
        """A reader that has gone, as after Ctrl-C in a pipe, must not cost the last snapshot."""
        if isinstance(sys.exc_info()[1], OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        else:
            super().handleError(record)


def log_as_caffe(tag: str = "") -> None:
    """Send ibsync's log to standard error, with `tag` before each message."""
    handler = _Handler(sys.stderr)
    handler.setFormatter(_Formatter(tag))
    log = logging.getLogger("ibsync")
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
