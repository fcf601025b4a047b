"""Tensors that are resized, replaced or freed under `IBSync` in async mode, and the final state."""

import numpy as np
import pytest
import torch
from library.problems import assert_same, copy_state, loss_of, make_net, train
from library.threads import run_ranks, start_ranks
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

from ibsync import IBSync, InputError


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
@pytest.mark.parametrize("version", [0, 1])
def test_quantization_aware_training(device, version):
    nets = [nn.Sequential(quantization.QuantStub(), *make_net(seed)) for seed in range(2)]
    for net in nets:
        net.qconfig = quantization.get_default_qat_qconfig("x86", version)
        quantization.prepare_qat(net, inplace=True).to(device)

    def work(index, join):
        with join(net := nets[index], optimizer := torch.optim.Adam(net.parameters(), 0.01)):
            train(net, optimizer, 60, index)

    run_ranks(2, work)
    assert_same(*map(copy_state, nets))
    assert nets[1][1].weight_fake_quant.scale.shape == (16,)
    assert loss_of(nets[1].apply(quantization.disable_observer)) < 0.15


def test_complex_parameters_add_up(device):
    def work(index, join):
        layer = nn.Linear(3, 2, dtype=torch.cfloat, device=device)
        nn.init.zeros_(layer.weight)
        with join(layer, optimizer := torch.optim.SGD([layer.weight], 1), merge="sum"):
            for _ in range(4):
                layer.weight.grad = torch.full_like(layer.weight, -1j if index else -2)
                optimizer.step()
        return set(layer.weight.flatten().tolist())

    assert run_ranks(2, work) == [{8 + 4j}] * 2


def test_memory_that_is_freed_and_allocated_again_is_followed(device):
    def work(index, join):
        weight, kept = nn.Parameter(torch.zeros(100_000, device=device)), []
        with join(weight, optimizer := torch.optim.SGD([weight], 1), merge="sum"):
            for _ in range(5):
                values, storage = weight.detach().clone(), weight.untyped_storage()
                storage.resize_(0)
                kept.append(torch.full_like(values, 7))  # It may get the old address.
                storage.resize_(values.nbytes)
                weight.data.copy_(values)
                weight.grad = -torch.ones_like(weight)
                optimizer.step()
        return weight.unique().tolist(), torch.cat(kept).unique().tolist()

    assert run_ranks(2, work) == [([10], [7])] * 2


def test_a_layer_that_is_replaced_by_its_like_is_followed():
    def work(index, join):
        with join(net := make_net(), optimizer := torch.optim.SGD(net.parameters(), 0.05)) as sync:
            net[2] = make_net(5)[2]
            optimizer.param_groups[0]["params"] = list(net.parameters())
            train(net, optimizer, 1, index)
            sync.flush()
            sync.barrier()  # The new layer is a load, which a late rank would make after training.
            train(net, optimizer, 49, index)
        return copy_state(net), loss_of(net).item()

    (one, loss), (other, _) = run_ranks(2, work)
    assert_same(one, other)
    assert loss < 0.15


def untie(net):
    net.twin.weight = nn.Parameter(net.twin.weight.detach().clone())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net[0].bias.untyped_storage().resize_(0), "memory of 0.bias has been freed"),
        (lambda net: net[0].bias.untyped_storage().resize_(8), "memory of 0.bias has been freed"),
        (lambda net: setattr(net[0].bias, "data", torch.ones(17)), r"0.bias was .* now \(17,\)"),
        (lambda net: setattr(net[0].bias, "data", torch.ones(32)[::2]), "0.bias .* with gaps"),
        (lambda net: prune.random_unstructured(net[2], "bias", 1), "2.bias was .* now gone"),
        (lambda net: net.append(nn.Linear(1, 1)), r"\d.(weight|bias) was added"),
        (untie, "twin.weight shared its memory with 0.weight"),
        (lambda net: setattr(net.twin.bias, "data", net[0].bias.data), "come to share memory"),
        (lambda net: net.table.requires_grad_(), "table has been thawed"),
        (lambda net: net.load_state_dict(copy_state(net), assign=True), "assign=True|twin.weight"),
    ],
)
def test_a_change_that_cannot_be_followed_names_the_tensor(change, message):
    def work(_, join):
        net = make_net()
        net.twin = nn.Linear(8, 16)
        net.twin.weight = net[0].weight
        net.table = nn.Parameter(torch.ones(3).double(), requires_grad=False)
        with join(net, optimizer := torch.optim.SGD(net[0].parameters(), 1)):
            change(net)
            optimizer.step()

    with pytest.raises(InputError, match=message):
        run_ranks(1, work)


def test_an_array_that_is_resized_is_not_written_to():
    array = np.zeros(100_000, np.float32)
    with pytest.raises(InputError, match=r"had 100000 values .* now has 5"), IBSync(array) as sync:
        array.resize(5, refcheck=False)
        sync.step()


class Counting(nn.Linear):
    seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_all_of_the_state_agrees_at_the_end_whatever_its_size(device):
    def work(index, join):
        net = Counting(2, 2, device=device)
        for name, count in {"large": 2_500_000, "one_ranks": 200_000, "resized": 3}.items():
            net.register_buffer(name, torch.zeros(count, dtype=torch.int64, device=device))
        net.register_buffer("mean", torch.ones(3, device=device))
        net.register_buffer("late", None)
        with join(net) as sync:
            net.large += index + 1
            net.seen = {"rank": index, "sums": torch.ones(2) * index}
            if index:
                net.one_ranks += 1
                net.mean = torch.zeros(5, device=device)
            else:
                net.resized = torch.arange(9, device=device)
                net.late = torch.ones(4, device=device)
            sync.step()
        return net.state_dict()

    leaders, others = run_ranks(2, work)
    assert_same(others, leaders)
    assert (others["large"] == 1).all() and not others["one_ranks"].any()
    assert (others["resized"].shape, others["mean"].tolist()) == ((9,), [1, 1, 1])


def test_the_next_leaders_state_is_taken_if_the_first_has_gone():
    def work(index, join):
        net = nn.Linear(2, 2)
        net.register_buffer("count", torch.zeros((), dtype=torch.int64))
        with join(net) as sync:
            net.count += sync.rank
            if index == 0:
                raise KeyError
        return net.count.item()

    assert [each.result() for each in start_ranks(3, work)[1:]] == [1, 1]
