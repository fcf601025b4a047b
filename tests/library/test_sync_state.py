"""In sync mode a load reaches every rank, and after `close` all of `state_dict()` agrees."""

import copy

import numpy as np
import pytest
import torch
from library.threads import run_ranks, start_ranks
from torch import nn

from ibsync import ClusterError
from ibsync.library.sync_mode import collective_values, write_tracker

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def net(seed=0, norm=False):
    layers = nn.Linear(4, 40), nn.BatchNorm1d(40) if norm else nn.Identity(), nn.Linear(40, 4)
    model, generator = nn.Sequential(*layers).double(), torch.Generator().manual_seed(seed)
    for each in model.state_dict().values():
        each.copy_(torch.rand(each.shape, generator=generator) / 4 if each.ndim else seed)
    return model


def sgd(model, rate=0.02):
    return torch.optim.SGD(model.parameters(), rate, momentum=0.9)


def train(model, optimizer, x, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - x.flip(1)).square().mean().backward()
        optimizer.step()


def assert_same(one, other, **tolerances):
    exact = {} if tolerances else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(one.state_dict(), other.state_dict(), **exact, **tolerances)


def load(model, saved):
    model.load_state_dict(saved.state_dict())


def load_through_data(model, saved):
    for own, theirs in zip(model.state_dict().values(), saved.state_dict().values(), strict=True):
        own.data.copy_(theirs)


def load_by_new_memory(model, saved):
    for own, theirs in zip(model.parameters(), saved.parameters(), strict=True):
        own.data = theirs.detach().clone()
    model[1].load_state_dict(saved[1].state_dict())


def load_by_assignment(model, saved):
    model.load_state_dict(saved.state_dict(), assign=True)


def load_a_layer(model, saved):
    model[2].load_state_dict(saved[2].state_dict())


def clamp(model):
    with torch.no_grad():
        for each in model.parameters():
            each.clamp_(-0.24, 0.24)


@pytest.mark.parametrize("loaders", [{0}, {2}, {0, 1, 2}], ids=str)
@pytest.mark.parametrize("how", [load, load_through_data, load_by_new_memory, load_by_assignment])
def test_a_load_at_the_end(how, loaders):
    def work(rank, join):
        optimizer = sgd(model := net(norm=True))
        with join(model, optimizer):
            train(model, optimizer, X[rank::3])
            model(X[rank::3])  # The running statistics change on every rank.
            if rank in loaders:
                how(model, net(7, norm=True))
        assert_same(model, net(7, norm=True))

    run_ranks(3, work, mode="sync")


@pytest.mark.parametrize("loaders", [{0}, {1}, {0, 1}], ids=str)
@pytest.mark.parametrize("how", [load, load_through_data, load_a_layer])
@pytest.mark.parametrize("clamped", [False, True])
def test_a_load_in_mid_run(how, loaders, clamped):
    """All ranks have the same data, so that it does not matter whose gradients count."""

    def loop(model, optimizer, loads):
        for step in range(4):
            train(model, optimizer, X, 1)
            if clamped:
                clamp(model)
            if step == 1 and loads:
                how(model, net(7))
        return model

    def work(rank, join):
        optimizer = sgd(model := net())
        with join(model, optimizer):
            return loop(model, optimizer, rank in loaders)

    alone = loop(model := net(), sgd(model), True)
    for model in run_ranks(2, work, mode="sync"):
        assert_same(model, alone)


def test_the_leader_alone_rolls_back_from_a_blow_up_with_its_optimizer():
    def loop(model, optimizer, loads):
        train(model, optimizer, X)
        saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        optimizer.param_groups[0]["lr"] = 1e150
        train(model, optimizer, X, 1)
        if loads:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        train(model, optimizer, X)
        return model

    def work(rank, join):
        optimizer = torch.optim.Adam((model := net()).parameters())
        with join(model, optimizer):
            return loop(model, optimizer, rank == 0)

    alone = loop(model := net(), torch.optim.Adam(model.parameters()), True)
    for model in run_ranks(2, work, mode="sync"):
        assert_same(model, alone)


def test_ranks_load_different_things():
    def work(rank, join):
        optimizer = sgd(model := net(norm=True))
        with join(model, optimizer) as sync:
            load(model, net(5 + rank, norm=True))
            sync.flush()
            assert_same(model, net(5, norm=True))
            model[2 * rank].load_state_dict(net(8)[2 * rank].state_dict())
            sync.flush()
            assert_same(model[::2], net(8)[::2])
            if rank:
                model[1].running_var.fill_(3)
        assert model[1].running_var.unique().tolist() == [3]

    run_ranks(2, work, mode="sync")


