"""Small nets of the usual kinds, with their data. Each takes a few milliseconds for a step."""

import functools
import re
import sysconfig
from collections import Counter
from pathlib import Path

import lmdb
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ibsync.caffe.caffe_pb2 import Datum

Examples = tuple[Tensor, Tensor]  # Inputs, and the classes to predict.
CONTEXT = 16
WORDS = 512


@functools.cache
def images(part: str, side: int) -> Examples:
    """Fashion-MNIST's "train" or "test" part."""
    database = lmdb.open(f"data/fashion-mnist/{part}_lmdb", readonly=True, lock=False)
    with database, database.begin() as reader:
        datums = [Datum.FromString(value) for _, value in reader.cursor()]
    pixels = np.frombuffer(b"".join(each.data for each in datums), np.uint8) / np.float32(256)
    scaled = functional.adaptive_avg_pool2d(torch.from_numpy(pixels).view(-1, 1, 28, 28), side)
    return (scaled - 0.29) / 0.35, torch.tensor([each.label for each in datums])


@functools.cache
def _text(part: str) -> str:
    """The modules of Python's standard library. Every eighth is for the test."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    chosen = [path for index, path in enumerate(paths) if (index % 8 == 0) == (part == "test")]
    return re.sub(" +", " ", "".join(path.read_text() for path in chosen))


def _shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


@functools.cache
def characters(part: str) -> Examples:
    """Runs of text that do not overlap, and the character after each of theirs."""
    codes = torch.tensor(list(_text(part).encode("ascii", "replace")))
    rows = _shuffled(codes.unfold(0, CONTEXT + 1, CONTEXT + 1))
    return rows[:, :-1], rows[:, 1:]


@functools.cache
def words(part: str) -> Examples:
    """Two words, and the one after them. All but the commonest words are one."""
    split = re.compile(r"\w+|\S").findall
    common = Counter(split(_text("train"))).most_common(WORDS - 1)
    codes = {word: code for code, (word, _) in enumerate(common, 1)}
    text = torch.tensor([codes.get(each, 0) for each in split(_text(part))])
    rows = _shuffled(text.unfold(0, 3, 1))
    return rows[:, :2] + torch.tensor([0, WORDS]), rows[:, 2]


def perceptron() -> nn.Module:
    layers = nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(nn.Flatten(), *layers)


class Residual(nn.Module):
    """ResNet's basic block, under the names that its published weights have."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, 1, 1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs + self.bn2(self.conv2(self.bn1(self.conv1(inputs)).relu()))).relu()


def resnet() -> nn.Module:
    stem = nn.Conv2d(1, 16, 4, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    head = nn.AvgPool2d(2), nn.Flatten(), nn.Linear(144, 10)
    return nn.Sequential(*stem, Residual(16), *head)


@functools.cache
def _imagenet_weights() -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def pretrained_resnet() -> nn.Module:
    """The stem and first block of a ResNet-18 that has learnt ImageNet, under a new classifier."""
    weights = _imagenet_weights()
    stem, norm, block = nn.Conv2d(1, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), Residual(64)
    stem.load_state_dict({"weight": weights["conv1.weight"].sum(1, keepdim=True)})
    for layer, prefix in ((norm, "bn1."), (block, "layer1.0.")):
        layer.load_state_dict({name: weights[prefix + name] for name in layer.state_dict()})
    pool, head = nn.MaxPool2d(3, 2, 1), nn.Linear(1024, 10)
    return nn.Sequential(stem, norm, nn.ReLU(), pool, block, nn.Flatten(), head)


class Transformer(nn.Module):
    """A causal language model of two layers."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, width)
        self.places = nn.Parameter(torch.zeros(CONTEXT, width))
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.tokens(inputs) + self.places
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width, bias=False)
        widen, narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), widen, nn.ReLU(), narrow)

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.project(hidden).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


def embeddings() -> nn.Module:
    table = nn.EmbeddingBag(2 * WORDS, 16, mode="sum", sparse=True)
    nn.init.normal_(table.weight, std=0.1)
    return nn.Sequential(table, nn.Linear(16, WORDS))
