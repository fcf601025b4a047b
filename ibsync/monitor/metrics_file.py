"""The metrics file: one event on each line, as JSON."""

import io
import json
import logging
import math
from pathlib import Path

from ibsync.errors import InputError
from ibsync.monitor.events import Event

log = logging.getLogger("ibsync")


class MetricsFile:
    """The sink that appends to the file, so that a resumed run or a new leader goes on in it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._failing = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                start = b""
                if path.is_file():
                    file.seek(0)
                    start = file.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip()
        except io.UnsupportedOperation:
            raise InputError(
                f"--metrics {path} is a pipe or a terminal. Name a file, and read it with tail -f."
            ) from None
        except OSError as error:
            raise InputError(f"--metrics {path} cannot be written: {error.strerror}.") from None
        if start and not (start.startswith(b"{") and b'"event"' in start):
            raise InputError(f"--metrics {path} exists and is not a metrics file. Name another.")

    def emit(self, event: Event) -> None:
        line = json.dumps(_without_non_finite(event), ensure_ascii=True) + "\n"
        try:
            # Opened anew each time: over NFS only that makes another machine's lines visible.
            with self._path.open("a+b") as file:
                if self._path.is_file() and file.tell():
                    file.seek(-1, 2)
                    line = line if file.read(1) == b"\n" else "\n" + line  # A crash cut a line.
                file.write(line.encode())
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.error("%s cannot be written: %s. Training goes on", self._path, error.strerror)
            self._failing = True

    def close(self) -> None:
        pass


def _without_non_finite(value: object) -> object:
    """Replace NaN and infinities, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _without_non_finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_non_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
