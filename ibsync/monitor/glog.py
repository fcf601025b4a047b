"""Caffe's log format, so that the tools which parse Caffe's logs parse ours."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterable, Sequence

from ibsync.text import printable

_CLEAR_BELOW, _NO_WRAP, _WRAP = "\r\x1b[J", "\x1b[?7l", "\x1b[?7h"


class Lines:
    """A log message of several lines. In any other message, a line end is shown as an escape."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._text = "\n".join(printable(line, keep_tabs=True) for line in lines)

    def __str__(self) -> str:
        return self._text


class _Formatter(logging.Formatter):
    """Formats a record with glog's prefix."""

    def __init__(self, tag: str) -> None:
        super().__init__()
        self._tag = tag

    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        prefix = (
            f"{record.levelname[0]}{stamp}.{int(record.created % 1 * 1e6):06d} "
            f"{record.process:5d} {record.filename}:{record.lineno}] {self._tag}"
        )
        text = record.getMessage()
        lines = text.split("\n") if isinstance(record.msg, Lines) else [text]
        return "\n".join(printable(prefix + line, keep_tabs=True) for line in lines)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes records to standard error."""

    def handleError(self, record: logging.LogRecord) -> None:
        """A reader that has gone, as after Ctrl-C in a pipe, must not cost the last snapshot."""
        if isinstance(sys.exc_info()[1], OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        else:
            super().handleError(record)


class _TerminalHandler(_Handler):
    """A handler that keeps a footer below the log.

    The cursor rests at the footer's start, and every line first clears what is below it. So the
    job's other processes can log to the same terminal, and one that is killed leaves it in order.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        return not getattr(record, "routine", False)  # The footer shows that.

    def format(self, record: logging.LogRecord) -> str:
        return _CLEAR_BELOW + super().format(record)

    def set_footer(self, lines: Sequence[str]) -> None:
        back = f"\x1b[{len(lines) - 1}A" if len(lines) > 1 else ""
        footer = _NO_WRAP + "\n".join(lines) + _WRAP + back + "\r" if lines else ""
        assert self.lock
        with self.lock, contextlib.suppress(OSError):
            self.terminator = "\n" + footer
            self.stream.write(_CLEAR_BELOW + footer)
            self.flush()


def can_show_footer() -> bool:
    """Return whether standard error is a terminal that can show the live view."""
    return bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM", "dumb") != "dumb"


def set_footer(lines: Sequence[str]) -> None:
    """Replace the lines below the log."""
    for handler in logging.getLogger("ibsync").handlers:
        if isinstance(handler, _TerminalHandler):
            handler.set_footer(lines)


def log_as_caffe(tag: str = "", with_footer: bool = False) -> None:
    """Send ibsync's log to standard error, with `tag` before each message."""
    handler = (_TerminalHandler if with_footer else _Handler)(sys.stderr)
    handler.setFormatter(_Formatter(tag))
    log = logging.getLogger("ibsync")
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
