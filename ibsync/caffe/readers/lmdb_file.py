"""Reads an LMDB's records by position.

This walks the file's B-tree itself, because the LMDB library maps the file and trusts it: a cut
or damaged one ends the process with a signal, and all that was read counts as resident memory.
Plain reads also need no lock and no write access, and can skip a page of records at a time.
"""

import bisect
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from ibsync.errors import InputError

_MAGIC = 0xBEEFC0DE
# For each version of the format, the size of a page's header and what offsets are counted from.
_LAYOUTS = {1: (16, 0), 3: (24, 24)}
# Magic, version, page size; then the main tree's flags, depth, records and root; the transaction.
_META = struct.Struct("<II16xI44x4xHH24xQQ8xQ")
_PAGE_HEADER_END = struct.Struct("<HH2x")  # Flags, and the end of the table of offsets.
_NODE = struct.Struct("<IHH")  # The value's size or the child page, flags, the key's size.
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4
_BIG_VALUE = 1
_MAX_BOOKMARKS = 4096
_READ_AHEAD_BYTES = 128 << 10

Route = tuple[int, ...]
"""Which child to take at each level, from the root to a leaf."""


class LmdbFile:
    """An LMDB, read with no lock."""

    _first: int
    """The position of the first record in the leaf at hand."""
    _offsets: Sequence[int]

    def __init__(self, path: Path) -> None:
        self.path = path
        file = path / "data.mdb" if path.is_dir() else path
        try:
            self._file = file.open("rb", buffering=0)
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.") from None
        self._ahead_from, self._ahead = 0, b""  # The last leaves read, from this page on.
        try:
            self._read_meta()
            self._check_end()
        except BaseException:
            self.close()
            raise
        self._bookmarks: list[tuple[int, Route]] = [(0, ())]
        self._first, self._offsets = -1, []

    def close(self) -> None:
        self._file.close()

    def read(self, position: int) -> tuple[bytes, bytes]:
        """Return a key and its value. Positions wrap around."""
        index = position % self._count
        try:
            if not self._first <= index < self._first + len(self._offsets):
                self._seek(index)
            start = self._offsets[index - self._first]
            size, flags, key_size = _NODE.unpack_from(self._leaf, start)
            start += _NODE.size
            key = self._leaf[start : start + key_size]
            start += key_size + (key_size % 2 if self._base else 0)  # Version 3 pads odd keys.
            if flags == _BIG_VALUE:
                (number,) = struct.unpack_from("<Q", self._leaf, start)
                return key, self._page(number, _OVERFLOW, self._header + size)[self._header :]
        except struct.error:
            raise self._damaged(f"record {index} lies outside its page") from None
        if flags or start + size > len(self._leaf):
            raise self._damaged(f"record {index} is not a plain key and value")
        return key, self._leaf[start : start + size]

    def _read_meta(self) -> None:
        self._size = os.fstat(self._file.fileno()).st_size
        start = self._read(0, min(self._size, 256))
        for version, (self._header, self._base) in _LAYOUTS.items():
            if start[self._header :].startswith(struct.pack("<II", _MAGIC, version)):
                break
        else:
            raise self._damaged("it does not start as a 64-bit LMDB does")
        first = _META.unpack(self._read(self._header, _META.size))
        self._page_size = first[2]
        second = _META.unpack(self._read(self._page_size + self._header, _META.size))
        if second[:3] != first[:3] or not 512 <= self._page_size <= 1 << 16:
            raise self._damaged("its two headers disagree")
        newest = max(first, second, key=lambda meta: meta[-1])
        self._depth, self._count, self._root = newest[4:7]
        if not self._count:
            raise InputError(f"{self.path} has no records. Make it again.")
        if not 1 <= self._depth <= 32:
            raise self._damaged("its header is wrong")

    def _check_end(self) -> None:
        """Read the last record, so that a cut file shows now and not an epoch later."""
        _, self._leaf = next(self._leaves(self._root, (-1,) * self._depth))
        self._offsets = self._node_offsets(self._leaf)
        self._first = self._count - len(self._offsets)
        self.read(self._count - 1)

    def _seek(self, index: int) -> None:
        first = self._first + len(self._offsets)
        if first != index:
            mark = bisect.bisect(self._bookmarks, index, key=lambda each: each[0]) - 1
            marked, route = self._bookmarks[mark]
            if not marked <= first <= index:
                first, self._following = marked, self._leaves(self._root, route)
        # If a page turns out to be damaged, the next call must not go on from here.
        self._first, self._offsets = -1, []
        for route, leaf in self._following:
            if first > self._bookmarks[-1][0] + self._count // _MAX_BOOKMARKS:
                self._bookmarks.append((first, route))
            count = self._node_count(leaf)
            if index < first + count:
                self._first, self._leaf, self._offsets = first, leaf, self._node_offsets(leaf)
                return
            first += count
        raise self._damaged(f"it holds {first} of its {self._count} records")

    def _leaves(
        self, number: int, start: Route, route: Route = ()
    ) -> Iterator[tuple[Route, bytes]]:
        """Yield the leaves below a page in order, from the one that `start` leads to."""
        if len(route) + 1 == self._depth:
            yield route, self._leaf_page(number)
            return
        page = self._page(number, _BRANCH, self._page_size)
        offsets = self._node_offsets(page)
        for child in range(start[0] % len(offsets) if start else 0, len(offsets)):
            number = int.from_bytes(page[offsets[child] : offsets[child] + 6], "little")
            yield from self._leaves(number, start[1:], (*route, child))
            start = ()

    def _node_count(self, page: bytes) -> int:
        end: int = _PAGE_HEADER_END.unpack_from(page, self._header - 6)[1] + self._base
        if not self._header + 2 <= end <= len(page):
            raise self._damaged("a page's header is wrong")
        return (end - self._header) // 2

    def _node_offsets(self, page: bytes) -> Sequence[int]:
        offsets = struct.unpack_from(f"<{self._node_count(page)}H", page, self._header)
        return [offset + self._base for offset in offsets] if self._base else offsets

    def _leaf_page(self, number: int) -> bytes:
        """Return a leaf page. Leaves that follow each other in the file are read together."""
        size = self._page_size
        start = (number - self._ahead_from) * size
        if not 0 <= start <= len(self._ahead) - size:
            pages = _READ_AHEAD_BYTES // size if start == len(self._ahead) else 1
            pages = max(1, min(pages, self._size // size - number))
            self._ahead = self._read(number * size, pages * size)
            self._ahead_from, start = number, 0
        return self._checked(self._ahead[start : start + size], number, _LEAF)

    def _page(self, number: int, kind: int, size: int) -> bytes:
        return self._checked(self._read(number * self._page_size, size), number, kind)

    def _checked(self, page: bytes, number: int, kind: int) -> bytes:
        flags = _PAGE_HEADER_END.unpack_from(page, self._header - 6)[0]
        if int.from_bytes(page[:8], "little") != number or not flags & kind:
            raise self._damaged(f"page {number} is not what the tree says")
        return page

    def _read(self, offset: int, size: int) -> bytes:
        try:
            fits = offset + size <= self._size
            content = os.pread(self._file.fileno(), size, offset) if fits else b""
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}.") from None
        if len(content) < size:
            raise self._damaged(f"it has {self._size} bytes, and refers to byte {offset + size}")
        return content

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self.path} is cut short or corrupt: {how}. Copy or make it again.")
