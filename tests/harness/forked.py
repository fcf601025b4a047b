"""`ib-train` without the seconds that importing torch takes: a server has done that, and forks."""

import multiprocessing
import os
import sys

from harness.processes import Process

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["ibsync.cli.train", "ibsync.train.rank", __name__])


class ForkedTrain(Process):
    """Takes `ib-train`'s arguments. It cannot show what happens before or during its imports."""

    def __init__(self, command, cwd=None, env=None, pipe=None):
        """With `pipe`, a descriptor, the output goes there and not to `output`."""
        self._pipe = pipe
        super().__init__(command, cwd, env)

    def _start(self, command, cwd, env, stdin):
        log = f"/proc/{os.getpid()}/fd/{self._pipe or self._log.fileno()}"
        return _Child(_forks.Process(target=_train, args=(command, cwd, env, log)))


class _Child:
    """As much of a `subprocess.Popen` as `Process` needs."""

    stdin = None

    def __init__(self, process):
        process.start()
        self._process, self.pid = process, process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode

    def kill(self):
        self._process.kill()


def _train(arguments, cwd, env, log):
    from ibsync.cli.train import main

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = env.get("PYTHONPATH", "").split(os.pathsep)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.exit(main(arguments))
