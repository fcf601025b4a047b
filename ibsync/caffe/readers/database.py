"""The interface that the readers of LMDB and LevelDB share."""

from pathlib import Path
from typing import Protocol

from ibsync.caffe.formats import files
from ibsync.caffe.readers.leveldb import LevelDb
from ibsync.caffe.readers.lmdb_file import LmdbFile


class Database(Protocol):
    def read(self, position: int) -> tuple[bytes, bytes]: ...
    def close(self) -> None: ...


def open_database(path: Path) -> Database:
    """Open an LMDB or a LevelDB, whichever is there."""
    return LevelDb(path) if files.search(str(path / "CURRENT")) else LmdbFile(path)
