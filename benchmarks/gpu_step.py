"""The time of a training step on one GPU, alone and under `IBSync`.

    python benchmarks/gpu_step.py [--models gpt2 resnet50] [--max-staleness N...] [--json FILE]

The job's second rank runs on this machine's CPU, so that it takes none of the GPU's time. It
changes all its weights as often as the GPU does, or as often as it can, and they talk over UDP on
loopback. Each model is timed with the default staleness bound, at which that link may hold it up,
and with one that it never reaches, which leaves the cost on the GPU and on the loop's thread.
Steps use bfloat16 autocast and synthetic data. --rehearse runs small sizes on the CPU.
"""

import argparse
import json
import multiprocessing
import socket
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ibsync import IBSync


@dataclass(frozen=True)
class Sizes:
    device: str = "cuda"
    rounds: int = 3
    steps: int = 30
    warm_steps: int = 6
    blocks: int = 12
    words: int = 50304
    tokens: tuple[int, int] = (16, 1024)
    images: tuple[int, ...] = (256, 3, 224, 224)


REHEARSAL = Sizes("cpu", 1, 1, 1, 1, 256, (1, 8), (2, 3, 32, 32))


class Gpt2(nn.Module):
    """A transformer of GPT-2 small's size: 124 million weights."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.words, 768)
        self.places = nn.Embedding(sizes.tokens[1], 768)
        nn.init.normal_(self.tokens.weight, std=0.02)
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(768, 12, 3072, **options) for _ in range(sizes.blocks)
        )
        self.norm = nn.LayerNorm(768)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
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


def resnet50(_: Sizes) -> nn.Module:
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if width > 64 and not block else 1))
            inputs = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


MODELS = {"gpt2": Gpt2, "resnet50": resnet50}


def make_step(name: str, sizes: Sizes):
    """Return the model, its optimizer, and a function that trains one step."""
    model = MODELS[name](sizes).to(sizes.device)
    if name == "gpt2":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        inputs = torch.randint(sizes.words, sizes.tokens, device=sizes.device)
        labels = inputs.roll(-1).flatten()
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        inputs = torch.randn(sizes.images, device=sizes.device).to(
            memory_format=torch.channels_last
        )
        labels = torch.randint(1000, sizes.images[:1], device=sizes.device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=sizes.device == "cuda"):
            loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()

    return model, optimizer, step


def time_steps(step, sizes: Sizes) -> float:
    """Return the mean time of a step in milliseconds."""
    for count in (sizes.warm_steps, sizes.steps):
        began = time.perf_counter()
        for _ in range(count):
            step()
        getattr(torch, sizes.device).synchronize()
    return 1000 * (time.perf_counter() - began) / sizes.steps


def run_peer(name: str, sizes: Sizes, options: dict, step_s: float, done) -> None:
    torch.set_num_threads(min(4, torch.get_num_threads()))
    model = MODELS[name](sizes)
    with IBSync(model, server="127.0.0.1", **options) as sync:
        due = time.monotonic()
        while not done.wait(max(0, due - time.monotonic())):
            due = time.monotonic() + step_s
            torch._foreach_mul_([each.data for each in model.parameters()], 1 - 1e-5)
            sync.step()


def measure(name: str, sizes: Sizes, max_staleness: int | None) -> dict:
    model, optimizer, step = make_step(name, sizes)
    alone = [time_steps(step, sizes) for _ in range(sizes.rounds)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        options = {"port": probe.getsockname()[1], "interface": "lo", "transport": "udp"}
    options["max_staleness"] = max_staleness
    spawning = multiprocessing.get_context("spawn")
    done = spawning.Event()
    peer = spawning.Process(target=run_peer, args=(name, sizes, options, alone[-1] / 1000, done))
    peer.start()
    with IBSync(model, optimizer, clients=1, **options) as sync:
        try:
            synced = [time_steps(step, sizes) for _ in range(sizes.rounds)]
        finally:
            done.set()
        stats = sync.stats()
    peer.join()
    before, after = statistics.median(alone), statistics.median(synced)
    bound = "the default bound" if max_staleness is None else f"a bound of {max_staleness}"
    print(
        f"{name} with {bound}: {before:.1f} ms alone and {after:.1f} ms under IBSync "
        f"({min(synced):.1f} to {max(synced):.1f}), {after / before - 1:+.1%}. "
        f"Staleness {stats['staleness']:.1f}; {1000 * stats['waited_s'] / stats['steps']:.1f} ms "
        f"of each step spent at its bound; the peer took {sync.steps - stats['steps']} steps to "
        f"the GPU's {stats['steps']}"
    )
    return {
        "work": f"A step of {name}, with {bound}",
        "unit": "ms",
        "samples": {"ibsync": synced, "alone": alone},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--max-staleness", type=int, nargs="+", default=[None, 1000])
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    sizes = REHEARSAL if args.rehearse else Sizes()
    if not args.rehearse and not torch.cuda.is_available():
        parser.exit(2, "This benchmark needs a GPU, and torch sees none.\n")
    device = "A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}")
    torch.backends.cudnn.benchmark = True
    rows = [measure(name, sizes, bound) for name in args.models for bound in args.max_staleness]
    if args.json:
        args.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
