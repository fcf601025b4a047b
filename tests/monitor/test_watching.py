"""One real job of two ranks, on a terminal and with every sink. Its leader is killed."""

import fcntl
import json
import os
import pty
import signal
import struct
import termios
import urllib.request
from contextlib import suppress

import psutil
import pyte

from harness import Process, free_port, jobs
from harness.processes import wait_until
from ibsync.cli.main import main

COLUMNS, LINES = 160, 30


def test_watching_a_job(tmp_path):
    solver, port = jobs.write_job(tmp_path, paced=True), free_port()
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", LINES, COLUMNS, 0, 0))
    os.set_blocking(ours, False)
    terminal = pyte.HistoryScreen(COLUMNS, LINES, history=10**5)
    stream = pyte.ByteStream(terminal)

    def screen():
        with suppress(OSError):
            while written := os.read(ours, 1 << 16):
                stream.feed(written)
        return "\n".join(terminal.display)

    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError):
            return opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        return ""

    watching = ["--metrics=run.jsonl", "--tensorboard=board", f"--prometheus={port}"]
    command = ["ib-train", solver, "--local=2", *watching, "--set=max_iter=1000000"]
    run = Process(
        ["sh", "-c", f'exec "$@" 2>{os.ttyname(theirs)}', "sh", *command],
        cwd=tmp_path,
        env={"TERM": "xterm", "PYTHONPATH": tmp_path, "OMP_NUM_THREADS": 1},
    )
    wanted = ("of 1,000,000", " left", "test: accuracy", "0  127.0.0.1", "1  127.0.0.1")
    wait_until(lambda: all(each in screen() for each in wanted), screen)
    assert "ibsync_ranks 2.0" in scrape()
    ranks = {child: child.net_connections() for child in psutil.Process(run.pid).children()}
    ((leader, host),) = [(r, c.laddr.ip) for r in ranks for c in ranks[r] if _serves(c, port)]
    assert host == "127.0.0.1"

    leader.kill()
    wait_until(lambda: screen() and "ibsync_leaves_total 1.0" in scrape(), screen)
    wait_until(lambda: "1  127.0.0.1" in screen() and "0  127.0.0.1" not in screen(), screen)
    run.signal(signal.SIGINT)
    wait_until(lambda: screen() and run.popen.poll() is not None, screen)
    run.finish(130)

    shown = screen().splitlines()
    gone = ["".join(line[x].data for x in range(COLUMNS)) for line in terminal.history.top]
    left = "\n".join(gone + shown)
    assert "Weights digest" in left and "Iteration 50 (" in left
    assert "MB/s out" not in left and "of 1,000,000" not in left  # The view has left no trace.
    assert left.count("RDMA 0:") == 1  # The totals at the end.
    os.close(ours)
    os.close(theirs)

    events = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    kinds = {"start", "train", "test", "rank", "progress", "leave", "snapshot", "end"}
    assert {event["event"] for event in events} == kinds
    assert len(list((tmp_path / "board").iterdir())) == 2  # One for each leader.
    assert main(["report", str(tmp_path / "run.jsonl"), "-o", str(tmp_path / "run.html")]) == 0
    assert "rank 0 on 127.0.0.1 went" in (tmp_path / "run.html").read_text()


def _serves(connection, port):
    return connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
