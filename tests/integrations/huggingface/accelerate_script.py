"""A stock script for Accelerate, which fits a line. A sample has its number with it."""

import contextlib
import math
import random
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from accelerate.utils import DataLoaderConfiguration
from torch import nn
from torch.utils import data

from harness.processes import wait_until
from ibsync.integrations.accelerate import IBSyncAccelerator


def make_samples(count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return data.TensorDataset(torch.arange(count), inputs, inputs @ torch.arange(4.0)[:, None])


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class ShuffledStream(Stream):
    """Its order is drawn from all three global generators, in part while it is read."""

    def __iter__(self):
        left = np.random.permutation(torch.randperm(len(self.samples)).numpy()).tolist()
        while left:
            yield self.samples[left.pop(random.randrange(len(left)))]


def make_loader(kind, samples, batch):
    odd = range(1, len(samples), 2)
    options = {
        "in order": {},
        "shuffled": {"shuffle": True},
        "workers": {"shuffle": True, "num_workers": 2},
        "drop_last": {"drop_last": True},
        "subset": {"sampler": data.SubsetRandomSampler(odd)},
        "distributed": {"sampler": data.DistributedSampler(samples, 2, 0)},
    }
    if kind == "batches":
        return data.DataLoader(samples, batch_sampler=[[each - 1, each] for each in odd])
    if kind == "shuffled stream":
        return data.DataLoader(ShuffledStream(samples), batch)
    if kind == "stream with a worker":
        own = {"persistent_workers": True, "generator": torch.Generator().manual_seed(0)}
        return data.DataLoader(ShuffledStream(samples), batch, num_workers=1, **own)
    if kind == "stream":
        return data.DataLoader(Stream(samples), batch)
    return data.DataLoader(samples, batch, **options[kind])


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        super().__init__()
        self.logged = []

    def store_init_configuration(self, values):
        pass

    def log(self, values, step=None):
        self.logged.append(values)


def main(rank, plain=False, kind="shuffled", count=50, batch=2, window=2, epochs=3, **options):
    tracker, keywords = Tracker(), options.get("keywords", {})
    if options.get("split_batches"):
        keywords["dataloader_config"] = DataLoaderConfiguration(split_batches=True)
    accelerator = (Accelerator if plain else IBSyncAccelerator)(
        cpu=True, gradient_accumulation_steps=window, log_with=tracker, **keywords
    )
    torch.manual_seed(options.get("seed", 0))
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    loader = make_loader(kind, make_samples(count), batch)
    test_loader = data.DataLoader(make_samples(11), 4)
    total = epochs * math.ceil((count / batch if kind == "stream" else len(loader)) / window)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / total))
    model, optimizer, loader, test_loader, scheduler = accelerator.prepare(
        model, optimizer, loader, test_loader, scheduler
    )
    if plain:  # Freeing DDP just after a collective can deadlock with Gloo's thread, over the GIL.
        rank.kept_until_exit = model
    accelerator.init_trackers("test")
    result = {"rates": [], "tested": [], "counts": [], "gathered": set()}
    result["length"] = None if kind == "stream" else len(loader)
    first_epoch = steps = skipped = 0
    if folder := options.get("resume"):
        accelerator.load_state(folder)
        if Path(folder).exists():
            first_epoch, skipped = map(int, Path(folder, "place").read_text().split())
    if options.get("starts_early"):
        accelerator.start_training()
        rank.reach("started")

    for epoch in range(first_epoch, epochs):
        rank.reach(f"epoch {epoch}")
        model.train(not options.get("forgets_train"))
        samples, trained = [], 0
        active = accelerator.skip_first_batches(loader, skipped) if skipped else loader
        skipped = 0
        for index, (numbers, inputs, targets) in enumerate(active, 1):
            rank.reach(f"leased {epoch}")
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(inputs), targets)
                accelerator.backward(loss)
                rate = optimizer.param_groups[0]["lr"]
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            samples += numbers.tolist()
            trained += len(numbers)
            result["gathered"].add(accelerator.gather(loss).numel())
            if accelerator.sync_gradients:
                steps += 1
                rank.note(samples)
                samples = []
                result["rates"].append(rate)
                if steps == options.get("save_at"):
                    saved = accelerator.save_state(f"{rank.name}.saved")
                    if accelerator.is_main_process:
                        Path(saved, "place").write_text(f"{epoch} {index}")
                rank.reach(f"step {steps}")
                if steps == options.get("trigger_at"):
                    accelerator.set_trigger()
                if accelerator.check_trigger():
                    result["triggered"] = True
                    break
        rank.reach(f"leased {epoch}")  # The others may hold all of the epoch.
        rank.reach(f"pass {epoch}")
        if options.get("reduces"):
            result["counts"].append(int(accelerator.reduce(torch.tensor(trained))))
        model.eval()
        tested = []
        for numbers, inputs, _ in test_loader:
            with torch.no_grad():
                tested += accelerator.gather_for_metrics((numbers, model(inputs)))[0].tolist()
        result["tested"].append(tested)
        accelerator.log({"epoch": epoch})
        if accelerator.check_trigger() or epoch == options.get("break_after"):
            result["triggered"] = True
            break

    rank.reach("the end")
    accelerator.wait_for_everyone()
    if folder := options.get("best"):
        accelerator.load_state(folder)
    accelerator.save_model(model, f"{rank.name}.final")
    result["leads"] = accelerator.is_main_process
    accelerator.end_training()
    weights = accelerator.unwrap_model(model).state_dict()
    return result | {"weights": weights, "logged": tracker.logged}


