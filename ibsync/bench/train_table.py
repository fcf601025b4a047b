"""The training benchmark's table and JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict

from ibsync.bench.train import Row, Setting
from ibsync.text import say

_FORMAT_VERSION = 1


def print_table(setting: Setting, rows: Iterable[Row]) -> None:
    say(f"# {setting.model} on synthetic data; device: {setting.device}")
    say(
        f"# Rank 0's machine: cores {setting.cores}, ranks {setting.ranks_on_machine}, "
        f"threads for each solver {setting.threads}"
    )
    say("system  batch  ranks  solvers    images/s  speed-up  efficiency  link")
    for row in rows:
        say(
            f"{row.system:6} {row.batch:6} {row.ranks:6} {row.solvers:8} {row.images_per_s:11.1f} "
            f"{row.speed_up:9.2f} {row.efficiency:11.0%}  {row.link or '-'}"
        )


def print_json(setting: Setting, rows: Iterable[Row]) -> None:
    results = [asdict(row) for row in rows]
    print(json.dumps({"version": _FORMAT_VERSION, **asdict(setting), "results": results}))
