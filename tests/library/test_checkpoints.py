"""`IBSync(checkpoint=)`, and the states that earlier versions saved."""

import contextlib
import itertools
import random
import shutil
import sys
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from library.late import Killed, run_with_deaths
from library.problems import assert_same, copy_state, loss_of, make_net, train
from library.test_joiners import Box
from library.threads import run_ranks
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from ibsync import IBSync, IBSyncError, InputError

both_modes = pytest.mark.parametrize("mode", ["async", "sync"])
RELEASED = Path(__file__).parent / "data/checkpoint-0.1.pt"
# What the release's sampler gave after it had written that file.
RELEASED_REST = [37, 38, 48, 42, 2, 29, 34, 3, 17, 9, 20, 14, 6, 36, 0]
RELEASED_REST += [16, 7, 46, 4, 35, 1, 33, 26, 21, 30, 15, 47, 40, 22, 19]


def run_script(path, join=IBSync, *, seed=0, end_at=None, end=Killed, follows=False):
    """Return the last weights and the samples. At step `end_at` it saves, and raises `end`."""
    net, seen, box = make_net(seed), [], Box(0)
    optimizer = torch.optim.AdamW(net.parameters())
    with join(net, optimizer, checkpoint=path, state={"steps": box}) as sync:
        sampler = sync.sampler(80)
        loader = DataLoader(range(80), 8, sampler=sampler)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 3 * len(loader))
        sync.follow(scheduler) if follows else None
        for _ in range(sampler.epoch, 3):
            for rows in loader:
                optimizer.zero_grad()
                loss_of(net, rows).backward()
                optimizer.step()
                scheduler.step()
                box.value += 1
                seen += rows.tolist()
                if box.value == end_at:
                    sync.save() if end is Killed else None
                    raise end
    return copy_state(net), seen, box.value


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("end", [Killed, SystemExit])
@pytest.mark.parametrize("end_at", [10, 14])
def test_a_resumed_run_computes_the_bits_of_an_unbroken_one(tmp_path, end_at, end, follows):
    whole, samples, steps = run_script(tmp_path / "whole.pt")
    with pytest.raises(end):
        run_script(tmp_path / "out/last.pt", end_at=end_at, end=end, follows=follows)
    resumed = run_script(tmp_path / "out/last.pt", seed=1, follows=follows)
    assert_same(resumed[0], whole)
    assert resumed[1:] == (samples[8 * end_at :], steps)
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["last.pt"]


@both_modes
def test_the_job_forms_from_the_most_advanced_file_on_any_disk(tmp_path, mode):
    paths = [tmp_path / f"disk{index}/last.pt" for index in range(3)]
    for path, end_at in ((paths[0], 4), (paths[2], 24)):
        with pytest.raises(Killed):
            run_script(path, end_at=end_at, follows=True)
    samples = run_script(tmp_path / "whole.pt")[1]

    def work(index, join):
        return run_script(paths[index], join, seed=index, follows=True)

    weights, seen, steps = zip(*run_ranks(3, work, mode=mode), strict=True)
    assert Counter(itertools.chain(*seen)) == Counter(samples[8 * 24 :]) and min(steps) >= 24
    assert_same(torch.load(paths[2])["model"], weights[0])


@both_modes
def test_restarting_a_finished_job_overwrites_nothing(tmp_path, mode):
    def work(index, join):
        return run_script(tmp_path / "last.pt", join, seed=index)

    first = run_ranks(2, work, mode=mode)
    before = (tmp_path / "last.pt").stat()
    again = run_ranks(2, work, mode=mode)
    assert (tmp_path / "last.pt").stat().st_ino == before.st_ino
    assert [each[1] for each in again] == [[], []]
    assert_same(again[1][0], first[0][0])


def warm_then_steps(optimizer, _):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.MultiStepLR(optimizer, [3])]
    return lr_scheduler.SequentialLR(optimizer, parts, [8])


def one_cycle(optimizer, steps):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, steps)


def cosine(optimizer, steps):
    return lr_scheduler.CosineAnnealingLR(optimizer, steps)


