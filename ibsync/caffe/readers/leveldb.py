"""Reads a LevelDB's records by position.

The LevelDB library locks a database and rewrites it on opening, so it could serve neither two
solvers nor a read-only folder. This only reads.
"""

import bisect
import contextlib
import heapq
import itertools
import struct
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from ibsync.caffe.readers import leveldb_files
from ibsync.caffe.readers.leveldb_files import Entry, Table
from ibsync.errors import InputError

_MAX_BOOKMARKS = 4096


class LevelDb:
    """A LevelDB, read with no lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            manifest = path / (path / "CURRENT").read_text().strip()
            self._tables, oldest_log = leveldb_files.read_manifest(manifest)
            for table in self._tables:
                if self._file(table).stat().st_size != table.size:
                    raise ValueError(f"{self._file(table).name} has the wrong size")
            logs = [log for log in path.glob("[0-9]*.log") if int(log.stem) >= oldest_log]
            self._recent = sorted(entry for log in logs for entry in leveldb_files.read_log(log))
        # The format does not say how many records there are. That shows on reaching the end.
        self._count: int | None = None
        self._bookmarks, self._spacing = [(0, b"")], 16
        self._next, self._records = 0, self._scan(b"")

    def close(self) -> None:
        self._records.close()

    def read(self, position: int) -> tuple[bytes, bytes]:
        """Return a key and its value. Positions wrap around."""
        index = position % self._count if self._count else position
        mark = bisect.bisect(self._bookmarks, index, key=lambda each: each[0]) - 1
        first, key = self._bookmarks[mark]
        if not first <= self._next <= index:
            self._next, self._records = first, self._scan(key)
        # If a block turns out to be damaged, the next call must not go on from here.
        reached, self._next = self._next, -1
        with self._reading():
            for record in self._records:
                self._remember(reached, record[0])
                reached += 1
                if reached > index:
                    self._next = reached
                    return record
        if not reached:
            raise InputError(f"{self.path} has no records. Make it again.")
        self._count = reached
        return self.read(position)

    def _remember(self, index: int, key: bytes) -> None:
        if index >= self._bookmarks[-1][0] + self._spacing:
            self._bookmarks.append((index, key))
            if len(self._bookmarks) > _MAX_BOOKMARKS:
                self._bookmarks, self._spacing = self._bookmarks[::2], 2 * self._spacing

    def _scan(self, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        """Yield the newest value of each key from `start` on."""
        # Tables of level 0 may overlap; those of any other level follow one another.
        runs: dict[tuple[int, int], list[Table]] = {}
        for table in self._tables:
            if table.last_key >= start:
                runs.setdefault((table.level, 0 if table.level else table.number), []).append(table)
        recent = self._recent[bisect.bisect_left(self._recent, start, key=lambda each: each.key) :]
        merged = heapq.merge(recent, *(self._entries(run, start) for run in runs.values()))
        for key, versions in itertools.groupby(merged, key=lambda entry: entry.key):
            value = next(versions).value
            if key >= start and value is not None:
                yield key, value

    def _entries(self, tables: Iterable[Table], start: bytes) -> Iterator[Entry]:
        for table in tables:
            yield from leveldb_files.read_table(self._file(table), start)

    def _file(self, table: Table) -> Path:
        older = self.path / f"{table.number:06}.sst"
        return older if older.exists() else older.with_suffix(".ldb")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            name = error.filename or self.path
            raise InputError(f"{name} cannot be read: {error.strerror}.") from None
        except (ValueError, IndexError, struct.error) as error:
            raise InputError(
                f"{self.path} is cut short or corrupt: {error}. Copy or make it again."
            ) from None
