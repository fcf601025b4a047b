"""Counters, extra state and resized buffers, as a rank that joins or resumes gets them."""

import threading

import pytest
import torch
from library.late import run_with_joiners
from library.problems import assert_same, copy_state, make_net, train
from library.threads import run_ranks
from library.writes import sgd
from torch import nn
from torch.ao import quantization

from harness.processes import PATIENCE_S

pytestmark = [
    pytest.mark.parametrize("mode", ["async", "sync"]),
    pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)"),
]


class Counting(nn.Sequential):
    """Counts its forward passes in a buffer, and in its extra state."""

    def __init__(self):
        super().__init__(*make_net(norm=True))
        self.passes = 0

    def forward(self, inputs):
        self.passes += 1
        return super().forward(inputs)

    def get_extra_state(self):
        return torch.tensor(self.passes)

    def set_extra_state(self, state):
        self.passes = int(state)

    @property
    def counts(self):
        return self.passes, int(self[1].num_batches_tracked)


def make_observed():
    net = nn.Sequential(quantization.QuantStub(), *make_net())
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(net)


@pytest.mark.parametrize("loader", [None, 0, 1])
def test_a_joiner_counts_on_from_the_leader_whoever_has_loaded_older_values(mode, loader):
    may_join, old = threading.Event(), Counting()
    train(old, sgd(old), 2)

    def work(index, join):
        with join(net := Counting(), optimizer := sgd(net), mode=mode) as sync:
            if index == loader:
                net.load_state_dict(old.state_dict())
            train(net, optimizer, 3 if index else 30)
            counts = net.counts
            sync.stop() if index else may_join.set()
            while not sync.stopped:
                train(net, optimizer, 1)
        return counts

    assert min(run_with_joiners(1, 1, work, may_join)[1]) > 30


@pytest.mark.parametrize("make", [Counting, make_observed])
def test_all_ranks_resume_from_one_ranks_file(mode, make, tmp_path):
    def work(index, join):
        path = tmp_path / ("other.pt" if index < first else "last.pt")
        with join(net := make(), optimizer := sgd(net), mode=mode, checkpoint=path):
            entered = copy_state(net)
            all_entered.wait(PATIENCE_S)  # Or a slow rank enters with another's first steps.
            train(net, optimizer, 5)
        return entered, copy_state(net)

    first, all_entered = 0, threading.Barrier(1)
    ((_, saved),) = run_ranks(1, work)
    first, all_entered = 1, threading.Barrier(2)
    assert_same([entered for entered, _ in run_ranks(2, work)], [saved] * 2)


def test_a_rank_rejoins_with_a_checkpoint_whose_buffers_are_resized(mode, tmp_path):
    may_join, path = threading.Event(), tmp_path / "last.pt"

    def work(index, join):
        with join(
            net := make_observed(), optimizer := sgd(net), mode=mode, checkpoint=path
        ) as sync:
            scales = len(net[1].weight_fake_quant.scale)
            train(net, optimizer, 5)
            sync.save()
            sync.stop() if index else may_join.set()
            while not sync.stopped:
                train(net, optimizer, 1)
        return scales, copy_state(net)

    (before, leaders), (after, joiners) = run_with_joiners(1, 1, work, may_join)
    assert (before, after) == (1, 16)
    assert_same(joiners, leaders)
