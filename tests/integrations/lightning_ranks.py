"""Stock Lightning scripts, and a server that forks them so that they share one import.

With an argument it runs that one rank. Without, each line of its input starts one. A rank is a
dict in JSON, and writes what it has seen to NAME.json in its folder.
"""

import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import lightning as L
import torch
import torch._dynamo
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset
from torchmetrics import CatMetric, SumMetric

from ibsync.integrations.lightning import IBSyncStrategy
from ibsync.integrations.lightning import stream as streams

sys.path.append(str(Path(__file__).resolve().parents[1]))
from harness.processes import wait_until

SAMPLES, VALIDATION_SAMPLES, BATCH = 120, 24, 4


class Samples(IterableDataset):
    def __init__(self, data, part):
        self._data, self._part = data, part

    def __iter__(self):
        return map(self._data.__getitem__, range(len(self._data))[slice(*self._part)])


class ShuffledSamples(Samples):
    def __iter__(self):
        return map(self._data.__getitem__, torch.randperm(len(self._data)).tolist())


class SizedSamples(Samples):
    def __len__(self):
        return len(self._data)


def make_loader(samples, own_sampler=False, stream=None, part=(None,), **options):
    options |= {"sampler": SubsetRandomSampler(range(samples))} if own_sampler else {}
    inputs = torch.randn(samples, 3, generator=torch.Generator().manual_seed(samples))
    data = TensorDataset(inputs, inputs @ torch.tensor([[1.0], [-2], [3]]), torch.arange(samples))
    kinds = {"sized": SizedSamples, "plain": Samples, "shuffled": ShuffledSamples}
    data = kinds[stream](data, part) if stream else data
    return DataLoader(data, BATCH, **options)


class Stream:
    """Batches with no length and no sampler."""

    def __init__(self, loader):
        self._loader = loader

    def __iter__(self):
        return iter(self._loader)


def weights_of(module):
    return nn.utils.parameters_to_vector(module.parameters()).tolist()


class Record:
    """Notes a rank's batches, and holds it up or ends it at the points that its test names."""

    def __init__(self, rank):
        self.rank, self.seen, self.folder = rank, {"epochs": {}}, Path.cwd()

    def add(self, key, value):
        self.seen.setdefault(key, []).append(value)

    def on_batch(self, epoch, indices):
        batches = self.seen["epochs"].setdefault(epoch, [])
        point = f"{epoch}.{len(batches)}"
        Path(f"{self.rank['name']}@{point}").touch()
        if awaited := self.rank.get("waits", {}).get(point):
            wait_until(lambda: any(Path().glob(awaited)), lambda: f"There is no {awaited}.")
        if self.rank.get("dies") == point:
            self.write()
            os.kill(os.getpid(), self.rank.get("signal", signal.SIGKILL))
        batches.append(indices.tolist())
        torch.rand(self.rank.get("draws", 0))  # As dropout would.
        # Until the file is there, the job is to have work left.
        if (awaited := self.rank.get("dawdles")) and not any(Path().glob(awaited)):
            time.sleep(0.1 * epoch**3)

    def write(self):
        name = self.rank["name"] + self.rank.get("suffix", os.getenv("LOCAL_RANK", ""))
        (draft := self.folder / f"{name}.part").write_text(json.dumps(self.seen))
        draft.rename(draft.with_suffix(".json"))


