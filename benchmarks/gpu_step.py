"""The time of a training step on one GPU, alone and under `IBSync`.

    python benchmarks/gpu_step.py [--models gpt2 resnet50] [--max-staleness N] [--json FILE]

The job's second rank runs on this machine's CPU, so that it takes none of the GPU's time. It
changes all its weights as often as the GPU does, or as often as it can, and they talk over UDP on
loopback. Both ranks have the default options. Steps use bfloat16 autocast and synthetic data.
"""

import argparse
import json
import multiprocessing
import socket
import statistics
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ibsync import IBSync

ROUNDS, STEPS, WARM_STEPS = 3, 40, 10


class Gpt2(nn.Module):
    """A transformer of GPT-2 small's size: 124 million weights."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(50304, 768), nn.Embedding(1024, 768)
        nn.init.normal_(self.tokens.weight, std=0.02)
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(768, 12, 3072, **options) for _ in range(12)
        )
        self.norm = nn.LayerNorm(768)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(1024, tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return functional.linear(self.norm(hidden), self.tokens.weight).flatten(0, 1)


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU(True)),
            *(convolution(width, width, 3, stride), nn.ReLU(True)),
            convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.branch(images) + self.shortcut(images)).relu_()


def resnet50() -> nn.Module:
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if width > 64 and not block else 1))
            inputs = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


MODELS = {"gpt2": Gpt2, "resnet50": resnet50}


def make_step(name: str):
    """Return the model, its optimizer, and a function that trains one step."""
    model = MODELS[name]().cuda()
    if name == "gpt2":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        inputs = torch.randint(50257, (16, 1024), device="cuda")
        labels = inputs.roll(-1).flatten()
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        inputs = torch.randn(256, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
        labels = torch.randint(1000, (256,), device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()

    return model, optimizer, step


def time_steps(step) -> float:
    """Return the mean time of a step in milliseconds."""
    for count in (WARM_STEPS, STEPS):
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began) / STEPS


def run_peer(name: str, options: dict, step_s: float, done) -> None:
    torch.set_num_threads(4)
    model = MODELS[name]()
    with IBSync(model, server="127.0.0.1", **options) as sync:
        due = time.monotonic()
        while not done.wait(max(0, due - time.monotonic())):
            due = time.monotonic() + step_s
            torch._foreach_mul_([each.data for each in model.parameters()], 1 - 1e-5)
            sync.step()


def measure(name: str, max_staleness: int | None) -> dict:
    model, optimizer, step = make_step(name)
    alone = [time_steps(step) for _ in range(ROUNDS)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        options = {"port": probe.getsockname()[1], "interface": "lo", "transport": "udp"}
    options["max_staleness"] = max_staleness
    spawning = multiprocessing.get_context("spawn")
    done = spawning.Event()
    peer = spawning.Process(target=run_peer, args=(name, options, alone[-1] / 1000, done))
    peer.start()
    with IBSync(model, optimizer, clients=1, **options) as sync:
        try:
            synced = [time_steps(step) for _ in range(ROUNDS)]
        finally:
            done.set()
        stats = sync.stats()
    peer.join()
    before, after = statistics.median(alone), statistics.median(synced)
    print(
        f"{name}: {before:.1f} ms alone and {after:.1f} ms under IBSync "
        f"({min(synced):.1f} to {max(synced):.1f}), {after / before - 1:+.1%}. "
        f"Staleness {stats['staleness']:.1f}; {1000 * stats['waited_s'] / stats['steps']:.1f} ms "
        f"of each step spent at its bound; the peer took {sync.steps - stats['steps']} steps to "
        f"the GPU's {stats['steps']}"
    )
    return {
        "work": f"A step of {name}",
        "unit": "ms",
        "samples": {"ibsync": synced, "alone": alone},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--max-staleness", type=int)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This benchmark needs a GPU, and torch sees none.\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.backends.cudnn.benchmark = True
    rows = [measure(name, args.max_staleness) for name in args.models]
    if args.json:
        args.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
