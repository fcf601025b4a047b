"""python forked.py SCRIPT: imports a script's packages once, and forks a process for each request.

`Job` is the tests' side of it. A script has `main(rank, **options)`, and its result is saved.
"""

import contextlib
import json
import os
import runpy
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import psutil
import torch

from harness.processes import Process, free_port, wait_until

TESTS = Path(__file__).parent.parent.parent


class Rank:
    """What a script knows of its test. Ranks wait for each other through files."""

    def __init__(self, name, folder, marks=(), holds=()):
        """`marks` are the events to tell of. `holds` has the mark to wait for at an event."""
        self.name, self.folder = name, Path(folder)
        self._marks, self._holds = marks, dict(holds)

    def reach(self, event):
        if event in self._marks or event in self._holds:
            (self.folder / f"{self.name} {event}").touch()
        if event in self._holds:
            wait_until((self.folder / self._holds[event]).exists)

    def note(self, samples):
        """Record samples that have been trained on, so that they outlive a kill."""
        with (self.folder / f"{self.name}.samples").open("a") as file:
            file.write("".join(f"{each}\n" for each in samples))


class Job:
    """The processes of one test."""

    def __init__(self, server, folder):
        self._server, self.folder, self._pids, self._ports = server, folder, {}, []
        self.renew()

    def renew(self, first=0):
        """Make the next processes another job's. With 2, only their own torchrun is another."""
        self._ports[first:] = [free_port() for _ in range(first, 4)]

    def as_peer(self, index, hosts=2):
        peers = ",".join(f"127.0.0.1:{port}" for port in self._ports[:hosts])
        return {"IBSYNC_PEERS": peers, "IBSYNC_PORT": self._ports[index]}

    def as_launched(self, rank, size, host_size=1):
        """What torchrun sets."""
        return {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self._ports[0],
            "IBSYNC_SERVER": f"127.0.0.1:{self._ports[1]}",
            "IBSYNC_HOST_SIZE": host_size,
        }

    def as_host(self, index, process):
        """One of the two processes of a peer that has its own torchrun."""
        launch = {**self.as_launched(process, 2, 2), "MASTER_PORT": self._ports[2 + index]}
        return {**launch, "IBSYNC_SERVER": "", **self.as_peer(index)}

    def start(self, name, env=(), marks=(), holds=(), **options):
        env = {**os.environ, "IBSYNC_PEER_TIMEOUT": 60, "GLOO_SOCKET_IFNAME": "lo", **dict(env)}
        rank = {"name": name, "folder": str(self.folder), "marks": marks, "holds": holds}
        request = {"env": {k: str(v) for k, v in env.items()}, "rank": rank, "options": options}
        count = len(self._server.find(r"forked (\d+)")) + 1
        self._server.popen.stdin.write(json.dumps(request).encode() + b"\n")
        self._server.popen.stdin.flush()
        self._pids[name] = int(self._server.wait_for(r"forked (\d+)", count))

    def output(self, name):
        path = self.folder / f"{name}.log"
        return path.read_text() if path.exists() else ""

    def wait_for(self, mark):
        def is_there():
            assert not any("Traceback" in self.output(each) for each in self._pids), self._logs()
            return (self.folder / mark).exists()

        wait_until(is_there, self._logs)

    def finish(self, *names):
        """Return the results of these processes."""
        for name in names:
            self._wait(name)
            assert (self.folder / f"{name}.pt").exists(), self._logs()
        return [torch.load(self.folder / f"{name}.pt", weights_only=False) for name in names]

    def error(self, name):
        """Return the last line of a process that fails."""
        self._wait(name)
        assert not (self.folder / f"{name}.pt").exists()
        return self.output(name).splitlines()[-1]

    def samples(self, *names):
        paths = (self.folder / f"{name}.samples" for name in names)
        return [int(each) for path in paths if path.exists() for each in path.read_text().split()]

    def kill(self, *names):
        for name in names or self._pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(self._pids[name])).ppid() == self._server.pid:
                    process.kill()
            self._wait(name)

    @contextlib.contextmanager
    def frozen(self, name):
        (process := psutil.Process(self._pids[name])).suspend()
        try:
            yield
        finally:
            process.resume()

    def _wait(self, name):
        wait_until(lambda: not psutil.pid_exists(self._pids[name]), self._logs)

    def _logs(self):
        return "\n".join(f"== {name}\n{self.output(name)[-5000:]}" for name in self._pids)


def start_server(script):
    paths = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {"PYTHONPATH": paths, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, Path(__file__).with_name(script)]
    return Process(command, env=env, stdin=subprocess.PIPE)


def assert_same(weights, *others, tolerance=0.0):
    for other in others:
        torch.testing.assert_close(other, weights, rtol=0, atol=tolerance)


def _run(script, request):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    rank = Rank(**request["rank"])
    os.chdir(rank.folder)
    os.environ.update(request["env"])
    for stream in (1, 2):
        os.dup2(os.open(f"{rank.name}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    try:
        main = script[request["options"].pop("call", "main")]
        torch.save(main(rank, **request["options"]), f"{rank.name}.pt")
    except BaseException:
        sys.stdout.flush()
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    import gc
    import logging

    import torch._dynamo

    import ibsync.library.async_mode.torch_target
    import ibsync.library.sync_mode.model  # noqa: F401

    logging.basicConfig(format="%(message)s")
    logging.getLogger("ibsync").setLevel(logging.INFO)
    script = runpy.run_path(sys.argv[1])
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not (pid := os.fork()):
            _run(script, json.loads(line))
        print("forked", pid, flush=True)
