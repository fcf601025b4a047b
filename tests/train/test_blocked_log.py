"""A log that nobody reads holds up no job, and is whole once it is read."""

import contextlib
import logging
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

from harness import free_port, jobs
from ibsync.monitor import glog


def fill(pipe):
    own = os.open(f"/proc/self/fd/{pipe}", os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(own, b"\n")
    os.close(own)


def test_a_job_ends_beside_a_rank_whose_log_is_blocked(train, paced):
    port, (reader, writer) = free_port(), os.pipe()
    server = train(1, port, paced, max_iter=10**8)
    client = train("127.0.0.1", port, paced, pipe=writer, max_iter=10**8)
    with os.fdopen(reader) as log:
        server.wait_for(r"Iteration 50 \(")
        fill(writer)
        os.close(writer)
        server.signal(signal.SIGINT)
        digests = jobs.digests(server.finish(130))
        assert jobs.digests(log.read()) == digests != []
    client.finish(130)


def test_a_full_queue_keeps_the_order_and_counts_what_it_drops(monkeypatch):
    log, (reader, writer) = logging.getLogger("ibsync"), os.pipe()
    monkeypatch.setattr(glog, "_MAX_QUEUED", 10)
    monkeypatch.setattr(log, "propagate", False)
    fill(writer)
    with os.fdopen(reader) as output, ThreadPoolExecutor() as threads:
        with os.fdopen(writer, "w") as stream:
            monkeypatch.setattr(log, "handlers", [glog._Handler(stream)])
            with glog.queued_log():
                for number in range(100):
                    log.warning("%d", number)
                text = threads.submit(output.read)
        lines = text.result().strip().splitlines()
    kept = [int(line) for line in lines if line.isdecimal()]
    dropped = re.findall(r"(\d+) messages were dropped", "\n".join(lines))
    assert len(kept) in (10, 11) and kept == sorted(set(kept))
    assert len(kept) + sum(map(int, dropped)) == 100
