"""What users' models and loops do, in host memory and through a GPU's context."""

import copy
import io
import logging
import threading

import pytest
import torch
from library.threads import run_ranks, start_ranks
from torch import nn

from harness.processes import PATIENCE_S, wait_until
from ibsync import DivergedError, IBSync

OPTIMIZERS = {
    "SGD": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9),
    "AdamW": lambda groups: torch.optim.AdamW(groups, 0.01, fused=True),
    "Adagrad": lambda groups: torch.optim.Adagrad(groups, 0.05),
}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)
        self.frozen = nn.Linear(12, 6).requires_grad_(False)
        self.first, self.tied, self.alias, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.first.weight
        self.empty = nn.Parameter(torch.empty(0))
        self.codes = nn.Parameter(torch.randint(99, [7], dtype=torch.int8), requires_grad=False)
        self.register_buffer("shuffle", torch.randperm(6))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("rows", torch.rand(1, 3).expand(4, 3), persistent=True)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, images):
        hidden = self.frozen(self.norm(self.convolution(images)).flatten(1))[:, self.shuffle]
        self.cache = hidden.detach()
        self.level = 0.9 * self.level + 0.1 * images.mean()  # A new tensor each time.
        return self.alias(self.tied(self.first(hidden).tanh()))


def make_model(seed, device, dtype=torch.float32):
    torch.manual_seed(seed)
    model = Awkward().to(device, dtype, memory_format=torch.channels_last)
    model.alias.weight.data = model.first.weight.data
    return model


def train(model, optimizer, steps, seed=0, autocast=False):
    """With two batches to a step. Returns the losses."""
    weight, random, losses = model.first.weight, torch.Generator().manual_seed(seed), []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            images = torch.randn(8, 2, 4, 4, generator=random).to(weight) + 3
            with torch.autocast(weight.device.type, torch.bfloat16, enabled=autocast):
                loss = (model(images).float() - 1).square().mean() / 2
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def in_groups(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return [{"params": trained[:2], "weight_decay": 0.01}, {"params": trained[2:], "lr": 0.02}]


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "dtype", "autocast"),
    [
        ("SGD", torch.float32, False),
        ("AdamW", torch.float32, True),
        ("Adagrad", torch.float32, False),
        ("AdamW", torch.bfloat16, False),
        ("SGD", torch.float16, False),
    ],
)
def test_ranks_learn_and_end_with_the_same_state(device, name, dtype, autocast):
    models = [make_model(seed, device, dtype) for seed in range(2)]
    first = copy.deepcopy(models[0].state_dict())

    def work(index, join):
        model = models[index]
        optimizer = OPTIMIZERS[name](in_groups(model))
        settings = copy.deepcopy(optimizer.state_dict()["param_groups"])
        places = [(each.data_ptr(), each.stride()) for each in model.parameters()]
        with join(model, optimizer, ramp_steps=10) as sync:
            losses = train(model, optimizer, 30 + 10 * index, index, autocast)
        assert (sync.steps, sync.stats()["steps"]) == (70, len(losses))
        assert optimizer.state_dict()["param_groups"] == settings
        assert [(each.data_ptr(), each.stride()) for each in model.parameters()] == places

    run_ranks(2, work)
    last = models[1].state_dict()
    assert_same(models[0].state_dict(), last)
    for key in ("frozen.weight", "unused.bias", "codes", "shuffle", "mask", "rows"):
        assert_same(last[key], first[key])
    assert last["norm.num_batches_tracked"] == 60
    assert 2.5 < last["level"] < 3.5
    before = make_model(0, device, dtype)
    losses = [train(each, OPTIMIZERS["SGD"](in_groups(each)), 1)[0] for each in (before, models[1])]
    assert losses[1] < losses[0] / 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("joinable", [False, True])
