"""Writes records to a new LMDB."""

from collections.abc import Iterable
from pathlib import Path

import lmdb

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.datasets.progress import progress

_TRANSACTION_BYTES = 16 << 20


def write_lmdb(path: Path, records: Iterable[tuple[bytes, Datum]], count: int) -> None:
    """Write `count` records, which come in the order of their keys, with bounded memory."""
    # Readers map as much as the writer asked for, so the map starts small and grows as needed.
    with (
        lmdb.open(str(path), map_size=1 << 20, lock=False, sync=False, mode=0o777) as database,
        progress(f"Writing {count:,} records to {path.name}", count) as advance,
    ):
        pending: list[tuple[bytes, bytes]] = []
        pending_bytes = 0
        for key, datum in records:
            value = datum.SerializeToString()
            pending.append((key, value))
            pending_bytes += len(value)
            if pending_bytes >= _TRANSACTION_BYTES:
                _commit(database, pending)
                pending, pending_bytes = [], 0
            advance(1)
        _commit(database, pending)
        database.sync(True)


def _commit(database: lmdb.Environment, records: list[tuple[bytes, bytes]]) -> None:
    while True:
        try:
            with database.begin(write=True) as transaction:
                for key, value in records:
                    transaction.put(key, value)
        except lmdb.MapFullError:
            database.set_mapsize(2 * database.info()["map_size"])
        else:
            return
