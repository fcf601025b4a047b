"""Sync mode's ranks compute what one process computes on the whole batch, in any loop."""

import contextlib
import copy
import itertools

import pytest
import torch
from library.threads import run_ranks, start_ranks
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

from ibsync import ClusterError, DivergedError, InputError
from ibsync.sync.allreduce import buckets

RANKS, STEPS = 3, 6
X = torch.randn(STEPS, 12, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "_MIN_BUCKET_BYTES", 64)


def linear(inputs, outputs, seed):
    """The ranks are threads, so they cannot share torch's own generator."""
    layer, generator = nn.Linear(inputs, outputs).double(), torch.Generator().manual_seed(seed)
    for each in layer.parameters():
        each.detach().normal_(0, 0.5, generator=generator)
    return layer


def mlp(seed=0):
    return nn.Sequential(linear(4, 5, seed), nn.Tanh(), linear(5, 4, seed + 1))


def loss(model, x):
    return (model(x) - x.flip(1)).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)


def update(model, optimizer, x):
    optimizer.zero_grad()
    loss(model, x).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.2)  # Right only after the averaging.
    optimizer.step()


def gan(join, batches):
    maker, critic = both = nn.ModuleList([mlp(), mlp(5)])
    optimizers = [sgd(critic), sgd(maker)]
    with join(both, optimizers):
        for x in batches:
            for trained, optimizer in zip((critic, maker), optimizers, strict=True):
                both.requires_grad_(False)
                trained.requires_grad_(True)
                update(nn.Sequential(maker, critic), optimizer, x)
    return both


def freezing_in_every_order(join, batches):
    model = mlp().requires_grad_(False)
    optimizer, weights = sgd(model), list(model.parameters())
    subsets = itertools.cycle([(0,), (3,), (1, 2), (0, 1, 2, 3), (2,)])
    with join(model, optimizer):
        for x in batches:
            optimizer.zero_grad()
            for _ in range(2):  # The gradients of different subsets accumulate.
                chosen = next(subsets)
                for index, each in enumerate(weights):
                    each.requires_grad_(index in chosen)
                loss(model, x).backward()
            nn.utils.clip_grad_norm_(weights, 0.2)
            optimizer.step()
    return model


def a_new_head_trains_alone(join, batches):
    model = mlp()
    optimizer = sgd(model)
    with join(model, optimizer):
        for step, x in enumerate(batches):
            if step == 2:
                model.requires_grad_(False).append(linear(4, 4, 9))
                optimizer.add_param_group({"params": model[-1].parameters()})
            update(model, optimizer, x)
    return model


def optimizers_with_parameters_of_their_own(join, batches):
    model, outside = mlp(), linear(4, 4, 7)
    optimizers = [sgd(outside), sgd(model)]
    with join(model, optimizers):
        for x in batches:
            loss(nn.Sequential(model, outside), x).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return nn.Sequential(model, outside)


def some_gradients_are_assigned(join, batches):
    model = mlp()
    optimizer = sgd(model)
    with join(model, optimizer):
        for x in batches:
            optimizer.zero_grad()
            loss(model, x).backward()
            (model[0].bias.grad,) = torch.autograd.grad(model(x).mean(), model[0].bias)
            optimizer.step()
    return model


def gradients_are_kept(join, batches):
    """As methods for several tasks do, which compare the tasks' gradients."""
    model = mlp()
    optimizer = sgd(model)
    with join(model, optimizer):
        for x in batches:
            kept = []
            for scale in (1, -2):
                optimizer.zero_grad()
                loss(model, scale * x).backward()
                kept.append([each.grad for each in model.parameters()])
            for each, first, second in zip(model.parameters(), *kept, strict=True):
                each.grad = torch.maximum(first, second)
            optimizer.step()
    return model


def master_weights(join, batches):
    model = mlp()
    masters = [each.detach().clone() for each in model.parameters()]
    optimizer = torch.optim.Adam(masters, 0.01)
    with join(model, optimizer):
        for x in batches:
            model.zero_grad()
            loss(model, x).backward()
            for master, each in zip(masters, model.parameters(), strict=True):
                master.grad = each.grad.clone()
            optimizer.step()
            for master, each in zip(masters, model.parameters(), strict=True):
                each.data.copy_(master)
    return model


def a_backward_pass_raises(join, batches):
    model = mlp()
    optimizer = sgd(model)
    with join(model, optimizer):
        for x in batches:
            hidden = model[0](3 * x)
            hidden.register_hook(lambda _: 1 / 0)
            with contextlib.suppress(ZeroDivisionError):
                model[2](hidden).sum().backward()
            update(model, optimizer, x)
    return model


def changing(change):
    def loop(join, batches):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with join(model, optimizer):
            for step, x in enumerate(batches):
                if step == 2:
                    optimizer.zero_grad()
                    change(model, optimizer)
                update(model, optimizer, x.to(model[2].bias.dtype))
        return model

    loop.__name__ = change.__name__
    return loop


@changing
def converted(model, _):
    model.float()


@changing
def moved_to_one_vector(model, _):
    weights = list(model.parameters())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)


@changing
def narrowed(model, _):
    model[0].weight.data, model[0].bias.data = model[0].weight.data[:3], model[0].bias.data[:3]
    model[2].weight.data = model[2].weight.data[:, :3]


@changing
def pruned(model, _):
    prune.l1_unstructured(model[0], "weight", 0.5)


@changing
def normalised(model, optimizer):
    parametrizations.weight_norm(model[0])
    optimizer.add_param_group({"params": model[0].parametrizations.parameters()})


@changing
def shortened(model, _):
    del model[1]
    model.append(nn.Tanh()).insert(1, nn.Sigmoid())


