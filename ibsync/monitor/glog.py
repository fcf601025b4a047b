"""Caffe's log format, so that the tools which parse Caffe's logs parse ours."""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from ibsync.text import printable

_CLEAR_BELOW, _NO_WRAP, _WRAP = "\r\x1b[J", "\x1b[?7l", "\x1b[?7h"
_MAX_QUEUED = 100_000  # Messages.
_FLUSH_S = 2.0  # After this, a signal may cut the wait for the log's reader short.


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


def _discard_output(stream: TextIO) -> None:
    """A reader that has gone, as after Ctrl-C in a pipe, must not cost the last snapshot."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _QueuedStream:
    """A stream that never blocks. A thread writes its text, in order, to another's descriptor."""

    def __init__(self, stream: TextIO) -> None:
        self._queue: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(stream,), name="ibsync-log", daemon=True
        )
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._queue.qsize() >= _MAX_QUEUED

    def write(self, text: str) -> None:
        self._queue.put(text)

    def close(self) -> None:
        """Wait until all is written."""
        self._queue.put(None)
        self._thread.join(_FLUSH_S)
        if self._thread.is_alive():
            numbers = signal.SIGINT, signal.SIGTERM
            handlers = {number: signal.signal(number, signal.SIG_DFL) for number in numbers}
            self._thread.join()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _run(self, stream: TextIO) -> None:
        # A file object of its own, as a blocked write holds that object's lock.
        with open(
            stream.fileno(), "w", encoding=stream.encoding, errors=stream.errors, closefd=False
        ) as file:
            while (text := self._queue.get()) is not None:
                try:
                    file.write(text)
                    file.flush()
                except OSError:
                    _discard_output(file)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes records to standard error. It drops and counts those that find its queue full."""

    _dropped = 0

    @property
    def is_full(self) -> bool:
        return isinstance(self.stream, _QueuedStream) and self.stream.is_full

    def emit(self, record: logging.LogRecord) -> None:
        if self.is_full:
            self._dropped += 1
        else:
            self._report_dropped()
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(sys.exc_info()[1], OSError):
            _discard_output(self.stream)
        else:
            super().handleError(record)

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        direct, queued = self.stream, _QueuedStream(self.stream)
        self.setStream(queued)
        try:
            yield
        finally:
            assert self.lock
            with self.lock:
                self._report_dropped()
                queued.close()
                self.stream = direct

    def _report_dropped(self) -> None:
        if self._dropped:
            words = f"{self._dropped} messages were dropped here, as the log was not being read"
            super().emit(logging.LogRecord("ibsync", logging.WARNING, __file__, 0, words, (), None))
            self._dropped = 0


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
            if not self.is_full:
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


@contextlib.contextmanager
def queued_log() -> Iterator[None]:
    """Have a thread write the log, so that a stalled reader blocks nothing but the block's end.

    Enter it on the main thread, after the process's last fork.
    """
    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger("ibsync").handlers:
            if isinstance(handler, _Handler) and handler.stream:
                stack.enter_context(handler.queueing())
        yield


def log_as_caffe(tag: str = "", with_footer: bool = False) -> None:
    """Send ibsync's log to standard error, with `tag` before each message."""
    handler = (_TerminalHandler if with_footer else _Handler)(sys.stderr)
    handler.setFormatter(_Formatter(tag))
    log = logging.getLogger("ibsync")
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