def test_one_rank_computes_what_the_loop_does_without_ibsync(device, dtype, joinable):
    if device.type == "cuda":
        torch.backends.cudnn.deterministic = True
    plain, synced = (make_model(0, device, dtype) for _ in range(2))
    train(plain, OPTIMIZERS["AdamW"](in_groups(plain)), 10)

    def work(_, join):
        optimizer = OPTIMIZERS["AdamW"](in_groups(synced))
        with (join if joinable else IBSync)(synced, optimizer):
            train(synced, optimizer, 10)

    run_ranks(1, work)
    assert_same(synced.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sums_are_exact_for_tied_and_outside_parameters(device, dtype):
    models = [make_model(0, device, dtype) for _ in range(3)]

    def work(index, join):
        model, outside = models[index], nn.Parameter(torch.zeros(3, device=device))
        weight = model.first.weight
        weight.data.zero_()
        optimizer = torch.optim.SGD([*model.parameters(), outside], 1)
        with join(model, optimizer, merge="sum"):
            for _ in range(10 + index):
                weight.grad, outside.grad = -torch.ones_like(weight), -torch.ones_like(outside)
                optimizer.step()
        return model.alias.weight, outside

    assert all((each == 33).all() for pair in run_ranks(3, work) for each in pair)


@pytest.mark.parametrize(
    "wrap", [lambda pair: pair[0], list, iter, lambda pair: dict(enumerate(pair))]
)
def test_plain_tensors(device, wrap):
    def work(index, join):
        pair = torch.zeros(3, 5, device=device).t(), torch.zeros(7, device=device).half()
        with join(wrap(pair), merge="sum") as sync:
            pair[0][1] += index + 1
            sync.step()
        return pair[0].tolist()

    assert run_ranks(2, work) == [[[0] * 3, [3] * 3, *[[0] * 3] * 3]] * 2


def test_running_statistics_are_averaged(device):
    def work(index, join):
        norm = nn.BatchNorm1d(2, momentum=1.0, device=device)
        with join(norm, merge="sum"):  # Which would give weights 10.
            norm(torch.full([4, 2], 10.0 * index, device=device))
            together.wait()
        return norm.running_mean.tolist()

    together = threading.Barrier(2, timeout=PATIENCE_S)
    assert run_ranks(2, work) == [[5, 5]] * 2


def test_weights_move_only_at_the_last_optimizers_step(device):
    """As in a GAN, whose generator's graph lives through the discriminator's step."""
    began, arrived = (threading.Barrier(2, timeout=PATIENCE_S) for _ in range(2))

    def work(index, join):
        pair = [nn.Parameter(torch.ones(5, device=device)) for _ in range(2)]
        optimizers = [torch.optim.SGD([each], 1) for each in pair]
        with join(pair, optimizers, merge="sum", max_staleness=0) as sync:
            loss = pair[1].square().sum()
            began.wait()
            if index:
                pair[1].data += 10
                sync.flush()
            arrived.wait()
            if not index:
                optimizers[0].step()
                loss.backward()
                assert (pair[1] == 1).all() and (pair[1].grad == 2).all()
                optimizers[1].step()
            else:
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
        return pair[1].tolist(), sync.steps

    assert run_ranks(2, work) == [([9] * 5, 1)] * 2


def test_a_layer_may_be_thawed(device):
    models = [make_model(seed, device) for seed in range(2)]
    first = models[0].frozen.weight.clone()

    def work(index, join):
        optimizer = OPTIMIZERS["SGD"](in_groups(model := models[index]))
        with join(model, optimizer):
            train(model, optimizer, 2)
            optimizer.add_param_group({"params": [model.frozen.weight.requires_grad_()]})
            train(model, optimizer, 2)

    run_ranks(2, work)
    assert_same(models[0].frozen.weight, models[1].frozen.weight)
    assert not torch.equal(models[1].frozen.weight, first)


def test_saving_during_and_after(device):
    models = [make_model(seed, device) for seed in range(2)]

    def check_saving(model, optimizer, sync):
        states = [each.state_dict() for each in (model, optimizer, sync)]
        torch.save(states, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_same(loaded[0], states[0])
        assert loaded[2] == states[2]
        whole = nn.Sequential(model.first, model.norm)
        torch.save([whole, optimizer], file := io.BytesIO())
        assert b"ibsync" not in file.getvalue()

    def work(index, join):
        optimizer = OPTIMIZERS["SGD"](in_groups(model := models[index]))
        with join(model, optimizer) as sync:
            train(model, optimizer, 3)
            check_saving(model, optimizer, sync)
        check_saving(model, optimizer, sync)
        train(model, optimizer, 1)  # It is unhooked.
        assert sync.stats()["steps"] == 3

    run_ranks(2, work)


def test_a_step_is_counted_once_whatever_the_optimizer_does_inside():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    weight = nn.Parameter(torch.ones(3))
    torch.optim.SGD([weight], 1)  # From now on the parent's step runs the hooks too.
    with IBSync(weight, optimizer := Child([weight], 1)) as sync:
        optimizer.step()
        sync.step()
    assert sync.steps == 1

    def closure():
        optimizer.zero_grad()
        (loss := (weight - 3).square().sum()).backward()
        return loss

    with IBSync(weight, optimizer := torch.optim.LBFGS([weight])) as sync:
        optimizer.step(closure)
    assert sync.steps == 1 and weight.tolist() == pytest.approx([3] * 3)


def test_a_compiled_model_and_step_beside_plain_ones():
    models = [nn.Linear(4, 1, bias=False) for _ in range(2)]
    nn.init.zeros_(models[0].weight)

    def work(index, join):
        model, optimizer = models[index], torch.optim.SGD(models[index].parameters(), 1)
        step = optimizer.step
        if index:
            model, step = (torch.compile(each, backend="aot_eager") for each in (model, step))
        with join(model, optimizer, merge="sum") as sync:
            for _ in range(3):
                optimizer.zero_grad()
                model(-torch.ones(4)).sum().backward()
                step()
            wait_until(lambda: sync.flush() or model(torch.ones(4)).item() == 24)
        return sync.steps

    assert run_ranks(2, work) == [6, 6]


def test_a_diverged_rank_names_the_parameter_and_the_other_goes_on(device):
    models = [make_model(seed, device) for seed in range(2)]

    def work(index, join):
        optimizer = OPTIMIZERS["SGD"](in_groups(model := models[index]))
        with join(model, optimizer):
            if index:
                model.unused.bias.data[2] = torch.nan
            train(model, optimizer, 10)

    healthy, diverged = start_ranks(2, work)
    healthy.result()
    assert all(each.isfinite().all() for each in models[0].parameters())
    with pytest.raises(DivergedError, match=r"unused\.bias"):
        diverged.result()


@pytest.mark.parametrize("as_list", [False, True])
def test_sync_mode_averages_gradients(as_list):
    def work(index, join):
        model = nn.Linear(2, 1, bias=False)
        nn.init.constant_(model.weight, index)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        with join(model.parameters() if as_list else model, optimizer, mode="sync") as sync:
            model(torch.full([2], 2.0 + 8 * index)).sum().backward()
            optimizer.step()
        return model.weight.tolist(), sync.steps, sync.size, sync.is_leader

    assert run_ranks(2, work) == [([[-6, -6]], 1, 2, True), ([[-6, -6]], 1, 2, False)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_are_moved_and_put_back_are_not_taken_for_a_load(dtype, caplog):
    caplog.set_level(logging.INFO, "ibsync")

    def work(_, join):
        optimizer = torch.optim.SGD((model := nn.Linear(30, 30, dtype=dtype)).parameters(), 1)
        with join(model, optimizer) as sync, torch.no_grad():
            for each in model.parameters():
                each.add_(0.03).sub_(0.03)
            optimizer.step()
        return sync.steps

    torch.manual_seed(0)
    assert run_ranks(1, work) == [1]
    assert "loaded" not in caplog.text


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_beside_a_plain_one():
    models = [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2)]
    models[1] = torch.jit.script(models[1])

    def work(index, join):
        optimizer = torch.optim.SGD((model := models[index]).parameters(), 1)
        with join(model, optimizer, merge="sum"):
            model(torch.ones(4, 2)).sum().backward()
            optimizer.step()
        return model.state_dict()["1.bias"].tolist()

    assert run_ranks(2, work) == [[-8, -8]] * 2
