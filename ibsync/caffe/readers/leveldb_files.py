"""The formats of a LevelDB's files: logs, the manifest and sorted tables.

Whatever is wrong with one raises ValueError, IndexError or struct.error.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

_LOG_BLOCK_BYTES = 32768
_LOG_HEADER = struct.Struct("<IHB")
_FULL, _LAST = 1, 4
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48


class Entry(NamedTuple):
    """One version of a record. Entries sort by key, and then the newest first."""

    key: bytes
    age: int
    value: bytes | None
    """None marks a deletion."""


class Table(NamedTuple):
    """A sorted table, as the manifest lists it."""

    first_key: bytes
    last_key: bytes
    number: int
    level: int
    size: int


class _Cursor:
    def __init__(self, content: bytes) -> None:
        self.content, self.position = content, 0

    def __bool__(self) -> bool:
        return self.position < len(self.content)

    def number(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.content[self.position]
            self.position += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number has no end")

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > len(self.content):
            raise ValueError("a record has no end")
        return self.content[self.position - size : self.position]

    def string(self) -> bytes:
        return self.take(self.number())


def read_manifest(path: Path) -> tuple[list[Table], int]:
    """Return the live tables, and the number of the oldest log that is not yet in one."""
    tables: dict[tuple[int, int], Table] = {}
    oldest_log = 0
    for record in _log_records(path):
        edit = _Cursor(record)
        while edit:
            match edit.number():
                case 1:
                    if edit.string() != b"leveldb.BytewiseComparator":
                        raise ValueError("its keys have an order of their own")
                case 2:
                    oldest_log = edit.number()
                case 3 | 4 | 9:
                    edit.number()
                case 5:
                    edit.number()
                    edit.string()
                case 6:
                    tables.pop((edit.number(), edit.number()), None)
                case 7:
                    level, number, size = edit.number(), edit.number(), edit.number()
                    first, last = edit.string()[:-8], edit.string()[:-8]
                    tables[level, number] = Table(first, last, number, level, size)
                case _:
                    raise ValueError(f"{path.name} has an unknown kind of entry")
    return sorted(tables.values()), oldest_log


def read_log(path: Path) -> Iterator[Entry]:
    for record in _log_records(path):
        batch = _Cursor(record)
        sequence, count = struct.unpack("<QI", batch.take(12))
        for index in range(count):
            is_value = batch.number()
            yield Entry(batch.string(), -sequence - index, batch.string() if is_value else None)


def read_table(path: Path, start: bytes) -> Iterator[Entry]:
    """Yield a table's entries, from the block in which `start` would be."""
    with path.open("rb") as file:
        size = file.seek(-_FOOTER_BYTES, os.SEEK_END)
        footer = _Cursor(file.read())
        if not footer.content.endswith(_TABLE_MAGIC):
            raise ValueError(f"{path.name} does not end as a table does")
        _, _, *index = (footer.number() for _ in range(4))
        for last_key, handle in _block(file, size, *index):
            if last_key[:-8] >= start:
                place = _Cursor(handle)
                for key, value in _block(file, size, place.number(), place.number()):
                    tag = int.from_bytes(key[-8:], "little")
                    yield Entry(key[:-8], -(tag >> 8), value if tag & 255 else None)


def _block(file: BinaryIO, limit: int, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    if offset + size > limit:
        raise ValueError("a block lies outside its table")
    stored = os.pread(file.fileno(), size + 5, offset)
    _verify(stored[:-4], int.from_bytes(stored[-4:], "little"))
    content, compression = stored[:size], stored[size]
    if compression == 1:
        import cramjam

        content = bytes(cramjam.snappy.decompress_raw(content))
    elif compression:
        raise ValueError("it is compressed with something other than Snappy")
    restarts = int.from_bytes(content[-4:], "little")
    entries, key = _Cursor(content[: -4 * (restarts + 1)]), b""
    while entries:
        shared, own, value_size = entries.number(), entries.number(), entries.number()
        key = key[:shared] + entries.take(own)
        yield key, entries.take(value_size)


def _log_records(path: Path) -> Iterator[bytes]:
    parts: list[bytes] = []
    with path.open("rb") as file:
        while content := file.read(_LOG_BLOCK_BYTES):
            block = _Cursor(content)
            while block and block.position + _LOG_HEADER.size <= _LOG_BLOCK_BYTES:
                checksum, size, kind = _LOG_HEADER.unpack(block.take(_LOG_HEADER.size))
                if not kind:  # Space that was set aside, and never written.
                    break
                parts.append(block.take(size))
                _verify(bytes([kind]) + parts[-1], checksum)
                if kind in (_FULL, _LAST):
                    yield b"".join(parts)
                    parts = []
    if parts:
        raise ValueError(f"{path.name} ends inside a record")


def _verify(content: bytes, stored: int) -> None:
    import google_crc32c

    checksum = google_crc32c.value(content)
    if ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF != stored:
        raise ValueError("a checksum is wrong")
