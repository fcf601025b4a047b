"""One process of DDP on the same net, for `bench train --against ddp`."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn import functional

from ibsync.bench import peers
from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.module import load_caffe
from ibsync.cluster.tcp.connection import format_address


def main() -> None:
    """Train for the steps that the arguments give, and print the time taken."""
    path, host, port, rank, size, device_name, warm_up_steps, steps, wire, precision = sys.argv[1:]
    peers.tune()
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    address = f"tcp://{format_address(host, int(port))}"
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, address, rank=int(rank), world_size=int(size))

    source, *layers = (layer.param for layer in load_net(Path(path)).layers)
    # Caffe's loss layer would check the labels, and so wait for a GPU in each step.
    losses = (layer for layer in layers if layer.type == "SoftmaxWithLoss")
    weights = {layer.bottom[0]: [*layer.loss_weight, 1][0] for layer in losses}
    shape = tuple(source.dummy_data_param.shape[0].dim)
    net = load_caffe(path, outputs=list(weights)).train()
    net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = torch.nn.parallel.DistributedDataParallel(
        net, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    if wire not in ("auto", "fp32"):
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    learnt = [each for each in net.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(learnt, 1e-4, 0.9, weight_decay=1e-4, fused=True)
    images = torch.empty(shape, device=device, memory_format=torch.channels_last)
    labels = torch.empty(shape[0], dtype=torch.int64, device=device)

    def train(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
                result = model(data=images.uniform_(-1, 1))
            labels.random_(9)
            scores = result if len(weights) > 1 else dict.fromkeys(weights, result)
            torch.autograd.backward(
                [
                    weights[name] * functional.cross_entropy(each.flatten(1).float(), labels)
                    for name, each in scores.items()
                ]
            )
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    train(int(warm_up_steps))
    print(f"Took {train(int(steps))} s", flush=True)
    dist.destroy_process_group()
    peers.leave()
