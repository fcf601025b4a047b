"""Models that cannot be kept in step get an exception that names the tensor."""

import pytest
import torch
from library.threads import start_ranks
from torch import nn

from ibsync import IBSync, InputError


def holding(**tensors):
    return nn.Sequential(nn.Linear(2, 2), nn.ParameterDict(tensors))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.param_groups, self.step = inner.param_groups, inner.step


def overlapping():
    memory = torch.zeros(10)
    return holding(low=memory[:6], high=memory[4:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2).double(), "weight is of float64"),
        (lambda: holding(phase=torch.zeros(2, dtype=torch.cdouble)), "1.phase is of complex128"),
        (lambda: holding(graph=torch.eye(3).to_sparse()), "1.graph is sparse"),
        (lambda: holding(slice=torch.zeros(4, 4)[:, :2]), "1.slice has gaps"),
        (lambda: holding(bad=torch.tensor([0, torch.nan])), "1.bad holds values that are not"),
        (overlapping, "1.low and 1.high share a part"),
        (lambda: nn.Sequential(nn.LazyLinear(3)), "0.weight is lazy"),
        (lambda: nn.Linear(2, 2, device="meta"), "weight is on meta"),
        (nn.ReLU, "no weights"),
        (list, "no weights"),
        (lambda: [torch.zeros(2), torch.arange(3)], "tensor 1 is of int64"),
        (lambda: [torch.zeros(2), nn.ReLU()], "tensor 1 is a ReLU.*ModuleList"),
        (lambda: nn.Linear, "This type is none of them"),
    ],
)
def test_unsupported_models(make, message):
    with pytest.raises(InputError, match=message):
        IBSync(make())


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_wrong_optimizers_and_sparse_weights_in_both_modes(mode):
    model = nn.Linear(2, 2)
    with pytest.raises(InputError, match="optimizer is a Linear"):
        IBSync(model, model, mode=mode)
    with pytest.raises(InputError, match="Wrapper takes no hooks"):
        IBSync(model, Wrapper(torch.optim.SGD(model.parameters(), 1)), mode=mode)
    with pytest.raises(InputError, match=r"1\.graph is sparse"):
        IBSync(holding(graph=torch.eye(3).to_sparse()), mode=mode)


def test_another_models_optimizer():
    with pytest.raises(InputError, match="none of the model's parameters"):
        IBSync(nn.Linear(2, 2), torch.optim.SGD(nn.Linear(2, 2).parameters(), 1))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Conv2d(2, 5, 3), "bias is (5,) of float32 there but (4,) of float32"),
        (lambda: nn.Conv2d(2, 4, 3, bias=False), "bias is missing there"),
        (lambda: nn.Conv2d(2, 4, 3).bfloat16(), "bias is (4,) of bfloat16 there"),
        (lambda: nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last), "order [0, 2, 3, 1]"),
    ],
)
def test_mismatched_models_do_not_start(other, message):
    def work(index, join):
        join(other() if index else nn.Conv2d(2, 4, 3)).close()

    for future in start_ranks(2, work):
        assert isinstance(future.exception(), InputError) and message in str(future.exception())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda model, _: model.half(),
            r"weight was \(2, 2\) of float32 .* now \(2, 2\) of float16",
        ),
        (lambda model, _: setattr(model, "bias", None), "bias was .* is now gone"),
        (
            lambda _, optimizer: optimizer.add_param_group({"params": nn.Parameter(torch.ones(7))}),
            r"shape \(7,\) was added",
        ),
    ],
)
def test_a_model_that_changes_its_form(change, message):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with pytest.raises(InputError, match=message), IBSync(model, optimizer):
        change(model, optimizer)
        optimizer.step()
    optimizer.step()  # It is unhooked.
