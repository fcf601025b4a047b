"""Writes an LMDB, also on a machine that lacks the `lmdb` package, as one with a GPU may."""

import struct

_PAGE_BYTES = 1 << 15


def write_lmdb(path, values):
    """Each value's key is its position."""
    records = [(b"%08d" % index, value) for index, value in enumerate(values)]
    try:
        import lmdb
    except ModuleNotFoundError:
        return write_one_leaf(path, records)
    with lmdb.open(str(path), 1 << 28, sync=False) as database, database.begin(write=True) as t:
        for key, value in records:
            t.put(key, value)


def write_one_leaf(path, records):
    """As much of the format as ibsync's reader needs, for records that fit one page."""
    nodes, offsets = b"", []
    for key, value in records:
        offsets.append(16 + 2 * len(records) + len(nodes))
        nodes += struct.pack("<IHH", len(value), 0, len(key)) + key + value
    leaf = struct.pack(f"<Q2xHH2x{len(offsets)}H", 2, 2, offsets[0], *offsets) + nodes
    assert len(leaf) <= _PAGE_BYTES, "So many records need the lmdb package"
    meta = struct.pack("<16xII16xI50xH24xQQ", 0xBEEFC0DE, 1, _PAGE_BYTES, 1, len(records), 2)
    path.mkdir(exist_ok=True)
    pages = (page.ljust(_PAGE_BYTES, b"\0") for page in (meta, meta, leaf))
    (path / "data.mdb").write_bytes(b"".join(pages))
