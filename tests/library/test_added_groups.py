"""Joining and resuming a job whose script adds parameter groups, as gradual unfreezing does."""

import threading

import pytest
import torch
from library.late import run_with_joiners
from library.problems import assert_same, copy_state, make_net, train
from library.threads import run_ranks

from ibsync import InputError

pytestmark = pytest.mark.parametrize("mode", ["async", "sync"])


class Script:
    """Trains the last layer, and from epoch 1 on the first as well."""

    def __init__(self):
        self.net = make_net()
        self.net[0].requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.net[-1].parameters(), 0.01)

    def begin(self, epoch):
        if epoch >= 1 and len(self.optimizer.param_groups) == 1:
            self.optimizer.add_param_group({"params": self.net[0].requires_grad_().parameters()})
        for group in self.optimizer.param_groups:
            group["lr"] = 0.01 / (1 + epoch)

    def run(self, join, epochs, **options):
        with join(self.net, self.optimizer, **options) as sync:
            sampler = sync.sampler(4)
            for epoch in range(sampler.epoch, epochs):
                self.begin(epoch)
                for index in sampler:
                    train(self.net, self.optimizer, 1, index)
        return copy_state(self.net)

    @property
    def steps(self):
        return [int(each["step"]) for each in self.optimizer.state.values()]


def test_a_resumed_job_goes_on_as_an_unbroken_one(mode, tmp_path):
    def work(_, join):
        return Script().run(join, epochs, checkpoint=tmp_path / name, mode=mode)

    results = []
    for name, epochs in ("whole", 4), ("broken", 2), ("broken", 2), ("broken", 4):  # noqa: B007
        results += run_ranks(1, work)
    assert_same(results[-1], results[0])


@pytest.mark.parametrize("first_epochs", [1, 2])
@pytest.mark.parametrize("in_a_pass", [False, True])
def test_a_resume_steps_an_epochs_scheduler_as_an_unbroken_run_does(
    mode, first_epochs, in_a_pass, tmp_path
):
    def work(_, join):
        def add_group(is_due):
            if is_due and len(optimizer.param_groups) == 1:
                optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.02})

        net, rates = make_net(), []
        optimizer = torch.optim.SGD(net[-1].parameters(), 0.08)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        with join(net, optimizer, checkpoint=tmp_path / "last.pt", mode=mode) as sync:
            sampler = sync.sampler(2)
            for epoch in range(sampler.epoch, epochs):
                add_group(epoch and not in_a_pass)
                for index in sampler:
                    add_group(epoch)
                    train(net, optimizer, 1, index)
                rates.append([group["lr"] for group in optimizer.param_groups])
                if epoch < epochs - 1:
                    scheduler.step()
        return rates

    epochs = first_epochs
    (rates,) = run_ranks(1, work)
    epochs = 4
    rates += run_ranks(1, work)[0]
    assert rates == [[0.08], [0.04, 0.02], [0.02, 0.01], [0.01, 0.005]]


def test_ranks_without_the_checkpoint_get_its_state(mode, tmp_path):
    def work(index, join):
        (script := Script()).run(join, epochs, checkpoint=tmp_path / str(index), mode=mode)
        return script.steps

    epochs = 20
    (saved,) = run_ranks(1, work)
    epochs = 40
    for steps in run_ranks(2, work):
        assert len(steps) == 4 and all(a >= b for a, b in zip(steps, saved, strict=True))


@pytest.mark.parametrize("adds_by_hand", [False, True])
def test_a_joiner_gets_the_state_of_added_groups(mode, adds_by_hand):
    may_join = threading.Event()

    def work(index, join):
        script = Script()
        with join(script.net, script.optimizer, mode=mode) as sync:
            if index and adds_by_hand:  # As Lightning's callbacks do.
                group = {"params": script.net[0].requires_grad_().parameters()}
                torch.optim.Adam.add_param_group(script.optimizer, group)
            script.begin(1)
            train(script.net, script.optimizer, 1 if index else 30)
            may_join.set()
            if index:
                sync.stop()
            while not sync.stopped:
                train(script.net, script.optimizer, 1)
        return script.steps, copy_state(script.net)

    (_, first), (steps, second) = run_with_joiners(1, 1, work, may_join)
    assert len(steps) == 4 and min(steps) > 30
    assert_same(first, second)


def test_a_script_that_does_not_add_them_again_is_told_to(mode, tmp_path):
    def work(_, join):
        Script().run(join, 2, checkpoint=tmp_path / "last.pt", mode=mode)

    def forget(_, join):
        (script := Script()).begin = lambda epoch: None
        with pytest.raises(InputError, match=r"has 2 parameter groups .* call add_param_group"):
            script.run(join, 3, checkpoint=tmp_path / "last.pt", mode=mode)

    run_ranks(1, work)
    run_ranks(1, forget)
