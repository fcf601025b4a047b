"""A small transformer learns to predict the next byte of a text, by AdamW.

    python examples/transformer.py
    torchrun --nproc-per-node 4 examples/transformer.py

The text is the language reference that comes with Python, or the file that --text names.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader

from ibsync import IBSync

BATCH, CONTEXT, WIDTH, WARM_UP = 8, 32, 48, 100
MIN_TEXT_BYTES = 10_000


class Transformer(nn.Module):
    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.position = nn.Parameter(0.05 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 3, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.output = nn.Linear(WIDTH, symbols)
        self.output.weight = self.embedding.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, passages: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each symbol from those before it."""
        states = self.embedding(passages[:, :-1]) + self.position
        for layer in self.layers:
            states = layer(states, self.mask, is_causal=True)
        scores = self.output(self.norm(states))
        return nn.functional.cross_entropy(scores.flatten(0, 1), passages[:, 1:].flatten())


def cut_text(text: bytes) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Return passages to train on, every tenth passage to test on, and the number of symbols."""
    symbols, codes = torch.tensor(list(text)).unique(return_inverse=True)
    passages = codes.unfold(0, CONTEXT + 1, CONTEXT)
    held_out = torch.arange(len(passages)) % 10 == 0
    return passages[~held_out], passages[held_out], len(symbols)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"{args.text}: {error.strerror}. Give --text a text file.")
    if args.epochs < 1 or len(text) < MIN_TEXT_BYTES:
        parser.error(f"It needs at least one epoch, and {MIN_TEXT_BYTES} bytes of text.")
    train, test, symbols = cut_text(text)

    local_ranks = map(os.getenv, ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"))
    gpu = int(next(filter(None, local_ranks), 0))
    device = torch.device(f"cuda:{gpu}" if gpu < torch.cuda.device_count() else "cpu")
    torch.manual_seed(args.seed)
    model = Transformer(symbols).to(device)
    groups = [
        {"params": [each for each in model.parameters() if each.dim() > 1]},
        {"params": [each for each in model.parameters() if each.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, weight_decay=0.01, fused=True)

    with IBSync(model, optimizer) as sync:
        sampler = sync.sampler(train, seed=args.seed)
        loader = DataLoader(train, BATCH, sampler=sampler)
        steps, warm_up = args.epochs * len(loader), WARM_UP * len(sampler) / len(train)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps)
        )
        sync.follow(schedule)
        for epoch in range(sampler.epoch, args.epochs):
            for passages in loader:
                optimizer.zero_grad()
                loss = model(passages.to(device))
                loss.backward()
                optimizer.step()
                schedule.step()
            if sync.is_leader:
                print(f"Epoch {epoch + 1}: step {sync.steps}")

    if sync.is_leader:
        with torch.no_grad():
            print(f"Test loss: {model(test.to(device)).item():.4f}")


if __name__ == "__main__":
    main()
