"""What a rank gets when it joins a running job."""

import contextlib
import copy
import sys
import threading

import numpy as np
import pytest
import torch
from library.late import Killed, run_with_joiners, wait_for_joiner
from library.problems import assert_same, copy_state, loss_of, make_net, train
from library.threads import start_ranks
from torch.utils.data import DataLoader

from harness.processes import PATIENCE_S, wait_until
from ibsync import ClusterError, IBSync, InputError
from ibsync.library.model import optimizer_state
from ibsync.library.model.instances import find_instances


class Box:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize("leader", ["steps", "idles", "waits in a call", "has closed"])
def test_a_joiner_gets_all_state_whatever_the_leader_does(device, leader):
    """The state takes several pieces."""
    may_join, has_joined = threading.Event(), threading.Event()

    def work(index, join):
        net, box = make_net(index, device), Box(None)
        optimizer = torch.optim.Adam(net.parameters())
        with join(net, optimizer, state={"box": box}) as sync:
            if index == 2:
                has_joined.set()
                return copy.deepcopy(optimizer.state_dict()["state"]), box.value, sync.steps
            box.value = np.arange(1_500_000), index
            train(net, optimizer, 10)
            optimizer.zero_grad()
            sync.barrier()
            wait_until(lambda: sync.steps >= 20)
            may_join.set()
            if index == 1 or leader == "idles":
                assert has_joined.wait(PATIENCE_S)
            elif leader == "steps":
                wait_until(lambda: optimizer.step() or has_joined.is_set())
            if leader == "waits in a call":
                sync.barrier()
        return optimizer.state_dict()["state"]

    leaders, _, (state, (array, owner), steps) = run_with_joiners(2, 1, work, may_join)
    assert_same(state, leaders)
    assert np.array_equal(array, np.arange(1_500_000)) and owner == 0 and steps >= 20


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_an_older_checkpoint_on_a_joiner_does_no_harm(mode):
    may_join, has_stepped, old = threading.Event(), threading.Event(), {}

    def work(index, join):
        net, box = make_net(), Box("first")
        optimizer = torch.optim.Adam(net.parameters(), 0.01)
        with join(net, optimizer, state={"box": box}, mode=mode) as sync:
            parts = {"net": net, "optimizer": optimizer, "box": box, "sync": sync}
            sampler = sync.sampler(4)
            if index:
                [each.load_state_dict(old[name]) for name, each in parts.items()]
                train(net, optimizer, 1)
                has_stepped.set()
                counts = {int(each["step"]) for each in optimizer.state.values()}
                result = copy_state(net), min(counts), box.value, sampler.epoch, sync.steps
                sync.stop()
            else:
                train(net, optimizer, 1)
                old.update({name: copy.deepcopy(each.state_dict()) for name, each in parts.items()})
                for _ in range(10):
                    [train(net, optimizer, 1) for _ in sampler]
                box.value, optimizer.param_groups[0]["lr"] = "later", 0.0
                sync.flush()
                result = copy_state(net)
                may_join.set()
            while not sync.stopped:
                train(net, optimizer, 1)
        return result

    learnt, (weights, count, value, epoch, steps) = run_with_joiners(1, 1, work, may_join)
    torch.testing.assert_close(weights, learnt)
    assert count > 41 and steps > 41 and (value, epoch) == ("later", 10)


@pytest.mark.parametrize("differs_in", ["backward passes", "optimizers"])
def test_in_sync_mode_a_joiners_own_count_of_batches_ends_no_other_rank(differs_in):
    may_join, has_joined = threading.Event(), threading.Event()

    def work(index, join):
        net = make_net(index)
        optimizers = [torch.optim.SGD(net[layer].parameters(), 0.01) for layer in (0, -1)]
        with contextlib.suppress(ClusterError), join(net, optimizers, mode="sync") as sync:
            loader = DataLoader(range(120), 4, sampler=sync.sampler(120))
            for batch, rows in enumerate(loader):
                if (index, batch) == (0, 3):
                    may_join.set()
                    wait_for_joiner(sync, has_joined)
                loss_of(net, rows).backward()
                if differs_in == "optimizers":
                    optimizers[0].step() if batch % 2 else None
                elif batch % 3 != 2 and batch != 9:
                    continue
                optimizers[1].step()
                net.zero_grad()
            sync.close()
            return copy_state(net)

    first, joiners = run_with_joiners(1, 1, work, may_join)
    assert first is not None
    assert_same(joiners, first if differs_in == "backward passes" else None)


