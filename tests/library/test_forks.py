"""A forked child holds none of a job's descriptors, and does its parent no harm."""

import signal
import sys

import pytest

from harness import Process, free_port

PRELUDE = """
import contextlib, gc, os, re, socket, sys, threading, time
import numpy as np
import ibsync

RANK, PORT = map(int, sys.argv[1:3])
PLACE = {"port": PORT, **({"server": "127.0.0.1"} if RANK else {"clients": 1})}
data = np.ones(1000, np.float32)

def held():
    links = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links[fd] = os.readlink(f"/proc/self/fd/{fd}")
    mapped = {line for line in open("/proc/self/maps") if "memfd:ibsync" in line}
    # A private flat buffer is known by its flags: no reserve, and huge pages.
    with open("/proc/self/smaps") as smaps:
        found = re.findall(r"^(\\w+-\\w+) .*?^VmFlags:(.*?)$", smaps.read(), re.M | re.S)
    mapped |= {place for place, flags in found if {"nr", "hg"} <= {*flags.split()}}
    return {each for each in links.items() if each[1] != os.devnull} | mapped

def in_child(work):
    if not (pid := os.fork()):
        work()
        sys.exit()  # With all destructors and exit handlers.
    assert os.waitpid(pid, 0)[1] == 0
"""
OPEN = {
    "async": "job = ibsync.IBSync(data, interface='lo', **PLACE); use = job.step",
    "sync": "job = ibsync.IBSync(data, mode='sync', **PLACE); use = job.step",
    "shm": "job = ibsync.Group(**PLACE); use = job.barrier",
    "tcp": "job = ibsync.Group(shm='off', **PLACE); use = job.barrier",
    "raw": "job = ibsync.RawChannel('lo', group=PORT); use = lambda: job.multicast(b'x')",
}
HOLDS_NOTHING = """
before = held()
{open}
use()
assert held() - before

def look():
    assert held() <= before, held() - before
    try:
        use()
    except ibsync.ClosedError as error:
        assert "after a fork" in str(error)
    else:
        sys.exit("It could be used.")
    files = [open(sys.executable, "rb") for _ in range(50)]
    if isinstance(job, ibsync.IBSync):
        assert (job.rank, job.size, job.ready()) == (RANK, 2, False) and job.state_dict()["steps"]
        with contextlib.suppress(ibsync.ClosedError):
            job.stats()
    with contextlib.suppress(ibsync.ClosedError):
        job.close()
    gc.collect()
    assert all(each.read(1) for each in files)

in_child(look)
use()
job.close()
"""


def start_pair(script, **env):
    port = free_port()
    command = [sys.executable, "-c", PRELUDE + script]
    return [Process([*command, rank, port], env=env) for rank in range(2)]


@pytest.mark.parametrize("kind", OPEN)
def test_a_child_holds_nothing_and_the_job_goes_on(kind):
    for rank in start_pair(HOLDS_NOTHING.format(open=OPEN[kind])):
        assert not rank.finish()


@pytest.mark.parametrize("kind", ["async", "sync"])
def test_a_child_does_not_hide_its_parents_death(kind):
    script = f"""
import logging
logging.basicConfig(level=logging.INFO)
{OPEN[kind]}
if not os.fork():
    threading.Event().wait()
print("forked", flush=True)
while True:
    use()
    time.sleep(0.01)
"""
    first, second = start_pair(script, IBSYNC_PEER_TIMEOUT=3600)
    second.wait_for("forked")
    second.signal(signal.SIGKILL)
    first.wait_for(
        r"[Rr]ank 1 .*(has ended without closing|closed its connection|connection failed)"
    )
    assert second.family()


def test_forks_that_race_with_connections():
    script = """
before, done, looks = held(), threading.Event(), []

def keep_forking():
    while not done.is_set():
        if not (pid := os.fork()):
            extra = [each for each in held() - before if "/" not in each[1] or "memfd" in each[1]]
            os._exit(bool(extra and os.write(2, repr(extra).encode())))
        looks.append(os.waitpid(pid, 0)[1])

ibsync.IBSync, ibsync.Group
thread = threading.Thread(target=keep_forking)
thread.start()
try:
    for _ in range(3):
        ibsync.IBSync(data, interface="lo", **PLACE).close()
        ibsync.Group(**PLACE).close()
finally:
    done.set()
    thread.join()
assert looks and not any(looks)
"""
    for rank in start_pair(script):
        rank.finish()


def test_a_loaders_workers_leave_the_port_to_the_next_job_and_the_backend_alone(tmp_path):
    script = """
import torch, torch.distributed as dist
from torch.utils.data import DataLoader

loader = DataLoader(torch.ones(4, 2), 2, num_workers=1, persistent_workers=True)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def refuse(call):
    try:
        call()
    except ibsync.ClosedError:
        os._exit(0)
    os._exit(1)

for mode in ("async", "async", "sync"):
    with ibsync.IBSync(model, optimizer, mode=mode, join_timeout=20, **PLACE):
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
        in_child(lambda: refuse(optimizer.step))

before = held()
ibsync.register_backend()
dist.init_process_group("ibsync", f"file://{os.environ['STORE']}", rank=RANK, world_size=2)
total = torch.ones(1)
dist.all_reduce(total, async_op=True).wait()

def look():
    assert held() <= before, held() - before
    refuse(lambda: dist.all_reduce(total, async_op=True).wait())

in_child(look)
dist.all_reduce(total)
assert total == 4
dist.destroy_process_group()
"""
    for rank in start_pair(script, STORE=tmp_path / "store"):
        rank.finish()