def count_steps(rank, habit):
    """Three epochs of ten batches, or for "cycle" eight. Return the scheduler's steps."""
    accelerator, model = IBSyncAccelerator(cpu=True), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    loader = data.DataLoader(make_samples(20), 2, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    accelerator.start_training()
    rank.reach("started")
    if habit == "peek":
        next(iter(loader))
    batches = 0
    for _ in range(8 if habit == "cycle" else 3):
        model.train()
        for _, inputs, _ in loader:
            accelerator.backward(model(inputs).sum())
            batches += 1
            if habit != "cycle" or batches % 4 == 0:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if habit == "accuracy":
            model.eval()
            assert len(list(loader)) == 10
    rank.reach("the end")
    accelerator.end_training()
    return scheduler.scheduler.last_epoch


def skip_first_batch(rank, kind):
    """Return the samples that were left out of three epochs."""
    accelerator, model = IBSyncAccelerator(cpu=True), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loader = make_loader(kind, make_samples(48), 2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    skipped = []
    for epoch in range(3):
        for index, (numbers, inputs, _) in enumerate(loader):
            if not (epoch or index):
                skipped += numbers.tolist()
                rank.reach("skipped")
                continue
            accelerator.backward(model(inputs).sum())
            optimizer.step()
            optimizer.zero_grad()
            rank.note(numbers.tolist())
    accelerator.end_training()
    return skipped


def measure_training_set(rank, kind, when):
    """Each epoch also has a pass with no gradients over the same loader, and no `model.eval()`."""
    accelerator, model = IBSyncAccelerator(cpu=True), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loader = make_loader(kind, make_samples(48), 2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    measured = []

    def measure():
        numbers = []
        for batch in loader:
            with torch.no_grad():
                numbers += accelerator.gather_for_metrics((batch[0], model(batch[1])))[0].tolist()
        measured.append(sorted(numbers))
        accelerator.wait_for_everyone()

    for _ in range(3):
        measure() if when == "before" else None
        for numbers, inputs, _ in loader:
            accelerator.backward(model(inputs).sum())
            optimizer.step()
            optimizer.zero_grad()
            rank.note(numbers.tolist())
            measure() if when == "inside" and 0 in numbers else None
        measure() if when == "after" else None
    accelerator.end_training()
    return measured


def resume_by_hand(rank, kind, save_at=None, resume=None, val_first=False):
    """Three epochs, with a loop that skips what its checkpoint has had. Return the validation.

    With `val_first` it begins with a validation, in training mode.
    """
    accelerator, model = IBSyncAccelerator(cpu=True), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loaders = make_loader(kind, make_samples(48), 2), make_loader(kind, make_samples(11), 2)
    model, optimizer, loader, other = accelerator.prepare(model, optimizer, *loaders)
    first_epoch, skipped, tested = 0, 0, None
    if resume:
        accelerator.load_state(resume)
        first_epoch, skipped = map(int, Path(resume, "place").read_text().split())
    if val_first:
        tested = sorted(each for batch in other for each in batch[0].tolist())
    for epoch in range(first_epoch, 3):
        for index, (numbers, inputs, _) in enumerate(loader):
            if epoch == first_epoch and index < skipped:
                continue
            accelerator.backward(model(inputs).sum())
            optimizer.step()
            optimizer.zero_grad()
            rank.note(numbers.tolist())
            if [epoch, index + 1] == save_at:
                Path(accelerator.save_state("saved"), "place").write_text(f"{epoch} {index + 1}")
    accelerator.end_training()
    return tested


def resume_by_count(
    rank, save_after=None, resume=None, breaks=True, asks_job=False, accumulates=False, **options
):
    """Four epochs of 12 steps on two hosts, as Accelerate's examples save, resume and end them."""
    accelerator, model = IBSyncAccelerator(cpu=True, **options.get("keywords", {})), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loader = make_loader("shuffled", make_samples(48), 2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    steps = 0
    if resume:
        accelerator.load_state(resume)
        steps = accelerator.steps if asks_job else int(Path(resume).name.removeprefix("step_"))
    first_epoch, skipped = divmod(steps, len(loader))
    accelerator.start_training()
    rank.reach("started")
    if options.get("outlives") and not accelerator.job.in_lockstep:
        wait_until(lambda: accelerator.sync.size == 1)
    for epoch in range(first_epoch, 4):
        rank.reach(f"epoch {epoch}")
        is_resumed = resume and epoch == first_epoch
        for batch in accelerator.skip_first_batches(loader, skipped) if is_resumed else loader:
            with accelerator.accumulate(model) if accumulates else contextlib.nullcontext():
                accelerator.backward(model(batch[1]).sum())
                optimizer.step()
                if not options.get("clears_after"):
                    optimizer.zero_grad()
            if accelerator.sync_gradients:
                optimizer.zero_grad()
            assert model.weight.grad is None
            rank.note(batch[0].tolist())
            steps += accelerator.sync_gradients
            if steps == save_after:
                accelerator.save_state(f"step_{steps}")
                rank.reach("saved")
            if breaks and steps >= 4 * len(loader):
                break
    rank.reach("looped")
    accelerator.end_training()
    return accelerator.steps


def save_counts(rank, by_all):
    """Each sample adds noise to a row of its own. The leader saves after its tenth step."""
    wire = "sparse" if by_all else "fp32"  # One alone cannot fetch what rounding has kept.
    accelerator = IBSyncAccelerator(cpu=True, ibsync={"wire": wire, "merge": "sum"})
    model = nn.Embedding.from_pretrained(torch.zeros(4000, 16), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), 2)  # A host averages over two processes.
    noise = torch.randn(4000, 16, generator=torch.Generator().manual_seed(0))
    loader = data.DataLoader(range(4000), 2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for step, numbers in enumerate(loader, 1):
        accelerator.backward(-(model(numbers) * noise[numbers]).sum())
        optimizer.step()
        optimizer.zero_grad()
        if step == 10 and (by_all or accelerator.is_main_process):
            accelerator.save_state("saved")
        rank.reach(f"step {step}")
        if step == 11 and accelerator.is_main_process:
            accelerator.set_trigger()
        if accelerator.check_trigger():
            break
    accelerator.end_training()
    return noise


def validate_on_streams(rank, count, kind="stream"):
    """The model stays in training mode. Return what each validation has gathered."""
    accelerator, model = IBSyncAccelerator(cpu=True), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loaders = (make_loader(kind, make_samples(each), 2) for each in (48, count))
    model, optimizer, loader, other = accelerator.prepare(model, optimizer, *loaders)
    tested = []
    for _ in range(2):
        gathered = [accelerator.gather_for_metrics(batch[0]) for batch in other]
        tested.append(sorted(torch.cat(gathered).tolist()))
        for numbers, inputs, _ in loader:
            accelerator.backward(model(inputs).sum())
            optimizer.step()
            optimizer.zero_grad()
            rank.note(numbers.tolist())
    accelerator.end_training()
    return tested


def begin_with_a_short_pass(rank, kind, trains):
    """A pass over one sample, in training mode, and then an epoch. Return what the first had."""
    accelerator, model = IBSyncAccelerator(cpu=True), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loaders = make_loader(kind, make_samples(1), 2), make_loader("shuffled", make_samples(48), 2)
    model, optimizer, short, loader = accelerator.prepare(model, optimizer, *loaders)
    accelerator.start_training()
    rank.reach("started")
    had = []
    for numbers, inputs, _ in short:
        had += numbers.tolist()
        if trains:
            accelerator.backward(model(inputs).sum())
            optimizer.step()
        rank.reach("batch")
    rank.reach("passed")
    for numbers, inputs, _ in loader:
        accelerator.backward(model(inputs).sum())
        optimizer.step()
        rank.note(numbers.tolist())
    accelerator.end_training()
    return had