class Model(L.LightningModule):
    def __init__(self, record):
        super().__init__()
        self.record, self.net = record, nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
        self.total, self.indices = SumMetric(), CatMetric()
        if record.rank.get("finetunes"):  # The second has no parameter in any group.
            self.net[0] = nn.Sequential(
                self.net[0], nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False)
            )

    def prepare_data(self):
        Path("prepared").touch()

    def setup(self, stage):
        assert Path("prepared").exists()
        if self.record.rank.get("reads_place"):
            self.record.add("places", [self.global_rank, self.trainer.world_size])
        if "own_seed" in self.record.rank:
            torch.manual_seed(self.record.rank["own_seed"])

    def on_train_start(self):
        if awaited := self.record.rank.get("starts_after"):
            wait_until(Path(awaited).exists)

    def training_step(self, batch, _):
        if isinstance(batch, dict):
            self.record.seen.setdefault("beside", []).extend(batch["beside"][2].tolist())
            batch = batch["main"]
        self.record.on_batch(self.current_epoch, batch[2])
        if self.trainer.is_last_batch:
            Path(f"{self.record.rank['name']}@last").touch()
        if self.record.rank.get("stops") == [self.current_epoch, _]:
            self.trainer.should_stop = True
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def on_train_batch_end(self, *_):
        if self.trainer.is_last_batch:
            Path(f"{self.record.rank['name']}@end").touch()

    def validation_step(self, batch, _):
        self.total.update(batch[2])
        self.indices.update(batch[2])
        self.log("total", self.total)
        self.log("mean", batch[2].float().mean(), sync_dist=True)
        self.log("most", batch[2].max().float(), sync_dist=True, reduce_fx="max")
        self.log("score", abs(self.current_epoch - 1.0), sync_dist=True)  # Epoch 1 is the best.

    def on_validation_epoch_end(self):
        indices = sorted(self.indices.compute().tolist())
        self.indices.reset()
        if not self.trainer.sanity_checking:
            metrics = [float(self.trainer.callback_metrics[k]) for k in ("total", "mean", "most")]
            self.record.add("validations", [*metrics, indices])
            self.trainer.should_stop |= self.record.rank.get("stops") == "validation"

    def test_step(self, batch, _):
        self.total.update(batch[2])
        self.log("total", self.total)

    def on_train_epoch_end(self):
        self.record.add("places", [self.global_rank, self.trainer.world_size])
        rates = [each.param_groups[0]["lr"] for each in self.trainer.optimizers]
        self.record.add("ends", [self.current_epoch, self.global_step, *rates])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.02)
        if (kind := self.record.rank.get("schedule", "step")) == "step":
            steps = self.trainer.estimated_stepping_batches
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.02, steps, cycle_momentum=False)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        if kind == "continued":
            optimizer.param_groups[0]["initial_lr"] = 0.02
            return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda n: 1 / n, last_epoch=2)]
        if kind == "epoch":
            return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "score"}]


class ManualModel(Model):
    def __init__(self, record):
        super().__init__(record)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
        self.zero_grad()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(each.parameters(), 0.02) for each in self.net]
        return optimizers, [lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


class Finetuning(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


def fit(rank, record):
    L.seed_everything(0, verbose=False)
    model = (ManualModel if rank.get("manual") else Model)(record)
    saver = ModelCheckpoint(**rank.get("saver", {"monitor": "score"}))
    if "cwd" in rank:
        saver.dirpath = "saved"  # One path, which is another folder for each rank.
    stoppers = [EarlyStopping("score", patience=rank["patience"])] if "patience" in rank else []
    averagers = [StochasticWeightAveraging(0.005, 2, 3, device=None)] if rank.get("swa") else []
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=IBSyncStrategy(**rank["options"]) if "options" in rank else rank["strategy"],
        callbacks=[
            saver,
            *stoppers,
            *averagers,
            *([Finetuning()] if rank.get("finetunes") else []),
        ],
        logger=CSVLogger(rank.get("disk", "disk")),
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"devices": 1, "max_epochs": 3, "log_every_n_steps": 5} | rank.get("trainer", {}),
    )
    training = make_loader(SAMPLES, **rank.get("loader", {"shuffle": True}))
    training = Stream(training) if rank.get("streams") else training
    if "beside" in rank:
        training = {"main": training, "beside": make_loader(**rank["beside"])}
    validation = make_loader(VALIDATION_SAMPLES, "own_seed" in rank)
    trainer.fit(model, training, validation, ckpt_path=rank.get("resumes"))
    record.seen |= {
        "weights": weights_of(model),
        "step": trainer.global_step,
        "leads": trainer.is_global_zero,
        "trained": [
            [group["lr"], *(each.requires_grad for each in group["params"])]
            for group in trainer.optimizers[0].param_groups
        ],
        "tracks": [m.track_running_stats for m in model.modules() if isinstance(m, nn.BatchNorm1d)],
        "best": saver.best_model_path,
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "scheduler_steps": [each.scheduler.last_epoch for each in trainer.lr_scheduler_configs],
    }
    if rank.get("tests"):
        loader = make_loader(VALIDATION_SAMPLES)
        record.seen["test"] = trainer.test(model, loader, ckpt_path="best", verbose=False)[0]
        record.seen["best_weights"] = weights_of(model)


