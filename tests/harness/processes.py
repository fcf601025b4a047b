"""A command that runs in the background while a test watches its output."""

import contextlib
import itertools
import os
import re
import secrets
import signal
import socket
import subprocess
import tempfile
import time

import psutil

PATIENCE_S = 120  # Far more than anything needs, as the machine may be busy.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw9").removeprefix("gw"))
_turns = itertools.count(secrets.randbelow(500))
started = []  # conftest.py ends these after each test.


def free_port():
    """One below the range that the kernel hands out, so that no connection takes it meanwhile.

    Each worker of pytest goes round a range of its own, as a port is free until its test starts.
    """
    while True:
        port = 10000 + _WORKER % 10 * 500 + next(_turns) % 500
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, describe=lambda: ""):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited in vain. {describe()}"
        time.sleep(0.02)
    return found


class Process:
    """It leads a session of its own, so that all it starts can be found."""

    def __init__(self, command, cwd=None, env=None, stdin=subprocess.DEVNULL):
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        env = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        self.popen = self._start([str(word) for word in command], cwd, env, stdin)
        self.pid = self.popen.pid
        started.append(self)

    def _start(self, command, cwd, env, stdin):
        return subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def find(self, pattern):
        return re.findall(pattern, self.output)

    def wait_for(self, pattern, count=1):
        """Return the count-th match of a pattern in the output."""

        def matches():
            ended = self.popen.poll() is not None
            found = self.find(pattern)
            assert len(found) >= count or not ended, f"Ended without {pattern}:\n{self.output}"
            return found[count - 1 :]

        return wait_until(matches, lambda: f"No {pattern} in:\n{self.output}")[0]

    def finish(self, status=0, traceback="Traceback"):
        """Wait for a tidy end with this status, and return the output."""
        wait_until(lambda: self.popen.poll() is not None, lambda: self.output)
        assert self.popen.returncode == status, f"Status {self.popen.returncode}:\n{self.output}"
        assert not re.search(traceback, self.output), self.output
        wait_until(lambda: not self.family(), lambda: f"Left behind: {self.family()}")
        return self.output

    def family(self):
        """The live processes of its session, oldest first."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append((process.create_time(), process.pid))
        return [pid for _, pid in sorted(found)]

    def signal(self, number, whole_family=False):
        (os.killpg if whole_family else os.kill)(self.pid, number)

    def end(self):
        self.popen.kill()
        for pid in self.family():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.popen.wait()
        if self.popen.stdin:
            with contextlib.suppress(OSError):
                self.popen.stdin.close()
        self._log.close()
