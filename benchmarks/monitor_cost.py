"""What watching a job costs: LeNet on two ranks, with every sink on.

    python benchmarks/monitor_cost.py [--iterations N] [--repeats N]

It needs `ibsync data fashion-mnist`. The cost is far below the noise of a run's duration, so it is
taken from CPU clocks: all that the monitor, the live view, the metrics file, TensorBoard and a
Prometheus scrape every five seconds use on the leader, as a share of its training time. The
throughput with and without the outlets is shown beside it, as a check.
"""

import argparse
import contextlib
import functools
import http.client
import json
import os
import pty
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

SCRAPE_INTERVAL_S = 5


def train_with_clocks(arguments: list[str]) -> int:
    """ib-train, in which each rank says at the end how much CPU time watching took."""
    from ibsync.cli.train import main
    from ibsync.monitor.caffe_log import CaffeLog
    from ibsync.monitor.sinks import Sinks
    from ibsync.train.rank import Rank

    spent_s: list[float] = []
    timing = threading.local()

    def clock(owner: type, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def timed(*arguments: object, **keywords: object) -> object:
            if getattr(timing, "on", False):
                return original(*arguments, **keywords)
            timing.on, began_s = True, time.thread_time()
            try:
                return original(*arguments, **keywords)
            finally:
                timing.on = False
                spent_s.append(time.thread_time() - began_s)

        setattr(owner, name, timed)

    clock(threading.Thread, "run")  # The monitor's, and the HTTP server's. Engines are native.
    clock(Rank, "_on_sample")
    clock(CaffeLog, "emit")
    clock(Sinks, "emit")
    close = Sinks.close

    def close_and_tell(sinks: Sinks) -> None:
        close(sinks)
        print(f"Watching took {sum(spent_s)} s", file=sys.stderr)

    Sinks.close = close_and_tell  # type: ignore[method-assign, assignment]
    return main(arguments)


def scrape_until(done: threading.Event, port: int) -> None:
    while not done.wait(SCRAPE_INTERVAL_S):
        with contextlib.suppress(OSError, http.client.HTTPException):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
            connection.request("GET", "/metrics")
            connection.getresponse().read()


def run(iterations: int, watched: bool) -> tuple[float, float]:
    """Return the images a second, and the share of the time that watching took on the leader."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        free.close()
        fields = [f"max_iter={iterations}", "test_interval=0", "snapshot_after_train=false"]
        command = [sys.executable, __file__, "--train", "solvers/lenet/solver.prototxt"]
        command += ["--local=2", *(f"--set={field}" for field in fields)]
        sinks = [f"--metrics={folder}/m", f"--tensorboard={folder}", f"--prometheus={port}"]
        ours, theirs = pty.openpty()
        job = subprocess.Popen(
            command + (sinks if watched else ["--no-live"]),
            stderr=theirs,
            cwd=Path(__file__).parent.parent,
            env={**os.environ, "TERM": "xterm"},
        )
        os.close(theirs)
        done, output = threading.Event(), b""
        if watched:
            threading.Thread(target=scrape_until, args=(done, port)).start()
        with contextlib.suppress(OSError):  # How a terminal says that all have closed it.
            while written := os.read(ours, 1 << 16):
                output += written
        done.set()
        os.close(ours)
        text = output.decode(errors="replace")
        if job.wait():
            sys.exit(text)

    def most(pattern: str) -> float:
        return max(map(float, re.findall(pattern, text)))

    share = most(r"Watching took (\S+) s") / most(r"Training time: ([\d.]+)")
    return most(r"Throughput: (\S+)"), share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    results: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for _ in range(arguments.repeats):
        for watched, runs in results.items():
            runs.append(run(arguments.iterations, watched))
    if arguments.json:
        samples = {
            "all outlets" if watched else "the log only": [100 * share for _, share in runs]
            for watched, runs in results.items()
        }
        work = "The leader's time that watching takes"
        arguments.json.write_text(json.dumps([{"work": work, "unit": "%", "samples": samples}]))
    for watched, runs in results.items():
        rates, shares = zip(*runs, strict=True)
        print(
            f"{'every outlet' if watched else 'the log only'}: "
            f"{statistics.median(shares):.2%} of the training time, "
            f"{statistics.median(rates):,.0f} images/s ({min(rates):,.0f} to {max(rates):,.0f})"
        )


if __name__ == "__main__":
    sys.exit(train_with_clocks(sys.argv[2:]) if sys.argv[1:2] == ["--train"] else main())
