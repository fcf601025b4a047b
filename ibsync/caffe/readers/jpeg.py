"""Tells a JPEG that lacks only its end marker from one whose data ends early.

libjpeg's warning will not do for that: it reports only its first, which may be a harmless one.
"""

import re
from collections.abc import Iterator

import numpy as np

START, _SCAN, _END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # The markers that a length follows.
_SEQUENTIAL, _PROGRESSIVE, _FIRST_METADATA = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA), 0xE0
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")


def with_end(content: bytes) -> bytes | None:
    """Return the file with its end marker, or None if it is cut short by more than that."""
    if content.rfind(_END) > content.rfind(_SCAN):  # An earlier end marker may be a thumbnail's.
        return content
    content = content.rstrip(b"\xff")  # Half a marker.
    return content + _END if _has_all_scans(content) and _last_scan_is_whole(content) else None


def _segments(content: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, the start and the end of each segment. A scan's data is passed over."""
    end = 0
    while found := _SEGMENT.search(content, end):
        end = found.end() + int.from_bytes(content[found.end() : found.end() + 2], "big")
        if end <= len(content):
            yield found[0][1], found.start(), end


def _has_all_scans(content: bytes) -> bool:
    """Tell whether the scans cover the 64 coefficients of each channel, to their last bit."""
    lacking, is_progressive = 1, False
    for marker, start, end in _segments(content):
        body = content[start + 4 : end]
        if marker in _SEQUENTIAL + _PROGRESSIVE and len(body) > 5:
            lacking, is_progressive = 64 * body[5], marker in _PROGRESSIVE
        elif marker == _SCAN[1] and len(body) > 3:
            first, last, bits = body[-3:] if is_progressive else (0, 63, 0)
            lacking -= 0 if bits & 15 else body[0] * (last - first + 1)
    return lacking <= 0


def _last_scan_is_whole(content: bytes) -> bool:
    """Tell whether the pixels are the same whatever follows the data."""
    import simplejpeg

    parts = [START]  # No metadata or gaps, as simplejpeg stops at any warning about the header.
    for marker, start, end in _segments(content):
        if marker == _SCAN[1]:
            parts.append(content[start:])
            break
        if marker < _FIRST_METADATA:
            parts.append(content[start:end])
    bare = b"".join(parts)
    try:
        plain = simplejpeg.decode_jpeg(bare + _END, strict=False)
        return all(
            np.array_equal(plain, simplejpeg.decode_jpeg(bare + more + _END, strict=False))
            for more in _continuations(bare)
        )
    except ValueError:
        return False


def _continuations(content: bytes) -> Iterator[bytes]:
    """Yield data unlike the zeros that libjpeg makes up, before and after the next restart."""
    restarts = len(_RESTART.findall(content, content.rfind(_SCAN)))
    for first in (0x55, 0xAA, 0xFE):
        data = bytes([first]) + np.random.default_rng(first).bytes(1024).replace(b"\xff", b"")
        yield data + bytes([0xFF, 0xD0 + restarts % 8]) + data