@pytest.mark.parametrize("steps", [0, 1])
def test_a_write_to_a_buffer_that_raises_no_version(device, steps):
    def work(rank, join):
        optimizer = sgd(model := net(norm=True).to(device))
        model.register_buffer("prior", torch.zeros(5000, device=device))
        model.register_buffer("mask", torch.zeros(3, dtype=torch.bool, device=device))
        with join(model, optimizer):
            model.mask.resize_(9000).fill_(False)
            train(model, optimizer, X[rank::2].to(device))
            if rank:
                model.prior.data[77] = model.mask.data[8000] = 1
            train(model, optimizer, X[rank::2].to(device), steps)
            assert model.prior.sum() == (rank or steps)
            own = model[1].running_mean.tolist()
        return model.prior.sum().item(), model.mask.sum().item(), own

    first, second = run_ranks(2, work, mode="sync")
    assert first[:2] == second[:2] == (1, 1)
    assert first[2] != second[2]


def test_statistics_that_a_pass_leaves_as_they_were_on_one_rank_are_averaged():
    def work(rank, join):
        with join(model := nn.BatchNorm1d(1, momentum=1.0)):
            model(torch.full((2, 1), 10.0 * rank))
        return model.running_mean.item()

    assert run_ranks(2, work, mode="sync") == [5, 5]


def test_a_load_with_no_optimizer():
    def loop(model, step, loads):
        for index in range(3):
            train(model, torch.optim.SGD(model.parameters(), 0.02), X, 1)
            step()
            if index == 0 and loads:
                load(model, net(7))
        return model

    def work(rank, join):
        with join(model := net()) as sync:
            return loop(model, sync.step, rank == 1)

    for model in run_ranks(2, work, mode="sync"):
        assert_same(model, loop(net(), lambda: None, True))


def test_a_load_through_data_that_changes_little_of_one_tensor():
    saved = net()
    saved[2].bias.data += 1
    saved[2].weight.data[0, 1] += 1

    def work(rank, join):
        with join(model := net()):
            if rank:
                load_through_data(model, saved)
        assert_same(model, saved)

    run_ranks(2, work, mode="sync")


def test_updates_with_no_backward_pass_are_averaged():
    def loop(model, step, x):
        weights = list(model.parameters())
        for _ in range(3):
            gradients = torch.autograd.grad(model(x).square().mean(), weights)
            for each, gradient in zip(weights, gradients, strict=True):
                each.data -= 0.02 * gradient
            step()
        return model

    def work(rank, join):
        with join(model := net()) as sync:
            return loop(model, sync.step, X[rank::2])

    together = run_ranks(2, work, mode="sync")[1]
    assert_same(together, loop(net(), lambda: None, X), rtol=1e-12, atol=1e-12)


def test_rank_0s_optimizer_state_is_the_jobs():
    def work(rank, join):
        optimizer = sgd(model := net())
        train(model, optimizer, X, 0 if rank else 2)
        with join(model, optimizer):
            train(model, optimizer, X)
        return model

    train(alone := net(), sgd(alone), X, 4)
    assert_same(run_ranks(2, work, mode="sync")[1], alone)


@pytest.mark.parametrize("swappers", [{0}, {0, 1}], ids=str)
def test_a_clamp_and_a_swap_send_no_weights(swappers, monkeypatch):
    def loop(model, optimizer, x, swaps):
        for _ in range(4):
            train(model, optimizer, x, 1)
            clamp(model)
            if swaps:
                own = copy.deepcopy(model)
                load(model, net(7))
                model(X)
                load(model, own)
        return model

    def work(rank, join):
        optimizer = sgd(model := net())
        with join(model, optimizer):
            return loop(model, optimizer, X[rank::2], rank in swappers)

    def record(*arguments, **keywords):
        values, has_sent = spread(*arguments, **keywords)
        sent.append(has_sent)
        return values, has_sent

    sent, spread = [], write_tracker.spread
    monkeypatch.setattr(write_tracker, "spread", record)
    alone = loop(model := net(), sgd(model), X, False)
    assert_same(run_ranks(2, work, mode="sync")[1], alone, rtol=1e-12, atol=1e-12)
    assert not any(sent)


def test_a_plain_step_reads_no_whole_tensor(monkeypatch):
    def work(rank, join):
        optimizer = sgd(model := net(norm=True))
        with join(model, optimizer):
            train(model, optimizer, X[rank::2], 5)

    monkeypatch.setattr(write_tracker, "checksum", None)
    monkeypatch.setattr(write_tracker, "spread", None)
    run_ranks(2, work, mode="sync")


