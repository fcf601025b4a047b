"""Hosts of several processes with Gloo between them, forked from the test's own."""

import logging
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ibsync
import ibsync.library.host.start
import ibsync.library.interface
from harness import free_port
from harness.processes import PATIENCE_S, started

_forks = multiprocessing.get_context("fork")


class Net(nn.Module):
    """It has tied weights, buffers, and shards that are uneven or empty."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm = nn.Linear(6, 7), nn.BatchNorm1d(7)
        self.one, self.other = nn.Linear(7, 7), nn.Linear(7, 7)
        self.other.weight = self.one.weight
        self.last = nn.Linear(7, 1)

    def forward(self, rows):
        hidden = self.norm(self.first(rows)).tanh()
        return self.last(self.other(self.one(hidden).tanh()).tanh())


def loss_of(net, rows):
    inputs = torch.sin(torch.as_tensor(rows)[:, None] * torch.arange(1.0, 7.0))
    inputs = torch.cat([inputs, -inputs])  # BatchNorm needs two.
    return (net(inputs).float() - inputs[:, :1]).square().mean()


def take_step(net, optimizer, rows):
    optimizer.zero_grad()
    loss_of(net, rows).backward()
    optimizer.step()


def wrap(net, kind, **options):
    group = ibsync.host_group() or dist.group.WORLD
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(net, process_group=group, **options)
    mesh = DeviceMesh.from_group(group, "cpu")
    if isinstance(net, Net):
        fully_shard(net.first, mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


def whole(value):
    """A state with all of each tensor, as lists. It is collective."""
    if isinstance(value, nn.Module):
        return whole(getattr(value, "module", value).state_dict())
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    value = value.full_tensor() if isinstance(value, DTensor) else value
    return value.tolist() if torch.is_tensor(value) else value


class Processes:
    """One torch job, each of whose processes returns `work(*arguments)`."""

    def __init__(self, size, work, *arguments, **variables):
        common = {**os.environ, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
        common |= {"GLOO_SOCKET_IFNAME": "lo", "IBSYNC_INTERFACE": "lo", "IBSYNC_TRANSPORT": "udp"}
        common |= {"IBSYNC_JOIN_TIMEOUT": PATIENCE_S, "IBSYNC_PEER_TIMEOUT": 60, **variables}
        self.children, self._pipes = [], []
        for index in range(size):
            ours, theirs = _forks.Pipe(duplex=False)
            place = {**common, "RANK": index, "LOCAL_RANK": index}
            child = _forks.Process(target=_run, args=(place, theirs, work, arguments))
            child.start()
            theirs.close()
            self.children.append(child)
            self._pipes.append(ours)
        started.append(self)  # Each test's are ended after it.

    def outcomes(self):
        """For each process, its result or its error's text, and its log. None if it was killed."""
        found, deadline = [], time.monotonic() + PATIENCE_S
        for pipe in self._pipes:
            assert wait([pipe], max(0, deadline - time.monotonic())), f"One hangs, after {found}"
            try:
                found.append(pipe.recv())
            except EOFError:
                found.append(None)
        return found

    def results(self):
        outcomes = self.outcomes()
        assert all(each and "result" in each for each in outcomes), outcomes
        return [each["result"] for each in outcomes]

    def end(self):
        for child in self.children:
            child.kill()
        for child in self.children:
            child.join()


def start_hosts(sizes, work, *arguments, **variables):
    """Return a function that starts the host with a given number, and those that it has started."""
    peers = ",".join(f"127.0.0.1:{free_port()}" for _ in sizes)

    def start(host, *own):
        given = own or arguments
        return Processes(sizes[host], work, host, *given, IBSYNC_PEERS=peers, **variables)

    return start, [start(host) for host in range(len(sizes))]


def _run(place, pipe, work, arguments):
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(1)
    lines, handler, log = [], logging.Handler(), logging.getLogger("ibsync")
    handler.emit = lambda record: lines.append(record.getMessage())
    log.handlers = [handler]
    if "TEST_LOG" in place:
        log.addHandler(logging.FileHandler(place["TEST_LOG"]))
    log.setLevel(logging.INFO)
    try:
        dist.init_process_group("gloo")
        outcome = {"result": work(*arguments)}
    except BaseException as error:
        traceback.print_exc()
        outcome = {"error": f"{type(error).__name__}: {error}"}
    pipe.send(outcome | {"log": "\n".join(lines)})
    os._exit(0)
