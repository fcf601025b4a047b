"""Starts ranks of `idle_rank.py`, and waits for them to be in one job."""

import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from harness.processes import wait_until


class Place(NamedTuple):
    view: str
    rank: int
    size: int
    source: int  # The progress of the rank from whose weights the job was formed.


def command(**keywords):
    return [sys.executable, Path(__file__).with_name("idle_rank.py"), json.dumps(keywords)]


def place(rank):
    """None while it is in no job."""
    last = ["", *rank.find(r"In view .*\n|Suspended")][-1]
    found = re.match(r"In view (\S+) as rank (\d+) of (\d+) from (\d+)", last)
    return found and Place(found[1], *map(int, found.groups()[1:]))


def together(*ranks):
    """Wait until these ranks and no others are in one view, and return their places."""

    def describe():
        return "\n\n".join(rank.output for rank in ranks)

    def agreed():
        assert all(rank.popen.poll() is None for rank in ranks), describe()
        places = [place(rank) for rank in ranks]
        views = {(each.view, each.size) if each else None for each in places}
        return all(places) and views == {(places[0].view, len(ranks))} and places

    return wait_until(agreed, describe)


def kill(*ranks):
    for rank in ranks:
        rank.signal(signal.SIGSTOP)  # So that none outlives another.
    for rank in ranks:
        rank.signal(signal.SIGKILL)
        rank.popen.wait()


def finish(*ranks):
    together(*ranks)
    for rank in ranks:
        rank.signal(signal.SIGUSR1)
    for rank in ranks:
        rank.finish()


def memories(role=""):
    """The files in which this test's ranks remember their job."""
    return list(Path(os.environ["XDG_STATE_HOME"]).glob(f"ibsync/[!.]*{role}"))


def remembered_by(role):
    """How many members such a rank has on its disk."""
    return sum(each.read_text().count('"process"') for each in memories(role))