def test_state_that_cannot_be_sent_is_refused_at_the_start():
    array = np.zeros(3, np.float32)
    for state, message in [
        ([Box(1)], "dict of objects by name"),
        ({"model": Box(1)}, "has the name 'model'"),
        ({"count": 3}, "lacks state_dict"),
        ({"box": Box(print)}, r"state\['box'\] holds a builtin_function"),
        ({"box": Box(np.array([print]))}, "holds a ndarray"),
    ]:
        with pytest.raises(InputError, match=message):
            IBSync(array, state=state)
    futures = start_ranks(2, lambda index, join: join(array.copy(), state={"ab"[index]: Box(1)}))
    assert all("the names in state=" in str(each.exception()) for each in futures)


@pytest.mark.parametrize("is_terminated", [False, True])
def test_the_leader_goes_just_as_a_joiner_asks_for_the_state(is_terminated):
    """After SIGTERM it serves the joiner first. Else the joiner must not train from epoch 0."""
    may_join, leading = threading.Event(), []

    class Fatal(Box):
        def state_dict(self):
            if leading and not leading[0]._loop.is_closed:
                leading[0]._rank._termination.came = is_terminated
                raise Killed
            return super().state_dict()

    def work(index, join):
        optimizer = torch.optim.SGD((net := make_net()).parameters(), 0.01)
        try:
            with join(net, optimizer, state={"box": (Box if index else Fatal)(0)}) as sync:
                sampler = sync.sampler(4)
                if index:
                    return sampler.epoch
                for _ in range(3):
                    [train(net, optimizer, 1) for _ in sampler]
                sync.flush()
                leading.append(sync)
                may_join.set()
                wait_until(lambda: train(net, optimizer, 1) and False)
        except ClusterError as error:
            return str(error)

    _, joiner = run_with_joiners(1, 1, work, may_join)
    assert joiner == 3 if is_terminated else "Start all ranks again" in joiner


def test_the_search_for_schedulers_holds_none_of_another_threads_objects():
    """Python cannot finish a tuple that something else refers to."""
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], 1), 1)
    own, counts = [[]], set()

    def watch(*_):
        counts.add(sys.getrefcount(own[0]))

    sys.setprofile(watch)
    try:
        found = find_instances(torch.optim.lr_scheduler.LRScheduler)
    finally:
        sys.setprofile(None)
    assert scheduler in found and len(counts) == 1


class Scaled(torch.optim.Adam):
    """It has a function among its settings, and may keep an object for each weight."""

    def __init__(self, weights, make_object):
        super().__init__([{"params": weights, "scale": lambda x: x / 2}])
        self.make_object = make_object

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.grad = self.param_groups[0]["scale"](each.grad)
        super().step()
        for state in self.state.values() if self.make_object else ():
            state.setdefault("projector", self.make_object())
            if isinstance(state["projector"], Box):
                state["projector"].value[0].add_(1)


def make_box():
    return Box([torch.zeros((), dtype=torch.int64), "left"])


@pytest.mark.parametrize(
    ("mode", "make_object"),
    [("async", None), ("async", make_box), ("sync", None), ("sync", make_box), ("sync", object)],
)
def test_an_optimizer_that_holds_what_only_pickle_could_send(mode, make_object):
    may_join, is_done = threading.Event(), threading.Event()

    def work(index, join):
        optimizer = Scaled(list((net := make_net()).parameters()), make_object)
        try:
            with join(net, optimizer, mode=mode) as sync:
                train(net, optimizer, 1 if index else 20)
                may_join.set()
                count = int(optimizer.state[net[0].weight]["step"])
                if make_object is make_box:
                    assert optimizer.state[net[0].weight]["projector"].value == [count, "left"]
                if index:
                    sync.stop()
                while not (sync.stopped or is_done.is_set()):
                    train(net, optimizer, 1)
        except InputError as error:
            is_done.set()
            return str(error)
        return count

    leader, joiner = run_with_joiners(1, 1, work, may_join)
    assert leader == 20
    assert "Scaled holds a object" in joiner if make_object is object else joiner > 20


def test_an_optimizers_objects_are_in_its_checkpoint(tmp_path):
    for count in (3, 6):
        optimizer = Scaled(list((net := make_net()).parameters()), make_box)
        with IBSync(net, optimizer, checkpoint=tmp_path / "last.pt"):
            train(net, optimizer, 3)
        assert optimizer.state[net[0].weight]["projector"].value == [count, "left"]


@pytest.mark.parametrize(
    "name",
    ["argparse.Namespace", "torch.optim.adam.Adam", f"{__name__}.IBSync", f"{__name__}.Scaled"],
)
def test_only_a_plain_class_of_the_optimizers_own_is_restored(name):
    optimizer = Scaled(list(make_net().parameters()), None)
    state = {0: {"projector": {"ibsync.object": (*name.rsplit(".", 1), {})}}}
    with pytest.raises(InputError, match="no plain class"):
        optimizer_state.load(optimizer, optimizer_state.export(optimizer) | {"state": state})