def test_noise_that_each_rank_adds_and_takes_back_is_no_load():
    def work(rank, join):
        model = nn.Linear(1, 16, bias=False)
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with join(model, optimizer):
            model.weight.data += 1 + 2 * rank
            (model.weight.square().sum() / 2).backward()
            model.weight.data -= 1 + 2 * rank
            optimizer.step()
        return model.weight.unique().tolist()

    assert run_ranks(2, work, mode="sync") == [[1 - 0.5 * (2 + 4) / 2]] * 2


@pytest.mark.parametrize("gap", [1e-3, np.nan])
def test_close_catches_one_weight_that_differs(gap):
    models = [net(), net()]
    for model in models:  # A large constant must not widen what passes for rounding.
        model[0].mask = nn.Parameter(torch.full([4], -1e9), requires_grad=False)

    def work(rank, join):
        optimizer = sgd(model := models[rank])
        gaps = iter([0, gap if rank else 0])  # Inside the last step, where it is no load.
        optimizer.register_step_post_hook(lambda *_: model[2].weight.data[0, 1].add_(next(gaps)))
        sync = join(model, optimizer)
        train(model, optimizer, X[rank::2])
        with pytest.raises(ClusterError, match=r"after step 2: 2\.weight on rank 1 is up to"):
            sync.close()

    run_ranks(2, work, mode="sync")
    assert_same(*models)


def test_rounding_is_evened_out():
    def work(rank, join):
        model = nn.Linear(1, 1)
        nn.init.ones_(model.weight)
        nn.init.constant_(model.bias, 0.5)
        optimizer = torch.optim.SGD(model.parameters(), 0.5 + 1e-7 * rank)
        with join(model, optimizer):
            model(torch.zeros(1)).backward()
            optimizer.step()
            assert bool(model.bias) == bool(rank)  # All that is left of it is rounding.
        return model

    assert_same(*run_ranks(2, work, mode="sync"))


def test_ranks_with_different_rates_are_stopped_long_before_the_end():
    def work(rank, join):
        optimizer = sgd(model := net(), 0.01 / (1 + rank))
        with pytest.raises(ClusterError, match="after step 100"), join(model, optimizer):
            train(model, optimizer, X[rank::2], 1000)

    run_ranks(2, work, mode="sync")


class WithState(nn.Linear):
    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_all_of_the_state_dict_agrees():
    def work(rank, join):
        model = WithState(1, 1)
        model.state = None
        model.register_buffer("counts", torch.zeros(300_000, dtype=torch.int64))
        model.register_buffer("queue", torch.zeros(0))
        model.register_buffer("low", torch.tensor(torch.inf))
        model.register_buffer("late", None)
        model.register_buffer("places", torch.arange(3).expand(2, 3))
        model.register_buffer("cache", torch.zeros(1), persistent=False)
        with join(model):
            model.counts += 1 + rank
            model.queue.resize_(2 * rank).fill_(4)
            model.low.fill_(-1 if rank else torch.inf)
            model.late = torch.ones(2) if rank else None
            model.cache = torch.zeros(5 + rank)
            model.state = {
                "seen": (rank, None, b"\xff", 0.5, np.float32(rank)),
                7: [torch.full([2], rank, dtype=torch.bfloat16), np.arange(2) + rank],
            }
        assert len(model.cache) == 5 + rank
        return model

    first, second = run_ranks(2, work, mode="sync")
    assert repr(first.state_dict()) == repr(second.state_dict())
    assert second.counts.unique().tolist() == [1]
    assert (first.queue.tolist(), first.low.item(), first.late.tolist()) == ([4, 4], -1, [1, 1])
    assert second.state["seen"][0] == 0


def test_a_death_in_a_line_search_leaves_the_last_steps_weights():
    def work(rank, join):
        model, calls = net(), []
        optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

        def closure():
            calls.append(None)
            if rank and len(calls) == 3:
                raise MemoryError
            optimizer.zero_grad()
            (loss := model(X).square().mean()).backward()
            return loss

        with pytest.raises(ClusterError), join(model, optimizer):
            optimizer.step(closure)
        return model

    assert_same(start_ranks(2, work, mode="sync", min_ranks=2)[0].result(), net())


def test_a_death_while_a_load_arrives_leaves_the_last_steps_weights(monkeypatch):
    models, bytes_of = [net(), net()], collective_values.bytes_of

    def die_at_the_last_layer(tensor):
        if tensor is models[1][2].bias:
            raise MemoryError
        return bytes_of(tensor)

    def work(rank, join):
        with pytest.raises(ClusterError), join(models[rank]):
            if rank:
                load(models[rank], net(7))

    monkeypatch.setattr(collective_values, "bytes_of", die_at_the_last_layer)
    survivor, dead = start_ranks(2, work, mode="sync", min_ranks=2)
    survivor.result()
    assert isinstance(dead.exception(), MemoryError)
    assert_same(models[0], net())
