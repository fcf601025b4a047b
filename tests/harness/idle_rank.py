"""A rank that only keeps its place in a job, and says what job that is.

Its first weights are its `progress`, so they show whose state a job has formed from. Run as a
program, it takes the launch and the settings as JSON. SIGUSR1 on every rank finishes the job.
SIGUSR2 has one rank take itself for cut off. In sync mode it has no weights, and forms no group.
`members.py` starts and watches it.
"""

import asyncio
import json
import logging
import signal
import sys

import numpy as np

from ibsync.config.launch import launch_from_keywords
from ibsync.config.settings import Settings
from ibsync.errors import CutOffError, IBSyncError
from ibsync.sync.allreduce.path import AllReducePath
from ibsync.sync.engines.path import EnginePath
from ibsync.sync.job.job import Job

FLOATS = 1000


class Idle:
    own_steps, solvers = 0, 1

    def on_view(self, view):
        pass

    def on_payload(self, sender, payload):
        pass


async def stay(job, path, finishing):
    weights = np.zeros(FLOATS, np.float32)
    if isinstance(path, EnginePath):
        path.buffer.read(weights)
    while not finishing:
        view = job.view
        name = f"{view.generation}-{view.members[0].incarnation}-{view.epoch}"
        place = f"rank {job.rank} of {len(view.members)}"
        print(f"In view {name} as {place} from {weights[0]:g}", flush=True)
        await job.until(lambda: finishing or job.view is not view)  # noqa: B023
    await job.converge()
    await job.conclude()


async def run(progress=0, net="", clients=None, server=None, port=None, peers=None, **options):
    launch, settings = launch_from_keywords(clients, server, port, peers), Settings.read(options)
    finishing = []
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, finishing.append, True)
    while True:
        if settings.mode == "sync":
            path = AllReducePath(1, settings, lambda: None, lambda _: None, heartbeats=True)
        else:
            path = EnginePath(launch, settings)
            path.set_weights(FLOATS, lambda: np.full(FLOATS, progress, np.float32))
        job = Job(launch, settings, path)
        loop.add_signal_handler(signal.SIGUSR2, job.fail, CutOffError("It was told so."))
        try:
            await job.start(Idle(), {"net": net}, progress=(progress,))
            return await stay(job, path, finishing)
        except CutOffError as error:
            launch = await job.suspend()
            print(f"Suspended: {error}", flush=True)
        finally:
            await job.close()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(created).3f %(message)s")
    try:
        asyncio.run(run(**json.loads(sys.argv[1])))
    except IBSyncError as error:
        sys.exit(f"{type(error).__name__}: {error}")