def line_search(join, batches):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (value := loss(model, batches[0])).backward()
        return value

    with join(model, optimizer):
        model.register_buffer("losses", torch.zeros(2, dtype=torch.float64))
        model.losses[0] = optimizer.step(closure).detach()
        model.losses[1] = optimizer.step(closure=lambda: closure().item())
    return model


@pytest.mark.parametrize(
    "loop",
    [
        gan,
        freezing_in_every_order,
        a_new_head_trains_alone,
        optimizers_with_parameters_of_their_own,
        some_gradients_are_assigned,
        gradients_are_kept,
        master_weights,
        a_backward_pass_raises,
        converted,
        moved_to_one_vector,
        narrowed,
        pruned,
        normalised,
        shortened,
        line_search,
    ],
)
def test_ranks_equal_one_process(loop):
    models = run_ranks(RANKS, lambda rank, join: loop(join, X[:, rank::RANKS]), mode="sync")
    alone = loop(lambda *_: contextlib.nullcontext(), X)
    torch.testing.assert_close(models[0].state_dict(), alone.state_dict())
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=0)


def test_a_layer_that_one_rank_has_frozen_and_a_rank_with_no_backward_pass():
    def work(rank, join):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with join(model, optimizer):
            model.bias.requires_grad_(rank == 0)
            if rank < 2:
                model(torch.tensor([3.0])).backward()
            optimizer.step()
        return model.weight.grad.item(), model.bias.grad.item()

    assert run_ranks(3, work, mode="sync") == [(2, pytest.approx(1 / 3))] * 3


def test_a_new_lazy_layer_with_each_ranks_own_first_weights():
    def work(rank, join):
        optimizer = sgd(model := mlp())
        with join(model, optimizer):
            model.append(nn.LazyLinear(4, dtype=torch.float64))
            optimizer.add_param_group({"params": model[-1].parameters()})
            optimizer.step()
            update(model, optimizer, X[0, rank::2])
            return copy.deepcopy(model.state_dict())

    torch.testing.assert_close(*run_ranks(2, work, mode="sync"), rtol=0, atol=0)


def test_an_extra_backward_pass_on_one_rank_is_an_error_on_all():
    def work(rank, join):
        optimizer = sgd(model := mlp())
        with join(model, optimizer):
            for _ in range(1 + rank):
                loss(model, X[0]).backward()
            optimizer.step()

    for each in start_ranks(2, work, mode="sync"):
        with pytest.raises(ClusterError, match="rank 1 is at a backward pass, and rank 0 is at a"):
            each.result()


@pytest.mark.parametrize("with_closure", [False, True])
def test_no_optimizer_steps_on_a_nan(with_closure):
    def work(rank, join):
        model = mlp()
        first = sgd(model[0])

        def closure():
            loss(model, X[0] / rank).backward()

        with join(model, [first, sgd(model[2])]), pytest.raises(DivergedError, match=r"0\.weight"):
            first.step(closure if with_closure else closure())
        torch.testing.assert_close(model.state_dict(), mlp().state_dict())

    run_ranks(2, work, mode="sync")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [0, 1], ids=["observers", "fused"])
def test_quantization_aware_training(version):
    first = nn.Sequential(quantization.QuantStub(), *mlp().float())
    first.qconfig = quantization.get_default_qat_qconfig("x86", version)
    quantization.prepare_qat(first, inplace=True)

    def work(rank, join):
        model = copy.deepcopy(first)
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        with join(model, optimizer):
            for step in range(60):
                update(model, optimizer, X[step % STEPS, rank::2].float())
        return model

    one, other = run_ranks(2, work, mode="sync")
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert one[1].weight_fake_quant.scale.shape == (5,)
    assert loss(one, X.flatten(0, 1).float()) < 0.2 < 1 < loss(first, X.flatten(0, 1).float())


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_is_quantized_inside_the_block():
    first = nn.Sequential(quantization.QuantStub(), linear(4, 4, 0).float())
    first.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(first, inplace=True)

    def work(rank, join):
        optimizer = sgd(model := copy.deepcopy(first))
        with join(model, optimizer):
            update(model, optimizer, X[rank].float())
            quantization.convert(model.eval(), inplace=True)
        return model[1].scale, model(X[0].float()).dequantize().tolist()

    one, other = run_ranks(2, work, mode="sync")
    assert one == other


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, rank: rank and model[2].float(), r"2\.weight is now .*float32.* on rank 1"),
        (lambda model, rank: rank or model.append(mlp()), r"3\.0\.weight is now missing on rank 1"),
        (lambda model, _: model[2].bias.untyped_storage().resize_(0), r"2\.bias has no memory"),
        (
            lambda model, _: setattr(model, "graph", nn.Parameter(torch.eye(2).to_sparse())),
            "graph is sparse",
        ),
    ],
)
def test_a_change_that_cannot_be_followed_is_named(change, message):
    def work(rank, join):
        optimizer = sgd(model := mlp())
        with pytest.raises(InputError, match=message), join(model, optimizer):
            update(model, optimizer, X[0])
            change(model, rank)
            optimizer.step()

    run_ranks(2, work, mode="sync")


def test_a_tensor_with_no_gradient_is_followed_to_other_memory():
    def work(rank, join):
        tensor = torch.zeros(3)
        sync = join(tensor)
        tensor.data = tensor + 2 * rank
        sync.step()
        assert tensor.tolist() == [1, 1, 1]
        tensor.resize_(1000)
        with pytest.raises(InputError, match=r"was \(3,\) .* now \(1000,\)"), sync:
            sync.step()

    run_ranks(2, work, mode="sync")
