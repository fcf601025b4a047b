"""Extra state with objects in it, on which the ranks agree without pickle."""

import argparse
import collections
import dataclasses
import enum
import io
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from library.threads import run_ranks
from torch import nn

from ibsync import IBSync, InputError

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


class Normalizer:
    def __init__(self, seen):
        self.seen = seen

    def __call__(self, values):
        return values / self.seen

    def __eq__(self, other):
        return type(other) is Normalizer and vars(self) == vars(other)


class Options(dict):
    def __init__(self, **values):
        super().__init__(**values)
        self.__dict__ = self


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
    counter = type(f"Counter_{mode}", (itertools.count,), {})
    states = end_with(lambda number: (number, counter(number)), mode)
    assert [(number, next(each)) for number, each in states] == [(1, 1), (1, 2)]
    assert f"the model holds a Counter_{mode}, which only pickle could send" in caplog.text


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    scale: int


def make_generators(seed):
    others = random.Random(seed), np.random.RandomState(seed), np.random.default_rng(seed)
    return Slotted(seed), torch.Generator().manual_seed(seed), *others


def draw(state):
    slotted, generator, *others = state
    return slotted, torch.rand(1, generator=generator).item(), [each.random() for each in others]


def test_random_generators_and_slots_take_the_leaders_state(mode):
    assert list(map(draw, end_with(make_generators, mode))) == 2 * [draw(make_generators(1))]


@pytest.mark.parametrize("is_made_later", [False, True])
def test_random_generators_and_slots_come_back_from_a_checkpoint(mode, is_made_later, tmp_path):
    for seed in (1, 0):
        model = Stateful(None if is_made_later and not seed else make_generators(seed))
        with IBSync(model, checkpoint=tmp_path / "last.pt", mode=mode) as sync:
            sync.step()
    assert draw(model.state) == draw(make_generators(1))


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


GROWING = {
    "callable": Normalizer,
    "dict subclass": lambda number: {"options": Options(scale=number)},
    "made later": lambda number: Normalizer(number) if number else None,
    "dict subclass, made later": lambda number: Options(scale=number) if number else None,
    "growing list": lambda number: [Limits(Stage.LATE, each) for each in range(number)],
    "growing dict": lambda number: {each: Normalizer(each) for each in range(number)},
    "ordered": lambda number: collections.OrderedDict(seen=number),
}


def assert_alike(found, wanted):
    assert found == wanted and type(found) is type(wanted)
    for each in found.values() if isinstance(found, dict) else ():
        assert not isinstance(each, dict) or each.scale == each["scale"]


@pytest.mark.parametrize("make_state", GROWING.values(), ids=GROWING)
def test_ranks_agree_on_objects_that_only_the_leader_has_made(mode, make_state, caplog):
    def work(rank, join):
        with join(model := Stateful(make_state(0)), mode=mode):
            model.state = make_state(0 if rank else 3)
        return model.state

    for state in run_ranks(2, work):
        assert_alike(state, make_state(3))
    assert "pickle" not in caplog.text


@pytest.mark.parametrize("make_state", GROWING.values(), ids=GROWING)
def test_a_checkpoint_brings_objects_that_a_fresh_model_lacks(mode, make_state, tmp_path):
    for number in (3, 0):
        model = Stateful(make_state(number))
        with IBSync(model, checkpoint=tmp_path / "last.pt", mode=mode) as sync:
            sync.step()
    assert_alike(model.state, make_state(3))


def test_a_module_that_is_held_as_extra_state_takes_the_leaders_weights(mode):
    def make_state(number):
        nn.init.constant_((average := nn.Linear(1, 1)).weight, number)
        return [average]  # So that it is no submodule.

    assert [each.weight.item() for (each,) in end_with(make_state, mode)] == [1, 1]


def test_a_class_that_cannot_be_found_leaves_no_gap(mode, tmp_path, caplog):
    record = type(f"Record_{mode}", (), {})
    states = end_with(lambda number: [record()] if number == 1 else [], mode)
    assert [len(each) for each in states] == [1, 0] and f"a Record_{mode}" in caplog.text

    with IBSync(Stateful([record()]), checkpoint=tmp_path / "last.pt", mode=mode) as sync:
        sync.step()
    with pytest.raises(InputError, match=f"holds a Record_{mode}, .* Make one when"):
        IBSync(Stateful([]), checkpoint=tmp_path / "last.pt", mode=mode)