def delay_first_pass():
    """It takes its first lease when rank a has had all of the epoch."""

    def compare(*arguments):
        is_common = plain(*arguments)
        wait_until(Path(f"a@0.{SAMPLES // BATCH - 1}").exists)
        return is_common

    plain, streams.is_common = streams.is_common, compare


def use_fabric(rank, record):
    if rank.get("is_late"):
        delay_first_pass()
    strategy = IBSyncStrategy(**rank["options"]) if "options" in rank else rank["strategy"]
    fabric = L.Fabric(accelerator="cpu", strategy=strategy, **rank.get("trainer", {"devices": 1}))
    model = nn.Linear(3, 1)

    def gather_indices(fabric, loader):
        every = [fabric.all_gather(indices).flatten() for _, _, indices in loader]
        record.add("gathered", sorted(torch.cat(every).tolist()))

    def train(fabric):
        fabric.barrier()
        net, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.05))
        record.add("places", [fabric.global_rank, fabric.world_size])
        torch.manual_seed(rank.get("own_seed", fabric.global_rank))
        training = make_loader(SAMPLES, **rank.get("loader", {"shuffle": True}))
        validation = make_loader(VALIDATION_SAMPLES, stream=rank.get("validation"))
        loaders = training, validation, make_loader(17), make_loader(23)
        training, validation, *uneven = fabric.setup_dataloaders(*loaders)
        state = {"model": net, "optimizer": optimizer, "epoch": 0}
        if Path("last.ckpt").exists():
            fabric.load("last.ckpt", state)
        while state["epoch"] < rank.get("epochs", 2):
            for inputs, targets, indices in training:
                record.on_batch(state["epoch"], indices)
                with fabric.no_backward_sync(net, False):
                    fabric.backward(loss := nn.functional.mse_loss(net(inputs), targets))
                fabric.all_reduce(loss.detach())
                optimizer.step()
                optimizer.zero_grad()
            total = sum(int(indices.sum()) for _, _, indices in validation)
            record.add("validations", int(fabric.all_reduce(total, reduce_op="sum")))
            if rank.get("gathers"):
                with torch.no_grad():
                    gather_indices(fabric, uneven[0])
                net.eval()
                gather_indices(fabric, uneven[1])
                net.train()
            state["epoch"] += 1
            fabric.save("last.ckpt", state)
        for _ in range(2 if "validation" in rank else 0):
            record.add("tests", sorted(torch.cat([batch[2] for batch in validation]).tolist()))

    fabric.launch(train)
    record.seen |= {"weights": weights_of(model), "leads": fabric.is_global_zero}


def run(rank):
    record = Record(rank := {"strategy": "ibsync"} | rank)
    if "cwd" in rank:  # It stands for a disk of its own.
        Path(rank["cwd"]).mkdir(exist_ok=True)
        os.chdir(rank["cwd"])
    (use_fabric if rank.get("fabric") else fit)(rank, record)
    record.write()


def run_forked(rank):
    os.chdir(rank["folder"])
    os.environ.update(rank["env"])
    sys.argv[1:] = [json.dumps(rank)]  # For the processes that Lightning starts.
    rank["suffix"] = ""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log = os.open(f"{rank['name']}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        run(rank)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__" and sys.argv[1:]:
    run(json.loads(sys.argv[1]))
elif __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        print(os.fork() or run_forked(json.loads(line)), flush=True)
