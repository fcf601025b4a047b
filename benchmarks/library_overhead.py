"""What `IBSync` adds to a step of a model of many small tensors, in each mode.

    python benchmarks/library_overhead.py [--layers N ...]

Two ranks on loopback train a stack of small linear and BatchNorm layers, first without `IBSync` and
then with it. The figure is the difference in the training thread's own time.
"""

import argparse
import multiprocessing
import socket
import statistics
import time

import torch
from torch import nn

from ibsync import IBSync

WARM_STEPS, STEPS = 40, 100


def run_rank(index: int, port: int, mode: str, layers: int) -> None:
    torch.set_num_threads(1)
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)) for _ in range(layers))
    model, inputs = nn.Sequential(*blocks), torch.randn(8, 32)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step_ms() -> float:
        times_s = []
        for _ in range(WARM_STEPS + STEPS):
            began = time.thread_time()
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            times_s.append(time.thread_time() - began)
        return 1000 * statistics.median(times_s[WARM_STEPS:])

    alone_ms = step_ms()
    address = {"server": "127.0.0.1"} if index else {"clients": 1}
    with IBSync(model, optimizer, mode=mode, port=port, interface="lo", **address):
        added_ms = step_ms() - alone_ms
    if not index:
        tensors = len(model.state_dict())
        print(f"{mode}, {tensors} tensors: {alone_ms:.1f} ms alone, and {added_ms:.1f} ms more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 50])
    args, forking = parser.parse_args(), multiprocessing.get_context("fork")
    for mode in ("async", "sync"):
        for layers in args.layers:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                job = probe.getsockname()[1], mode, layers
            ranks = [forking.Process(target=run_rank, args=(index, *job)) for index in range(2)]
            for each in ranks:
                each.start()
            for each in ranks:
                each.join()


if __name__ == "__main__":
    main()
