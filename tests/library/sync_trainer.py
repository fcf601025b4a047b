"""A rank in sync mode that trains until a file exists: sync_trainer.py NAME FOLDER OPTIONS.

It records whose gradients were in each step, so that `replay` can take the same steps alone.
SIGUSR1 makes it hold the GIL for a while.
"""

import ctypes
import json
import logging
import signal
import sys
from pathlib import Path

import torch
from torch import nn

from ibsync import IBSync

NAMES, HOLD_S = 16, 5


class History(list):
    def state_dict(self):
        return {"names": list(self)}

    def load_state_dict(self, state):
        self[:] = state["names"]


def make(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 16)
    model = nn.Sequential(*layers).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    model.marks = nn.Parameter(torch.zeros(NAMES, dtype=torch.float64))
    return model, optimizer


def train(model, optimizer, step, names):
    model.zero_grad()
    seeds = (torch.Generator().manual_seed(NAMES * step + name) for name in names)
    x = torch.cat([torch.randn(4, 16, generator=each, dtype=torch.float64) for each in seeds])
    ((model(x) - x.flip(1)).square().mean() + model.marks[names].sum()).backward()
    optimizer.step()


def replay(history):
    model, optimizer = make(0)
    for step, names in enumerate(history):
        train(model, optimizer, step, names)
    return model.state_dict()


def main(name, folder, options):
    logging.basicConfig(level=logging.INFO)
    holds, history, told = [], History(), None
    signal.signal(signal.SIGUSR1, lambda *_: holds.append(HOLD_S))
    model, optimizer = make(options.pop("seed"))
    with IBSync(model, optimizer, mode="sync", state={"history": history}, **options) as sync:
        while not (folder / "end").exists():
            if holds:
                print("holding", flush=True)
                ctypes.PyDLL(None).sleep(holds.pop())
            counted = sync.stats()["steps"]
            train(model, optimizer, sync.steps, [name])
            if sync.stats()["steps"] == counted:  # It has rejoined in the middle of this step.
                told = None
                continue
            history.append(model.marks.grad.nonzero().flatten().tolist())
            if told != history[-1]:
                print("with", *(told := history[-1]), "now", flush=True)
    torch.save([model.state_dict(), list(history), sync.steps], folder / f"{name}.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
