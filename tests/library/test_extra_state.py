"""Extra state with objects in it, on which the ranks agree without pickle."""

import argparse
import collections
import dataclasses
import enum
import io
import random
from typing import NamedTuple

import pytest
import torch
from library.threads import run_ranks
from torch import nn

from ibsync import IBSync

pytestmark = pytest.mark.parametrize("mode", ["async", "sync"])


class Stage(enum.Enum):
    EARLY, LATE = range(2)


class Limits(NamedTuple):
    stage: Stage
    most: int


@dataclasses.dataclass(frozen=True)
class Scaling:
    history: torch.Tensor
    limits: Limits
    convert: object


class Stateful(nn.Linear):
    def __init__(self, state):
        super().__init__(1, 1)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def end_with(make_state, mode):
    def work(rank, join):
        with join(model := Stateful(make_state(0)), mode=mode):
            model.state = make_state(rank + 1)
        return model.state

    return run_ranks(2, work)


def test_objects_take_the_leaders_values(mode):
    def make_state(number):
        limits = Limits(list(Stage)[number % 2], number)
        options = argparse.Namespace(seen=[number, io.BytesIO(bytes([number]))])
        options.itself = options
        return {"scaling": Scaling(torch.full([2], number), limits, abs), "options": options}

    for state in end_with(make_state, mode):
        scaling, (number, file) = state["scaling"], state["options"].seen
        assert (scaling.history.tolist(), scaling.convert) == ([1, 1], abs)
        assert (scaling.limits.stage, scaling.limits.most) == (Stage.LATE, 1)
        assert (number, file.getvalue()) == (1, b"\1")


def test_an_object_that_hides_its_state_stays_and_is_named(mode, caplog):
    generator = type(f"Generator_{mode}", (random.Random,), {})
    states = end_with(lambda number: (number, generator(number)), mode)
    assert [number for number, _ in states] == [1, 1]
    assert [each.random() for _, each in states] == [random.Random(n).random() for n in (1, 2)]
    assert f"the model holds a Generator_{mode}, which only pickle could send" in caplog.text


@pytest.mark.parametrize("default", [int, lambda: 0])
def test_a_default_dict_stays_one(mode, default):
    states = end_with(lambda number: collections.defaultdict(default, seen=number), mode)
    assert [(each["seen"], each["new"]) for each in states] == [(1, 0)] * 2


def test_objects_come_back_from_a_checkpoint(mode, tmp_path):
    for number in (1, 0):
        model = Stateful(Scaling(torch.full([2], number), Limits(list(Stage)[number], number), abs))
        with IBSync(model, checkpoint=tmp_path / "last.pt", mode=mode) as sync:
            sync.step()
    assert (model.state.history.tolist(), model.state.limits) == ([1, 1], Limits(Stage.LATE, 1))
