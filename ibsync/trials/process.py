"""Runs a rank's part of a trial in a process of its own, which may crash, hang or be killed."""

import asyncio
import json
import logging
import multiprocessing
import os
import signal
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from ibsync.errors import IBSyncError
from ibsync.trials.work import WORK, Figures, Seat, Trial

_LOOK_S = 0.02
_FIRST_LINES, _LAST_LINES = 20, 40  # Of a long log.
_LINE_CHARACTERS = 500


@dataclass(frozen=True)
class Outcome:
    """How a trial went on one rank."""

    figures: Figures = field(default_factory=dict)
    error: str = ""
    signal: int = 0  # That ended the process, if one did.
    log: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        return [found[2] for line in self.log if (found := line.partition(" WARNING "))[1]]


async def run_trial(trial: Trial, seat: Seat, limit_s: int) -> Outcome:
    """Return how the trial went here, after `limit_s` at the latest."""
    # No fork of this process: librdmacm keeps its devices open, and a child could join no group.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory(prefix="ibsync-doctor-") as name:
        folder = Path(name)
        (folder / "log").touch()
        arguments = trial, seat, limit_s, folder
        process = context.Process(target=_work, args=arguments)
        process.start()
        try:
            while process.exitcode is None:
                await asyncio.sleep(_LOOK_S)
        finally:
            process.kill()
            process.join()
        lines = (folder / "log").read_text(errors="replace").splitlines()
        del lines[_FIRST_LINES:-_LAST_LINES]
        log = [line[:_LINE_CHARACTERS] for line in lines]
        if process.exitcode == 0:
            return Outcome(**json.loads((folder / "outcome").read_text()), log=log)
    number = max(0, -process.exitcode)
    if number == signal.SIGALRM:
        error = f"It did not finish within {limit_s} s."
    else:
        error = (
            f"Its process ended: {signal.strsignal(number) if number else 'it raised an error'}."
        )
    return Outcome(error=error, signal=number, log=log)


def _work(trial: Trial, seat: Seat, limit_s: int, folder: Path) -> None:
    for number in (signal.SIGALRM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(limit_s)  # It also ends a trial whose doctor has been killed.
    os.environ["XDG_STATE_HOME"] = str(folder)  # A real job on this port keeps its memory.
    with (folder / "log").open("a", buffering=1) as log:
        for fd in (1, 2):
            os.dup2(log.fileno(), fd)
        handler = logging.StreamHandler(log)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.getLogger("ibsync").addHandler(handler)
        logging.getLogger("ibsync").setLevel(logging.INFO)
        outcome: dict[str, object]
        try:
            outcome = {"figures": WORK[trial.kind](trial, seat)}
        except IBSyncError as error:
            outcome = {"error": str(error)}
        except Exception as error:
            traceback.print_exc(file=log)
            outcome = {"error": f"It raised {type(error).__name__}: {error}."}
    (folder / "outcome").write_text(json.dumps(outcome))
