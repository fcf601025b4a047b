"""Runs on each virtual host: every scenario in turn, each with its own log in $OUT.

One boot serves them all, and torch is imported once, because both take long under emulation.
"""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)
sys.path.append("/usr/lib/python3/dist-packages")  # Debian's pyverbs.

from verbs.collective_scenarios import COLLECTIVES
from verbs.fabric_scenarios import FABRICS
from verbs.rail_scenarios import RAILS
from verbs.raw_scenarios import raw_channels_example

from harness import adder
from ibsync.monitor.glog import log_as_caffe

NODE, NODES, OUT = int(os.environ["NODE"]), int(os.environ["NODES"]), Path(os.environ["OUT"])
SERVER = "node0"
os.environ["IBSYNC_PEER_TIMEOUT"] = "60"  # Emulated hosts share two real cores.


def shell(command):
    subprocess.run(command, shell=True, check=True)


@contextlib.contextmanager
def changed(change, undo):
    shell(change)
    try:
        yield
    finally:
        shell(undo)


def train(port, *options):
    from ibsync.cli.train import main

    first = SERVER if NODE else str(NODES - 1)
    return main([first, str(port), "solver.prototxt", "1", "--set=max_iter=150", *options])


def add(port, **keywords):
    log_as_caffe()
    place = {"server": SERVER} if NODE else {"clients": NODES - 1}
    print(json.dumps(adder.add(NODE, 12, 30_011, port=port, **place, **keywords)))


def sums_with_loss(port):
    with changed("tc qdisc add dev eth0 root netem loss 5%", "tc qdisc del dev eth0 root"):
        add(port, transport="verbs")


def sums_on_two_rails(port):
    add(port, adapter="rxe0:1", rails=2)


def sums_beside_forks(port):
    """As a data loader forks, long after the channel has registered its memory."""

    def fork():
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)

    add(port, between_steps=fork)


def little_locked_memory(port):
    limited = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set", "-ipc_lock"]
    command = adder.command(0, steps=1, clients=0, port=port, transport="verbs")
    return 0 if NODE else subprocess.run(limited + command, check=False).returncode


def multicast_on(port):
    return train(port, "--transport=verbs", "--multicast=on")


def one_rank_on_pyverbs(port):
    return train(port, f"--transport={'pyverbs' if NODE == 1 else 'verbs'}", "--multicast=on")


def multicast_off(port):
    return train(port, "--transport=verbs", "--multicast=off")


def rank_0_is_killed(port):
    """Also at an Ethernet MTU of 1500, which it leaves so: it is the last scenario."""
    shell("ip link set eth0 mtu 1500")
    if NODE == 0:
        watch = f"until grep -q 'Iteration 50 (' {log_path('rank_0_is_killed')}; do sleep 0.2; done"
        subprocess.Popen(f"{watch}; kill -9 {os.getpid()}", shell=True)
    return train(port, "--transport=verbs", "--multicast=on", "--set=max_iter=300")


SUMS = [sums_with_loss, sums_on_two_rails, sums_beside_forks, little_locked_memory]
TRAINING = [multicast_on, one_rank_on_pyverbs, multicast_off, rank_0_is_killed]


def log_path(name):
    return OUT / f"{name}.{NODE}.log"


def run(scenario, port):
    name = scenario.__name__
    if not (child := os.fork()):
        status = 1
        try:
            with log_path(name).open("w") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            signal.alarm(400)
            status = scenario(port) or 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    (OUT / f"{name}.{NODE}.status").write_text(str(status))
    print(time.strftime("%X"), name, status)
    while len(list(OUT.glob(f"{name}.*.status"))) < NODES:
        time.sleep(0.2)


if __name__ == "__main__":
    for index, scenario in enumerate(
        SUMS + COLLECTIVES + FABRICS + RAILS + [raw_channels_example] + TRAINING
    ):
        if scenario.__name__ in sys.argv or len(sys.argv) == 1:
            if scenario in TRAINING:
                gc.disable()  # As ib-train does for this import.
                import ibsync.train.rank  # noqa: F401
            run(scenario, 7000 + index)
