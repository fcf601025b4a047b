"""Prints measurements of bandwidth as ib_write_bw does, or as JSON."""

import dataclasses
import json
from collections.abc import Iterable

from ibsync.bench.bandwidth import Table
from ibsync.text import say

_JSON_VERSION = 1
_RULE = "-" * 87
_ROW = " {:<11}{:<15}{:<19}{:<22}{}"


def print_tables(tables: Iterable[Table], in_gbits: bool) -> None:
    unit, unit_bytes = ("Gb/sec", 1e9 / 8) if in_gbits else ("MiB/sec", 1 << 20)
    for table in tables:
        names = f"BW peak[{unit}]", f"BW average[{unit}]", "MsgRate[Mpps]"
        head = [
            _RULE,
            f"{'':20}{'RDMA_Write' if table.connection == 'RC' else 'Datagram'} BW Test",
            f" Connection type : {table.connection}",
            f" Device          : {table.device}",
            f" From            : {table.sender}",
            f" To              : {table.receiver}",
            _RULE,
            _ROW.format("#bytes", "#iterations", *names),
        ]
        for line in head:
            say(line)
        lost = 0.0
        for row in table.rows:
            rates = row.peak_bytes_per_s, row.average_bytes_per_s
            shown = [f"{rate / unit_bytes:.2f}" for rate in rates]
            message_rate = f"{row.messages_per_s / 1e6:.6f}"
            say(_ROW.format(row.bytes, row.iterations, *shown, message_rate))
            lost = max(lost, row.lost)
        say(_RULE)
        if lost:
            say(f" Up to {lost * 100:.3g}% of datagrams were lost. The rates leave those out.")


def print_json(tables: Iterable[Table]) -> None:
    found = [
        {**vars(table), "rows": [dataclasses.asdict(row) for row in table.rows]} for table in tables
    ]
    print(json.dumps({"version": _JSON_VERSION, "tables": found}, indent=1))
