"""Trains LeNet on two ranks in sync mode, beside torch's DDP over Gloo and over ibsync's backend.

    python benchmarks/sync_mode.py [--steps N] [--turns N] [--json FILE]

Each rank has one thread and a batch of 64, and all talk by TCP. ib-train reads Fashion-MNIST from
its LMDB (make it with `ibsync data fashion-mnist`), and is timed from its first step. DDP is given
random batches that are in memory already, and is timed after a warm-up, in both of torch's layouts.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RANKS, BATCH, WARM_UP = 2, 64, 10
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "IBSYNC_SHM": "off", "GLOO_SOCKET_IFNAME": "lo"}
PEERS = {
    "DDP over Gloo": ("gloo", "contiguous_format"),
    "DDP over Gloo, channels last": ("gloo", "channels_last"),
    "DDP over ibsync, channels last": ("ibsync", "channels_last"),
}


def ib_train(steps, folder):
    fields = {"max_iter": steps, "test_interval": 0, "snapshot_prefix": f"{folder}/lenet"}
    command = [sys.executable, ROOT / "bin/ib-train", "solvers/lenet/solver.prototxt", "1"]
    command += [f"--local={RANKS}", "--mode=sync", "--transport=udp"]
    command += [f"--set={name}={value}" for name, value in fields.items()]
    log = subprocess.run(command, cwd=ROOT, env=ENV, capture_output=True, text=True).stderr
    if not (found := re.search(r"Throughput: ([\d.]+) images/s", log)):
        sys.exit(log)
    return float(found[1])


def ddp(steps, folder):
    """Every peer's images/s."""
    command = [sys.executable, __file__, f"--steps={steps}", f"--folder={folder}"]
    ranks = [
        subprocess.Popen([*command, f"--rank={rank}"], env=ENV, stdout=subprocess.PIPE)
        for rank in range(RANKS)
    ]
    return min((json.loads(rank.communicate()[0]) for rank in ranks), key=lambda r: sum(r.values()))


def be_a_ddp_rank(rank, steps, folder):
    import torch
    import torch.distributed as dist
    from torch import nn

    import ibsync
    from ibsync.bench import peers

    peers.tune()
    ibsync.register_backend()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    rates = {}
    for name, (backend, layout_name) in PEERS.items():
        layout = getattr(torch, layout_name)
        net = nn.Sequential(
            *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(inplace=True), nn.Linear(500, 10)),
        ).to(memory_format=layout)
        model = nn.parallel.DistributedDataParallel(
            net, process_group=dist.new_group(backend=backend), gradient_as_bucket_view=True
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.0005)
        images = [torch.rand(BATCH, 1, 28, 28).to(memory_format=layout) for _ in range(16)]
        labels = torch.randint(10, (16, BATCH))
        for step in range(-WARM_UP, steps):
            if step == 0:
                began = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[step % 16]), labels[step % 16]).backward()
            optimizer.step()
        rates[name] = steps * RANKS * BATCH / (time.perf_counter() - began)
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(rates), flush=True)
    peers.leave()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--steps", type=int, default=200)
    add("--turns", type=int, default=3)
    add("--json", type=Path, metavar="FILE")
    add("--rank", type=int, help=argparse.SUPPRESS)
    add("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder:
        return be_a_ddp_rank(arguments.rank, arguments.steps, arguments.folder)
    samples = {name: [] for name in ("ib-train --mode sync", *PEERS)}
    for _ in range(arguments.turns):
        with tempfile.TemporaryDirectory() as folder:
            rates = [ib_train(arguments.steps, folder), *ddp(arguments.steps, folder).values()]
        for values, rate in zip(samples.values(), rates, strict=True):
            values.append(rate)
    ours = statistics.median(next(iter(samples.values())))
    for name, values in samples.items():
        rate = statistics.median(values)
        print(
            f"{name:32}{rate:8.0f} images/s ({min(values):.0f} to {max(values):.0f}); "
            f"sync mode has {ours / rate:.2f} times that"
        )
    if arguments.json:
        work = f"LeNet in step on {RANKS} ranks"
        arguments.json.write_text(
            json.dumps([{"work": work, "unit": "images/s", "samples": samples}])
        )


if __name__ == "__main__":
    main()