def rates_of(path, make, join=IBSync, *, epochs=4, end_at=None, follows=True, by_epoch=False):
    """Return the rate of each step, which takes two batches."""
    net, rates = make_net(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
    with contextlib.suppress(SystemExit), join(net, optimizer, checkpoint=path) as sync:
        loader = DataLoader(range(48), 4, sampler=(sampler := sync.sampler(48)))
        scheduler = make(optimizer, epochs * (1 if by_epoch else len(loader) // 2))
        sync.follow(scheduler) if follows else None
        for _ in range(sampler.epoch, epochs):
            for batch, _ in enumerate(loader):
                if batch % 2:
                    optimizer.step()
                    rates.append(optimizer.param_groups[0]["lr"])
                    scheduler.step() if not by_epoch else None
                    sys.exit() if sync.steps == end_at else None
            scheduler.step() if by_epoch else None
    return rates


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (warm_then_steps, {"follows": False}),
        (warm_then_steps, {}),
        (cosine, {"by_epoch": True}),
        (cosine, {"by_epoch": True, "follows": False}),
    ],
)
@pytest.mark.parametrize("end_at", [5, 6])
def test_a_resumed_schedule_is_the_unbroken_one(tmp_path, make, options, end_at):
    first = rates_of(tmp_path / "last.pt", make, end_at=end_at, **options)
    rest = rates_of(tmp_path / "last.pt", make, **options)
    assert first + rest == pytest.approx(rates_of(None, make, **options))


@pytest.mark.parametrize("make", [one_cycle, cosine])
def test_a_job_that_is_given_more_epochs_takes_the_longer_schedule(tmp_path, make):
    rates_of(tmp_path / "last.pt", make, epochs=2)
    assert rates_of(tmp_path / "last.pt", make) == pytest.approx(rates_of(None, make)[12:])


def test_a_schedule_fits_a_job_that_resumes_on_fewer_ranks(tmp_path):
    def work(_, join):
        return rates_of(tmp_path / "last.pt", one_cycle, join, end_at=2)

    run_ranks(3, work, mode="sync")
    rates = rates_of(tmp_path / "last.pt", one_cycle)
    assert len(rates) == 18 and rates[8] > 0.03 and rates[-1] < 0.01


class Noted(torch.nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_a_models_extra_state_comes_back_or_is_refused(tmp_path):
    for note in (np.arange(3), None):
        (net := Noted(1, 1)).note = note
        with IBSync(net, checkpoint=tmp_path / "last.pt") as sync:
            sync.step()
    assert net.note.tolist() == [0, 1, 2]
    net.note = [random.SystemRandom()]
    with pytest.raises(InputError, match="_extra_state holds a SystemRandom"):
        IBSync(net, checkpoint=tmp_path / "last.pt")


def test_a_job_that_was_stopped_stays_so(tmp_path):
    def run(goes_on=False):
        with IBSync(array := np.zeros(3, np.float32), checkpoint=tmp_path / "last.pt") as sync:
            sampler = sync.sampler(4)
            if goes_on:
                sync.load_state_dict(sync.state_dict() | {"stopped": False})
            for _ in range(sampler.epoch, 5):
                for _ in sampler:
                    array += 1
                    sync.step()
                    sync.stop() if sync.steps == 6 else None
        return array[0]

    assert [run(), run(), run(goes_on=True)] == [6, 6, 20]


def test_the_next_leader_writes_the_last_checkpoint_if_the_first_cannot(tmp_path):
    def work(index, join):
        path = tmp_path / f"disk{index}/last.pt"
        try:
            with join(array := np.zeros(3, np.float32), checkpoint=path, merge="sum") as sync:
                shutil.rmtree(path.parent) if index == 0 else None
                array += 1
                sync.step()
                sync.save()
        except IBSyncError as error:
            return str(error)
        return torch.load(path)["model"]["the tensor"].tolist()

    failed, saved = run_with_deaths(2, work)
    assert "cannot be written: No such file" in failed and saved == [2, 2, 2]


def test_states_of_every_plain_kind_come_back(tmp_path):
    value = [np.float64(1), np.arange(3), np.random.RandomState(0).get_state(), deque([1], 4), {2}]
    value += [Counter("aa"), b"x", torch.Size([1])]
    for box in (Box(value), restored := Box(None)):
        with IBSync(make_net(), checkpoint=tmp_path / "last.pt", state={"box": box}) as sync:
            sync.step()
    np.testing.assert_equal(restored.value, value)


@pytest.mark.parametrize("by_hand", [True, False])
def test_the_releases_checkpoint_resumes(tmp_path, by_hand):
    saved, net = torch.load(RELEASED), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    path = None if by_hand else shutil.copy(RELEASED, tmp_path)
    with IBSync(net, optimizer, checkpoint=path) as sync:
        if by_hand:
            sync.load_state_dict(saved["sync"])
        else:
            assert_same(net.state_dict(), saved["model"])
            assert_same(optimizer.state_dict()["state"], saved["optimizer"]["state"])
        sampler = sync.sampler(50, seed=3)
        assert (sync.steps, sampler.epoch, list(sampler)) == (14, 1, RELEASED_REST)


def test_files_that_are_not_the_jobs_are_named_and_left_alone(tmp_path):
    run_script(good := tmp_path / "good.pt")
    torch.save(make_net().state_dict(), tmp_path / "weights.pt")
    torch.save({"model": {}, "sync": print}, tmp_path / "code.pt")
    (tmp_path / "cut.pt").write_bytes(good.read_bytes()[:-40])
    (tmp_path / "empty.pt").touch()
    (tmp_path / "text.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    for name, message in {
        "weights.pt": "no checkpoint of IBSync",
        "good.pt": "of another model",
        "good.pt/last.pt": "cannot be written",
        "": "must be the path of a file",
        **dict.fromkeys(["code.pt", "cut.pt", "empty.pt", "text.pt"], "cannot be read"),
    }.items():
        with pytest.raises(InputError, match=message):
            IBSync(torch.nn.Linear(1, 1), checkpoint=tmp_path / name)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


@both_modes
def test_the_job_forms_from_the_rank_that_resumes_from_a_file_of_its_own(tmp_path, mode):
    with pytest.raises(Killed):
        run_script(tmp_path / "last.pt", end_at=14)
    saved = torch.load(tmp_path / "last.pt")

    def work(index, join):
        net = make_net(index)
        if index:
            net.load_state_dict(saved["model"])
        with join(net, resume=saved["sync"] if index else None) as sync:
            return copy_state(net), sync.steps, sync.sampler(80).epoch, sync.mode

    for weights, *place in run_ranks(2, work, mode=mode):
        assert_same(weights, saved["model"])
        assert place == [14, 1, mode]
    with pytest.raises(InputError, match="checkpoint= or resume=, not both"):
        IBSync(make_net(0), checkpoint=tmp_path / "last.pt", resume=saved["sync"])


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("is_finite", [True, False])
def test_a_loop_that_raises_saves_weights_that_only_the_user_resumes_from(
    mode, is_finite, tmp_path, caplog
):
    def start():
        optimizer = torch.optim.SGD((net := make_net()).parameters(), 0.1)
        return net, optimizer, IBSync(net, optimizer, checkpoint=tmp_path / "last.pt", mode=mode)

    trained, optimizer, sync = start()
    with pytest.raises(KeyError), sync:
        train(trained, optimizer, 5)
        trained[0].bias.data /= is_finite
        raise KeyError("in the validation")
    assert [each.name for each in tmp_path.glob("*.pt")] == ["last.failed.pt"] * is_finite
    with start()[2] as sync:
        assert sync.steps == 0
    assert ("last.failed.pt is of a loop that raised" in caplog.text) == is_finite
    if is_finite:
        (tmp_path / "last.failed.pt").rename(tmp_path / "last.pt")
        net, _, sync = start()
        with sync:
            assert sync.steps == 5
        assert_same(net.state_dict(), trained.state_dict())
