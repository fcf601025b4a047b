"""One host of slow_links.py: distant.py NET SYSTEM SETTING RATE_FACTOR."""

import contextlib
import copy
import json
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from ibsync import IBSync
from ibsync.bench import peers

sys.path.append(str(Path(__file__).parents[1]))

from workloads import nets
from workloads.catalog import WORKLOADS

NET, SYSTEM, SETTING, FACTOR = *sys.argv[1:3], int(sys.argv[3]), float(sys.argv[4])
NODE, NODES = int(os.environ["NODE"]), int(os.environ["NODES"])
HOSTS = [f"10.78.0.{node + 1}" for node in range(NODES)]
BATCHES = int(os.environ.get("BATCHES", "1536"))  # Of the whole job.
CURVE_POINTS = int(os.environ.get("CURVE_POINTS", "24"))
LIMIT_S = float(os.environ.get("LIMIT_S", "inf"))
PATIENCE = timedelta(minutes=5)


def cnn() -> nn.Module:
    stem = nn.Conv2d(1, 64, 4, 2, bias=False), nn.BatchNorm2d(64), nn.ReLU()
    head = nn.AvgPool2d(2), nn.Flatten(), nn.Linear(576, 10)
    return nn.Sequential(*stem, nets.Residual(64), nets.Residual(64), *head)


workload = {
    "transformer": replace(WORKLOADS["transformer"], net=lambda: nets.Transformer(80), batch=48),
    "cnn": replace(WORKLOADS["resnet"], net=cnn, batch=32),
    "large": replace(
        WORKLOADS["transformer"], net=lambda: nets.Transformer(1248), rate=2e-4, test_examples=250
    ),
}[NET]
workload = replace(workload, steps=BATCHES, rate=FACTOR * workload.rate)
net, order = workload.make_net(0), workload.order(0)
optimizer = workload.optimizer(net.parameters(), workload.rate)
waited_s = 0.0


@contextlib.contextmanager
def with_ibsync() -> Iterator[nn.Module]:
    global waited_s
    logging.basicConfig(level=logging.INFO)
    with IBSync(net, optimizer, peers=HOSTS, port=7000) as sync:
        yield net
        waited_s = sync.stats()["waited_s"]


@contextlib.contextmanager
def with_gloo() -> Iterator[nn.Module]:
    dist.init_process_group("gloo", f"tcp://{HOSTS[0]}:29500", PATIENCE, NODES, NODE)
    model = net
    if SYSTEM == "local":  # Averaging after the step, and so after the last.
        averager = PeriodicModelAverager(SETTING)
        averager.step = 1
        optimizer.register_step_post_hook(lambda *_: averager.average_parameters(net.parameters()))
    else:
        model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False, bucket_cap_mb=25)
    if SYSTEM == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif SYSTEM == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, SETTING, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    dist.barrier()
    yield model
    dist.destroy_process_group()


@contextlib.contextmanager
def with_diloco() -> Iterator[nn.Module]:
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    socket.gethostname = lambda: HOSTS[NODE]  # The test hosts share one name.
    lighthouse = None if NODE else LighthouseServer(f"{HOSTS[0]}:29510", NODES, quorum_tick_ms=5)
    dist.init_process_group("gloo", f"tcp://{HOSTS[0]}:29500", PATIENCE, NODES, NODE)
    store = dist.TCPStore(HOSTS[NODE], 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(PATIENCE),
        lambda _: None,
        dict,
        min_replica_size=NODES,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=HOSTS[NODE],
        store_port=store.port,
        lighthouse_addr=f"http://{HOSTS[0]}:29510",
        replica_id=f"host{NODE}",
        hostname=HOSTS[NODE],
        init_sync=False,
    )
    outer = torch.optim.SGD(net.parameters(), 0.7, momentum=0.9, nesterov=True)
    dist.barrier()
    with DiLoCo(
        manager, [net], optimizer, outer, SETTING, pin_memory=False, use_bucketization=True
    ):
        yield net
    dist.barrier()
    manager.shutdown(wait=False)
    if lighthouse:
        lighthouse.shutdown()


def queued_s() -> float:
    """How long this thread has been ready to run, and has had no core."""
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def main() -> None:
    workload.loss(copy.deepcopy(net), order[0]).backward()  # Loads the data, off the clock.
    steps, times_s, states = BATCHES // NODES, [], []

    def record() -> None:
        times_s.append(time.monotonic() - began)
        states.append(copy.deepcopy(net.state_dict()))

    def report() -> None:
        record()
        shares = waited_s / times_s[-1], (queued_s() - queued_before_s) / times_s[-1]
        print("Waits", json.dumps(shares), flush=True)
        if NODE == 0:
            torch.set_num_threads(len(os.sched_getaffinity(0)))  # The clock has stopped.
            losses = []
            for state in states:
                net.load_state_dict(state)
                losses.append(workload.test(net)[0])
            print("Curve", json.dumps([times_s, losses]), flush=True)

    with {"ibsync": with_ibsync, "diloco": with_diloco}.get(SYSTEM, with_gloo)() as model:
        began, queued_before_s = time.monotonic(), queued_s()
        for step in range(steps):
            if step and step % (steps // CURVE_POINTS) == 0:
                record()
            if NODE == 0 and time.monotonic() > began + LIMIT_S:
                print("Stopped at the limit", flush=True)
                report()
                peers.leave()  # The others wait in a collective, until the benchmark ends them.
            workload.train(model, optimizer, order[step * NODES + NODE], step * NODES)
    report()
    peers.leave()  # Freeing DDP can deadlock with Gloo's thread, over the GIL.


main()
